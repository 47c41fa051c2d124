"""Check whole models under `torch.compile(backend="hal")` with `strict`, beside eager PyTorch.

Weights are random, so no network is needed. The checks run in parallel processes.
"""

from __future__ import annotations

import argparse
import copy
import fnmatch
import functools
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import nn

import hal_core as hal
from hal_core.integrations.torch import explain

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
"""Of the largest value."""
TOKENS, STEPS = 32, 20
_NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
_SMALL = _NARROW | {"num_hidden_layers": 2}
_SMOL_LM = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}

Model = tuple[nn.Module, dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Setting:
    """Where and how the models run."""

    device: str = "cpu"
    small: bool = False
    dtype: str = "float32"
    freeze: bool = False

    @property
    def place(self) -> str:
        """Where torch keeps the model."""
        return self.device if self.device.startswith("cuda") else "cpu"

    def compiled(self, function: Any) -> Any:
        torch.compiler.reset()  # Past its limit of graphs, Dynamo would run eagerly.
        options = {"device": self.device, "strict": True, "freeze": self.freeze}
        return torch.compile(function, backend="hal", options=options)


def _convolutional(name: str, small_form: Callable[[], nn.Module], small: bool) -> Model:
    """Transformers has the same networks in any size, which torchvision does not."""
    if small:
        model, inputs = small_form(), {"pixel_values": torch.randn(2, 3, 32, 32)}
    else:
        import torchvision

        model, inputs = torchvision.models.get_model(name), {"x": torch.randn(2, 3, 224, 224)}
    # Fresh statistics and gains would hide most of the network, or amplify all rounding.
    for weight_name, weight in model.named_parameters():
        if "layer_scale" in weight_name or weight.ndim == 1:
            nn.init.uniform_(weight, 0.2, 0.6)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(**inputs)
    return model, inputs


def _small_resnet() -> nn.Module:
    return hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2]))


def _small_efficientnet() -> nn.Module:
    config = hf.EfficientNetConfig(
        width_coefficient=0.25,
        depth_coefficient=1.0,
        hidden_dim=320,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[1, 2],
        expand_ratios=[1, 6],
    )
    return hf.EfficientNetModel(config)


def _small_convnext() -> nn.Module:
    return hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]))


def _vit(small: bool) -> Model:
    config = hf.ViTConfig(**_SMALL, image_size=32, patch_size=8) if small else hf.ViTConfig()
    return hf.ViTModel(config), {"pixel_values": torch.randn(2, 3, *[config.image_size] * 2)}


def _text(small: bool) -> dict[str, torch.Tensor]:
    length = 12 if small else 128
    present = torch.arange(length) < torch.tensor([[length], [length - 5]])
    return {"input_ids": torch.randint(100, (2, length)), "attention_mask": present.long()}


def _bert(small: bool) -> Model:
    config = hf.BertConfig(**_SMALL, vocab_size=100) if small else hf.BertConfig()
    return hf.BertModel(config), _text(small)


def _whisper(small: bool) -> Model:
    sizes = {"d_model": 32, "encoder_layers": 2, "encoder_ffn_dim": 64, "max_source_positions": 12}
    heads = {"encoder_attention_heads": 4}
    config = hf.WhisperConfig(**sizes, **heads) if small else hf.WhisperConfig()
    features = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
    return hf.models.whisper.modeling_whisper.WhisperEncoder(config), {"input_features": features}


def _gpt2(small: bool) -> Model:
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 100} if small else {}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)
    return hf.GPT2LMHeadModel(config), _text(small)


def _llama(small: bool) -> Model:
    sizes = _SMALL | {"num_key_value_heads": 2, "vocab_size": 100} if small else _SMOL_LM
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, eos_token_id=None)), _text(small)


MODELS: dict[str, Callable[[bool], Model]] = {
    "resnet50": functools.partial(_convolutional, "resnet50", _small_resnet),
    "efficientnet_b0": functools.partial(_convolutional, "efficientnet_b0", _small_efficientnet),
    "convnext_tiny": functools.partial(_convolutional, "convnext_tiny", _small_convnext),
    "vit": _vit,
    "bert": _bert,
    "whisper": _whisper,
    "gpt2": _gpt2,
    "llama": _llama,
}


def _built(name: str, setting: Setting) -> Model:
    torch.manual_seed(0)
    model, inputs = MODELS[name](setting.small)
    return model.eval().to(setting.place), {k: x.to(setting.place) for k, x in inputs.items()}


def _autocast(setting: Setting) -> Any:
    is_half = setting.dtype != "float32"
    dtype = getattr(torch, setting.dtype) if is_half else None
    return torch.autocast(torch.device(setting.place).type, dtype, enabled=is_half)


def check_inference(name: str, setting: Setting) -> str:
    model, inputs = _built(name, setting)
    compiled = setting.compiled(model)
    with torch.no_grad(), _autocast(setting):
        # The third call is the first that replays a captured graph.
        results = [run(**inputs) for run in (model, compiled, compiled, compiled)]
        steps = explain(compiled, **inputs).steps
    assert {x.device for x in steps if x.entry != "torch"} == {str(hal.device(setting.device))}
    expected, *ours = (x if isinstance(x, torch.Tensor) else x[0] for x in results)
    error = max(((x - expected).abs().max() / expected.abs().max()).item() for x in ours)
    assert error <= TOLERANCES[setting.dtype], f"the error is {error:.1e}"
    return f"error {error:.1e}, {len(steps)} steps"


def generated_alike(model: Any, prompt: torch.Tensor, setting: Setting) -> str:
    """Generate greedily, first eagerly and then compiled."""
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    generate = functools.partial(
        model.generate, prompt, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS
    )
    expected = generate()
    model.forward = setting.compiled(model.forward)
    assert generate().tolist() == expected.tolist(), "the tokens differ"
    count = graphs["unique_graphs"] - before
    # For the prompt, the first length of the cache, and any other.
    assert 0 < count <= 3, f"{count} graphs were compiled"
    return f"{TOKENS} tokens, {count} graphs"


def check_generation(name: str, setting: Setting) -> str:
    model, inputs = _built(name, setting)
    for weight in model.parameters():  # Or else the same token would come again and again.
        if weight.ndim == 2:
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return generated_alike(model, inputs["input_ids"][:1, :7], setting)


def _trained_cnn() -> tuple[nn.Module, torch.Tensor]:
    def block(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 10)
    return nn.Sequential(*block(3), nn.MaxPool2d(2), *block(8), *head), torch.randn(16, 3, 12, 12)


def _trained_transformer() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.TransformerEncoderLayer(32, 4, 64, 0, "gelu", batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(50, 32), *layers, nn.Flatten(), nn.Linear(8 * 32, 10))
    return model, torch.randint(50, (16, 8))


TRAINED = {"cnn": _trained_cnn, "transformer": _trained_transformer}


def check_training(name: str, setting: Setting) -> str:
    torch.manual_seed(0)
    model, x = (part.to(setting.place) for part in TRAINED[name]())
    labels, twin = torch.randint(10, (len(x),)).to(setting.place), copy.deepcopy(model)

    def losses(trained: Any, wrap: Callable[[Any], Any]) -> tuple[torch.Tensor, Any]:
        torch.manual_seed(1)
        loss_of = wrap(lambda x, labels: nn.functional.cross_entropy(trained(x), labels))
        optimizer, found = torch.optim.SGD(trained.parameters(), 0.03, momentum=0.9), []
        for step in range(STEPS):
            optimizer.zero_grad()
            with _autocast(setting):
                found.append(loss_of(x, labels))
            found[-1].backward()
            optimizer.step()
            # Early, since once rounding has tipped one ReLU or maximum the weights drift apart.
            if step == 1:
                state = copy.deepcopy(trained.state_dict())
        return torch.stack(found).detach(), state

    expected, their_state = losses(model, lambda function: function)
    ours, our_state = losses(twin, setting.compiled)
    error, allowed = (ours - expected).abs().max().item(), max(1e-3, TOLERANCES[setting.dtype])
    assert expected[-1] < 0.95 * expected[0], "nothing was learnt"
    assert error <= allowed, f"the losses differ by {error:.1e}"
    limit = TOLERANCES[setting.dtype]
    torch.testing.assert_close(our_state, their_state, rtol=limit, atol=limit)
    return f"losses within {error:.1e}"


CHECKS: dict[str, Callable[[Setting], str]] = {
    **{name: functools.partial(check_inference, name) for name in MODELS},
    **{f"generate-{n}": functools.partial(check_generation, n) for n in ("gpt2", "llama")},
    **{f"train-{name}": functools.partial(check_training, name) for name in TRAINED},
}


def _run(name: str, setting: Setting) -> bool:
    torch.backends.cudnn.allow_tf32 = False
    started, passed = time.monotonic(), True
    try:
        outcome = CHECKS[name](setting)
    except Exception:
        outcome, passed = f"FAILED\n{traceback.format_exc(limit=-8)}", False
    print(f"{name:<18} {time.monotonic() - started:4.0f} s  {outcome}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help=f"patterns for {', '.join(CHECKS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--small", action="store_true", help="narrow and shallow forms")
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--dtype", default="float32", choices=TOLERANCES, help="for autocast")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="1 is in this process")
    args = parser.parse_args()
    names = [name for name in CHECKS if any(fnmatch.fnmatch(name, p) for p in args.names)]
    if not names:
        parser.error(f"no check matches {args.names}; there are {', '.join(CHECKS)}")
    run = functools.partial(_run, setting=Setting(args.device, args.small, args.dtype, args.freeze))
    if args.jobs == 1:
        return int(not all(list(map(run, names))))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(args.jobs, len(names)), spawn) as pool:
        return int(not all(list(pool.map(run, names))))


if __name__ == "__main__":
    sys.exit(main())

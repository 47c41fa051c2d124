"""A small model of each family, as PyTorch exports it, beside ONNX Runtime.

The dynamo exporter takes seconds a model, so it gets only some. benchmarks/check_models.py has all.
"""

import functools
import importlib
import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from hal_core.cli.benchmarking.model_check import onnxruntime_session
from hal_core.contract.reference import relative_error
from hal_core.integrations.onnx import prepare

pytestmark = pytest.mark.long

CHECKOUT = Path(__file__).resolve().parents[2]

_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_ENCODER = {**_SMALL, "num_hidden_layers": 2}
_STAGES = {"encoder_layers": 2, "encoder_ffn_dim": 64, "encoder_attention_heads": 2, "d_model": 32}
_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]}
_IMAGE = {"name": "pixel_values", "shape": (3, 32, 32)}

# The builder, as in benchmarks/zoo.py; the normal input, or None for tokens; and the configuration.
FAMILIES = {
    "residual": ("transformers.ResNetForImageClassification", _IMAGE, _RESNET),
    "squeeze_excite": ("small_cnns.SqueezeExcite", _IMAGE, {}),
    "dense": ("small_cnns.Dense", _IMAGE, {}),
    "inception": ("small_cnns.Inception", _IMAGE, {}),
    "convnext": (
        "transformers.ConvNextForImageClassification",
        _IMAGE,
        {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
    "unet": ("architectures.UNet", _IMAGE, {"widths": (8, 16)}),
    "yolo": ("architectures.Yolo", _IMAGE, {"widths": (16, 32), "classes": 3}),
    "vit": (
        "transformers.ViTForImageClassification",
        _IMAGE,
        {**_ENCODER, "image_size": 32, "patch_size": 8},
    ),
    "detr": (
        "transformers.DetrForObjectDetection",
        _IMAGE,
        {
            **_STAGES,
            "encoder_layers": 1,
            "decoder_layers": 1,
            "num_queries": 5,
            "decoder_ffn_dim": 64,
            "decoder_attention_heads": 2,
            "backbone_config": {"model_type": "resnet", "out_features": ["stage2"], **_RESNET},
        },
    ),
    "whisper": (
        "transformers.WhisperModel.encoder",
        {"name": "input_features", "shape": (8, 40)},
        {**_STAGES, "num_mel_bins": 8, "max_source_positions": 20, "decoder_layers": 0},
    ),
    "bert": ("transformers.BertModel", None, _ENCODER),
    "gpt2": ("transformers.GPT2LMHeadModel", None, {**_ENCODER, "vocab_size": 100}),
    "llama": (
        "transformers.LlamaForCausalLM",
        None,
        {**_ENCODER, "vocab_size": 100, "num_attention_heads": 4, "num_key_value_heads": 2},
    ),
}


@pytest.fixture(scope="module")
def tools(needs):
    """The benchmarks' modules, which make and check the full-sized models."""
    for package in ("torch", "transformers", "onnxscript", "onnxruntime"):
        needs(package)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / "benchmarks")
        patch.syspath_prepend(Path(__file__).parent)
        names = "architectures", "check_models", "export", "zoo"
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})


@pytest.fixture(scope="module")
def exported(tools, tmp_path_factory):
    """Return a family's file, with feeds of other sizes than the exporter saw."""
    folder, zoo = tmp_path_factory.mktemp("families"), tools.zoo

    @functools.cache
    def export(family, exporter, attention=None):
        builder, normal, config = FAMILIES[family]

        def feeds(batch):
            if normal:
                return zoo.normal(batch, **normal)
            return zoo.tokens(batch, 11 + 3 * batch, words=100)

        if builder.startswith("transformers"):
            # With the usual tiny weights, attention would be an even mean whatever its scores.
            config = {**config, "initializer_range": 0.2, "init_std": 0.2}
            config["attn_implementation"] = attention
        path = folder / f"small_{family}.{exporter}.{attention}.onnx"
        module = tools.architectures.build(zoo.Model(builder, feeds, config))
        tools.export.export(module, feeds(2), exporter, path)
        np.savez(folder / f"small_{family}.npz", **feeds(3))
        return path, feeds(3)

    return export


def assert_matches(prepared, path, feeds):
    expected = onnxruntime_session(path, threads=1).run(None, feeds)
    for ours, theirs in zip(prepared.run(feeds), expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    ("family", "exporter"),
    [
        *((family, "torchscript") for family in FAMILIES),
        *((family, "dynamo") for family in ("squeeze_excite", "convnext", "unet")),
    ],
)
def test_a_family_matches_onnx_runtime(exported, device, family, exporter):
    path, feeds = exported(family, exporter)
    assert_matches(prepare(path, device), path, feeds)


@pytest.mark.parametrize(
    ("family", "exporter", "attention"),
    [
        *itertools.product(["bert", "gpt2"], ["torchscript", "dynamo"], ["sdpa", "eager"]),
        *itertools.product(["llama"], ["torchscript"], ["sdpa", "eager"]),
    ],
)
def test_a_transformer_layer_is_at_most_nine_steps(
    tools, exported, device, family, exporter, attention
):
    path, feeds = exported(family, exporter, attention)
    prepared = prepare(path, device)
    assert_matches(prepared, path, feeds)
    explanation = prepared.explain(feeds)
    steps = tools.check_models.steps_between_attentions(explanation)
    assert len(steps) == 1 and steps[0] <= 9, str(explanation)


@pytest.mark.parametrize("backend", ["opencl", "mlu", "acme"])
def test_a_cnn_and_a_transformer_run_wholly_on_another_backend(request, exported, backend):
    files = [exported(family, "torchscript")[0] for family in ("residual", "bert")]
    command = [sys.executable, CHECKOUT / "benchmarks/check_models.py", *files, "--device", backend]
    settings = os.environ | request.getfixturevalue(f"{backend}_settings")
    done = subprocess.run(command, capture_output=True, text=True, env=settings)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 of 2 files match" in done.stdout and "on the host" not in done.stdout

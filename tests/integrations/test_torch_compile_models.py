"""Small forms of the models and a share of the OpInfo samples that benchmarks/ checks in full."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.long
CHECKOUT = Path(__file__).resolve().parents[2]
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def imported(folder, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / folder)
        return importlib.import_module(name)


@pytest.fixture
def models(needs, monkeypatch):
    needs("transformers")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return imported("benchmarks", "check_torch_models")


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    "name",
    [
        *("resnet50", "efficientnet_b0", "convnext_tiny", "vit", "bert", "whisper", "gpt2"),
        *("llama", "generate-llama", "train-cnn", "train-transformer"),
    ],
)
def test_a_model_matches_eager(models, name, device):
    models.CHECKS[name](models.Setting(device, small=True, freeze=name != "bert"))


@pytest.mark.parametrize("name", ["resnet50", "vit", "train-cnn", "train-transformer"])
def test_on_opencl(needs_opencl, models, name):
    models.CHECKS[name](models.Setting("opencl", small=True))


@pytest.mark.parametrize("device", ["mlu", "acme"])
def test_on_the_mlus_stand_in_and_a_generated_backend(request, models, device):
    settings = request.getfixturevalue(f"{device}_settings")
    command = [sys.executable, CHECKOUT / "benchmarks/check_torch_models.py", "resnet50", "vit"]
    command += ["--small", "--jobs", "1", "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_the_example_generates_eagers_tokens_from_three_graphs(request, needs, capsys, device):
    needs("transformers")
    if device == "opencl":
        request.getfixturevalue("needs_opencl")
    example, name, prompt = imported("examples", "generate"), "distilbert/distilgpt2", "Once upon a"
    try:
        tokenizer = example.AutoTokenizer.from_pretrained(name)
        model = example.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot load {name}: {error}")
    (tokens,) = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32)
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    assert example.main([prompt, "--device", device]) == 0
    heading, _, text = capsys.readouterr().out.partition("\n")
    assert f"{device}:0: 32 tokens" in heading and text == tokenizer.decode(tokens) + "\n"
    assert 0 < counts["unique_graphs"] - before <= 3


def test_pytorchs_own_samples_pass(needs):
    needs("expecttest")
    names = """
        add addmm as_strided cat clamp constant_pad_nd cumsum diagonal div.trunc_rounding flip fmod
        gather index_add index_put lt max.reduction_with_dim native_layer_norm repeat sign
        scatter_reduce.mean slice_scatter unfold var_mean where nn.functional.adaptive_avg_pool2d
        nn.functional.avg_pool2d nn.functional.conv_transpose2d nn.functional.group_norm
        nn.functional.max_pool2d nn.functional.scaled_dot_product_attention
    """
    counts = imported("benchmarks", "check_torch_operators").run(names.split(), ["float32"], most=2)
    assert not counts.failures
    assert counts.passed >= 50

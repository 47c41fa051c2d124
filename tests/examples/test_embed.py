"""examples/embed.py beside PyTorch.

The weights come from Hugging Face. Without a network, set HAL_TEST_MINILM to the model's folder.
"""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.long

pytest.importorskip("tokenizers")

CHECKOUT = Path(__file__).resolve().parents[2]
SENTENCES = ["A cat sleeps.", "Stocks fell sharply on the news today.", "The kitten is napping."]


@pytest.fixture(scope="module")
def embed():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / "examples")
        return importlib.import_module("embed")


@pytest.fixture(scope="module")
def model(embed):
    return os.environ.get("HAL_TEST_MINILM") or embed.DEFAULT_MODEL


@pytest.fixture(scope="module")
def expected(embed, model):
    """The same weights in PyTorch's own encoder layer."""
    torch = pytest.importorskip("torch")
    try:
        weights, config, tokenizer = embed.load(model)
    except embed.ModelError as error:
        pytest.skip(f"{error}. Set HAL_TEST_MINILM.")
    state = {name: torch.tensor(values).float() for name, values in weights.items()}
    ids, present = map(torch.tensor, embed.tokenize(tokenizer, SENTENCES, 512))
    words, places, segments = (
        state[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")
    )
    size, eps = config["hidden_size"], config["layer_norm_eps"]
    norm = [state[f"embeddings.LayerNorm.{part}"] for part in ("weight", "bias")]
    x = torch.layer_norm(words[ids] + places[: ids.shape[1]] + segments[0], (size,), *norm, eps)
    layer = torch.nn.TransformerEncoderLayer(
        size, config["num_attention_heads"], config["intermediate_size"], 0, "gelu", eps, True
    )
    sources = {
        "self_attn.in_proj_": [f"attention.self.{part}" for part in ("query", "key", "value")],
        "self_attn.out_proj.": ["attention.output.dense"],
        "norm1.": ["attention.output.LayerNorm"],
        "linear1.": ["intermediate.dense"],
        "linear2.": ["output.dense"],
        "norm2.": ["output.LayerNorm"],
    }
    for number in range(config["num_hidden_layers"]):
        layer.load_state_dict(
            {
                ours + part: torch.cat(
                    [state[f"encoder.layer.{number}.{name}.{part}"] for name in names]
                )
                for ours, names in sources.items()
                for part in ("weight", "bias")
            }
        )
        x = layer(x, src_key_padding_mask=~present).detach()
    return torch.nn.functional.normalize((x * present[..., None]).sum(1)).numpy()


def matches(device, model, expected, folder, **settings):
    """The program allows no host fallback, so all of it runs on the device."""
    command = [sys.executable, "-X", "importtime", CHECKOUT / "examples/embed.py", *SENTENCES]
    command += ["--model", model, "--device", device, "--save", folder / "vectors.npy"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert done.returncode == 0, done.stderr[-2000:]
    assert " torch\n" not in done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()[1:]] == ["'A", "'The", "'Stocks"]
    np.testing.assert_allclose(np.load(folder / "vectors.npy"), expected, 0, 1e-4 * expected.max())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "opencl"])
def test_the_vectors_are_pytorchs(request, device, model, expected, tmp_path):
    if device == "opencl":
        request.getfixturevalue("needs_opencl")
    matches(device, model, expected, tmp_path)


@pytest.mark.parametrize("device", ["mlu", "acme"])
def test_on_the_mlus_stand_in_and_a_generated_backend(request, device, model, expected, tmp_path):
    matches(device, model, expected, tmp_path, **request.getfixturevalue(f"{device}_settings"))


def test_a_folder_without_a_model_gets_one_line(embed, tmp_path, capsys):
    assert embed.main(["Hello", "--model", str(tmp_path), "--device", "cpu"]) == 2
    assert capsys.readouterr().err.startswith(f"embed: cannot load {tmp_path}: ")

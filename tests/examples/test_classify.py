"""examples/classify.py on pretrained weights, which come from Hugging Face.

Without a network, set HAL_TEST_RESNET to a safetensors file and HAL_TEST_LABELS to a file of names.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract.reference import relative_error

Image = pytest.importorskip("PIL.Image")
safetensors = pytest.importorskip("safetensors.numpy")
photos = pytest.importorskip("skimage.data")

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
CATS = range(281, 286)  # ImageNet's domestic cats
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "opencl"]


@pytest.fixture(scope="module")
def classify():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module("classify")


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "opencl" and hal.device_info("opencl").validity is not hal.Validity.VALID:
        pytest.skip("there is no OpenCL device, or hal-opencl is not installed")
    return hal.device(request.param)


@pytest.fixture(scope="module")
def model(classify):
    if local := os.environ.get("HAL_TEST_RESNET"):
        return local
    try:
        classify.download("timm/resnet18.a1_in1k", "model.safetensors")
    except classify.InputError as error:
        pytest.skip(f"{error} Or set HAL_TEST_RESNET.")
    return "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def cat(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "cat.png"
    Image.fromarray(photos.chelsea()).save(path)
    return str(path)


def torch_logits(weights, image):
    """A ResNet as it was trained: channels first, with batch norm a layer of its own."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    state = {name: torch.tensor(values.astype(np.float32)) for name, values in weights.items()}

    def layer(x, conv, norm, stride=1):
        w = state[f"{conv}.weight"]
        parts = [
            state[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        ]
        return functional.batch_norm(functional.conv2d(x, w, None, stride, w.shape[2] // 2), *parts)

    x = layer(torch.tensor(image).permute(2, 0, 1)[None], "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for block in sorted({name[:8] for name in state if name.startswith("layer")}):
        stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
        if f"{block}.conv3.weight" in state:
            y = layer(x, f"{block}.conv1", f"{block}.bn1").relu()
            y = layer(y, f"{block}.conv2", f"{block}.bn2", stride).relu()
            y = layer(y, f"{block}.conv3", f"{block}.bn3")
        else:
            y = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            y = layer(y, f"{block}.conv2", f"{block}.bn2")
        if f"{block}.downsample.0.weight" in state:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])[0].numpy()


def tiny_bottleneck_weights():
    rng, weights = np.random.default_rng(0), {}

    def add(conv, norm, *shape):
        weights[f"{conv}.weight"] = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = rng.uniform(0.5, 1.5, shape[0]) - (part == "running_mean")

    add("conv1", "bn1", 16, 3, 7, 7)
    for block in ("layer1.0", "layer2.0", "layer3.0", "layer4.0", "layer4.1"):
        for number, shape in enumerate([(8, 16, 1, 1), (8, 8, 3, 3), (16, 8, 1, 1)], 1):
            add(f"{block}.conv{number}", f"{block}.bn{number}", *shape)
        if block.endswith("0"):
            add(f"{block}.downsample.0", f"{block}.downsample.1", 16, 16, 1, 1)
    return {**weights, "fc.weight": rng.standard_normal((3, 16)) / 40, "fc.bias": np.zeros(3)}


@pytest.fixture
def tiny(tmp_path):
    safetensors.save_file(tiny_bottleneck_weights(), tmp_path / "model.safetensors")
    return str(tmp_path / "model.safetensors")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_the_cats_logits_match_pytorchs(classify, device, model, cat, dtype, tolerance):
    image, weights = classify.read_photo(cat), classify.read_weights(model)
    logits, probabilities = classify.classify(image, weights, device, dtype)
    assert probabilities.argmax() in CATS
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    assert relative_error(logits, torch_logits(weights, image)) <= tolerance


def test_bottleneck_blocks_match_pytorchs(classify, device, cat):
    image, weights = classify.read_photo(cat), tiny_bottleneck_weights()
    logits, _ = classify.classify(image, weights, device, "float32")
    assert relative_error(logits, torch_logits(weights, image)) <= 1e-4


def test_the_program_names_the_cat_without_loading_torch(device, model, cat):
    words = [cat, "--model", model, "--device", str(device)]
    if labels := os.environ.get("HAL_TEST_LABELS"):
        words += ["--labels", labels]
    command = [sys.executable, "-X", "importtime", EXAMPLES / "classify.py", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    heading, *classes = done.stdout.splitlines()
    assert f"on {device} " in heading
    assert len(classes) == 5
    assert " cat" in classes[0]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hal_core" in imported
    assert "torch" not in imported


def test_without_a_device_the_program_takes_the_best(tiny, cat):
    command = [sys.executable, EXAMPLES / "classify.py", cat, "--model", Path(tiny).parent]
    environment = {**os.environ, "HAL_SIM_DEVICES": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    heading, *classes = done.stdout.splitlines()
    assert "on sim:0" in heading
    assert sorted(line[8:] for line in classes) == ["class 0", "class 1", "class 2"]


def test_a_photo_reads_the_same_when_turned_by_exif_or_in_another_mode(classify, tmp_path):
    grey = Image.fromarray(photos.chelsea()).convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn it a quarter clockwise"
    grey.convert("RGB").save(tmp_path / "plain.png")
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    expected = classify.read_photo(tmp_path / "plain.png")
    assert expected.shape == (224, 224, 3)
    for name in ("turned.png", "alpha.png", "deep.png"):
        np.testing.assert_array_equal(classify.read_photo(tmp_path / name), expected, name)


@pytest.mark.parametrize(
    "content",
    [
        "a\r\nb c\r\n\r\nd\r\n".encode("utf-8-sig"),
        "a\nb c\nd".encode("utf-16"),
        b'["a", "b c", "d"]',
        json.dumps({"id2label": {"2": "d", "0": "a", "1": "b c"}}).encode(),
    ],
)
def test_labels_come_from_lines_or_json(classify, tmp_path, content):
    (tmp_path / "labels").write_bytes(content)
    assert classify.read_labels(tmp_path / "labels", 3) == ["a", "b c", "d"]


@pytest.fixture
def offline(monkeypatch):
    def refuse(repository, name):
        raise ConnectionError

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", refuse)


def test_without_the_hub_classes_are_numbered(classify, offline, capsys):
    assert classify.read_labels(None, 1000)[281] == "class 281"
    assert "--labels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.jpg"], "absent.jpg: No such file"),
        (["text"], "cannot read the photo text"),
        (["cut.png"], "cannot read the photo cut.png"),
        (["cat.png", "--model", "text"], "cannot read text as a safetensors file"),
        (["cat.png", "--model", "absent.safetensors"], "absent.safetensors"),
        (["cat.png", "--model", "some/repository"], "some/repository is no local file"),
        (["cat.png", "--model", "short"], "no tensor called layer3.0.bn2.bias"),
        (["cat.png", "--model", "long"], "layers that a plain ResNet lacks, such as layer1.0.se"),
        (["cat.png", "--labels", "text"], "names 1 classes, but the model has 3"),
        (["cat.png", "--device", "cpuu"], "Did you mean 'cpu'?"),
    ],
)
def test_bad_input_gets_one_clear_line(
    classify, cat, tiny, offline, tmp_path, monkeypatch, capsys, words, cause
):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("neither a photo nor weights")
    Path("cat.png").write_bytes(Path(cat).read_bytes())
    Path("cut.png").write_bytes(Path(cat).read_bytes()[:5000])
    weights = tiny_bottleneck_weights()
    safetensors.save_file({**weights, "layer1.0.se": np.ones(1)}, "long")
    del weights["layer3.0.bn2.bias"]
    safetensors.save_file(weights, "short")
    assert classify.main(["--model", tiny, "--device", "cpu", *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err

"""Classify a photo with a pretrained ResNet, on the best device that this machine has.

python examples/classify.py cat.jpg
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
from numpy.typing import NDArray
from resnet import ModelError, ResNet

import hal_core as hal

try:
    from PIL import Image, ImageOps
    from safetensors import SafetensorError
    from safetensors.numpy import load_file
except ImportError as missing:
    sys.exit(f"classify: {missing}. In the project's checkout, run: pip install '.[examples]'")

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
# timm's repositories do not name ImageNet's classes; this one's configuration does.
IMAGENET_LABELS, IMAGENET_CLASSES = "microsoft/resnet-50", 1000
SIZE, CROP = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class InputError(Exception):
    """A file that the user named cannot be used."""


def classify(
    image: NDArray[np.float32], weights: dict[str, NDArray[Any]], device: hal.Device, dtype: str
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the logit and the probability of each class."""
    with device.stream(priority="max"):
        network = ResNet(weights, device, dtype)
        logits = hal.copy(network(device.tensor(image[None], dtype)), "float32")
        return logits.numpy()[0], hal.softmax(logits).numpy()[0]


def read_photo(path: str) -> NDArray[np.float32]:
    """Return the photo's central square, (224, 224, 3), scaled as the networks were trained."""
    try:
        with Image.open(path) as file:
            photo = ImageOps.exif_transpose(file)
            if photo.mode.startswith("I"):  # convert() would clip 16-bit grey, not scale it
                photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
            photo = photo.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the photo {path}: {reason}. Give a JPEG or PNG.") from None
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
    side = min(photo.size) * CROP
    left, top = (photo.width - side) / 2, (photo.height - side) / 2
    photo = photo.resize(
        (SIZE, SIZE), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    return ((np.asarray(photo) / 255 - MEAN) / DEVIATION).astype(np.float32)


def read_weights(model: str) -> dict[str, NDArray[Any]]:
    """Load a safetensors file, a folder that holds one, or a Hugging Face repository."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        path /= "model.safetensors"
    elif not path.exists() and path.suffix != ".safetensors":
        path = download(model, "model.safetensors")
    try:
        return load_file(path)
    except (OSError, SafetensorError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from None


def read_labels(file: str | None, classes: int) -> list[str]:
    """Name the classes from a file, else from the hub, else by their numbers."""
    if file is not None:
        return parse_labels(Path(file), classes)
    try:
        if classes == IMAGENET_CLASSES:
            return parse_labels(download(IMAGENET_LABELS, "config.json"), classes)
    except InputError:
        print("classify: cannot fetch the classes' names; pass --labels FILE.", file=sys.stderr)
    return [f"class {index}" for index in range(classes)]


def parse_labels(path: Path, classes: int) -> list[str]:
    """Read a name from each line, a JSON list, or a JSON object of names by number."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data)).strip()
        names = text.splitlines()
        if text.startswith(("{", "[")):
            found = json.loads(text)
            found = found.get("id2label", found) if isinstance(found, dict) else found
            names = found if isinstance(found, list) else [found[k] for k in sorted(found, key=int)]
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the labels in {path}: {error}") from None
    names = [str(name).strip() for name in names if str(name).strip()]
    if len(names) != classes:
        raise InputError(f"{path} names {len(names)} classes, but the model has {classes}.")
    return names


def download(repository: str, name: str) -> Path:
    """Return the local copy of a file on the Hugging Face hub."""
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the client's errors have no common base
        raise InputError(
            f"{repository} is no local file, and Hugging Face did not give its {name}"
            f" ({type(error).__name__}). Try --model {DEFAULT_MODEL}, or a safetensors file."
        ) from None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Print a photo's five likeliest classes.")
    parser.add_argument("photo")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a ResNet on Hugging Face, or a safetensors file (default: %(default)s)",
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the best that is free)")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "float16", "bfloat16", "float64"]
    )
    parser.add_argument(
        "--labels", metavar="FILE", help="the classes' names, in JSON or one a line"
    )
    args = parser.parse_args(argv)
    try:
        image = read_photo(args.photo)
        device = hal.best_device() if args.device is None else hal.device(args.device)
        _, probabilities = classify(image, read_weights(args.model), device, args.dtype)
        labels = read_labels(args.labels, len(probabilities))
    except ModelError as error:
        print(
            f"classify: {args.model} is not a timm or torchvision ResNet: {error}.", file=sys.stderr
        )
        return 2
    except (InputError, hal.HalError) as error:
        print(f"classify: {error}", file=sys.stderr)
        return 2
    print(f"{args.model} on {device} ({device.info.name}), {args.dtype}")
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Rank sentences by how close they are in meaning to the first, with no torch.

python examples/embed.py "A cat sleeps." "The kitten is napping." "Stocks fell today."
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from bert import Bert

import hal_core as hal

try:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer
except ImportError as missing:
    sys.exit(f"embed: {missing}. In the project's checkout, run: pip install '.[examples]'")

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class ModelError(Exception):
    """The model cannot be used."""


def load(model: str) -> tuple[dict[str, Any], dict[str, Any], Tokenizer]:
    """Return the weights, configuration and tokenizer of a folder or a Hugging Face repository."""
    folder = Path(model).expanduser()
    try:
        weights, config, tokenizer = (
            folder / name if folder.is_dir() else Path(hf_hub_download(model, name))
            for name in ("model.safetensors", "config.json", "tokenizer.json")
        )
        return (
            load_file(weights),
            json.loads(config.read_bytes()),
            Tokenizer.from_file(str(tokenizer)),
        )
    except Exception as error:  # These libraries' errors have no common base.
        reason = str(error).partition("\n")[0]
        raise ModelError(f"cannot load {model}: {reason}") from None


def tokenize(tokenizer: Tokenizer, sentences: list[str], most: int) -> tuple[Any, Any]:
    """Return padded token ids, and which of them are the sentences' own."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(most)
    rows = [tokenizer.encode(sentence).ids for sentence in sentences]
    lengths = np.array([len(row) for row in rows])
    ids = np.array([np.pad(row, (0, lengths.max() - len(row))) for row in rows], "int64")
    return ids, np.arange(lengths.max()) < lengths[:, None]


def embed(sentences: list[str], model: str, device: hal.Device, dtype: str) -> hal.Tensor:
    """Return a vector of length 1 for each sentence."""
    weights, config, tokenizer = load(model)
    try:
        network = Bert(weights, config, device, dtype)
    except KeyError as error:
        raise ModelError(f"{model} is no BERT encoder: it lacks {error}.") from None
    tokens = tokenize(tokenizer, sentences, len(network.positions))
    return network.embed(*map(device.tensor, tokens))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Rank sentences by their likeness to the first.")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a BERT encoder on Hugging Face, or its folder (default: %(default)s)",
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the best that is free)")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--save", metavar="FILE", help="write the vectors to a NumPy file")
    args = parser.parse_args(argv)
    try:
        device = hal.best_device() if args.device is None else hal.device(args.device)
        vectors = embed(args.sentences, args.model, device, args.dtype)
        likeness = (vectors @ vectors[0]).numpy()
        if args.save:
            np.save(args.save, vectors.numpy())
    except (ModelError, OSError, hal.HalError) as error:
        print(f"embed: {error}", file=sys.stderr)
        return 2
    print(f"{args.model} on {device} ({device.info.name}), {args.dtype}")
    for index in np.argsort(-likeness, kind="stable"):
        print(f"{likeness[index]:6.3f}  {args.sentences[index]!r}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Continue a text with a Hugging Face language model, on any device.

    python examples/generate.py "The best way to learn is" --device opencl

It needs PyTorch and transformers.
"""

from __future__ import annotations

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hal_core as hal


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Continue a text with its likeliest tokens.")
    parser.add_argument("prompt")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a model on Hugging Face, or its folder (default: %(default)s)",
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the best that is free)")
    parser.add_argument("--tokens", type=int, default=32, help="how many (default: %(default)s)")
    args = parser.parse_args(argv)
    if not args.prompt or args.tokens < 1:
        parser.error("the prompt must not be empty, and --tokens must be at least 1")
    try:
        device = hal.best_device() if args.device is None else hal.device(args.device)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        # The model stays on the CPU as far as PyTorch knows.
        options = {"device": str(device), "freeze": True}
        model.forward = torch.compile(model.forward, backend="hal", options=options)
        prompt = tokenizer(args.prompt, return_tensors="pt")
        started = time.monotonic()
        (tokens,) = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)
    except (OSError, ValueError, hal.HalError) as error:
        print(f"generate: {error}".partition("\n")[0], file=sys.stderr)
        return 2
    count, seconds = len(tokens) - prompt.input_ids.shape[1], time.monotonic() - started
    print(f"{args.model} on {device}: {count} tokens in {seconds:.1f} s, with compiling")
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    return 0


if __name__ == "__main__":
    sys.exit(main())

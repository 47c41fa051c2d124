"""SmolLM2-135M's time for a token under torch.compile(backend="hal"), beside eager PyTorch's."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import harness
import zoo
from harness import Bench, Contender, Row

import hal_core as hal

PROMPT = 16


def compare(bench: Bench, freeze: bool) -> Iterator[Row]:
    import architectures

    torch, count = bench.torch, 3 if bench.smoke else 64
    torch.compiler.reset()
    eager = architectures.build(zoo.MODELS["smollm2"], trained=not bench.args.random).model
    compiled = copy.deepcopy(eager)
    compiled.forward = torch.compile(compiled.forward, backend="hal", options={"freeze": freeze})
    prompt = torch.from_numpy(zoo.tokens(1, PROMPT)["input_ids"])
    settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    settings |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}

    def contender(model: Any) -> Contender:
        run = functools.partial(model.generate, prompt, **settings)
        return Contender(run, torch.stack(run().logits), count)

    ours, peer = contender(compiled), contender(eager)
    weights = torch.cat([weight.flatten() for weight in eager.parameters()])
    seconds, theirs, reading = bench.race(ours, peer, Contender(weights.sum, None))
    yield Row(
        name=f"SmolLM2-135M, each of {count} tokens" + ", frozen" * freeze,
        ours=seconds,
        peer=theirs,
        peer_name="torch eager",
        at_least=1.2,
        note=f"{1 / seconds:.1f} tokens a second beside {1 / theirs:.1f}",
        **harness.checked(bench.difference(ours.result, peer.result), "float32"),
    )
    yield Row(name="  the same", ours=seconds, peer=reading, peer_name="torch.sum of the weights")


def rows(bench: Bench) -> harness.Rows:
    if bench.on_gpu:
        raise hal.ArgumentError("This is for the CPU.")
    return {
        "smollm2": functools.partial(compare, bench, freeze=False),
        "smollm2-frozen": functools.partial(compare, bench, freeze=True),
    }


if __name__ == "__main__":
    parser = harness.make_parser(__doc__, device="cpu")
    parser.set_defaults(no_tune=True)
    parser.add_argument("--random", action="store_true", help="random weights; needs no network")
    sys.exit(harness.main(parser, rows))

"""Run PyTorch's own OpInfo samples through the table of ATen operators, and count them.

A sample counts for each operator of the table in its forward and backward graphs. It is left out
if it draws random numbers, or if its function needs an operator that is not in the table.
"""

from __future__ import annotations

import argparse
import collections
import fnmatch
import itertools
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from functorch.compile import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import hal_core as hal
from hal_core.integrations.torch.compiler import cutting, private
from hal_core.integrations.torch.compiler.aten import TABLE
from hal_core.integrations.torch.compiler.decompositions import decompositions, is_random
from hal_core.integrations.torch.compiler.running import CompiledGraph, Role

# Of each value, and of the largest.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
NAMES = set(map(str, TABLE))
UNDEFINED = ("*empty*", "resize*")  # Their contents are.


class LeftOutError(Exception):
    """The sample is not one for the table."""


class NotInTableError(LeftOutError):
    """Nor are the function's other samples."""


@dataclass
class Counts:
    """Samples, in all and by operator."""

    passed: int = 0
    left_out: int = 0
    failures: list[str] = field(default_factory=list)
    by_operator: collections.Counter[str] = field(default_factory=collections.Counter)


def _outcome(function: Any, tensors: list[torch.Tensor]) -> list[Any]:
    """Return the results, and the gradients of a random sum of them."""
    results = pytree.tree_leaves(function(*tensors))
    ends = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    starts = [x for x in tensors if x.requires_grad]
    if not (ends and starts):
        return results
    random = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, generator=random).to(y) for y in ends]
    gradients = torch.autograd.grad(ends, starts, weights, materialize_grads=True)
    return [*results, *gradients]


def _check(info: Any, sample: Any, place: torch.device, device: hal.Device) -> set[str]:
    leaves, nest = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    used: set[str] = set()
    graphs: list[Any] = []

    def function(*given: torch.Tensor) -> Any:
        rest = iter(given)
        filled = [next(rest) if isinstance(x, torch.Tensor) else x for x in leaves]
        x, args, kwargs = pytree.tree_unflatten(filled, nest)
        return info.op(x, *args, **kwargs)

    def compiler(module: torch.fx.GraphModule, inputs: Any) -> Any:
        cut = cutting.cut(module.graph, place)
        if cut.lacking - NAMES:
            raise NotInTableError
        if cut.lacking or any(is_random(node.target) for node in module.graph.nodes):
            raise LeftOutError
        graphs.append(module)
        # Torch takes the views that are outputs, so copy those, to have hal take them.
        (output,) = module.graph.find_nodes(op="output")
        for view in set(output.all_input_nodes) & cut.views:
            with module.graph.inserting_before(output):
                copy = module.graph.call_function(torch.ops.aten.clone.default, (view,))
            copy.meta["val"] = view.meta["val"].clone()
            output.replace_input_with(view, copy)
        used.update(str(node.target) for node in module.graph.nodes if node.target in TABLE)
        cut = cutting.cut(module.graph, place)
        return private.boxed(CompiledGraph(module.graph, cut, device, Role()))

    def fresh() -> list[torch.Tensor]:
        return [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]

    try:
        expected = _outcome(function, fresh())
    except Exception as error:
        raise LeftOutError from error
    try:
        compiled = aot_function(function, compiler, decompositions=decompositions())
        ours = _outcome(compiled, fresh())
    except LeftOutError:
        raise
    except Exception as error:
        if not graphs:  # Torch could not trace it.
            raise LeftOutError from error
        raise
    try:
        _compare(ours, expected)
    except AssertionError:  # The rounding may be torch's own.
        exact = _outcome(function, [x.double() if x.is_floating_point() else x for x in fresh()])
        _compare(ours, [y.to(like.dtype) for y, like in zip(exact, expected, strict=True)])
    return used


def _compare(ours: list[Any], expected: list[Any]) -> None:
    for own, theirs in zip(ours, expected, strict=True):
        tolerance = TOLERANCES.get(getattr(theirs, "dtype", None), 0)
        largest = theirs.nan_to_num(0, 0, 0).abs().max() if tolerance and theirs.numel() else 0
        atol = tolerance * max(float(largest), 1)
        torch.testing.assert_close(own, theirs, rtol=tolerance, atol=atol, equal_nan=True)


def run(
    patterns: Iterable[str], dtypes: Iterable[str], device: str = "cpu", most: int | None = None
) -> Counts:
    """Run the samples of the functions whose names match, or `most` of each, evenly spread."""
    place = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    counts = Counts()
    for info, dtype in itertools.product(op_db, [getattr(torch, name) for name in dtypes]):
        name = info.full_name
        if (
            not any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
            or any(fnmatch.fnmatch(name, pattern) for pattern in UNDEFINED)
            or dtype not in info.supported_dtypes(place.type)
        ):
            continue
        torch.manual_seed(0)
        with_gradients = dtype == torch.float32 and info.supports_autograd
        samples = list(info.sample_inputs(place.type, dtype, requires_grad=with_gradients))
        step = hal.ceil_div(len(samples), most) if most and samples else 1
        chosen = list(enumerate(samples))[::-1][::step]
        for done, (number, sample) in enumerate(chosen):
            try:
                with warnings.catch_warnings(action="ignore"):
                    used = _check(info, sample, place, hal.device(device))
            except NotInTableError:
                counts.left_out += len(chosen) - done
                break
            except LeftOutError:
                counts.left_out += 1
            except Exception as error:
                reason = " ".join(str(error).split())[:200]
                counts.failures.append(f"{name} {dtype} #{number}: {type(error).__name__} {reason}")
                print(counts.failures[-1], flush=True)
            else:
                counts.passed += bool(used)
                counts.by_operator.update(used)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns for OpInfo's names")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "bool"])
    parser.add_argument("--most", type=int, help="samples of each function and type")
    args = parser.parse_args()
    counts = run(args.names, args.dtypes, args.device, args.most)
    for name, count in sorted(counts.by_operator.items()):
        print(f"{count:6}  {name}")
    unseen = sorted(NAMES - set(counts.by_operator))
    print(f"In no sample: {', '.join(unseen)}")
    print(
        f"{counts.passed} samples passed, {len(counts.failures)} failed and {counts.left_out} were "
        f"left out. They reach {len(counts.by_operator)} of the table's {len(TABLE)} operators."
    )
    return int(bool(counts.failures))


if __name__ == "__main__":
    sys.exit(main())

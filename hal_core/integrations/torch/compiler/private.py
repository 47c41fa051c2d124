"""All that the backend needs of torch's private interfaces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._functorch import config, partitioners
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import HigherOrderOperator as HigherOrderOperator, OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._sympy.printers import PythonPrinter

_PRINTER = PythonPrinter()

disable: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
"""Keep Dynamo from tracing a function."""


def torch_decompositions(others: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """Return torch's decompositions into core ATen, and those of some other operators."""
    return {**core_aten_decompositions(), **get_decompositions(list(others))}


def default_partition(joint: torch.fx.GraphModule, inputs: Any, **settings: Any) -> Any:
    """Cut a joint graph. Checkpointing then saves a generator's state on every device alike."""
    with config.patch(graphsafe_rng_functionalization=False):  # type: ignore[attr-defined, unused-ignore]
        return partitioners.default_partition(joint, inputs, **settings)


def weight_positions() -> set[int]:
    """Return the inputs of the forward graph in hand that are a module's, and are only read."""
    metadata = TracingContext.get().fw_metadata
    if metadata is None:
        return set()
    written = {n for n, info in enumerate(metadata.input_info) if info.mutates_data}
    return set(metadata.static_input_indices) - written


def describe_redrawn(graph: torch.fx.Graph) -> None:
    """Give examples to the random operators that checkpointing repeats, which torch leaves out."""
    for node in graph.nodes:
        if str(node.target) == "run_with_rng_state" and "val" not in node.meta:
            call: Any = torch.fx.map_arg((node.args[1:], node.kwargs), lambda x: x.meta["val"])
            (operator, *args), kwargs = call
            mode: Any = detect_fake_mode()
            with mode:
                node.meta["val"] = operator(*args, **kwargs)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Have AOTAutograd pass one list, which the function may clear to free its inputs early."""

    def call(inputs: list[Any]) -> Any:
        return function(inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def named_arguments(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return every argument of a call in the schema's order, with the defaults filled in."""
    return {
        known.name: args[n] if n < len(args) else kwargs.get(known.name, known.default_value)
        for n, known in enumerate(operator._schema.arguments)
    }


def writes(operator: Any) -> bool:
    """Say whether an operator changes an argument."""
    return isinstance(operator, OpOverload) and operator._schema.is_mutable


def version(tensor: torch.Tensor) -> int:
    """Return the count of writes, which inference tensors do not keep."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The same for each of a model's weights, which is asked on every call."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version, tensors))


def saved_tensors_are_hooked() -> bool:
    """Say whether a user's hook will read what a forward graph saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_tangents(values: Iterable[Any]) -> bool:
    """Say whether any of these carries a forward-mode derivative."""
    forward: Any = torch.autograd.forward_ad
    return forward._current_level >= 0 and any(
        isinstance(x, torch.Tensor) and forward.unpack_dual(x).tangent is not None for x in values
    )


def is_plain_example(value: Any) -> TypeGuard[torch.Tensor]:
    """Say whether Dynamo's example is no subclass, and no wrapper such as `vmap` makes."""
    return type(value) is FakeTensor


def source_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> str:
    """Return a symbolic number as Python, in terms of its symbols, `math` and `torch`."""
    return str(_PRINTER.doprint(number.node.expr))


def symbols_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> set[str]:
    """Return the names in a symbolic number."""
    return set(map(str, number.node.expr.free_symbols))

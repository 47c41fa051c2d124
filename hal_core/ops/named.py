"""Any operation, by its name or by its function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hal_core.contract import ArgumentError, Operation
from hal_core.discovery.operations import find_operation
from hal_core.planning.dispatch import PLAN_ONLY, Operator
from hal_core.planning.plans import Plan


def operation(name: str) -> Callable[..., Any]:
    """Return an operation as a function. This is how one that a plugin defines is called.

    Args:
        name: "plugin:name", or the name of one of hal's own, such as "softmax".

    Returns:
        A function that takes the operation's own arguments, and `out` and `stream`. With several
        outputs it returns a tuple of tensors, and takes one as `out`.

    Raises:
        ArgumentError: There is no such operation.
        PluginError: The plugin cannot list its operations.

    Example:
        >>> hal.operation("softmax")(np.zeros(2), axis=0).numpy().tolist()
        [0.5, 0.5]
    """
    return function_of(find_operation(name))


@functools.cache
def function_of(defined: Operation) -> Callable[..., Any]:
    """Return the function that runs an operation."""
    operator = functools.cache(functools.partial(Operator, defined))

    def function(*args: Any, out: Any = None, stream: Any = None, **keywords: Any) -> Any:
        inputs, named = defined.bind(args, keywords)
        return operator(*named).run(inputs, tuple(named.values()), out, stream)

    function.__name__ = function.__qualname__ = defined.name
    function.__doc__ = (
        f"{defined.name}{defined.signature}\n\n{inspect.getdoc(defined.describe) or ''}"
    )
    return function


def plan(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """Say which entry a call would run, and why, without running it.

    With `hal.options(tune=True)` it tunes, as the call would.

    Args:
        operation: One of hal's operations, a function from `hal.operation`, or a layer.
        *args: The call's arguments.
        **kwargs: The call's keyword arguments.

    Returns:
        The plan: the entry, the reason and all candidates.

    Raises:
        ArgumentError: It is no operation, or the call's arguments are wrong.
        UnsupportedError: No entry of the device can do the call.

    Example:
        >>> hal.plan(hal.softmax, np.zeros((2, 3)), axis=1).entry.startswith("cpu:")
        True
    """
    module = getattr(operation, "__module__", None) or ""
    runs = module.startswith(__package__ or "") and callable(operation)
    if (
        not runs
        or isinstance(operation, type)
        or "out" not in inspect.signature(operation).parameters
    ):
        raise ArgumentError(f"plan: {operation!r} is not an operation of hal, or a `hal.Conv`.")
    found: Plan = operation(*args, **{**kwargs, "stream": PLAN_ONLY}).whole_plan()
    return found

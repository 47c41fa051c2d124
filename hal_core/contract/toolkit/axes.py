"""The fewest axes that walk strided operands together."""

from __future__ import annotations

from collections.abc import Sequence

from hal_core.contract.specs import TensorSpec


def merge_axes(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Sort the axes by the last operand's strides, and merge those that all operands allow.

    Args:
        specs: Operands of one shape. The last is usually the output.

    Returns:
        The same operands, with the widest stride first and at least one axis. An axis of size 1
        remains only where it is the only one.
    """
    last = specs[-1]
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in sorted(range(last.ndim), key=lambda axis: -abs(last.strides[axis])):
        size, inner = last.shape[axis], [spec.strides[axis] for spec in specs]
        if steps and size != 1 and steps[-1] == [stride * size for stride in inner]:
            sizes[-1], steps[-1] = sizes[-1] * size, inner
        elif size != 1:
            sizes.append(size)
            steps.append(inner)
    return [
        spec._viewed(tuple(sizes) or (1,), tuple([s[place] for s in steps]) or (1,))
        for place, spec in enumerate(specs)
    ]

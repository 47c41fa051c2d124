"""The values that depend on no argument. All of a function's programs share them.

A constant is computed only when a step needs it, and lives only while a program holds it. So of a
weight that is cast, scaled and packed, the packed form alone stays on the device.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hal_core.contract import ArgumentError
from hal_core.contract._arrays import Array, DType, as_dtype
from hal_core.contract._recovery import new_lock
from hal_core.contract.specs import alignment_of, memory_order
from hal_core.graph.calls import calls_of, number_view, plan
from hal_core.graph.mapped import borrowed
from hal_core.graph.nodes import INDEXING, Node, Number, Use
from hal_core.planning.layers import pack
from hal_core.planning.plans import Packer
from hal_core.runtime.copies import assigning, with_host
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import raise_if_failed, wait_for_writers
from hal_core.runtime.interop.importing import as_array
from hal_core.runtime.streams.compute import compute_views
from hal_core.runtime.streams.state import stream_for
from hal_core.runtime.tensors import foreign
from hal_core.runtime.tensors.aliasing import host_array
from hal_core.runtime.tensors.layout import dense_layout, layout_of
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View, new_view

_Fact = TypeVar("_Fact")

_COPIED_BYTES = 64 << 10
_SMALL_BYTES = 256  # Arrays up to this size are known by their content, even if read-only.


class Constants:
    """The constant nodes of one or more functions, and those of their values that are in use."""

    def __init__(self) -> None:
        self.lock = new_lock()
        """Held while a program is compiled."""
        self.made_bytes = 0
        """A running total of what is kept for programs, on the device and on the host."""
        self._nodes = weakref.WeakValueDictionary[Any, Node]()
        self._values = weakref.WeakValueDictionary[Any, Tensor]()

    def shared(self, key: Any, node: Node) -> Node:
        """Return the constant of this key, which is `node` if there is none yet."""
        node.is_constant = True
        return self._nodes.setdefault(key, node)

    def array(self, device: DeviceState, array: Array, dtype: DType) -> Node:
        """Return the constant that holds a host's array."""
        in_place = not array.flags.writeable and array.nbytes > _SMALL_BYTES
        content = array.__array_interface__["data"] if in_place else array.tobytes()
        if len(content) > _COPIED_BYTES:
            content = hashlib.sha256(content).digest()  # The key must not be one more copy.
        key = device, content, array.shape, array.strides, array.dtype, dtype
        if known := self._nodes.get(key):
            return known
        if not assigning.holds(dtype, array):
            raise ArgumentError(f"tensor: the values lie outside the range of {dtype.name}.")
        if not in_place:
            array = array.astype(dtype)
            self.made_bytes += array.nbytes
        layout = dense_layout(device, array.shape, dtype, memory_order(array.shape, array.strides))
        if in_place and _is_usable_there(device, array, dtype):
            spec = layout.spec
            layout = layout_of(
                device, spec.shape, spec.strides, dtype, alignment_of(content[0] | 16)
            )
        node = Node("array", layout)
        node.source = array
        node.number = Number.of(array.flat[0], dtype) if array.size == 1 else None
        return self.shared(key, node)

    def tensor(self, given: View) -> Use:
        """Return the constant that holds a tensor's present values, or those of its first trace."""
        device, spec, owner = given.layout.device, given.layout.spec, given.buffer.owner
        shape = tuple(n if step else 1 for n, step in zip(spec.shape, spec.strides, strict=True))
        kept = given.part(shape, spec.strides)
        if device.is_host and isinstance(owner, np.ndarray) and owner.flags.writeable:
            kept.readonly = False  # So it is known by its content: NumPy's writes are not traced.
            array = as_array(host_array(kept), "jit: an array")
            return self.array(device, array, spec.dtype).whole.broadcast(spec.shape)
        key = *given.anchor(), shape, spec.strides, spec.dtype
        node = self._nodes.get(key)
        if node is None:
            if not (given.readonly and given.layout.is_dense):
                kept = assigning.duplicate(kept, stream_for(device), kept.layout.order)
            node = Node("tensor", kept.layout)
            node.source = kept, given  # The second keeps its address from being used again.
            self.shared(key, node)
        return node.whole.broadcast(spec.shape)

    def value(self, node: Node) -> Tensor:
        """Return a constant on its device, complete."""
        return self._kept(node, lambda: Tensor(self._computed(node)))

    def packed(self, use: Use, packer: Packer) -> Tensor:
        """Return the packed form of a constant's view, complete."""

        def make() -> Tensor:
            source = self._computed(use.node).part(*use[1:])
            return pack(packer, source, stream_for(source.layout.device))[0]

        return self._kept((use, packer.key), make)

    def fact(self, node: Node, key: Any, find: Callable[[], _Fact]) -> _Fact:
        """Return something small that is known of a constant, finding it the first time."""
        facts: dict[Any, _Fact] = node.facts
        if key not in facts:
            facts[key] = find()
        return facts[key]

    def read(self, use: Use) -> Array:
        """Return a view's values on the host."""
        return with_host.download(self._computed(use.node).part(*use[1:]))

    def _kept(self, key: Any, make: Callable[[], Tensor]) -> Tensor:
        value = self._values.get(key)
        if value is None:
            value = make()
            # Waiting now spares every call the ordering of its work after each constant's.
            wait_for_writers(view_of(value).record)
            raise_if_failed(view_of(value).record)
            self._values[key] = value
            self.made_bytes += value.nbytes
        return value

    def _computed(self, wanted: Node) -> View:
        needed: dict[Node, int] = {}
        views: dict[Node, View] = {}
        order, stack = [], [(wanted, False)]
        while stack:  # A chain may be longer than Python's recursion allows.
            node, is_ready = stack.pop()
            if is_ready:
                order.append(node)
                continue
            needed[node] = needed.get(node, 0) + 1
            if (known := self._values.get(node)) is not None:
                views[node] = view_of(known)
            elif needed[node] == 1:
                stack += [(node, True), *((use.node, False) for use in node.uses)]
        for node in order:
            views[node] = _compute(node, views)
            for use in node.uses:
                needed[use.node] -= 1
                if not needed[use.node]:
                    del views[use.node]
        return views[wanted]


def _is_usable_there(device: DeviceState, array: Array, dtype: DType) -> bool:
    is_dense = array.transpose(memory_order(array.shape, array.strides)).flags.c_contiguous
    is_fit = is_dense and array.dtype == dtype and foreign.is_addressable(array)
    # Small ones are copied, since each alignment that they might have would need its own plan.
    return device.is_host and is_fit and array.nbytes > _COPIED_BYTES


def _compute(node: Node, known: dict[Node, View]) -> View:
    device, source = node.layout.device, node.source
    stream = stream_for(device)
    if node.kind == "tensor":
        return source[0]  # type: ignore[no-any-return]
    if node.kind == "array":
        source = borrowed(source)
        if not source.flags.writeable and _is_usable_there(device, source, node.dtype):
            return foreign.adopt_array(source, "tensor: the array")
        return assigning.from_array(source, node.dtype, stream)
    result = new_view(node.layout, stream.direct)
    for call in calls_of(node):
        inputs = [
            known[x.node].part(*x[1:]) if type(x) is Use else x and number_view(x)
            for x in call.inputs
        ]
        outs = [result.part(*call.window) if call.window else result]
        if node.kind in INDEXING:
            outs.append(new_view(dense_layout(device, (), as_dtype("int32")), stream.direct))
        layouts = [out.layout for out in outs]
        prepared = plan(call, [x.layout if x else None for x in inputs], layouts, once=True)
        compute_views(prepared.step, layouts, inputs, outs, stream)
        if node.kind in INDEXING and with_host.download(outs[1]):
            raise ArgumentError(f"An index of {node.kind} is out of range.")
    return result

"""The route that a call of an operator takes. The eager operators' private uses of torch are here.

Torch's dispatcher costs many times what a call of hal does, so a call for which it has nothing to
do goes straight to the kernel. What cannot work on our operators gets torch's own instead.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

import hal_core as hal

Kernel: TypeAlias = Callable[..., Tensor]
Formula: TypeAlias = Callable[[Any, Tensor], tuple[Tensor | None, ...]]

_native: Any = torch._C
_LIBRARY: Any = torch.library.Library("hal", "FRAGMENT")  # type: ignore[no-untyped-call]
# hal queries events and may allocate, and torch's graph capture allows neither.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


class Operator:
    """One of `torch.ops.hal.*`. The kernel's annotations give its schema, with the tensors first.

    `fake` makes the output without computing it, and `equivalent` computes it in torch.
    """

    def __init__(self, kernel: Kernel, fake: Kernel, equivalent: Kernel) -> None:
        name, schema = kernel.__name__, torch.library.infer_schema(kernel, mutates_args=())
        _LIBRARY.define(name + schema, tags=_TAGS)
        self.registered = getattr(torch.ops.hal, name)
        self._name, self._kernel, self._equivalent = name, kernel, equivalent
        self._tensors = schema.partition("->")[0].count("Tensor")

        def dispatched(*args: Any) -> Tensor:
            return kernel(*(tuple(arg) if isinstance(arg, list) else arg for arg in args))

        torch.library.register_kernel(f"hal::{name}", None, dispatched, lib=_LIBRARY)
        torch.library.register_fake(f"hal::{name}", fake, lib=_LIBRARY)

    def __call__(self, *args: Any) -> Tensor:
        """Run it. Sequences must be tuples."""
        if are_plain(args[: self._tensors]):
            return self._recorded(self._kernel, args)
        in_torch = is_exporting() or forward_ad._current_level >= 0
        y: Tensor = (self._equivalent if in_torch else self.registered)(*args)
        return y

    def register_gradient(self, save: Callable[..., None], formula: Formula) -> None:
        """Have autograd call `save(ctx, args, output)`, and later `formula(ctx, gradient)`."""

        def forward(ctx: Any, *args: Any) -> Tensor:
            *inputs, kernel = args
            output: Tensor = kernel(*inputs)
            ctx.options = hal.current_options()
            save(ctx, inputs, output)
            return output

        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            # Autograd may use a thread of its own, which the caller's options do not reach.
            if ctx.options is hal.current_options() and ctx.options.entry is None:
                found = formula(ctx, gradient)
            else:
                found = _backward_context(ctx.options).copy().run(formula, ctx, gradient)
            return found + (None,) * (len(ctx.needs_input_grad) - len(found))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"hal_{self._name}_", (torch.autograd.Function,), methods)
        # Function's own `apply` only adds what `torch.func` needs, which never comes here.
        self._apply: Kernel = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        _LIBRARY.impl(self._name, self._at_autograd, "Autograd")

    def _at_autograd(self, *args: Any) -> Tensor:
        # `torch.library.register_autograd` would drop the tangents of forward mode in silence.
        if forward_ad._current_level >= 0 or _native._are_functorch_transforms_active():
            return self._equivalent(*args)
        frozen = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
        return self._recorded(self._below_autograd, frozen)

    def _below_autograd(self, *args: Any) -> Tensor:
        with _native._AutoDispatchBelowAutograd():
            y: Tensor = self.registered.default(*args)
        return y

    def _recorded(self, kernel: Kernel, args: Sequence[Any]) -> Tensor:
        if torch.is_grad_enabled():
            for tensor in args[: self._tensors]:
                if tensor is not None and tensor.requires_grad:
                    return self._apply(*args, kernel)
        return kernel(*args)


def are_plain(tensors: Sequence[Any]) -> bool:
    """Say whether these are ordinary tensors of one device (or None), and nothing watches calls.

    Every mode, tracer, transform, subclass and unusual kind of tensor shows as a dispatch key.
    """
    if (
        is_compiling()
        or forward_ad._current_level >= 0
        or torch.overrides.has_torch_function(tensors)
    ):
        return False
    keys: int = _native._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= _native._dispatch_keys(tensor).raw_repr()
    return not keys & _unusual_keys(tensors[0].device)


def is_exporting() -> bool:
    """Say whether TorchScript or an ONNX exporter is tracing. Their files cannot hold our calls."""
    if not is_compiling():
        return _native._get_tracing_state() is not None
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return torch.onnx.is_in_onnx_export()


def stream_identifier(place: torch.device) -> Callable[[int], object]:
    """Return the quickest function from a device's index to a key for its current stream."""
    # The public one builds a Stream each time, which takes as long as a call of hal.
    handle: Any = getattr(_native, f"_{place.type}_getCurrentRawStream", None)
    return handle or torch.get_device_module(place).current_stream  # type: ignore[no-any-return]


@functools.cache
def _unusual_keys(place: torch.device) -> int:
    """Return the bits of all dispatch keys but those of an ordinary tensor on this device."""
    if place.type == "meta":
        return -1
    backend = _native._dispatch_key_for_device(place.type)
    names = (
        backend,
        f"Autograd{backend}",
        f"Autocast{backend}",
        "ADInplaceOrView",
        "BackendSelect",
    )
    bits = 0
    for key in filter(None, map(_native._parse_dispatch_key, names)):
        bits |= _native.DispatchKeySet(key).raw_repr()
    return ~bits


@functools.lru_cache(maxsize=64)
def _backward_context(options: hal.Options) -> contextvars.Context:
    """Return a context with these options. An entry that was forced serves one direction only."""

    def entered() -> contextvars.Context:
        changes: Any = {**dataclasses.asdict(options), "entry": None}
        with hal.options(**changes):
            return contextvars.copy_context()

    return contextvars.Context().run(entered)

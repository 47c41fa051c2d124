"""What is kept of torch's tensors between calls, and how their changes are noticed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import hal_core as hal
from hal_core.graph.constants import Constants
from hal_core.integrations.torch.compiler import private
from hal_core.integrations.torch.compiler.memory import host_array

_Made = TypeVar("_Made")

_copies: weakref.WeakKeyDictionary[Any, dict[Any, _Copy]] = weakref.WeakKeyDictionary()
"""By storage, so that a copy ends with the memory that it stands for."""
_awaiting_gradients: weakref.WeakSet[Any] = weakref.WeakSet()
_given_gradients: weakref.WeakSet[Any] = weakref.WeakSet()
_freezers: weakref.WeakSet[Freezer[Any]] = weakref.WeakSet()
_shared: list[_Shared] = []
"""Holds the newest, or none after a weight has changed."""


class _Copy(NamedTuple):
    tensor: hal.Tensor
    version: int
    values: torch.Tensor | None
    """Of a tensor that may be batch norm's statistics, whose updates torch does not count."""


def refresh() -> None:
    """Have compiled models read their weights again at their next call.

    It is needed only with `freeze` or on a device that torch does not know, after a write that
    torch does not count: one through `weight.data` or NumPy, or to an inference tensor.
    """
    for copies in list(_copies.values()):
        for key in [key for key in copies if key[-1]]:
            copies.pop(key, None)
    for freezer in list(_freezers):
        freezer.frozen.clear()
    _shared.clear()


def uploaded_weight(device: hal.Device, tensor: torch.Tensor) -> hal.Tensor:
    """Return a weight on a device, where it is sent only if it is new or has changed."""
    found = _find(device, tensor, True)
    if found is None:
        found = device.tensor(host_array(tensor))
        is_buffer = tensor.ndim == 1 and not isinstance(tensor, torch.nn.Parameter)
        _note(found, tensor, True, tensor.detach().clone() if is_buffer else None)
        _watch_optimizers()
    return found


def keep_saved(found: hal.Tensor, tensor: torch.Tensor) -> None:
    """Keep the values that a tensor stands for on their device, until autograd drops it."""
    _note(found, tensor, False, None)


def uploaded_saved(device: hal.Device, tensor: torch.Tensor) -> hal.Tensor:
    """Return an input of a backward graph on a device, where the forward graph may have left it."""
    for is_weight in (False, True):
        if (found := _find(device, tensor, is_weight)) is not None:
            return found
    return device.tensor(host_array(tensor))


def before_forward(trained: Iterable[torch.Tensor]) -> None:
    """Take the weights that were given gradients to have changed, whatever updated them."""
    while _given_gradients:
        _copies.pop(_given_gradients.pop(), None)
    _awaiting_gradients.update(x.untyped_storage() for x in trained if x.requires_grad)


def after_backward() -> None:
    """Note that the weights of the latest forward passes have their gradients."""
    _given_gradients.update(_awaiting_gradients)
    _awaiting_gradients.clear()


def _key(device: hal.Device, tensor: torch.Tensor, is_weight: bool) -> tuple[Any, ...]:
    return device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, is_weight


def _note(found: hal.Tensor, tensor: torch.Tensor, is_weight: bool, values: Any) -> None:
    copies = _copies.setdefault(tensor.untyped_storage(), {})
    copies[_key(found.device, tensor, is_weight)] = _Copy(found, private.version(tensor), values)


def _find(device: hal.Device, tensor: torch.Tensor, is_weight: bool) -> hal.Tensor | None:
    copy = _copies.get(tensor.untyped_storage(), {}).get(_key(device, tensor, is_weight))
    if copy is None or copy.version != private.version(tensor):
        return None
    return copy.tensor if copy.values is None or torch.equal(copy.values, tensor) else None


class _Shared:
    """Constants for all frozen graphs. They know a weight by its address, so none may change."""

    def __init__(self) -> None:
        self.constants = Constants()
        self.seen = weakref.WeakKeyDictionary[Any, dict[int, tuple[weakref.ref[Any], int]]]()

    def admits(self, weight: torch.Tensor) -> bool:
        """Note a weight, and say whether it is all that its address has been known as."""
        state = weakref.ref(weight), private.version(weight)
        by_address = self.seen.setdefault(weight.untyped_storage(), {})
        reference, version = by_address.setdefault(weight.data_ptr(), state)
        return reference() is weight and version == state[1]


def constants_for(weights: Sequence[torch.Tensor]) -> Constants:
    """Return where a graph's frozen weights are packed, and another graph may have packed them."""
    if not weights:
        return Constants()
    for shared in _shared.copy():
        if all(map(shared.admits, weights)):
            return shared.constants
    _shared[:] = [shared := _Shared()]
    for weight in weights:
        shared.admits(weight)
    return shared.constants


class _Frozen(NamedTuple):
    made: Any
    addresses: list[int]
    versions: list[int]
    witnesses: list[weakref.ref[torch.Tensor]]


class Freezer(Generic[_Made]):
    """Keeps what was made of each set of weights, since a class's instances share one graph."""

    def __init__(self, make: Callable[[Sequence[torch.Tensor]], _Made]) -> None:
        self._make = make
        self.frozen: dict[tuple[int, ...], _Frozen] = {}
        self._latest: tuple[object, tuple[int, ...]] = None, ()
        _freezers.add(self)

    def latest(self, probes: Sequence[torch.Tensor]) -> _Made | None:
        """Return what the last call gave, if these few of its weights are as they were then."""
        state, key = self._latest
        found = self.frozen.get(key) if state == _state(probes) else None
        return None if found is None else found.made

    def __call__(self, weights: Sequence[torch.Tensor], probes: Sequence[torch.Tensor]) -> _Made:
        key, state = tuple(map(id, weights)), _state(weights)
        if probes:
            self._latest = _state(probes), key
        found = self.frozen.get(key)
        if found is None or found[1:3] != state:
            drop = functools.partial(self.frozen.pop, key)
            witnesses = [weakref.ref(weight, drop) for weight in weights]
            found = self.frozen[key] = _Frozen(self._make(weights), *state, witnesses)
            if weights:
                _watch_optimizers()
        return found.made  # type: ignore[no-any-return]


def _state(weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
    return list(map(torch.Tensor.data_ptr, weights)), private.versions(weights)


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers do not count their writes."""
    register_optimizer_step_post_hook(private.disable(_after_step))


def _after_step(optimizer: torch.optim.Optimizer, *unused: Any) -> None:
    stepped = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
    for weight in stepped if _copies else ():
        if weight.layout == torch.strided:
            _copies.pop(weight.untyped_storage(), None)
    _shared.clear()
    identities = set(map(id, stepped))
    for freezer in list(_freezers):
        for key in [key for key in freezer.frozen if not identities.isdisjoint(key)]:
            freezer.frozen.pop(key, None)

"""A test's controls over the simulated backend."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Self

from importlib_metadata import EntryPoint

from hal_core.contract import ArgumentError, BackendError, DeviceInfo, ProcessInfo
from hal_core.contract.plugin import ENTRY_POINT_GROUP
from hal_core.contract.sizes import parse_size
from hal_core.discovery.lookup import find_device
from hal_core.discovery.registry import Registry, registry, replace_registry
from hal_core.selection.children import LEASE_VARIABLE
from hal_core.selection.leasing import release_all
from hal_core.selection.lockfiles import DIRECTORY_VARIABLE
from hal_core.testing.sim import devices as sim, worker

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_DRAIN_SECONDS = 30.0
_FIRST_MADE_UP_PID = 1 << 23  # above any that Linux gives out


class Stall:
    """Holds back a stream's later work until `release`, or the end of a `with` block."""

    def __init__(self, stream: worker.Worker) -> None:
        self._event = worker.SimEvent(stream.card)
        self._unreleased = threading.Lock()
        stream.hold_until(self._event)

    def release(self) -> None:
        """Let the work run. Any thread may call this, any number of times."""
        if self._unreleased.acquire(blocking=False):
            self._event.reach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Simulator:
    """What the `hal_sim` fixture gives. A device may be named as for `hal.device`."""

    def __init__(self, infos: Iterable[DeviceInfo], cards: Mapping[str, sim.Card]) -> None:
        self._infos = list(infos)
        self._cards = cards
        self._stalls: list[Stall] = []

    @property
    def devices(self) -> list[Device]:
        """The simulated devices, `sim:0` and up."""
        from hal_core.runtime.device import device

        return [device(info) for info in self._infos]

    def stall(self, stream: object) -> Stall:
        """Hold back the work that is queued on an in-order stream from now on."""
        stall = Stall(self._worker(stream))
        self._stalls.append(stall)
        return stall

    def fail_next(self, stream: object, error: BaseException | None = None) -> None:
        """Make the next work queued on an in-order stream fail when its turn comes."""
        if error is None:
            error = BackendError("Simulated work failed, as the test asked.")
        if not isinstance(error, BaseException):
            raise ArgumentError(f"error is {error!r}, but must be an exception instance.")
        self._worker(stream).injected.append(error)

    def lose(self, device: object) -> None:
        """Kill a device's context, as a fatal fault does."""
        self._card(device).lost = True

    def set_load(
        self,
        device: object,
        *,
        free_memory: int | str | EllipsisType | None = ...,
        utilization: float | EllipsisType | None = ...,
        processes: int | Iterable[ProcessInfo] | EllipsisType | None = ...,
    ) -> None:
        """Set what `usage()` reports. None is unknown, and what is left out stays as it is.

        `processes` may be just a number of other processes.
        """
        card = self._card(device)
        if isinstance(utilization, int | float) and not 0 <= utilization <= 1:
            raise ArgumentError(f"utilization is {utilization!r}, but must be from 0 to 1.")
        if free_memory is not None and free_memory is not ...:
            free_memory = parse_size(free_memory, "free_memory")
        if isinstance(processes, int):
            pids = range(_FIRST_MADE_UP_PID, _FIRST_MADE_UP_PID + processes)
            processes = (ProcessInfo(pid=pid, name="simulated") for pid in pids)
        if isinstance(processes, Iterable):
            processes = tuple(processes)
        given = {"free_memory": free_memory, "utilization": utilization, "processes": processes}
        card.load.update({name: value for name, value in given.items() if value is not ...})

    def set_memory(self, device: object, nbytes: int | str) -> None:
        """Change how much a device can allocate in all. What it already holds stays valid."""
        self._card(device).capacity = parse_size(nbytes, "nbytes")

    def _card(self, device: object) -> sim.Card:
        info = find_device(device)
        if info.uuid not in self._cards:
            raise ArgumentError(f"{info} is not one of this test's simulated devices.")
        return self._cards[info.uuid]

    def _worker(self, stream: object) -> worker.Worker:
        found = worker.find(getattr(stream, "handle", stream))
        if found is None or found.card not in self._cards.values():
            raise ArgumentError(f"{stream!r} is not an open in-order stream of a simulated device.")
        return found

    def _finish(self) -> None:
        for stall in self._stalls:
            stall.release()
        for card in self._cards.values():
            for stream in worker.workers_of(card):
                stream.stop(_DRAIN_SECONDS)


@contextlib.contextmanager
def simulate(count: int = 2, memory: int | str = sim.DEFAULT_MEMORY) -> Iterator[Simulator]:
    """Put fresh simulated devices before all others, with a lock directory of their own."""
    if type(count) is not int or not 1 <= count <= sim.MOST_DEVICES:
        raise ArgumentError(f"count is {count!r}, but must be from 1 to {sim.MOST_DEVICES}.")
    cards = {sim.card_uuid(slot): sim.Card(parse_size(memory, "memory")) for slot in range(count)}
    outer = registry()
    with contextlib.ExitStack() as undo:
        settings = {
            sim.COUNT_VARIABLE: str(count),
            sim.VISIBILITY_VARIABLE: None,
            "HAL_DEVICE": None,
            LEASE_VARIABLE: None,
            DIRECTORY_VARIABLE: undo.enter_context(tempfile.TemporaryDirectory(prefix="hal-sim-")),
        }
        for name, value in settings.items():
            undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        undo.callback(setattr, sim, "cards", sim.cards)
        sim.cards = cards
        inner = _registry_beside(outer)
        undo.callback(replace_registry, replace_registry(inner))
        simulator = Simulator(inner.plugins[0].devices(), cards)
        undo.callback(release_all, inner)
        undo.callback(simulator._finish)
        yield simulator


def _registry_beside(outer: Registry) -> Registry:
    """Return a registry with a fresh simulated backend first, and the other plugins as they are."""
    inner = Registry([EntryPoint(sim.BACKEND, "hal_core.testing.sim.plugin", ENTRY_POINT_GROUP)])
    if not inner.plugins:
        raise ArgumentError(f"Nothing can be simulated: {inner.set_aside[0].backend.reason}.")
    inner.plugins += [plugin for plugin in outer.plugins if plugin.name != sim.BACKEND]
    inner.set_aside += [aside for aside in outer.set_aside if aside.backend.name != sim.BACKEND]
    return inner


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value

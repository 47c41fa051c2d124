"""`lease`, and the leases that this process has."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from hal_core.contract import ArgumentError, DeviceBusyError, DeviceInfo, DeviceNotFoundError
from hal_core.contract._recovery import Scope, entrance, mender, recover, recovering
from hal_core.discovery.preferences import preferences
from hal_core.discovery.registry import DLPACK_CPU, Registry, registry
from hal_core.selection import acquiring, children, records
from hal_core.selection.acquiring import Grant
from hal_core.selection.lockfiles import device_key, opened_by_caller
from hal_core.selection.request import Request, candidates, check_request

if TYPE_CHECKING:
    import subprocess

    from hal_core.runtime.device import Device


@recovering
class Lease(Scope):
    """Devices that are this process's until `release`, the end of a `with` block, or its death.

    Dropping the object does not release it, so `hal.lease().device` is safe.
    """

    def __init__(self, grant: Grant) -> None:
        self._grant = grant
        self._registry = registry()
        self._leases = preferences().leases
        self._thread = threading.current_thread()
        self._children: list[subprocess.Popen[Any]] = []
        self._released = False
        _active[self] = None
        # The CPU counts too: after a fallback, "auto" must not mean the card that was busy.
        self._leases[self] = grant.infos

    @property
    def infos(self) -> list[DeviceInfo]:
        """What is known of the devices without loading the runtime, best first."""
        return list(self._grant.infos)

    @property
    def devices(self) -> list[Device]:
        """The devices, best first."""
        from hal_core.runtime.device import device

        return [device(info) for info in self._grant.infos]

    @property
    def device(self) -> Device:
        """The best of the devices."""
        return self.devices[0]

    @property
    def released(self) -> bool:
        """Whether `release` has been called."""
        return self._released

    @property
    def env(self) -> dict[str, str]:
        """A whole environment for a child that sees only these devices, and adopts them."""
        return self._environment(os.environ)

    def popen(self, args: Any, *positional: Any, **options: Any) -> subprocess.Popen[Any]:
        """Start a child that is confined to these devices.

        The child shares the locks, so they last as long as it lives, whatever becomes of this
        process or this object.

        Args:
            args: The command, as for `subprocess.Popen`.
            *positional: Passed on to that.
            **options: Passed on too. The lease's variables are added to `env`.

        Returns:
            The child.

        Raises:
            ArgumentError: The lease has been released.
            OSError: The command cannot be started.
        """
        import subprocess

        given = options.get("env")
        options["env"] = self._environment(os.environ if given is None else given)
        with contextlib.ExitStack() as stack:
            shared = []
            for file in self._grant.files:
                if file.fd >= 0:
                    shared.append(file.duplicate())
                    stack.callback(os.close, shared[-1])
            if shared:
                options.update(pass_fds=(*options.get("pass_fds", ()), *shared), close_fds=True)
            child: subprocess.Popen[Any] = subprocess.Popen(args, *positional, **options)
        self._children = [*(c for c in self._children if c.returncode is None), child]
        if self._grant.record is not None:
            records.add_child(self._grant.record, child.pid)
        return child

    def release(self) -> None:
        """Give the devices up; with children from `popen` still running, once they have ended.

        Any thread may call this, any number of times. In a forked child it unlocks nothing.
        """
        if self not in _active:
            return
        self._released = True
        self._leases.pop(self, None)
        if any(child.poll() is None for child in self._children):
            self._grant.leave()
        else:
            self._grant.give_up()
        _active.pop(self, None)

    def __enter__(self) -> Self:
        self._check_held()
        return self

    def _end(self) -> None:
        self.release()

    def __repr__(self) -> str:
        names = ", ".join(map(str, self._grant.infos))
        return f"<Lease of {names}{', released' if self.released else ''}>"

    def _check_held(self) -> None:
        if self.released:
            raise ArgumentError(f"{self!r} can no longer be used. Call hal.lease() again.")

    def _environment(self, base: Mapping[str, str]) -> dict[str, str]:
        self._check_held()
        changes = children.settings(self._registry, self._grant.infos, self._grant.hold_path)
        return {name: value for name, value in {**base, **changes}.items() if value is not None}


@entrance
def lease(
    count: int = 1,
    *,
    backend: str | None = None,
    min_memory: int | str | None = None,
    prefer: str = "balanced",
    exclude: Iterable[object] | int | str | None = (),
    timeout: float | None = 0,
    cpu_fallback: bool = False,
) -> Lease:
    """Rank the free accelerators and lock the best of one backend, all or nothing.

    Args:
        count: How many devices.
        backend: The name of the one backend to choose from; by default the best with enough.
        min_memory: The free memory that each must have: bytes, or a size such as "8GiB".
        prefer: "balanced", "memory" (the most free), "idle" or "speed".
        exclude: Devices to pass over, each as `hal.device` takes it.
        timeout: How many seconds to wait in line; None waits for ever.
        cpu_fallback: Give the CPU where the accelerators are busy, broken or too few.

    Returns:
        The lease. On a machine without accelerators it has the CPU, which is not locked.

    Raises:
        DeviceBusyError: Others hold them, or they lack the memory.
        DeviceNotFoundError: They are broken, or too few.
        ArgumentError: An argument is none of those forms.

    Example:
        >>> with hal.lease(backend="cpu") as lease:
        ...     print(lease.device)
        cpu:0
    """
    request = check_request(
        count,
        backend=backend,
        min_memory=min_memory,
        prefer=prefer,
        exclude=exclude,
        timeout=timeout,
    )
    earlier = _active.copy()
    try:
        return _take_or_fall_back(request) if cpu_fallback else take(request)
    except BaseException as error:
        for one in _active.copy():  # Its caller will never get it.
            if one not in earlier and one._thread is threading.current_thread():
                one._released = True
        recover(error)
        raise


def _take_or_fall_back(request: Request) -> Lease:
    try:
        return take(request)
    except (DeviceBusyError, DeviceNotFoundError) as error:
        return fall_back(request, error)


def take(request: Request, on_wait: Callable[[str], None] | None = None) -> Lease:
    """Meet a checked request. `on_wait` is told the reason, once, if it has to wait."""
    hold_path, inherited = children.inherited() or ("", [])
    groups = candidates(request, inherited)
    if not groups[0][0].is_accelerator:
        return Lease(Grant(infos=acquiring.rank_unlocked(request, groups[0])[: request.count]))
    if inherited:
        return Lease(acquiring.adopt(request, groups, hold_path))
    held = {
        device_key(info)
        for one in list(_active)
        if one._thread is threading.current_thread()
        for info in one.infos
    }
    return Lease(acquiring.acquire(request, groups, held, on_wait))


def fall_back(request: Request, error: Exception) -> Lease:
    """Return a lease of the CPU, or raise `error` if that is absent or excluded."""
    for info in registry().dlpack_devices(DLPACK_CPU):
        if device_key(info) not in request.excluded:
            return Lease(Grant(infos=[info]))
    raise error


def release_all(of: Registry | None = None) -> None:
    """Release every lease of this process, or those of one registry's devices."""
    for one in list(_active):
        if of is None or one._registry is of:
            one.release()


@mender
def _close_strays() -> None:
    """Finish the releases that have begun, and close this thread's files that no lease has."""
    for one in list(_active):
        if one.released:
            one.release()
    leased = {file for one in list(_active) for file in one._grant.files}
    for file in opened_by_caller():
        if file not in leased:
            file.close()


_active: dict[Lease, None] = {}
atexit.register(release_all)

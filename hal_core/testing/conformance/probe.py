"""What only a fresh process can show. Run by its path: `probe.py QUESTION BACKEND INDEX`.

Its imports are late on purpose, and it prints `answer` and some JSON.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import warnings
from typing import Any

_CHILD_PATIENCE_SECONDS = 60
_left_alive: list[object] = []


def imports(backend: str, index: int) -> list[str]:
    """List the packages that loading the plugin brings in."""
    import importlib_metadata

    from hal_core.contract.plugin import ENTRY_POINT_GROUP

    for point in importlib_metadata.entry_points(group=ENTRY_POINT_GROUP, name=backend):
        before = set(sys.modules)
        point.load().hal_plugin()
        return sorted({name.partition(".")[0] for name in set(sys.modules) - before})
    raise SystemExit(f"No entry point is called {backend}. Name it after its plugin.")


def uuids(backend: str, index: int) -> list[str]:
    """List the visible devices."""
    from hal_core.discovery.lookup import list_devices

    return [info.uuid for info in list_devices(backend)]


def contexts(backend: str, index: int) -> list[str]:
    """List the signs of a context after the calls that may create none."""
    from hal_core.contract import DeviceContext, DeviceInfo

    signs = []
    initialise = DeviceContext.__init__

    def note(self: DeviceContext, info: DeviceInfo) -> None:
        signs.append(f"a {type(self).__name__} was made for {info}")
        initialise(self, info)

    DeviceContext.__init__ = note  # type: ignore[method-assign]
    info, usage = _look(backend, index)
    if info.is_accelerator and os.getpid() in [one.pid for one in usage.processes or ()]:
        signs.append("the process is among the device's users")
    return signs


def fork(backend: str, index: int) -> int:
    """Return the exit status of a child that is forked after enumeration and uses the device."""
    info, _ = _look(backend, index)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads; the child will show
        child = os.fork()
    if child == 0:
        signal.alarm(_CHILD_PATIENCE_SECONDS)
        status = 1
        try:
            import hal_core as hal

            device = hal.device(info)
            with device.stream():
                status = int(device.tensor([3, 1, 4]).numpy().tolist() != [3, 1, 4])
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            sys.stderr.flush()
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def leave(backend: str, index: int) -> None:
    """Return to the interpreter's exit with live objects and queued work."""
    import hal_core as hal

    device = hal.device(f"{backend}:{index}")
    stream = device.stream()
    with stream:
        source, target = (device.zeros((1 << 20,), "float32") for _ in range(2))
        events = [target.copy_from(source) for _ in range(16)]
        # A first launch, which some drivers are still compiling on a thread of their own.
        with contextlib.suppress(hal.UnsupportedError):
            hal.activate(source, "gelu", out=target)
    _left_alive.extend((stream, source, target, events))


def _look(backend: str, index: int) -> tuple[Any, Any]:
    from hal_core.contract import HalError
    from hal_core.discovery.lookup import find_backend

    plugin = find_backend(backend)
    info = plugin.devices()[index]
    with contextlib.suppress(HalError):  # another check reports that
        plugin.libraries()
    return info, plugin.usage(info)


if __name__ == "__main__":
    question = {one.__name__: one for one in (imports, uuids, contexts, fork, leave)}[sys.argv[1]]
    print(f"\nanswer {json.dumps(question(sys.argv[2], int(sys.argv[3])))}", flush=True)

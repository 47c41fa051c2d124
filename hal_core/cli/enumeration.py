"""Starts the backends for a command."""

from __future__ import annotations

import signal
import threading

from hal_core.discovery.plugin import Plugin
from hal_core.discovery.registry import registry

TYPED_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGQUIT") if hasattr(signal, name)]
"""Those that a terminal sends to its whole foreground group."""


def start_backends(backend: str | None) -> None:
    """List the devices of one backend, or of all at once, since that is mostly waiting for drivers.

    The threads block the terminal's signals, and so will any that a vendor's library starts. One
    that took a Ctrl-C would hide who sent it, and `hal run`'s command would get it twice.
    """
    threads = [
        threading.Thread(target=_enumerate, args=(plugin,), daemon=True)
        for plugin in registry().plugins
        if backend is None or backend.strip().lower() == plugin.name
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _enumerate(plugin: Plugin) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, TYPED_SIGNALS)
    plugin.devices()

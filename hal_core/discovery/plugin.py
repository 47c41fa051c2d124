"""One checked plugin, with a typed method in front of each hook."""

# The abstract classes here are only tested against, never instantiated.
# mypy: disable-error-code="type-abstract"

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pluggy

from hal_core import contract
from hal_core.contract import (
    DeviceContext,
    DeviceInfo,
    DeviceUsage,
    HalError,
    HalWarning,
    LibraryInfo,
    PluginError,
    PluginInfo,
)

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Backend:
    """An installed plugin, from `hal.backends`.

    Attributes:
        name: As in "cuda:0".
        package: The distribution that provides it.
        version: That distribution's.
        available: Whether it works here.
        reason: Why not.
        fix: What its user can do about that.
        info: What the plugin says about itself; None if it could not be loaded.
    """

    name: str
    package: str | None
    version: str | None
    available: bool
    reason: str | None = None
    fix: str | None = None
    info: PluginInfo | None = None


class Plugin:
    """A plugin that loaded and passed its checks."""

    def __init__(
        self, info: PluginInfo, hooks: pluggy.HookRelay, package: str | None, version: str | None
    ) -> None:
        self.info = info
        self.name = info.name
        self.package = package
        self.version = version
        self.is_backend = bool(hooks.hal_enumerate_devices.get_hookimpls())
        self.failure: Exception | None = None
        """Why the last enumeration failed."""
        self.opened_by: int | None = None
        """The process that first opened one of its devices."""
        self._hooks = hooks
        self._devices: tuple[DeviceInfo, ...] = ()
        self._visibility: tuple[str | None, ...] | None = None

    def implements(self, hook: str) -> bool:
        """Say whether the plugin has this hook."""
        return bool(getattr(self._hooks, hook).get_hookimpls())

    def describe(self) -> Backend:
        """Return its state as users see it."""
        reason = None
        if self.is_backend and not self.devices():
            reason = str(self.failure) if self.failure else self._why_empty()
        return Backend(
            name=self.name,
            package=self.package,
            version=self.version,
            available=reason is None,
            reason=reason,
            fix=getattr(self.failure, "fix", None),
            info=self.info,
        )

    def devices(self) -> tuple[DeviceInfo, ...]:
        """Return its visible devices. It never raises: see `failure`."""
        variables = self.info.visibility_variables
        visibility = tuple(os.environ.get(variable) for variable in variables)
        if not self.is_backend or visibility == self._visibility:
            return self._devices
        if self.opened_by is not None:
            warnings.warn(
                f"{' or '.join(variables)} changed after a {self.name} device was opened, so the "
                "change has no effect on this process. Set it before the first use of a device.",
                HalWarning,
                stacklevel=2,
            )
        else:
            try:
                self._devices, self.failure = self._enumerate(), None
            except MemoryError:
                raise
            except Exception as error:
                self._devices, self.failure = (), error
        self._visibility = visibility
        return self._devices

    def usage(self, info: DeviceInfo) -> DeviceUsage:
        """Return a device's load. Telemetry is optional, so a failure makes it unknown."""
        try:
            return self._optional("hal_device_usage", DeviceUsage, info=info) or DeviceUsage()
        except HalError as error:
            warnings.warn(f"The load of {info} is unknown: {error}", HalWarning, stacklevel=2)
            return DeviceUsage()

    def libraries(self) -> list[LibraryInfo]:
        """Return the vendor libraries that it uses."""
        return self._listed("hal_libraries", LibraryInfo)

    def open_device(self, info: DeviceInfo) -> DeviceContext:
        """Create the context of one of its devices."""
        context = self._required("hal_open_device", DeviceContext, info=info)
        if self.opened_by is None:
            self.opened_by = os.getpid()
        return context

    def create_stream(self, context: DeviceContext, priority: int) -> contract.NativeStream:
        """Create a native stream."""
        return self._required(
            "hal_create_stream", contract.NativeStream, context=context, priority=priority
        )

    def priority_range(self, context: DeviceContext) -> contract.PriorityRange:
        """Return a device's priorities; all 0 if it has none."""
        found = self._optional("hal_priority_range", contract.PriorityRange, context=context)
        if found and not found.greatest <= found.default <= found.least:
            raise PluginError(
                f"Plugin {self.name} gave {found}, but greatest <= default <= least must hold."
            )
        return found or contract.PriorityRange()

    def launch_limits(self, context: DeviceContext) -> contract.LaunchLimits | None:
        """Return a device's launch limits, if it has any."""
        return self._optional("hal_launch_limits", contract.LaunchLimits, context=context)

    def launch_config(
        self, context: DeviceContext, request: contract.LaunchRequest
    ) -> contract.LaunchConfig | None:
        """Return the plugin's own sizing of a launch, if it has one."""
        return self._optional(
            "hal_launch_config", contract.LaunchConfig, context=context, request=request
        )

    def load_kernel(
        self, context: DeviceContext, code: object, name: str
    ) -> contract.NativeKernel | None:
        """Load a user's kernel, if the backend has such things."""
        return self._optional(
            "hal_load_kernel", contract.NativeKernel, context=context, code=code, name=name
        )

    def entries(self, context: DeviceContext, problem: contract.Problem) -> list[contract.Entry]:
        """Return what it offers for a problem, under their full names."""
        if problem.contract_version > self.info.contract_version:
            return []
        return [
            self._named(entry)
            for hook in filter(None, ("hal_entries", problem.version_1_hook))
            for entry in self._listed(hook, contract.Entry, context=context, problem=problem)
        ]

    @functools.cached_property
    def operations(self) -> dict[str, contract.Operation]:
        """Those that it defines, by their full names."""
        defined = self._listed("hal_operations", contract.Operation)
        if len({one.name for one in defined if one.name.isidentifier()}) != len(defined):
            raise PluginError(f"Plugin {self.name} must give each operation its own identifier.")
        renamed = [replace(one, name=f"{self.name}:{one.name}") for one in defined]
        return {one.name: one for one in renamed}

    def _named(self, entry: contract.Entry) -> contract.Entry:
        name = f"{self.name}:{entry.name}"
        if isinstance(entry, contract.DeferredEntries):
            return replace(entry, name=name, find=lambda: map(self._named, entry.find()))
        return replace(entry, name=name)

    def _enumerate(self) -> tuple[DeviceInfo, ...]:
        found = self._listed("hal_enumerate_devices", DeviceInfo)
        for index, info in enumerate(found):
            if (info.backend, info.index) != (self.name, index):
                raise PluginError(
                    f"Plugin {self.name} listed {info} where {self.name}:{index} belongs."
                )
        if len({info.uuid for info in found if info.uuid}) != len(found):
            raise PluginError(f"Plugin {self.name} must give each device a UUID of its own.")
        return tuple(found)

    def _why_empty(self) -> str:
        settings = [
            f"{variable}={os.environ[variable]!r}"
            for variable in self.info.visibility_variables
            if variable in os.environ
        ]
        return "no device is visible" + (f" with {', '.join(settings)}" if settings else "")

    def _call(self, hook: str, **arguments: object) -> Any:
        try:
            return getattr(self._hooks, hook)(**arguments)
        except (HalError, MemoryError):  # A shortage may pass, so no plugin is blamed for it.
            raise
        except Exception as error:
            raise PluginError(
                f"Plugin {self.name} failed in {hook}: {type(error).__name__}: {error}"
            ) from error

    def _optional(self, hook: str, kind: type[_Result], **arguments: object) -> _Result | None:
        result = self._call(hook, **arguments)
        if result is None or isinstance(result, kind):
            return result
        raise self._wrong_result(hook, result, f"a {kind.__name__}")

    def _required(self, hook: str, kind: type[_Result], **arguments: object) -> _Result:
        result = self._optional(hook, kind, **arguments)
        if result is None:
            raise self._wrong_result(hook, result, f"a {kind.__name__}")
        return result

    def _listed(self, hook: str, kind: type[_Result], **arguments: object) -> list[_Result]:
        result = self._call(hook, **arguments) or []
        if isinstance(result, Sequence) and all(isinstance(item, kind) for item in result):
            return list(result)
        raise self._wrong_result(hook, result, f"a list of {kind.__name__}")

    def _wrong_result(self, hook: str, result: object, wanted: str) -> PluginError:
        return PluginError(f"Plugin {self.name} returned {result!r} from {hook}, not {wanted}.")

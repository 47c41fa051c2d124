"""One library, whose functions have declared arguments and return a status."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hal_core.contract import HalError, UnsupportedError
from hal_mlu import libraries

INT, UINT, SIZE, UINT64 = ctypes.c_int, ctypes.c_uint, ctypes.c_size_t, ctypes.c_uint64
FLOAT, BOOL, TEXT, POINTER = ctypes.c_float, ctypes.c_bool, ctypes.c_char_p, ctypes.c_void_p


class Library:
    """It is loaded at its first use. A function must be in `prototypes` to be called."""

    def __init__(
        self,
        name: str,
        prototypes: Mapping[str, Sequence[Any]],
        error: Callable[[str, int], HalError],
    ) -> None:
        self.name = name
        self.error = error
        self._prototypes = prototypes
        self._functions: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        """Say whether this release exports a function."""
        return name in self._functions or hasattr(libraries.load(self.name).code, name)

    def first_of(self, *names: str) -> str:
        """Return whichever of a function's names this release has, or raise UnsupportedError."""
        for name in names:
            if self.has(name):
                return name
        path = libraries.load(self.name).path
        raise UnsupportedError(f"{path} has no function called {' or '.join(names)}")

    def function(self, name: str, result: Any = INT) -> Any:
        """Return a function, whose status is the caller's to check."""
        function = self._functions.get(name)
        if function is None:
            function = libraries.load(self.name).code[self.first_of(name)]
            function.argtypes, function.restype = self._prototypes[name], result
            self._functions[name] = function
        return function

    def call(self, name: str, *args: Any) -> None:
        """Call a function, and raise one of our errors if it fails."""
        status = self.function(name)(*args)
        if status:
            raise self.error(name, status)

    def fetch(self, name: str, kind: Any, *args: Any) -> int:
        """Call a function whose first argument receives a number or a handle."""
        value = kind()
        self.call(name, ctypes.byref(value), *args)
        return int(value.value or 0)

    def fetch_last(self, name: str, kind: Any, *args: Any) -> int:
        """Call a function whose last argument receives a number or a handle."""
        value = kind()
        self.call(name, *args, ctypes.byref(value))
        return int(value.value or 0)

    def text(self, name: str, *args: Any) -> str | None:
        """Call a function that returns a string, if the library has it."""
        found = self.function(name, TEXT)(*args) if self.has(name) else None
        return None if found is None else str(found.decode(errors="replace"))

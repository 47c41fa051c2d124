"""Prints the public names of the hal_core that is installed, as JSON. Run it for each release."""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil

import hal_core.contract

NAMED_IN_THE_DOCS = {
    "hal_core.testing.simulator": ["simulate", "Simulator"],
    "hal_core.testing.fixtures": ["hal_sim"],
}
WITH_EXPORTS = ["", ".contract", ".testing.conformance"]
ADAPTERS = [f"hal_core.integrations.{name}" for name in ("onnx", "ray", "torch")]


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else text(p.default)] for p in found]


def text(default):
    return repr(default.value if isinstance(default, enum.Enum) else default)


def is_method(value):
    return inspect.isfunction(value) or (isinstance(value, property) and callable(value))


def is_function(value):
    return inspect.isroutine(value) or is_method(value)


def describe(value):
    """Return a function's parameters, or a class's bases and public members."""
    if not inspect.isclass(value):
        return {"parameters": parameters(value) if is_function(value) else None}
    ours = [base for base in value.__mro__ if base.__module__.startswith("hal_core")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    names |= {n for b in ours for n, v in vars(b).items() if n[:2] == "__" and is_method(v)}
    members = {name: describe(getattr(value, name)) for name in names if name not in SKIPPED}
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value))
        members |= {name: {"parameters": None} for name in fields if name[0] != "_"}
    # The core alone makes the others, so their constructors are not public.
    made_by_users = value.__name__ not in MADE_BY_THE_CORE.split() and not issubclass(
        value, enum.Enum
    )
    return {
        "parameters": parameters(value) if made_by_users else None,
        "bases": sorted(base.__name__ for base in value.__mro__[1:]),
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
        "members": dict(sorted(members.items())),
    }


SKIPPED = {"__init__", "__post_init__", "__del__", "__new__", "__subclasshook__"}
MADE_BY_THE_CORE = "Device Event Graph Kernel Lease Plan Simulator Stream Tensor"


def public_names():
    for name in [f"hal_core{suffix}" for suffix in WITH_EXPORTS] + ADAPTERS:
        yield name, importlib.import_module(name).__all__
    yield from NAMED_IN_THE_DOCS.items()
    for file in pkgutil.iter_modules(hal_core.contract.__path__, "hal_core.contract."):
        if "._" not in file.name:
            module = importlib.import_module(file.name)
            own = [
                name
                for name, value in vars(module).items()
                if name.isupper() or getattr(value, "__module__", None) == file.name
            ]
            yield file.name, [n for n in own if n[0] != "_" and n != "TYPE_CHECKING"]


if __name__ == "__main__":
    lines = [
        f"{json.dumps(f'{module}:{name}')}: "
        + json.dumps(describe(getattr(importlib.import_module(module), name)), separators=",:")
        for module, names in public_names()
        for name in sorted(names)
    ]
    print("{\n" + ",\n".join(lines) + "\n}")

"""The package that `hal new-plugin` writes."""

from __future__ import annotations

import re
import shutil
from importlib import resources
from pathlib import Path
from string import Template

from hal_core.contract import ArgumentError
from hal_core.discovery.loading import RESERVED_NAMES

_FILES = {
    "README.md": "README.md",
    "pyproject.toml": "pyproject.toml",
    "init.py": "hal_$name/__init__.py",
    "plugin.py": "hal_$name/plugin.py",
    "context.py": "hal_$name/context.py",
    "streams.py": "hal_$name/streams.py",
    "entries.py": "hal_$name/entries.py",
    "test_conformance.py": "tests/test_conformance.py",
}
KERNELS = {
    "numpy": {},
    "c": {
        "c/kernels.py": "hal_$name/kernels.py",
        "c/entries.py": "hal_$name/entries.py",
        "c/test_conformance.py": "tests/test_conformance.py",
    },
}
"""For each way to get kernels, the files that it adds or replaces."""
_KERNEL_ROWS = {
    "numpy": "`hal_$name/entries.py` | its kernels, a strided copy first",
    "c": "`hal_$name/kernels.py` | its language, compiler and launch",
}
# Narrower than Python's identifiers, since it also ends the name of a distribution.
_NAME = re.compile(r"[a-z]([a-z0-9_]{0,62}[a-z0-9])?")


def write_plugin(name: str, parent: Path, kernels: str = "numpy") -> Path:
    """Write the folder `hal_NAME` in `parent`, whole or not at all, and return it."""
    if not _NAME.fullmatch(name) or name in RESERVED_NAMES:
        raise ArgumentError(
            f"The name is {name!r}, but must be an identifier such as acme or acme_npu: up to 64 "
            "of a-z, 0-9 and _, which starts with a letter, does not end in _, and is none of "
            f"{', '.join(RESERVED_NAMES)}."
        )
    sources = {target: source for source, target in (_FILES | KERNELS[kernels]).items()}
    row = Template(_KERNEL_ROWS[kernels]).substitute(name=name)
    folder = parent / f"hal_{name}"
    try:
        folder.mkdir()
    except FileExistsError:
        raise ArgumentError(f"{folder} already exists. Move it, or choose another name.") from None
    try:
        for target, source in sources.items():
            text = (resources.files(__name__) / "files" / f"{source}.tmpl").read_text("utf-8")
            path = folder / Template(target).substitute(name=name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(text).substitute(name=name, kernels=row), "utf-8")
    except BaseException:
        shutil.rmtree(folder)
        raise
    return folder

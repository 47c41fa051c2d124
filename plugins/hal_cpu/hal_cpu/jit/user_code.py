"""A user's LLVM IR. LLVM ends the process on code that it cannot compile, so a child tries it."""

from __future__ import annotations

import os
import subprocess
import sys

from llvmlite import binding

from hal_core.contract import ArgumentError
from hal_cpu.jit import cache, compiler
from hal_cpu.jit.forms import FORMS, Form
from hal_cpu.jit.linker import MachineCode

_TYPES = {"ptr": "pointer", "float": "float32", "double": "float64", "i1": "bool"}
_TYPES.update({f"i{bits}": f"bits{bits}" for bits in (8, 16, 32, 64)})


def parameter_types(text: str, name: str) -> list[str]:
    """Return the types of a function's parameters. LLVM's integers have no sign: `bits32`, say."""
    if "\0" in text or any("\ud800" <= letter <= "\udfff" for letter in set(text)):
        raise ArgumentError("The kernel's code is not LLVM IR: it is not plain text.")
    with compiler.lock:
        try:
            module = binding.parse_assembly(text)
        except RuntimeError as error:
            raise ArgumentError(f"The kernel's code is not LLVM IR: {error}") from None
        with module:
            defined = {
                function.name: function
                for function in module.functions
                if not function.is_declaration and function.linkage == binding.Linkage.external
            }
            if name not in defined or not name.isascii():
                raise ArgumentError(
                    f"The kernel's code exports no function called {name!r}. "
                    f"It has: {', '.join(defined) or 'none'}."
                )
            function = defined[name]
            header = next(line for line in str(function).splitlines() if line.startswith("define"))
            before, _, after = header.partition("@")
            special = any(word in after for word in ("...", "byval", "sret"))
            if special or set(before.split()) - {"define", "dso_local"} != {"void"}:
                raise ArgumentError(f"{name} must be a plain C function that returns void.")
            return [_TYPES.get(str(each.type), str(each.type)) for each in function.arguments]


def load(text: str, form: Form) -> MachineCode:
    """Compile the text, or take it from the cache."""
    return cache.load((form, text), lambda: _compile_in_child(text, form))


def _compile_in_child(text: str, form: Form) -> bytes:
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, form.name],
        input=text.encode(),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if child.returncode or not child.stdout:
        said = child.stderr.decode(errors="replace").strip() or "LLVM stopped without a message."
        raise ArgumentError(f"The kernel's code does not compile for {form.name}: {said}")
    return child.stdout


def _main() -> None:
    form = next(form for form in FORMS if form.name == sys.argv[1])
    text = sys.stdin.buffer.read().decode()
    binding.initialize_native_asmparser()
    try:
        object_code = compiler.compile_object(text, form, vectorize=True)
    except RuntimeError as error:
        sys.exit(str(error))
    compiler.link(object_code)
    with binding.parse_assembly(text) as module:
        for symbol in (*module.functions, *module.global_variables):
            outside = symbol.is_declaration and not symbol.name.startswith("llvm.")
            if outside and not binding.address_of_symbol(symbol.name):
                sys.exit(f"it uses {symbol.name}, which neither it nor the C library defines.")
    sys.stdout.buffer.write(object_code)


if __name__ == "__main__":
    _main()

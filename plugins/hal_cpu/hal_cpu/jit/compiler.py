"""LLVM itself. Import this only when there is something to compile or link: it is large."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from llvmlite import binding

from hal_core.contract import UnsupportedError
from hal_cpu.jit.forms import GENERIC, Form
from hal_cpu.jit.linker import Linked

# Held around every use of LLVM, and across fork, so that no child inherits LLVM in mid-call.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def compile_object(text: str, form: Form, *, vectorize: bool = False) -> bytes:
    """Compile LLVM IR. Our own kernels are vectorised and unrolled already; a user's may not be."""
    # A context of its own gives back the types and constants that the module made.
    with (
        lock,
        binding.create_context() as context,
        _machine(form) as machine,
        binding.parse_assembly(text, context) as module,
    ):
        _optimise(module, machine, vectorize)
        return bytes(machine.emit_object(module))


def compile_assembly(text: str, form: Form) -> str:
    """Return the assembly that `compile_object` would encode, for reading."""
    with lock, _machine(form) as machine, binding.parse_assembly(text) as module:
        _optimise(module, machine, vectorize=False)
        return str(machine.emit_assembly(module))


def link(object_code: bytes) -> Linked:
    """Put any object code into executable memory."""
    # An engine must start with a module, and would compile it, empty as it is.
    with lock, binding.parse_assembly("") as empty:
        engine = binding.create_mcjit_compiler(empty, _machine(GENERIC))
        engine.remove_module(empty)
        engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        engine.finalize_object()

    def find(name: str) -> int:
        with lock:
            return int(engine.get_function_address(name))

    def free() -> None:
        with lock:
            engine.close()

    return find, free


@functools.cache
def _initialise() -> None:
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise UnsupportedError(f"The CPU's kernels cannot run here: {error}") from error
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()


def _machine(form: Form) -> Any:
    _initialise()
    if form.triple != GENERIC.triple:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(form.triple)
    return target.create_target_machine(cpu=form.cpu, features=form.extension, jit=True)


def _optimise(module: Any, machine: Any, vectorize: bool) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    with binding.create_pipeline_tuning_options(speed_level=2 if vectorize else 1) as tuning:
        tuning.loop_vectorization = tuning.slp_vectorization = vectorize
        tuning.loop_unrolling = tuning.loop_interleaving = vectorize
        with (
            binding.create_pass_builder(machine, tuning) as passes,
            passes.getModulePassManager() as manager,
        ):
            manager.run(module, passes)

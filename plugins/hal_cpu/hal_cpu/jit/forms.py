"""The vector units that kernels are generated for."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

from hal_core.contract import ArgumentError


class Dot(NamedTuple):
    """How 8-bit numbers are multiplied and summed in 32-bit lanes. The weights are signed."""

    intrinsic: str = ""
    """LLVM's name for the instruction, if there is one."""
    depth: int = 2
    """The products in each lane: 4 of bytes, or 2 of bytes that are widened to 16 bits."""
    signed: bool = False
    """The other operand is signed too."""


class Form(NamedTuple):
    """All that generated code assumes about a processor, and so part of its cache key."""

    name: str
    triple: str
    cpu: str
    """A feature level as LLVM names it; never the host's model, so that `needs` is the truth."""
    needs: str
    vector_bytes: int
    register_tiles: tuple[tuple[int, int], ...]
    """The (rows, vectors) of sums that a matrix product may keep in registers, best first."""
    converts_half: bool = False
    masked_loads: int = 0
    """The smallest item, in bytes, that has a fast masked load; 0 if none has."""
    masked_stores: int = 0
    dot: Dot = Dot()
    pair_dot: str = ""
    """LLVM's name for the instruction that adds two products of bfloat16 to each float32."""
    extension: str = ""
    """What it adds to the feature level, as LLVM spells that."""


_LLVM_NAMES = {
    "bmi1": "bmi",
    "abm": "lzcnt",
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "avx_vnni": "avxvnni",
    "asimddp": "dotprod",
}


def _host_triple() -> str:
    machine = os.uname().machine
    if sys.platform == "linux" and machine in ("x86_64", "aarch64"):
        return f"{machine}-unknown-linux-gnu"
    from llvmlite import binding

    return str(binding.get_process_triple())


def _host_features() -> set[str]:
    """Ask Linux, which lists only what it has enabled, since LLVM is costly to load."""
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            flags = re.search(r"^(?:flags|Features)\s*:(.*)", file.read(1 << 14), re.M)
    except OSError:
        flags = None
    if flags:
        return {_LLVM_NAMES.get(flag, flag) for flag in flags[1].split()}
    from llvmlite import binding

    return {name for name, present in binding.get_host_cpu_features().items() if present}


_HOST = _host_triple()
_X86 = _HOST if _HOST.startswith("x86_64") else "x86_64-unknown-linux-gnu"
_ARM = _HOST if _HOST.startswith(("aarch64", "arm64")) else "aarch64-unknown-linux-gnu"
_LEVEL_3 = "avx2 fma f16c bmi bmi2 lzcnt movbe"

AVX512 = Form(
    name="avx512",
    triple=_X86,
    cpu="x86-64-v4",
    needs=f"{_LEVEL_3} avx512f avx512bw avx512cd avx512dq avx512vl",
    vector_bytes=64,
    register_tiles=((6, 4), (6, 3), (6, 2), (8, 1)),
    converts_half=True,
    masked_loads=1,
    masked_stores=1,
    dot=Dot("llvm.x86.avx512.pmaddw.d.512"),
)
# AVX2 has masked stores too, but they are microcoded on AMD's processors.
AVX2 = Form(
    name="avx2",
    triple=_X86,
    cpu="x86-64-v3",
    needs=_LEVEL_3,
    vector_bytes=32,
    register_tiles=((6, 2), (4, 3), (8, 1)),
    converts_half=True,
    masked_loads=4,
    dot=Dot("llvm.x86.avx2.pmadd.wd"),
)
NEON = Form(
    name="neon",
    triple=_ARM,
    cpu="generic",
    needs="",
    vector_bytes=16,
    register_tiles=((5, 4), (6, 3), (8, 2), (8, 1)),
    converts_half=True,
)
GENERIC = Form(
    name="generic",
    triple=_HOST,
    cpu="generic",
    needs="",
    vector_bytes=16,
    register_tiles=((4, 2), (8, 1)),
)


def _with_dot(form: Form, suffix: str, feature: str, dot: Dot) -> Form:
    name, needs = f"{form.name}_{suffix}", f"{form.needs} {feature}"
    return form._replace(name=name, needs=needs, dot=dot, extension=f"+{feature}")


AVX512_VNNI = _with_dot(AVX512, "vnni", "avx512vnni", Dot("llvm.x86.avx512.vpdpbusd.512", 4))
AVX2_VNNI = _with_dot(AVX2, "vnni", "avxvnni", Dot("llvm.x86.avx512.vpdpbusd.256", 4))
NEON_DOT = _with_dot(NEON, "dot", "dotprod", Dot("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, True))
AVX512_BF16 = AVX512_VNNI._replace(
    name="avx512_bf16",
    needs=f"{AVX512_VNNI.needs} avx512bf16",
    pair_dot="llvm.x86.avx512bf16.dpbf16ps.512",
    extension=f"{AVX512_VNNI.extension},+avx512bf16",
)
FORMS = (AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, NEON_DOT, NEON, GENERIC)


def host_forms() -> list[Form]:
    """List the forms that this processor can run, fastest first."""
    features = _host_features()
    return [form for form in FORMS if form.triple == _HOST and features >= set(form.needs.split())]


def chosen_form() -> Form:
    """Return the form that HAL_CPU_FORM names, or else the host's fastest."""
    runnable = host_forms()
    setting = os.environ.get("HAL_CPU_FORM", "").strip()
    for form in runnable:
        if setting.lower() in ("", form.name):
            return form
    raise ArgumentError(
        f"HAL_CPU_FORM is {setting!r}, but this processor runs "
        f"{', '.join(form.name for form in runnable)}. Choose one of those, or unset it."
    )

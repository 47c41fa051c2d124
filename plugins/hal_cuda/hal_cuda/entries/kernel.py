"""From one of our .cu files to an entry's `run`."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

from hal_core.contract import Activation, NumberSpec, Run, TensorSpec, UnsupportedError
from hal_cuda import compiler
from hal_cuda.bindings import driver, tensor_maps
from hal_cuda.bindings.driver import LaunchAttribute
from hal_cuda.modules import Function

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

WIDEST_ACCESS = 16
# Half the range of an int, which leaves room for a kernel's sums of two such numbers.
NARROW_LIMIT = 2**30

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_ADDRESS = "Q"
_STREAM_AT = 32  # in a CUlaunchConfig


class Divisor(NamedTuple):
    """The `Divisor` of common.cuh."""

    value: int
    multiplier: int
    shift: int


def divisor(value: int) -> Divisor:
    """Return what divides any number below 2**31 by `value` with one multiplication."""
    shift = (value - 1).bit_length()
    return Divisor(value, (((1 << shift) - value) << 32) // value + 1, shift)


def divisors(values: Sequence[int]) -> list[Divisor]:
    """Return a divisor for each value."""
    return [divisor(value) for value in values]


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is not below `least`."""
    return 1 << max(least - 1, 0).bit_length()


def padded_axes(count: int) -> int:
    """Round a count of axes up, since each is another kernel to compile."""
    return count if count <= 2 else count + -count % 4


def walk(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Any]:
    """Return the `Walk` of walk.cuh, of `padded_axes` axes, given each operand's strides."""
    spare = padded_axes(len(shape)) - len(shape)
    return [divisors([*[1] * spare, *shape]), [[*[0] * spare, *steps] for steps in strides]]


def allows_vectors(spec: TensorSpec | None, axis: int, width: int) -> bool:
    """Say whether an operand can be accessed `width` elements at a time along `axis`."""
    if spec is None or width == 1:
        return True
    axis %= spec.ndim
    others = [spec.strides[i] for i in range(spec.ndim) if i != axis and spec.shape[i] > 1]
    return (
        spec.strides[axis] == 1
        and spec.alignment >= min(width * spec.dtype.itemsize, WIDEST_ACCESS)
        and all(number % width == 0 for number in (spec.shape[axis], *others))
    )


def vector_width(specs: Sequence[TensorSpec | None], axis: int, most: int) -> int:
    """Return the widest vector, up to `most`, that all these operands allow."""
    while not all(allows_vectors(spec, axis, most) for spec in specs):
        most //= 2
    return most


def epilogue_settings(
    y: TensorSpec, bias: TensorSpec | None, has_residual: bool, activation: Activation | None
) -> dict[str, object]:
    """Return the settings that epilogue.cuh needs."""
    return {
        "T": y.dtype.name,
        "BIAS": (bias or y).dtype.name,
        "HAS_BIAS": bias is not None,
        "HAS_RESIDUAL": has_residual,
        "ACTIVATION": activation or "none",
    }


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One launch of one of our kernels. Describing it is cheap; `build` compiles it."""

    file: str
    """Its name in kernels/, without `.cu`."""
    function: str | None = None
    """The file's name, unless given."""
    settings: Mapping[str, object]
    """Macros. THREADS and WIDE are added."""
    sizes: Mapping[str, Any]
    """The members of the file's `Sizes`, in order: numbers, divisors and lists of them.
    One called `is_urgent` is set at each launch, from the stream."""
    operands: Sequence[TensorSpec | None]
    """What it touches, to judge whether 32-bit offsets will do."""
    maps: Sequence[tensor_maps.TensorMap] = ()
    """Of the first operands. They come first, and the kernel takes all arguments as one struct."""
    blocks: int
    threads: int = 256
    shared_bytes: int = 0
    cluster: int = 1
    takes_workspace: bool = False
    counts_to: int = 0
    """A further number that 32 bits may not hold."""

    def source(self) -> str:
        """Return the whole text to compile."""
        return _source(self.file, self._macros(), len(self._packed_sizes(False)))

    def build(self, context: CudaContext, pointers: int | None = None) -> Run:
        """Return a `run` that passes its buffers (one for each operand, unless `pointers` says
        otherwise), then the workspace if that is taken, then the sizes. A number goes by value."""
        sizes = self._packed_sizes(False), self._packed_sizes(True)
        if len(sizes[0]) + 8 * (len(self.operands) + 1) > driver.MOST_ARGUMENT_BYTES:
            raise UnsupportedError("its operands and axes are too many for a kernel's arguments")
        function = self._load(context)
        chosen = {LaunchAttribute.CLUSTER_DIMENSION: self.cluster} if self.cluster > 1 else {}
        if context.has_early_launch:
            chosen[LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION] = 1
        attributes = driver.launch_attributes(chosen)
        shape = (self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes)
        config = driver.LAUNCH_CONFIG.pack(*shape, 0, ctypes.addressof(attributes), len(chosen))
        slots = (
            [_slot(spec) for spec in self.operands] if pointers is None else [_ADDRESS] * pointers
        )
        run = _launcher(function, config, slots, self.takes_workspace, sizes, self.maps)
        run.__dict__["kept_alive"] = function, attributes
        return run

    def _load(self, context: CudaContext) -> Function:
        key = (self.file, self.function, self._macros())
        function: Function | None = context.kernels.get(key)
        if function is None:
            options = compiler_options(context.capability)
            cubin = compiler.compile_cached(self.source(), f"{self.file}.cu", options)
            function = Function(context, cubin, self.function or self.file)
            context.kernels.put(key, function)
        return function

    def _macros(self) -> tuple[tuple[str, str], ...]:
        reaches = [
            abs(end) // spec.dtype.itemsize for spec in self.operands if spec for end in spec.extent
        ]
        numbers = [self.blocks * self.threads, self.counts_to, *reaches]
        numbers += _magnitudes(list(self.sizes.values()))
        settings = {**self.settings, "THREADS": self.threads, "WIDE": max(numbers) >= NARROW_LIMIT}
        return tuple(
            (name, str(int(value) if isinstance(value, bool) else value))
            for name, value in settings.items()
        )

    def _packed_sizes(self, is_urgent: bool) -> bytes:
        return _pack(
            [is_urgent if name == "is_urgent" else value for name, value in self.sizes.items()]
        )


def build_in_turn(context: CudaContext, kernels: Sequence[Kernel]) -> Run:
    """Return a `run` that launches each of these with the same buffers and workspace."""
    runs = [kernel.build(context) for kernel in kernels]

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        for step in runs:
            step(stream, buffers, workspace)

    return run if len(runs) > 1 else runs[0]


def _slot(spec: TensorSpec | None) -> str:
    """Return the `struct` format of an operand's 8 bytes among a kernel's arguments."""
    if isinstance(spec, NumberSpec):
        return f"{spec.dtype.char}{8 - spec.dtype.itemsize}x"
    return _ADDRESS


def _launcher(
    function: Function,
    config: bytes,
    slots: Sequence[str],
    takes_workspace: bool,
    by_urgency: tuple[bytes, bytes],
    maps: Sequence[tensor_maps.TensorMap],
) -> Run:
    """Return a `run` that fills its stream's `launch_area`, and launches that."""
    count = len(slots) + takes_workspace
    before, nbytes = config[:_STREAM_AT], len(by_urgency[0])
    after = config[_STREAM_AT + 8 :] + struct.pack("Q", 8 * count + nbytes)
    arguments = f"{tensor_maps.NBYTES}s" * len(maps) + "".join(slots) + _ADDRESS * takes_workspace
    write = struct.Struct(f"{len(before)}sQ{len(after)}s{arguments}{nbytes}s").pack_into
    numbers = [place for place, slot in enumerate(slots) if slot != _ADDRESS]
    launch = driver.library().cuLaunchKernelEx
    handle = ctypes.c_void_p.from_param(function.handle.value)

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        addresses = [0 if buffer is None else buffer.address for buffer in buffers]
        for place in numbers:
            addresses[place] = buffers[place].handle
        if takes_workspace:
            addresses.append(0 if workspace is None else workspace.address)
        sizes = by_urgency[stream.is_urgent]
        write(stream.launch, 0, before, stream.handle, after, *addresses, sizes)
        if status := launch(stream.launch_config, handle, None, stream.launch_extra):
            raise driver.error("cuLaunchKernelEx", status)

    # As one parameter, which the driver places: a map's alignment would leave a gap in a buffer.
    def run_with_maps(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        addresses = [0 if buffer is None else buffer.address for buffer in buffers]
        encoded = map(tensor_maps.encoded, maps, addresses)
        sizes = by_urgency[stream.is_urgent]
        write(stream.launch, 0, before, stream.handle, after, *encoded, *addresses, sizes)
        if status := launch(stream.launch_config, handle, stream.launch_struct, None):
            raise driver.error("cuLaunchKernelEx", status)

    # The two usual forms are written out, which saves a twentieth of a whole call.
    def run_three(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        a, b, c = buffers
        b = 0 if b is None else b.address
        sizes = by_urgency[stream.is_urgent]
        write(stream.launch, 0, before, stream.handle, after, a.address, b, c.address, sizes)
        if status := launch(stream.launch_config, handle, None, stream.launch_extra):
            raise driver.error("cuLaunchKernelEx", status)

    def run_five(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        a, b, c, d, e = buffers
        a, b, e = a.address, b.address, e.address
        c, d = 0 if c is None else c.address, 0 if d is None else d.address
        sizes = by_urgency[stream.is_urgent]
        write(stream.launch, 0, before, stream.handle, after, a, b, c, d, e, sizes)
        if status := launch(stream.launch_config, handle, None, stream.launch_extra):
            raise driver.error("cuLaunchKernelEx", status)

    if maps:
        return run_with_maps
    return run if takes_workspace or numbers else {3: run_three, 5: run_five}.get(count, run)


def compiler_options(capability: tuple[int, int]) -> list[str]:
    """Return NVRTC's options for our kernels. Hopper's own matrix instructions need the `a`."""
    target = "sm_{}{}".format(*capability) + ("a" if capability == (9, 0) else "")
    return [f"-arch={target}", "-std=c++17"]


def _pack(value: Any) -> bytes:
    if isinstance(value, list | tuple):
        return b"".join(map(_pack, value))
    return struct.pack("d" if isinstance(value, float) else "q", value)


def _magnitudes(value: Any) -> Iterator[int]:
    if isinstance(value, Divisor):
        yield value.value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _magnitudes(item)
    elif not isinstance(value, float):
        yield abs(value)


def _source(file: str, macros: Sequence[tuple[str, str]], sizes_bytes: int) -> str:
    defined = "".join(f"#define {name} {value}\n" for name, value in macros)
    return f"{defined}{_text(f'{file}.cu')}\nstatic_assert(sizeof(Sizes) == {sizes_bytes});\n"


@functools.cache
def _text(name: str) -> str:
    """Return a file with its includes written out, so that the text alone is the cache's key."""
    text = (resources.files("hal_cuda") / "kernels" / name).read_text(encoding="utf-8")
    return f'#line 1 "{name}"\n' + _INCLUDE.sub(
        lambda found: (
            f'{_text(found[1])}\n#line {text.count(chr(10), 0, found.end()) + 2} "{name}"'
        ),
        text,
    )

"""Raw allocation, pinned and foreign memory, and the core's pool on top of them."""

from __future__ import annotations

import numpy as np

import hal_core as hal
from hal_core.contract import Buffer, OutOfMemoryError, UnsupportedError
from hal_core.testing.conformance.catalog import (
    ConformanceError,
    Finding,
    check,
    core,
    native,
    require,
    unsupported,
)
from hal_core.testing.conformance.rig import bytes_at, open_rig
from hal_core.testing.conformance.subject import Subject

_SIZES = (1, 3, 255, 256, 4097, 65536, (1 << 20) + 1)


@check("memory.allocate")
def allocations_are_aligned_and_apart(subject: Subject) -> Finding:
    context = subject.context
    alignment = context.alignment
    require(alignment > 0 and alignment.bit_count() == 1, f"alignment {alignment} is no power of 2")
    with open_rig(subject) as rig:
        taken = [(size, context.allocate(size)) for size in _SIZES * 2]
        for byte, (size, buffer) in enumerate(taken, 1):
            require(isinstance(buffer, Buffer), f"allocate returned {buffer!r}, not a Buffer")
            place = buffer.offset if buffer.address is None else buffer.address
            require(place % alignment == 0, f"{buffer} is not aligned to {alignment} bytes")
            rig.fill(buffer, byte, size)
        for byte, (size, buffer) in enumerate(taken, 1):
            kept = (rig.read(buffer, size) == byte).all()
            require(kept, f"an allocation of {size} bytes did not keep what it was filled with")
        for _, buffer in taken:
            context.free(buffer)
    return native(f"aligned to {alignment} bytes")


@check("memory.exhaustion")
def too_large_a_request_raises_and_does_no_harm(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        try:
            subject.context.allocate(1 << 60)
        except OutOfMemoryError:
            pass
        except Exception as error:
            raise ConformanceError(f"1 EiB gave {error!r}, not OutOfMemoryError") from error
        else:
            raise ConformanceError("1 EiB was allocated; that must raise OutOfMemoryError")
        buffer = rig.allocate(64)
        rig.fill(buffer, 9, 64)
        require((rig.read(buffer, 64) == 9).all(), "the device is spoilt by a refused allocation")
        free = subject.plugin.usage(subject.info).free_memory
        if subject.thorough and free:
            # More than there is in all, which fits only if `free` gives memory back.
            for _ in range(20):
                subject.context.free(subject.context.allocate(free // 16))
    return native()


@check("memory.host_access")
def the_host_and_the_streams_see_the_same_bytes(subject: Subject) -> Finding:
    if not subject.context.host_accessible:
        return unsupported("its memory is not the host's")
    with open_rig(subject) as rig:
        buffer = rig.allocate(256).at(5)
        seen = bytes_at(buffer, 200)
        seen[:] = np.arange(200)
        require((rig.read(buffer, 200) == np.arange(200)).all(), "a copy missed the host's writes")
        rig.fill(buffer, 7, 200)
        rig.finish()
        require((seen == 7).all(), "the host does not see a fill that has ended")
    return native()


@check("memory.pinned")
def pinned_memory_is_copied_both_ways(subject: Subject) -> Finding:
    data = subject.random.integers(0, 256, 100_001, np.uint8)
    with open_rig(subject) as rig:
        pinned = [rig.allocate_pinned(data.size) for _ in range(2)]
        if pinned[0] is None or pinned[1] is None:
            return unsupported("allocate_pinned gives nothing, so ordinary memory is used")
        source, target = bytes_at(pinned[0], data.size), bytes_at(pinned[1], data.size)
        source[:], target[:] = data, 0
        buffer = rig.allocate(data.size)
        rig.upload(buffer, source)
        rig.download(target, buffer)
        rig.finish()
        require((target == data).all(), "data changed on its way from and to pinned memory")
    return native()


@check("memory.foreign")
def a_wrapped_address_is_the_same_memory(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        owned = rig.allocate(1024)
        if owned.address is None:
            return unsupported("its memory has no addresses")
        try:
            wrapped = subject.context.wrap(owned.address + 256, 512)
        except UnsupportedError as error:
            return unsupported(str(error))
        rig.fill(owned, 1, 1024)
        rig.fill(wrapped.at(12), 2, 500)
        expected = np.repeat([1, 2, 1], [268, 500, 256])
        require((rig.read(owned, 1024) == expected).all(), "a write through `wrap` went astray")
    return native()


@check("memory.dlpack")
def an_exported_tensor_is_imported_without_a_copy(subject: Subject) -> Finding:
    if subject.plugin.info.dlpack_device_type is None:
        return unsupported("it has no DLPack device code")
    tensor = subject.device.tensor(np.zeros((4, 6), np.float32))

    class Foreign:
        """Hides the tensor's type, so that the whole protocol is used."""

        __dlpack__ = staticmethod(tensor.__dlpack__)
        __dlpack_device__ = staticmethod(tensor.__dlpack_device__)

    try:
        imported = hal.from_dlpack(Foreign())
    except (UnsupportedError, BufferError) as error:
        return unsupported(str(error))
    require(imported.device.info == subject.info, f"it came back on {imported.device}")
    imported.copy_from(np.full((4, 6), 5, np.float32)).synchronize()
    require((tensor.numpy() == 5).all(), "a write to the import did not reach the original")
    return native()


@check("memory.pool")
def pooled_memory_is_reused_and_given_back(subject: Subject) -> Finding:
    device, size = subject.device, 3 << 20
    device.synchronize()
    device.empty_cache()
    before = device.memory_stats().reserved
    for turn in range(20):
        found = device.tensor(np.full(size, turn, np.uint8)).numpy()
        require((found == turn).all(), "a reused block lost its data")
    grown = device.memory_stats().reserved - before
    require(grown < 15 * size, f"20 tensors, each dropped before the next, hold {grown} bytes")
    require(not device.zeros((size,), "uint8").numpy().any(), "zeros() is not 0 in a reused block")
    device.synchronize()
    device.empty_cache()
    kept = device.memory_stats().reserved - before
    require(kept <= 0, f"empty_cache() left {kept} bytes that nothing uses")
    return core()

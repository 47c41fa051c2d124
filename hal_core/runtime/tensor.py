"""An array in a device's memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from hal_core.contract import ArgumentError, Buffer
from hal_core.runtime import views
from hal_core.runtime.dtypes import DType
from hal_core.runtime.layout import Layout, alignment_of, layout_of
from hal_core.runtime.ordering import Record
from hal_core.runtime.pool import Allocation

if TYPE_CHECKING:
    from hal_core.runtime.device import Device
    from hal_core.runtime.event import Event
    from hal_core.runtime.lane import Lane
    from hal_core.runtime.stream import Stream

NOWHERE = Buffer(handle=None, address=0)
"""The buffer of a tensor without elements."""


class Tensor:
    """Made by a device, an operation or `from_dlpack`. Views share memory and its ordering."""

    __slots__ = ("__weakref__", "_buffer", "_layout", "_owner", "_readonly", "_record", "_whole")

    def __init__(
        self,
        layout: Layout,
        buffer: Buffer,
        record: Record,
        owner: Allocation | None = None,
        whole: bool = True,
        readonly: bool = False,
    ) -> None:
        self._layout = layout
        self._buffer = buffer
        self._record = record
        self._owner = owner
        self._whole = whole  # Writing it leaves nothing of what its record's memory held.
        self._readonly = readonly

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._layout.spec.shape

    @property
    def dtype(self) -> DType:
        """The elements' NumPy type."""
        return self._layout.spec.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
        return self._layout.strides

    @property
    def device(self) -> Device:
        """Where it lies."""
        return self._layout.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._layout.spec.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.spec.size

    @property
    def nbytes(self) -> int:
        """The size of the elements."""
        return self._layout.nbytes

    @property
    def readonly(self) -> bool:
        """Its owner forbids writing, so it cannot be an output."""
        return self._readonly

    def numpy(self, *, copy: bool = True) -> NDArray[Any]:
        """Wait for its contents and return them. `copy=False` gives a view of host memory."""
        from hal_core.runtime import host_copies, interchange

        return host_copies.download(self) if copy else interchange.share_with_numpy(self)

    def to(self, device: Device | str | int, *, stream: Stream | None = None) -> Tensor:
        """Return it on another device, of any vendor; itself if it is already there."""
        from hal_core.runtime import transfer

        return transfer.move(self, device, stream)

    def copy_from(self, src: Any, *, stream: Stream | None = None) -> Event:
        """Queue a copy of an array, or of a tensor on any device, of the same shape into it.

        An array may be reused on return.
        """
        from hal_core.runtime import transfer

        return transfer.copy_into(self, src, stream)

    def reshape(self, *shape: Any) -> Tensor:
        """Return it in another shape: a view where the strides allow, else a copy, as in NumPy."""
        spec = self._layout.spec
        resolved = views.resolve_shape(spec, shape)
        strides = views.reshaped_strides(spec, resolved)
        if strides is not None:
            return self._view(resolved, strides)
        from hal_core.runtime import transfer

        return transfer.duplicate(self, self.device._stream_or_current(None)).reshape(resolved)

    def transpose(self, *axes: Any) -> Tensor:
        """Return a view with the axes in this order, or else reversed."""
        return self._view(*views.transposed(self._layout.spec, axes))

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose()

    def __getitem__(self, index: Any) -> Tensor:
        return self._view(*views.indexed(self._layout.spec, index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor without axes has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise ArgumentError(f"{self!r} has no truth value. Test `numpy()`, or use `is None`.")

    def __iter__(self) -> Iterator[Tensor]:
        return (self[place] for place in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy(copy=copy is not False)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        from hal_core.runtime import interchange

        return interchange.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from hal_core.runtime import interchange

        return interchange.dlpack_device(self.device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        from hal_core.runtime import interchange

        return interchange.cuda_array_interface(self)

    def __reduce__(self) -> Any:
        raise ArgumentError(
            "A tensor cannot be pickled or copied by the copy module. Use `numpy()` to send it to "
            "another process, or `hal.copy` for a copy on its device."
        )

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype.name}, device={self.device})"

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Tensor:
        base = self._layout
        spec, buffer, alignment = base.spec, self._buffer, base.spec.alignment
        if offset:
            buffer = buffer.at(offset * spec.dtype.itemsize)
            alignment = buffer_alignment(base.device, buffer)
        layout = layout_of(base.device, shape, strides, spec.dtype, alignment)
        whole = self._whole and layout.nbytes == base.nbytes
        return Tensor(layout, buffer, self._record, self._owner, whole, self._readonly)


def buffer_alignment(device: Device, buffer: Buffer) -> int:
    """Return what is known of a place's alignment."""
    if buffer.address is not None:
        return alignment_of(buffer.address)
    return alignment_of(buffer.offset | device._open().context.alignment)


def new_tensor(layout: Layout, lane: Lane | None) -> Tensor:
    """Allocate a dense tensor, for work on `lane` or else for the host."""
    if not layout.nbytes:
        return Tensor(layout, NOWHERE, Record())
    opened = layout.device._open() if lane is None else lane.opened
    allocation = opened.pool.allocate(layout.block_bytes, lane)
    block = allocation.block
    return Tensor(layout, block.buffer, block, allocation)

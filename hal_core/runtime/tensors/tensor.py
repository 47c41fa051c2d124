"""An array in a device's memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from hal_core.contract import ArgumentError
from hal_core.contract._arrays import DType
from hal_core.contract._lazy import LazyModule
from hal_core.contract.specs import reshaped_strides
from hal_core.runtime.tensors import indexing
from hal_core.runtime.tensors.view import View

# The core's one import from a higher floor: a tensor's methods run work.
if TYPE_CHECKING:
    from hal_core.runtime import tensor_methods as above
    from hal_core.runtime.tensor_methods import Device, Event, Stream
else:
    above = LazyModule("hal_core.runtime.tensor_methods")


class Tensor:
    """An array on a device, made by the device, an operation or `from_dlpack`.

    Indexing with integers, slices, `None` and `...` gives a view, as in NumPy. Views share memory,
    and work on them runs in the order in which it was submitted.

    Example:
        >>> x = hal.device("cpu").tensor([[1, 2, 3], [4, 5, 6]])
        >>> x[:, ::2].T.numpy().tolist()
        [[1, 4], [3, 6]]
    """

    __slots__ = ("__weakref__", "_view")

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._view.layout.spec.shape

    @property
    def dtype(self) -> DType:
        """The elements' NumPy type."""
        return self._view.layout.spec.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
        return self._view.layout.spec.byte_strides

    @property
    def device(self) -> Device:
        """Where it lies."""
        return above.facade(self._view.layout.device)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._view.layout.spec.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.layout.spec.size

    @property
    def nbytes(self) -> int:
        """The size of the elements."""
        return self._view.layout.nbytes

    @property
    def readonly(self) -> bool:
        """Its owner forbids writing, so it cannot be an output."""
        return self._view.readonly

    def numpy(self, *, copy: bool = True) -> NDArray[Any]:
        """Wait for its contents, and for no other work, and return them.

        Args:
            copy: With False the array shares the tensor's memory, which must be the host's.

        Returns:
            An array of its shape and type.

        Raises:
            BackendError: The work that should have written it failed.
            ArgumentError: `copy` is False, but the host cannot address the memory.
            CaptureError: A graph is being captured, or its graph has not been replayed yet.
        """
        return above.numpy(self._view, copy)

    def to(self, device: Device | str | int, *, stream: Stream | None = None) -> Tensor:
        """Return it on another device, of any vendor.

        Args:
            device: Anything that `hal.device` takes.
            stream: A stream of either device; by default the accelerator's current one.

        Returns:
            A copy, or the tensor itself if it is already there.

        Raises:
            DeviceNotFoundError: There is no such device.
            OutOfMemoryError: The copy does not fit there.
        """
        moved = above.move(self._view, device, stream)
        return self if moved is self._view else Tensor(moved)

    def copy_from(self, src: Any, *, stream: Stream | None = None) -> Event:
        """Queue a copy into it.

        Args:
            src: An array, or a tensor on any device, of the same shape. An array may be reused on
                return. It is converted to a floating-point type, or to an integer type that holds
                its values.
            stream: A stream of either device; by default the accelerator's current one.

        Returns:
            The event of the copy's end.

        Raises:
            ArgumentError: The shapes differ, values would be lost, or the tensor is read-only.
        """
        return above.copy_from(self._view, src, stream)

    def reshape(self, *shape: Any) -> Tensor:
        """Return the same elements in another shape.

        Args:
            *shape: The sizes, one by one or as a sequence. One may be -1, and is worked out.

        Returns:
            A view where the strides allow one, else a copy, as in NumPy.

        Raises:
            ArgumentError: The shape has another number of elements.
        """
        view = self._view
        resolved = indexing.resolve_shape(view.layout.spec, shape)
        strides = reshaped_strides(view.layout.spec, resolved)
        if strides is None:
            return Tensor(above.contiguous(view)).reshape(resolved)
        return Tensor(view.part(resolved, strides))

    def transpose(self, *axes: Any) -> Tensor:
        """Put the axes in another order.

        Args:
            *axes: Each axis once, one by one or as a sequence. With none they are reversed.

        Returns:
            A view.

        Raises:
            ArgumentError: An axis is missing or repeated.
        """
        return Tensor(self._view.part(*indexing.transposed(self._view.layout.spec, axes)))

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose()

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor(self._view.part(*indexing.indexed(self._view.layout.spec, index)))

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
        return above.exporting.dlpack(self._view, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return above.exporting.dlpack_device(self._view.layout.device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return above.exporting.cuda_array_interface(self._view)

    def __reduce__(self) -> Any:
        raise ArgumentError(
            "A tensor cannot be pickled or copied by the copy module. Use `numpy()` to send it to "
            "another process, or `hal.copy` for a copy on its device."
        )

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype.name}, device={self.device})"


def view_of(tensor: Tensor) -> View:
    """Return the view behind a tensor."""
    return tensor._view

"""An array in a device's memory."""

from __future__ import annotations

import operator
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
    from hal_core.ops import tensor_methods as above
    from hal_core.ops.tensor_methods import Device, Event, Stream
else:
    above = LazyModule("hal_core.ops.tensor_methods")


__all__ = ["Tensor", "above", "view_of"]


class _NotOneError(ArgumentError, TypeError):
    """A TypeError too, as `float` of a list is."""


def _operators(name: str) -> tuple[Any, Any, Any]:
    """Return an operator's three methods: plain, reflected and in place."""
    return (
        lambda self, other: above.operate(name, self, other),
        lambda self, other: above.operate(name, other, self),
        lambda self, other: above.operate(name, self, other, out=self),
    )


def _reduction(name: str) -> Any:
    def method(self: Tensor, *args: Any, **keywords: Any) -> Any:
        function = getattr(above.reductions, name)
        # `numpy.sum(t)` calls this too, with `out`, and must give an array.
        if "out" in keywords and not isinstance(keywords["out"], Tensor):
            return getattr(self.numpy(), name)(*args, **keywords)
        return function(self, *args, **keywords)

    method.__name__, method.__qualname__ = name, f"Tensor.{name}"
    method.__doc__ = f"""Do `hal.{name}`.

        Args:
            *args: Its arguments after the first.
            **keywords: Its keyword arguments.

        Returns:
            Its result.
        """
    return method


class Tensor:
    """An array on a device, made by the device, an operation or `from_dlpack`.

    Indexing with integers, slices, `None` and `...` gives a view, as in NumPy. Views share memory,
    and work on them runs in the order in which it was submitted. Integer tensors, arrays and lists
    index too, and give a copy. `t[index] = value` writes.

    The arithmetic, comparison and bitwise operators and `@` take tensors and numbers. With a NumPy
    array they give a NumPy array. `==` is elementwise, and the hash goes by identity.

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

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ArgumentError(f"mT needs two axes, but the tensor has shape {self.shape}.")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """Do `hal.astype`.

        Args:
            dtype: The new type.
            copy: With False, a tensor that has the type already is returned itself.

        Returns:
            A tensor of that type.
        """
        return above.functions.astype(self, dtype, copy=copy)

    def item(self) -> Any:
        """Wait for its one element.

        Returns:
            A Python number.

        Raises:
            ArgumentError: It has another number of elements.
        """
        if self.size != 1:
            raise _NotOneError(f"{self!r} is not one number. Index it, or use `any` or `all`.")
        return self.numpy().item()

    sum, prod, mean, var = map(_reduction, ("sum", "prod", "mean", "var"))
    max, min, argmax, argmin = map(_reduction, ("max", "min", "argmax", "argmin"))
    any, all = map(_reduction, ("any", "all"))

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __gt__ = _operators("less")[:2]
    __le__, __ge__ = _operators("less_equal")[:2]
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]
    __hash__ = object.__hash__
    __array_priority__ = -1  # Above NumPy's scalars, which count as numbers, and below its arrays.

    def __neg__(self) -> Any:
        return above.operate("negative", self)

    def __pos__(self) -> Any:
        return above.operate("positive", self)

    def __abs__(self) -> Any:
        return above.operate("abs", self)

    def __invert__(self) -> Any:
        return above.operate("bitwise_invert", self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __getitem__(self, index: Any) -> Tensor:
        items = index if isinstance(index, tuple) else (index,)
        if any(map(indexing.is_array, items)):
            return above.subscripts.select(self, items)
        return Tensor(self._view.part(*indexing.indexed(self._view.layout.spec, index)))

    def __setitem__(self, index: Any, value: Any) -> None:
        above.subscripts.assign(self, index if isinstance(index, tuple) else (index,), value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor without axes has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ArgumentError(f"{self!r} has no truth value. Use `any`, `all` or `is None`.")
        return bool(self.item())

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
        # In public terms alone, so that a pickle has no format of ours.
        return operator.methodcaller("tensor", self.numpy()), (self.device,)

    def __str__(self) -> str:
        return above.text(self)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype.name}, device={self.device})"


def view_of(tensor: Tensor) -> View:
    """Return the view behind a tensor."""
    return tensor._view

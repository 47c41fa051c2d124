"""A way to solve one kind of problem with CNNL, and how it becomes an entry."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from hal_core.contract import (
    MAX_ALIGNMENT,
    BackendError,
    BackendUnavailableError,
    DeviceLostError,
    Entry,
    HalError,
    HalWarning,
    Packing,
    Problem,
    Run,
    TensorSpec,
    UnsupportedError,
    dense_strides,
)
from hal_mlu.bindings import enums
from hal_mlu.entries import known_answers
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.session import INT_MAX, Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

FLOAT32 = np.dtype(np.float32)
_Problem = TypeVar("_Problem", bound=Problem)


@dataclass(frozen=True, kw_only=True)
class Method(Generic[_Problem]):
    """`samples` gives tiny problems that take the same path through `prepare` as a real one."""

    name: str
    prepare: Callable[[Session, _Problem], Call]
    samples: Callable[[_Problem], Iterable[Sample]]
    rank: int = 50
    reduced_precision: bool = False
    declines: bool = False
    """What CNNL lacks is raised from the hook, so that no decomposition counts on this entry."""

    def offer(self, context: MluContext, problem: _Problem) -> list[Entry]:
        """Return its entry. One that cannot work is offered too, so that the user learns why."""
        if any(spec and not _fits_32_bits(spec) for spec in problem.operands):
            raise UnsupportedError("CNNL's sizes and strides must fit in 32 bits")
        try:
            session = Session.of(context)
            with session.lock:
                call = self.prepare(session, problem)
        except DeviceLostError:
            raise
        except BackendUnavailableError as error:
            return [self._refusal(UnsupportedError(f"{error}. {error.fix}".rstrip(".")))]
        except BackendError as error:
            if enums.header_path() is None:
                error.args = (f"{error} {enums.HEADER_ADVICE}",)
            return [self._refusal(error)]
        except HalError as error:
            if self.declines and isinstance(error, UnsupportedError):
                raise
            return [self._refusal(error)]

        def build() -> Run:
            with session.lock:
                for check in call.checks:
                    check()
                self.check(session, problem)
            if call.limit:
                warnings.warn(call.limit, HalWarning, stacklevel=2)
            return call.run

        pack = call.pack
        return [
            replace(
                self._entry(build),
                workspace_bytes=call.workspace_bytes,
                packing=pack and Packing(nbytes=call.packed_bytes, build=lambda: pack, key="HWCN"),
                deterministic=call.deterministic,
                transform=call.transform,
            )
        ]

    def check(self, session: Session, problem: _Problem) -> None:
        """Raise unless the samples of this problem are right."""
        for sample in self.samples(problem):
            refusal = known_answers.verdict(
                session, self.name, sample, self.prepare, self.reduced_precision
            )
            if refusal is not None:
                raise refusal.with_traceback(None)

    def _entry(self, build: Callable[[], Run]) -> Entry:
        return Entry(
            name=self.name, build=build, rank=self.rank, reduced_precision=self.reduced_precision
        )

    def _refusal(self, error: HalError) -> Entry:
        def build() -> Run:
            raise error.with_traceback(None)

        return self._entry(build)


def computes_in(context: MluContext, dtype: np.dtype[Any]) -> bool:
    """Say whether CNNL calculates with this type here. The core widens a half type if not."""
    if dtype.name == "bfloat16":
        return context.has_bfloat16
    return dtype.name in ("float16", "float32")


def require_float_products(context: MluContext) -> None:
    """Raise UnsupportedError on a card that cannot convolve floats or multiply their matrices."""
    if context.generation < 3:
        raise UnsupportedError("before the MLU300 series, CNNL does this in fixed-point only")


def may_round(context: MluContext, problem: Problem) -> bool:
    """Say whether an entry that uses TF32 is worth offering."""
    output = problem.operands[-1]
    is_float32 = output is not None and output.dtype == FLOAT32
    return is_float32 and context.has_tf32 and problem.options.allow_tf32


def dense(
    dtype: np.dtype[Any], shape: Sequence[int], order: Sequence[int] | None = None
) -> TensorSpec:
    """Return the spec of a tensor without gaps."""
    strides = dense_strides(shape, order)
    return TensorSpec(shape=tuple(shape), strides=strides, dtype=dtype, alignment=MAX_ALIGNMENT)


def stored(spec: TensorSpec) -> TensorSpec:
    """Return it with a size of 1 on its broadcast axes."""
    sizes = (size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True))
    return replace(spec, shape=tuple(sizes))


def _fits_32_bits(spec: TensorSpec) -> bool:
    """Which operations of which release take larger tensors is unknown."""
    low, high = spec.extent
    return (high - low) // spec.dtype.itemsize <= INT_MAX

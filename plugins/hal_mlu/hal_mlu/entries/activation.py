"""Activations."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hal_core.contract import Activation, ElementwiseProblem, Entry, TensorSpec, UnsupportedError
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.bindings.library import BOOL, INT
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import FLOAT32, Method, dense
from hal_mlu.entries.session import Descriptor, Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_SETTERS = (
    "cnnlSetActivationDescriptor_v6",
    "cnnlSetActivationDescAttr",
    "cnnlSetActivationDescriptor_v5",
)
# Beyond relu6's corner, where the tanh form of gelu is furthest off, and NaN.
_TELLING_INPUTS = (7.5, 100, -100, -2.7, 0, math.nan)


def entries(context: MluContext, problem: ElementwiseProblem) -> list[Entry]:
    """Offer CNNL's, for a dense input."""
    return _METHOD.offer(context, problem) if problem.a.is_contiguous else []


def _prepare(session: Session, problem: ElementwiseProblem) -> Call:
    assert problem.activation is not None
    return activate(session, problem.activation, problem.y)


def activate(session: Session, activation: Activation, spec: TensorSpec) -> Call:
    """Return the call from its first buffer to its last, both of this dense spec."""
    settings = _settings(session, activation)
    tensor = session.tensor(spec.dtype, (spec.size,))

    def run(stream: Any, buffers: Sequence[Any], workspace: None) -> None:
        x, y = (tensor, buffers[0].address), (tensor, buffers[-1].address)
        stream.submit_cnnl("cnnlActivationForward", settings, None, *x, None, *y)

    return Call(run=run)


def _settings(session: Session, activation: Activation) -> Descriptor:
    settings, setter = session.new("ActivationDescriptor"), cnnl.first_of(*_SETTERS)
    by_tanh = activation is Activation.GELU_TANH
    mode = enums.value(f"ACTIVATION_{'GELU' if by_tanh else activation.name}")
    nan = enums.value("PROPAGATE_NAN")
    if by_tanh and setter.endswith("_v5"):
        raise UnsupportedError(f"{setter} cannot ask for the tanh form of gelu")
    if setter.endswith("Attr"):
        attributes: dict[str, ctypes.c_int | ctypes.c_bool] = {
            "MODE": INT(mode),
            "PREFERENCE": INT(enums.value("COMPUTATION_HIGH_PRECISION")),
            "NAN_PROP": INT(nan),
            "APPROXIMATE": BOOL(by_tanh),
        }
        for name, value in attributes.items():
            attribute = enums.value(f"ACTIVATION_{name}")
            cnnl.call(setter, settings, attribute, ctypes.byref(value), ctypes.sizeof(value))
        return settings
    precise = enums.value("ACTIVATION_HIGH_PRECISION")
    coefficient = 6 if activation is Activation.RELU6 else 0
    unused = (0, 0, 0, False)  # the sliced axis, gamma, scale and is_result
    approximate = [by_tanh] if setter.endswith("_v6") else []
    cnnl.call(setter, settings, mode, precise, nan, coefficient, *unused, *approximate)
    return settings


def _samples(problem: ElementwiseProblem) -> Iterator[Sample]:
    # float32 comes first, since the rounding of a half type would hide an approximation.
    for dtype in dict.fromkeys([FLOAT32, problem.y.dtype]):
        spec = dense(dtype, (64,))
        tiny = ElementwiseProblem(kind=problem.kind, a=spec, y=spec, activation=problem.activation)
        what = f"{dtype.name} {problem.activation}"
        yield Sample(what, tiny, _TELLING_INPUTS, (-5, 5))
        yield Sample(f"{what} in place", tiny, _TELLING_INPUTS, (-5, 5), in_place=True)


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples)

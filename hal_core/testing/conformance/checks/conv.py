"""Convolution in its three directions, and the ways in which its numbers are known to go wrong."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.contract import Activation, Direction, Options, reference
from hal_core.testing.conformance.cases import Case, well_conditioned
from hal_core.testing.conformance.catalog import (
    FLOAT_TYPES,
    Finding,
    check,
    core,
    require,
    unsupported,
)
from hal_core.testing.conformance.conv_cases import (
    Geometry,
    conv_case,
    odd,
    random_case,
    random_inputs,
    realistic,
    regular,
)
from hal_core.testing.conformance.operands import (
    DENSE,
    Layout,
    channels_last,
    scattered,
    shifted,
)
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import Calls, quiet_fallback, survey

_LAST = partial(channels_last, 4)
_LAYERS = (
    regular(1, 64, 64, (16, 16), 3),
    regular(2, 32, 32, (9, 9), 3, groups=32),
    regular(1, 3, 64, (24, 24), 7, stride=2),
    regular(2, 64, 64, (8, 8), 1),
)


@check("conv.{direction}.{dtype}", direction=Direction, dtype=FLOAT_TYPES)
def every_entry_matches_the_reference(
    subject: Subject, direction: Direction, dtype: str
) -> Finding:
    """Networks' layers in the layouts that networks use, then odd ones in any layout."""
    shuffled = sorted(subject.activations, key=lambda _: subject.random.random())
    activations = itertools.cycle([None, Activation.RELU, *shuffled])

    def draw(geometry: Geometry, layout: Callable[[], Layout], constant: bool) -> Case:
        case = partial(random_case, subject, geometry, direction, dtype, layout)
        return well_conditioned(
            partial(case, activation=next(activations), constant_weights=constant)
        )

    def cases() -> Iterator[Case]:
        for turn in subject.rounds():
            layers = realistic(subject)
            for geometry in layers:
                last = partial(channels_last, len(geometry.sizes) + 2)
                yield draw(geometry, last, turn % 2 == 0)
            yield draw(subject.pick(layers), lambda: DENSE, False)
            yield draw(subject.pick(layers[:4]), lambda: shifted(subject, _LAST()), False)
            for rank in (1, 2, 3):
                yield draw(odd(subject, rank), partial(scattered, subject, rank + 2), False)
            rank = subject.between(1, 3)
            yield draw(odd(subject, 2), _LAST, subject.chance())
            yield draw(
                odd(subject, rank), partial(scattered, subject, rank + 2, reverse=True), False
            )

    return survey(subject, cases())


@check("conv.adjoints")
def the_three_directions_are_adjoint(subject: Subject) -> Finding:
    """<conv(x, w), dy> = <x, dx> = <w, dw>, which holds whatever the reference says."""
    geometries = [odd(subject, rank) for _ in subject.rounds() for rank in (1, 2, 3)]
    geometries += realistic(subject) if subject.thorough else _LAYERS[:2]
    calls = Calls()
    for geometry, dtype in zip(geometries, itertools.cycle(["float32", "float64"])):
        arrays = [subject.random.standard_normal(s).astype(dtype) for s in geometry.shapes.values()]
        x, w, dy = (subject.device.tensor(array) for array in arrays)
        with hal.options(host_fallback=True), quiet_fallback():
            results = (
                calls.run(hal.conv_backward_data, dy, w, x.shape, **geometry.settings),
                calls.run(hal.conv_backward_weights, x, dy, w.shape, **geometry.settings),
                calls.run(hal.conv, x, w, **geometry.settings),
            )
        terms = [a.astype(float) * r.numpy() for a, r in zip(arrays, results, strict=True)]
        products = [float(term.sum()) for term in terms]
        scale = max(float(np.linalg.norm(term)) for term in terms)
        require(
            np.ptp(products) <= reference.TOLERANCE[dtype] * scale,
            f"<x, dx>, <w, dw> and <y, dy> are {products} for {dtype} and {geometry}",
        )
    return calls.finding(f"{len(geometries)} problems, with the entries that the core chose")


@check("conv.empty_batch")
def an_empty_batch_gives_empty_results_and_a_zero_gradient(subject: Subject) -> Finding:
    device = subject.device
    x, dy = device.empty((0, 4, 6, 6), "float32"), device.empty((0, 8, 4, 4), "float32")
    w = device.tensor(np.ones((8, 4, 3, 3), np.float32))
    dw = device.tensor(np.full(w.shape, np.nan, np.float32))
    with hal.options(host_fallback=True), quiet_fallback():
        shapes = (
            hal.conv(x, w).numpy().shape,
            hal.conv_backward_data(dy, w, x.shape).numpy().shape,
            hal.softmax(x, 1).numpy().shape,
            hal.max_pool(x, 2).numpy().shape,
        )
        hal.conv_backward_weights(x, dy, w.shape, out=dw)
    require(shapes == (dy.shape, x.shape, x.shape, (0, 4, 3, 3)), f"the shapes are {shapes}")
    require((dw.numpy() == 0).all(), "the weights' gradient over no images is not 0")
    try:
        hal.plan(hal.conv, device.empty((1, *x.shape[1:]), "float32"), w)
    except hal.UnsupportedError:
        return unsupported("no entry convolves; the core answers empty batches by itself")
    return core()


@check("conv.same_padding")
def same_puts_the_extra_padding_at_the_end(subject: Subject) -> Finding:
    cases = []
    for taps, stride, answer in ((2, 1, [3, 5, 7, 4]), (3, 2, [6, 12, 11])):
        x = np.arange(1, 2 * taps + 1, dtype=np.float32).reshape(1, 1, -1)
        w = np.ones((1, 1, taps), np.float32)
        with hal.options(host_fallback=True), quiet_fallback():
            tensors = subject.device.tensor(x), subject.device.tensor(w)
            found = hal.conv(*tensors, stride=stride, padding="same").numpy().ravel()
        require(
            reference.relative_error(found, np.array(answer)) <= reference.TOLERANCE["float32"],
            f"'same' gave {found.tolist()}, not {answer}",
        )
        geometry = replace(regular(1, 1, 1, [x.size], taps, stride=stride), padding=((0, 1),))
        cases.append(replace(_forward(geometry, "float32", x, w, lambda: DENSE), answer=answer))
    return survey(subject, cases)


@check("conv.full_precision")
def float32_is_not_rounded_unless_the_entry_says_so(subject: Subject) -> Finding:
    """An identity keeps 1 + 2**-12, which TF32 makes 1."""

    def cases() -> Iterator[Case]:
        for kernel, direction in itertools.product((1, 3), Direction):
            geometry = regular(1, 64, 64, (16, 16), kernel)
            shapes, middle = geometry.shapes, kernel // 2
            fine, picker = np.full(shapes["x"], 1 + 2**-12), np.zeros(shapes["w"])
            picker[:, :, middle, middle] = np.eye(64)
            values = {"x" if direction is Direction.FORWARD else "y": fine, "w": picker}
            if direction is Direction.BACKWARD_WEIGHTS:
                values = {"x": fine, "y": np.zeros(shapes["y"])}
                values["y"][0, :, 8, 8] = 1
            case = conv_case(geometry, direction, "float32", values, _LAST)
            yield replace(case, answer=1.000244140625, tolerance=2**-14)

    return survey(subject, cases())


@check("conv.wide_sums")
def half_precision_is_summed_in_float32(subject: Subject) -> Finding:
    """4096 ones make 4096; a float16 sum sticks at 2048, and a bfloat16 one at 256."""
    sums = (
        (Direction.FORWARD, regular(1, 4096, 8, (2, 2), 1), "xw"),
        (Direction.FORWARD, regular(1, 256, 8, (4, 4), 4, padded=False), "xw"),
        (Direction.BACKWARD_DATA, regular(1, 8, 4096, (2, 2), 1), "yw"),
        (Direction.BACKWARD_WEIGHTS, regular(4, 8, 8, (32, 32), 1), "xy"),
        (Direction.BACKWARD_WEIGHTS, regular(4, 8, 8, (34, 34), 3, groups=8, padded=False), "xy"),
    )

    def cases() -> Iterator[Case]:
        for dtype, (direction, geometry, names) in itertools.product(FLOAT_TYPES[1:3], sums):
            ones = {name: np.ones(geometry.shapes[name]) for name in names}
            yield replace(conv_case(geometry, direction, dtype, ones, _LAST), answer=4096)

    return survey(subject, cases())


@check("conv.nan_stays_local")
def direct_entries_keep_nan_in_its_windows(subject: Subject) -> Finding:
    def cases() -> Iterator[Case]:
        for geometry, dtype in itertools.product(_LAYERS, FLOAT_TYPES[:2]):
            x, w = random_inputs(subject, geometry, Direction.FORWARD).values()
            x[0, 1, 4, 6] = np.nan
            yield _forward(geometry, dtype, x, w, _LAST, options=Options(direct_only=True))

    return survey(subject, cases())


@check("conv.nan_through_relu")
def a_fused_relu_lets_nan_through(subject: Subject) -> Finding:
    def cases() -> Iterator[Case]:
        activations = itertools.cycle([Activation.RELU, Activation.RELU, Activation.RELU6])
        for geometry, dtype in itertools.product(_LAYERS, FLOAT_TYPES[:2]):
            values = random_inputs(subject, geometry, Direction.FORWARD)
            values["bias"] = np.where(np.arange(geometry.filters) == 3, np.nan, 0.25)
            activation = next(activations)
            yield conv_case(
                geometry, Direction.FORWARD, dtype, values, _LAST, activation=activation
            )

    return survey(subject, cases())


@check("conv.wide_range")
def direct_entries_do_not_cancel(subject: Subject) -> Finding:
    """With no negative term, and weights from 1e-8 to 1e8, every element has all its digits."""

    def cases() -> Iterator[Case]:
        for geometry in _LAYERS:
            shapes = geometry.shapes
            # Sparse, so that many windows meet small weights alone.
            x = subject.random.random(shapes["x"]) * (subject.random.random(shapes["x"]) < 0.005)
            w = 10 ** subject.random.uniform(-8, 8, shapes["w"])
            case = _forward(geometry, "float32", x, w, _LAST, options=Options(direct_only=True))
            yield replace(case, each_element=True)

    return survey(subject, cases())


def _forward(
    geometry: Geometry, dtype: str, x: Any, w: Any, layout: Callable[[], Layout], **rest: Any
) -> Case:
    values = {"x": x, "w": w}
    return conv_case(
        geometry, Direction.FORWARD, dtype, values, layout, constant_weights=True, **rest
    )

"""The kernels that read images in place, at every kind of edge."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings, strategies as st

import hal_core as hal
from hal_core.contract import reference

RANDOM = np.random.default_rng(2)
MPROTECT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)
SETTINGS = settings(
    max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def fenced(values, at_end):
    """Return a channels-last copy that touches a page on which any access is a crash."""
    room = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]):
        assert MPROTECT(fence.ctypes.data, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (room - values.nbytes if at_end else 0)
    last = np.moveaxis(values, 1, -1) if values.ndim > 1 else values
    copy = pages[start : start + values.nbytes].view(values.dtype).reshape(last.shape)
    copy[...] = last
    return np.moveaxis(copy, -1, 1) if values.ndim > 1 else copy


@st.composite
def windows(draw, most_stride, dilations_across):
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    taps, stride, dilation = each(1, 4), each(1, most_stride), each(1, 2)
    dilation[-1] = draw(st.sampled_from(dilations_across))
    padding = list(zip(each(0, 5), each(0, 5), strict=True))
    sizes = [*each(1, 5)[:-1], draw(st.integers(1, 40))]
    reaches = [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]
    assume(all(s + sum(p) >= r for s, p, r in zip(sizes, padding, reaches, strict=True)))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return sizes, taps, {**geometry, "flip": draw(st.booleans())}


def check(data, entry, channels, filters, groups, window, dtypes):
    sizes, taps, geometry = window
    dtype, at_end = data.draw(st.sampled_from(dtypes)), data.draw(st.booleans())

    def operand(*shape):
        return fenced(RANDOM.standard_normal(shape).astype(dtype), at_end)

    x, w = operand(2, channels, *sizes), operand(filters, channels // groups, *taps)
    shape = hal.conv_output_shape(x.shape, w.shape, groups=groups, **geometry)
    arguments = {
        "bias": operand(filters) if data.draw(st.booleans()) else None,
        "residual": operand(*shape) if data.draw(st.booleans()) else None,
        "activation": data.draw(st.sampled_from([None, "relu6", "silu"])),
        "groups": groups,
        **geometry,
    }
    y = fenced(np.full(shape, np.nan, dtype), at_end)
    candidates = hal.plan(hal.conv, x, w, out=y, **arguments).candidates
    assume(entry in [candidate.name for candidate in candidates])
    with hal.options(entry=entry):
        hal.conv(x, w, out=y, **arguments)
    expected = reference.conv(x, w, **arguments)
    assert reference.relative_error(y, expected) < reference.TOLERANCE[dtype]


@seed(1)
@SETTINGS
@given(st.data(), st.sampled_from([1, 3, 8, 21]), st.sampled_from([2, 16, 24, 37]), windows(3, [1]))
@pytest.mark.long
def test_direct_convolution_is_right_and_stays_inside_its_operands(data, channels, filters, window):
    check(data, "cpu:direct", channels, filters, 1, window, ["float32", "float64"])


@seed(2)
@SETTINGS
@given(st.data(), st.sampled_from([3, 8, 21]), windows(3, [1, 1, 2]))
def test_depthwise_convolution_is_right_and_stays_inside_its_operands(data, channels, window):
    dtypes = ["float16", "float32", "float64"]
    check(data, "cpu:depthwise", channels, channels, channels, window, dtypes)


@pytest.mark.parametrize(("entry", "groups"), [("cpu:direct", 1), ("cpu:depthwise", 16)])
def test_an_infinite_weight_times_padding_is_nan_as_in_the_reference(entry, groups):
    x = fenced(np.ones((1, 16, 5, 20), np.float32), True)
    w = np.ones((16, 16 // groups, 3, 3), np.float32)
    w[3, 0, 0, 0] = np.inf
    with hal.options(entry=entry):
        y = hal.conv(x, w, padding=1, groups=groups).numpy()[0, 3]
    assert np.isnan(y[0]).all() and np.isnan(y[:, 0]).all() and np.isposinf(y[1:, 1:]).all()


@pytest.mark.parametrize(("entry", "groups"), [("cpu:direct", 1), ("cpu:depthwise", 16)])
@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("rows", [np.s_[::-1], np.s_[::2]], ids=["reversed", "every other"])
def test_views_are_read_and_written_in_place(entry, groups, taps, rows):
    x = RANDOM.standard_normal((3, 8, 30, 16), np.float32)[:, rows, 2:-1]
    w = RANDOM.standard_normal((16, taps, taps, 16 // groups), np.float32)
    whole = np.zeros((*x.shape[:3], 40), np.float32)
    with hal.options(entry=entry):
        hal.conv(x, w, padding="same", groups=groups, layout="channels_last", out=whole[..., 5:21])
    geometry = {"stride": [1, 1], "padding": [(taps // 2,) * 2] * 2, "dilation": [1, 1]}
    expected = reference.conv(np.moveaxis(x, 3, 1), np.moveaxis(w, 3, 1), groups=groups, **geometry)
    assert reference.relative_error(np.moveaxis(whole[..., 5:21], 3, 1), expected) < 1e-5
    assert not whole[..., :5].any() and not whole[..., 21:].any()

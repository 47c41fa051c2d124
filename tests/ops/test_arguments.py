"""Bad arguments are refused before any plugin hears of them, and none crashes the interpreter."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings, strategies as st

import hal_core as hal
from hal_core.discovery.registry import Registry


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


X, W, Y = ones(2, 4, 6, 6), ones(8, 4, 3, 3), ones(2, 8, 4, 4)
SQUARE = ones(4, 4)
folded = np.lib.stride_tricks.as_strided

MISUSES = {
    "x has 6 channels.*channels_last": lambda: hal.conv(ones(2, 6, 6, 4), W),
    "1 to 3 spatial": lambda: hal.conv(ones(4, 6), ones(8, 4)),
    "as many axes": lambda: hal.conv(X, ones(8, 4, 3)),
    "groups is 3": lambda: hal.conv(X, W, groups=3),
    "groups is 0": lambda: hal.conv(X, W, groups=0),
    "groups is 1.0": lambda: hal.conv(X, W, groups=1.0),
    "stride is 0": lambda: hal.conv(X, W, stride=0),
    r"stride is \(1, 1, 1\)": lambda: hal.conv(X, W, stride=(1, 1, 1)),
    "stride is 'a'": lambda: hal.conv(X, W, stride="a"),
    "dilation is -1": lambda: hal.conv(X, W, dilation=-1),
    "padding is -1": lambda: hal.conv(X, W, padding=-1),
    "padding is 'full'": lambda: hal.conv(X, W, padding="full"),
    "padding is 4294967296": lambda: hal.conv(X, W, padding=2**32),
    "more elements than any memory": lambda: hal.conv(X, W, padding=2**30),
    "window spans": lambda: hal.conv(X, W, dilation=3),
    "must be above 0": lambda: hal.conv(X, ones(8, 4, 0, 3)),
    "layout is 'CHWN'": lambda: hal.conv(X, W, layout="CHWN"),
    "flip is 'false'": lambda: hal.conv(X, W, flip="false"),
    "activation is 'swish'": lambda: hal.conv(X, W, activation="swish"),
    "x is int32": lambda: hal.conv(X.astype("int32"), W),
    "w is float64": lambda: hal.conv(X, W.astype("float64")),
    "complex64.*not supported": lambda: hal.conv(X.astype("complex64"), W),
    "w is of type NoneType": lambda: hal.conv(X, None),
    "x is of type list": lambda: hal.softmax([1.0, 2.0]),
    r"bias has shape \(4,\)": lambda: hal.conv(X, W, ones(4)),
    "bias is float16": lambda: hal.conv(X, W, ones(8, dtype="float16")),
    "residual has shape": lambda: hal.conv(X, W, residual=X),
    "out is float32 of shape": lambda: hal.conv(X, W, out=ones(2, 8, 4, 5)),
    "out is float64": lambda: hal.conv(X, W, out=Y.astype("float64")),
    "out is read-only": lambda: hal.conv(X, W, out=read_only(Y.copy())),
    "out overlaps residual": lambda: hal.conv(X, W, residual=Y, out=Y),
    "may share memory": lambda: hal.softmax(SQUARE, out=folded(ones(8), (4, 4), (4, 4))),
    "cannot be used in place": lambda: hal.softmax(SQUARE, out=ones(4, 4, dtype=">f4")),
    "out overlaps x": lambda: hal.softmax(SQUARE, out=SQUARE),
    "out overlaps a.*or exactly a": lambda: hal.add(SQUARE, 1, out=SQUARE.T),
    "out overlaps b": lambda: hal.add(SQUARE, SQUARE[0], out=SQUARE),
    "dy has shape": lambda: hal.conv_backward_data(X, W, X.shape),
    "x_shape is": lambda: hal.conv_backward_data(Y, W, (2, 4, -6, 6)),
    "w_shape is": lambda: hal.conv_backward_weights(X, Y, None),
    "axis is 2": lambda: hal.softmax(SQUARE, 2),
    "axis is None": lambda: hal.log_softmax(SQUARE, None),
    "but dy has": lambda: hal.softmax_backward(SQUARE, ones(4)),
    "holds nothing of x": lambda: hal.max_pool(X, 2, padding=2),
    "a window of .2,. holds nothing": lambda: hal.max_pool(ones(1, 1, 1), 2, padding=1, dilation=2),
    "window is 0": lambda: hal.avg_pool(X, 0),
    "a's columns": lambda: hal.matmul(SQUARE, ones(3, 4)),
    "batch axes.*do not broadcast": lambda: hal.matmul(ones(2, 4, 4), ones(3, 4, 4)),
    "shapes.*do not broadcast": lambda: hal.multiply(SQUARE, ones(3)),
    "too large": lambda: hal.add(SQUARE, 10**400),
    "activation is None": lambda: hal.activate(SQUARE, None),
    "'float8' is not supported": lambda: hal.copy(SQUARE, "float8"),
    "Conv: stride is 0": lambda: hal.Conv(W, stride=0),
    "Conv: bias has shape": lambda: hal.Conv(W, ones(3)),
    "Conv: the activation": lambda: hal.Conv(W, activation="ReLu7"),
    "no option 'tuned'": lambda: hal.options(tuned=True),
    "workspace_limit is -1": lambda: hal.options(workspace_limit=-1),
    "tune is 'no'": lambda: hal.options(tune="no"),
    "not an operation": lambda: hal.plan(print, X),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_bad_argument_is_named_before_any_plugin_is_asked(message, monkeypatch):
    monkeypatch.setattr(Registry, "entries", lambda *_: pytest.fail("a plugin was asked"))
    with pytest.raises(hal.ArgumentError, match=message):
        MISUSES[message]()


def test_a_cached_plan_does_not_let_bad_arguments_through(dev):
    x, other = dev.zeros((4, 4)), dev.zeros((4, 4))
    hal.softmax(x, 1, out=other)
    for misuse in (lambda: hal.softmax(x, 1, out=x), lambda: hal.softmax(x, 1.0, out=other)):
        with pytest.raises(hal.ArgumentError):
            misuse()
    hal.softmax(SQUARE, out=SQUARE.copy())
    with pytest.raises(hal.ArgumentError, match="read-only"):
        for start in range(16):  # One of these has the alignment of the cached plan.
            hal.softmax(SQUARE, out=read_only(ones(32)[start : start + 16].reshape(4, 4)))


def test_interleaved_views_of_one_tensor_do_not_overlap(dev):
    x = dev.tensor(np.arange(8.0))
    hal.multiply(x[::2], 10, out=x[1::2])
    assert x.numpy().tolist() == [0, 0, 2, 20, 4, 40, 6, 60]


def test_operands_on_different_devices_are_refused(hal_sim):
    first, second = (device.zeros((4, 4)) for device in hal_sim.devices)
    for other, place in ((second, "sim:1"), (SQUARE, "cpu:0")):
        with pytest.raises(hal.ArgumentError, match=f"a is on sim:0, but b is on {place}"):
            hal.add(first, other)
        with pytest.raises(hal.ArgumentError, match=f"out is on {place}"):
            hal.softmax(first, out=other)


ODD = st.recursive(
    st.sampled_from(
        [
            None,
            True,
            0,
            1,
            2,
            3,
            -1,
            2**31 - 1,
            2**63,
            1.5,
            float("nan"),
            "same",
            "",
            b"1",
            np.int8(2),
            np.arange(2),
            {},
            object(),
        ]
    ),
    lambda inner: st.one_of(st.lists(inner, max_size=3), st.tuples(inner, inner)),
    max_leaves=4,
)
GEOMETRY = ["stride", "padding", "dilation", "layout", "out", "stream"]
CALLS = [
    (hal.conv, {"x": X, "w": W}, [*GEOMETRY, "groups", "flip", "bias", "residual", "activation"]),
    (hal.conv_backward_data, {"dy": Y, "w": W, "x_shape": X.shape}, GEOMETRY),
    (hal.conv_backward_weights, {"x": X, "dy": Y, "w_shape": W.shape}, GEOMETRY),
    (hal.Conv, {"w": W}, ["stride", "padding", "groups", "layout", "bias", "stream"]),
    (hal.avg_pool, {"x": X, "window": 2}, [*GEOMETRY, "ceil_mode", "count_padding"]),
    (hal.softmax_backward, {"y": X, "dy": X}, ["axis", "log", "out"]),
    (hal.matmul, {"a": X, "b": X}, ["bias", "activation", "stream"]),
    (hal.add, {"a": X, "b": X}, ["out"]),
    (hal.copy, {"x": X}, ["dtype", "order"]),
]


@seed(3)
@settings(max_examples=1000, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
@pytest.mark.long
def test_any_argument_gives_a_result_or_one_of_our_errors(data):
    operation, valid, optional = data.draw(st.sampled_from(CALLS))
    odd = data.draw(
        st.dictionaries(st.sampled_from([*valid, *optional]), ODD, min_size=1, max_size=2)
    )
    with contextlib.suppress(hal.ArgumentError, hal.OutOfMemoryError, hal.UnsupportedError):
        assert isinstance(operation(**{**valid, **odd}), hal.Tensor | hal.Conv)


@pytest.mark.parametrize("stride", [(2.0, 2.0), [2.0, 2.0], (True, True), np.float32([2, 2])])
def test_a_bad_number_in_a_sequence_is_refused_whatever_ran_before(sim, stride):
    x, w = sim.zeros((1, 1, 4, 4)), sim.zeros((1, 1, 2, 2))
    hal.conv(x, w, stride=(2, 2)), hal.conv(x, w, stride=(1, 1))
    hal.max_pool(x, 2, padding=((1, 1), (1, 1)))
    with pytest.raises(hal.ArgumentError, match="stride"):
        hal.conv(x, w, stride=stride)
    with pytest.raises(hal.ArgumentError, match="stride"):
        hal.Conv(w, stride=stride)(x)
    with pytest.raises(hal.ArgumentError, match="padding"):
        hal.max_pool(x, 2, padding=((1, 1.0), (1, 1)))

"""Results that similar projects have got wrong, and the higher operations beside their peers."""

from functools import partial

import numpy as np
import pytest

import hal_core as hal

NAN, LEAST = np.nan, np.iinfo("int32").min


def f32(*values):
    return np.float32(values)


def attend(on, v, *mask, **keywords):
    keys = on(np.zeros((1, len(v), 1), "float32"))
    queries = on(np.zeros((1, 2, 1), "float32"))
    return hal.attention(queries, keys, on(v[None, :, None]), *map(on, mask), **keywords)


CASES = {
    "a variance far from 0": (
        lambda on: hal.layer_norm(on(f32(30000, 30002, 30004, 30006))),
        [-1.34164, -0.44721, 0.44721, 1.34164],
    ),
    "a gain for each channel": (
        lambda on: hal.group_norm(on(f32(0, 2, 10, 14)[None]), 2, on(f32(1, 2, 3, 4))),
        [-1, 2, -3, 4],
    ),
    "a row that is all masked": (
        lambda on: attend(on, f32(2, 6), np.array([[True, True], [False, False]])),
        [4, 0],
    ),
    "a row masked by the least float": (
        lambda on: attend(on, f32(2, 6), np.full((2, 2), np.finfo("float32").min)),
        [4, 4],
    ),
    "causal at the top left": (lambda on: attend(on, f32(3, 6, 9, 12), causal=True), [3, 4.5]),
    "causal with a cache": (
        lambda on: attend(on, f32(3, 6, 9, 12), causal="bottom_right"),
        [6, 7.5],
    ),
    "argmax of ties and NaN": (
        lambda on: hal.argmax(on(f32([2, 7, 7, 1], [4, NAN, 9, NAN])), 1),
        [1, 1],
    ),
    "max of NaN": (lambda on: hal.max(on(f32(4, NAN, 9, NAN))), [NAN]),
    "empty sum": (lambda on: hal.sum(on(f32([], [])), 1), [0, 0]),
    "empty product": (lambda on: hal.prod(on(f32([], [])), 1), [1, 1]),
    "empty mean": (lambda on: hal.mean(on(f32([], [])), 1), [NAN, NAN]),
    "empty all": (lambda on: hal.all(on(f32([], [])), 1), [1, 1]),
    "empty any": (lambda on: hal.any(on(f32([], [])), 1), [0, 0]),
    "signs in //": (
        lambda on: on(np.int32([-9, 9, -9, LEAST, 5])) // on(np.int32([4, -4, -4, -1, 0])),
        [-3, -3, 2, LEAST, 0],
    ),
    "signs in %": (
        lambda on: on(np.int32([-9, 9, -9, LEAST, 5])) % on(np.int32([4, -4, -4, -1, 0])),
        [3, -3, -1, 0, 0],
    ),
    "negative indices": (
        lambda on: hal.take(on(f32(10, 20, 30)), on(np.array([-1, -3]))),
        [30, 10],
    ),
    "repeated indices": (
        lambda on: hal.scatter(
            on(f32(1, 1, 1)), on(np.array([2, 0, 2, 2])), on(f32(10, 20, 30, 40)), reduce="add"
        ),
        [21, 1, 81],
    ),
    "resize by a scale": (
        lambda on: hal.resize(on(f32([[0, 10, 20]])), scale=1.5, mode="linear"),
        [0, 5, 11.66667, 18.33333],
    ),
    "resize to a size": (
        lambda on: hal.resize(on(f32([[0, 10, 20]])), 4, mode="linear"),
        [0, 6.25, 13.75, 20],
    ),
    "a linear layer without inputs": (
        lambda on: hal.linear(on(f32([])), on(f32([], [])), on(f32(1, -2)), activation="relu"),
        [1, 0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_value_is_the_known_one(dev, name):
    call, expected = CASES[name]
    np.testing.assert_allclose(call(dev.tensor).numpy().ravel(), expected, 1e-12, 2e-4)


def test_the_greatest_of_no_elements_is_an_error(sim):
    with pytest.raises(hal.ArgumentError, match="no elements"):
        hal.max(sim.zeros((2, 0)), 1)


def torch_cases(torch):
    functional = torch.nn.functional
    attention, interpolate = functional.scaled_dot_product_attention, functional.interpolate
    yield (
        hal.layer_norm,
        {"axis": 1},
        lambda x, w, b: functional.layer_norm(x, (4, 5), w, b),
        [(3, 4, 5), (4, 5), (4, 5)],
    )
    yield hal.rms_norm, {}, lambda x, w: functional.rms_norm(x, (5,), w, 1e-6), [(3, 5), (5,)]
    yield (
        lambda x, *rest: hal.group_norm(x, 2, *rest),
        {},
        lambda x, *rest: functional.group_norm(x, 2, *rest),
        [(2, 6, 3, 4), (6,), (6,)],
    )
    yield (
        hal.linear,
        {"activation": "gelu_tanh"},
        lambda *x: functional.gelu(functional.linear(*x), approximate="tanh"),
        [(2, 3, 5), (4, 5), (4,)],
    )
    yield (
        lambda x, w, r: hal.Linear(w)(x, r),
        {},
        lambda x, w, r: x @ w.T + r,
        [(3, 5), (4, 5), (3, 4)],
    )
    yield hal.var, {"axis": (0, 2), "correction": 1}, lambda x: x.var((0, 2)), [(3, 4, 5)]
    yield (
        hal.attention,
        {"causal": True},
        lambda *x: attention(*x, is_causal=True, enable_gqa=True),
        [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)],
    )
    yield (
        hal.attention,
        {"scale": 0.5},
        lambda *x: attention(*x, scale=0.5),
        [(3, 2, 2, 5, 8), (3, 1, 2, 7, 8), (3, 1, 2, 7, 8), (2, 1, 1, 7)],
    )
    for mode, theirs in (("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic")):
        for size, scale, corners in (
            ((9, 3), None, False),
            (None, 1.7, False),
            ((1, 8), None, True),
        ):
            if not (corners and mode == "nearest"):
                ours = {"size": size, "scale": scale, "mode": mode, "align_corners": corners}
                peer = partial(
                    interpolate,
                    size=size,
                    scale_factor=scale,
                    mode=theirs,
                    align_corners=corners or None,
                )
                yield hal.resize, ours, peer, [(2, 3, 5, 6)]


@pytest.mark.parametrize("entry", [None, "core:decomposition"])
def test_the_references_and_decompositions_are_pytorchs(sim, entry):
    torch, random = pytest.importorskip("torch"), np.random.default_rng(0)
    for function, keywords, peer, shapes in torch_cases(torch):
        arrays = [random.standard_normal(shape) for shape in shapes]
        with hal.options(entry=entry):
            result = function(*map(sim.tensor, arrays), **keywords).numpy()
        expected = peer(*map(torch.from_numpy, arrays)).numpy()
        np.testing.assert_allclose(result, expected, 0, 1e-9, err_msg=str(keywords), strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_is_numpys(dev, mode):
    x, widths = np.arange(6, dtype="int32").reshape(1, 2, 3), ((1, 2), (0, 0), (8, 1))
    expected = np.pad(x, widths, mode, **({"constant_values": -5} if mode == "constant" else {}))
    result = hal.pad(dev.tensor(x), widths, mode=mode, value=-5).numpy()
    np.testing.assert_array_equal(result, expected, strict=True)


def test_joining_and_stretching_are_numpys(dev):
    a, b = np.arange(6, dtype="int16").reshape(2, 3), np.ones((2, 3), "int32")
    x, y, nothing = dev.tensor(a), dev.tensor(b), dev.zeros((2, 0), "int8")
    for result, expected in (
        (hal.concat([x, nothing, y[:, ::-2]], -1), np.concatenate([a, b[:, ::-2]], -1)),
        (hal.concat((x.T, y), None), np.concatenate([a.T, b], None)),
        (hal.stack([x, y, x], -1), np.stack([a, b, a], -1)),
        (hal.broadcast_to(x[:, :1], (4, 2, 5)), np.broadcast_to(a[:, :1], (4, 2, 5))),
        (
            hal.cumulative_sum(x, 1, include_initial=True),
            np.cumulative_sum(a, axis=1, include_initial=True),
        ),
    ):
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)
    assert hal.broadcast_to(x, (1, 2, 3)).readonly


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: hal.sum(x, 2), "axis is 2"),
        (lambda x: hal.sum(x, (0, -2)), "twice"),
        (lambda x: hal.argmax(x, (0, 1)), "integer"),
        (lambda x: hal.cumulative_sum(x), "axis must be given"),
        (lambda x: x & x, "integer or bool"),
        (lambda x: x + x.T, "do not broadcast"),
        (lambda x: hal.where(x, x, 0), "must be bool"),
        (lambda x: hal.exp("1"), "of type str"),
        (lambda x: hal.take(x, x, 0), "must be integers"),
        (lambda x: hal.scatter(x, x.astype("int32"), x, reduce="mean"), "reduce is"),
        (lambda x: hal.concat([x, x.T]), "axis 0 only"),
        (lambda x: hal.concat([]), "at least one"),
        (lambda x: hal.stack([x, x.T]), "one shape"),
        (lambda x: hal.broadcast_to(x, (3,)), "cannot shrink"),
        (lambda x: hal.pad(x, -1), "widths are"),
        (lambda x: hal.pad(x, (1, 2, 3)), "widths are"),
        (lambda x: hal.pad(x, 1, mode="mean"), "mode is"),
        (lambda x: hal.layer_norm(x, x), "weight is"),
        (lambda x: hal.layer_norm(x, eps=float("nan")), "eps is"),
        (lambda x: hal.group_norm(x, 2), "must divide"),
        (lambda x: hal.linear(x, x.T), r"\(out, in\)"),
        (lambda x: hal.Linear(x[0]), r"\(out, in\)"),
        (lambda x: hal.attention(x, x, x), "heads"),
        (lambda x: hal.attention(x[None], x[None], x[None], x), "do not broadcast"),
        (lambda x: hal.attention(x[None], x[None], x[None], causal="left"), "causal is"),
        (lambda x: hal.resize(x[None]), "either size or scale"),
        (lambda x: hal.resize(x[None], scale=0.1), "from 1"),
        (lambda x: hal.resize(x[None], scale=-1e308), "from 1"),
    ],
)
def test_a_bad_argument_is_named(sim, call, message):
    with pytest.raises(hal.ArgumentError, match=message):
        call(sim.zeros((2, 3)))


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_few_channels_are_interleaved(channels):
    image = np.arange(2 * channels * 13, dtype="float32").reshape(2, channels, 13)
    assert np.array_equal(hal.copy(image.mT, order="C").numpy(), image.mT)

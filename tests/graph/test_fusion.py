"""What `hal.jit` makes of common patterns, and what it must leave alone."""

import math

import numpy as np
import pytest

import hal_core as hal
from hal_core.planning import choice

WIDTH, HEADS = 16, 2


@pytest.fixture
def draw(sim):
    random = np.random.default_rng(0)
    return lambda *shape, dtype="float32": sim.tensor(random.uniform(-1, 1, shape), dtype)


def steps(function, *arguments, tolerance=1e-5):
    """Check the compiled function against the plain one, and return its steps' operations."""
    compiled, expected = hal.jit(function), function(*arguments).numpy()
    for _ in range(3):
        got = compiled(*arguments).numpy()
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)
    return [" ".join(step.operations) for step in compiled.explain(*arguments)]


def norm(x):
    distance = x - hal.mean(x, -1, keepdims=True)
    return distance / hal.sqrt(hal.mean(distance**2.0, -1, keepdims=True) + 1e-5)


def test_a_transformer_layer_in_pieces_is_seven_steps(draw):
    w, b = ([draw(*shape) for _ in range(6)] for shape in [(WIDTH, WIDTH), (WIDTH,)])

    def layer(x, mask):
        q, k, v = (
            (x @ w[n] + b[n]).reshape(2, 5, HEADS, -1).transpose(0, 2, 1, 3) for n in range(3)
        )
        mixed = hal.softmax(q @ k.mT / 3 + mask) @ v
        x = norm(mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ w[3] + b[3] + x) * b[0] + b[1]
        hidden = x @ w[4] + b[4]
        return norm(hidden * (hal.erf(hidden / 2**0.5) + 1) * 0.5 @ w[5] + b[5] + x)

    assert steps(layer, draw(2, 5, WIDTH), draw(2, 1, 1, 5), tolerance=1e-4) == [
        "matmul add matmul add matmul add",
        "attention",
        "matmul add add",
        "layer_norm multiply add",
        "matmul add gelu",
        "matmul add add",
        "layer_norm",
    ]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", lambda x: 0.5 * x * (1 + hal.erf(x * 0.7071067811865476))),
        ("gelu_tanh", lambda x: x * (hal.tanh((x + x**3.0 * 0.044715) * 0.7978845608) + 1) / 2),
        ("silu", lambda x: x / (hal.exp(-x) + 1)),
        ("hardswish", lambda x: x * hal.clip(x / 6 + 0.5, 0, 1)),
        ("relu6", lambda x: hal.minimum(hal.maximum(x, 0), 6)),
        (None, lambda x: 0.5 * x * (1 + hal.erf(x * 0.71))),
        (None, lambda x: x * hal.activate(x * 1.702, "sigmoid")),
        (None, lambda x: hal.clip(x, 0, 1e20)),
        (None, lambda x: hal.maximum(x, 1e-12)),
    ],
)
def test_an_activation_is_known_in_any_spelling_and_no_near_miss_is(draw, name, function):
    w = draw(4, 8)
    found = steps(lambda x: function(hal.linear(x, w)), draw(3, 8))
    assert (len(found), found[0].split()[-1]) == ((1, name) if name else (2, "linear"))


def test_a_half_precision_rms_norm_by_way_of_float32_is_one_step(draw):
    gain = draw(WIDTH, dtype="float16")

    def function(x):
        x = x.astype("float32")
        return gain * (x * hal.rsqrt(hal.mean(x * x, -1, keepdims=True) + 1e-6)).astype("float16")

    assert len(steps(function, draw(3, WIDTH, dtype="float16"), tolerance=2e-3)) == 1


def test_a_layer_with_rotary_embeddings_and_a_gate_is_nine_steps(draw):
    q, o, gate, up, down = (draw(WIDTH, WIDTH) for _ in range(5))
    k, v, cos, sin = draw(8, WIDTH), draw(8, WIDTH), draw(5, 4), draw(5, 4)

    def heads(x, w):
        return hal.linear(x, w).reshape(2, 5, -1, 4).transpose(0, 2, 1, 3)

    def rotated(x):
        return x * cos + hal.concat([-x[..., 2:], x[..., :2]], -1) * sin

    def layer(x):
        h = hal.rms_norm(x)
        mixed = hal.attention(rotated(heads(h, q)), rotated(heads(h, k)), heads(h, v), causal=True)
        x = x + hal.linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape), o)
        h = hal.rms_norm(x)
        return x + hal.linear(hal.activate(hal.linear(h, gate), "silu") * hal.linear(h, up), down)

    assert len(steps(layer, draw(2, 5, WIDTH), tolerance=1e-4)) == 9


def test_repeated_key_heads_are_not_copied(draw):
    def repeated(x):
        return hal.broadcast_to(x[:, :, None], (1, 2, 3, 5, 4)).reshape(1, 6, 5, 4)

    def function(q, k, v, keep):
        scores = hal.where(keep, q @ repeated(k).mT, -math.inf)
        return hal.softmax(scores) @ repeated(v)

    keep = draw(5, 5).device.tensor(np.tri(5, dtype=bool))
    arguments = draw(1, 6, 5, 4), draw(1, 2, 5, 4), draw(1, 2, 5, 4), keep
    assert steps(function, *arguments) == ["attention"]


@pytest.mark.parametrize(
    ("groups", "inner_gain", "expected"),
    [(3, 1, 1), (1, 1, 1), (6, 1, 1), (3, 2, 2), (4, 1, 2)],
    ids=["groups", "one", "channels", "own gain", "astride channels"],
)
def test_a_group_norm_on_flattened_groups_is_one_step(sim, draw, groups, inner_gain, expected):
    inner = sim.full(groups, inner_gain, "float32"), sim.zeros(groups)
    gain, shift = draw(6, 1, 1), draw(6, 1, 1)

    def function(x):
        return (
            hal.group_norm(x.reshape(2, groups, -1), groups, *inner).reshape(x.shape) * gain + shift
        )

    assert len(steps(function, draw(2, 6, 4, 5))) == expected


EARLIER = np.tri(4, 6, dtype=bool)


@pytest.mark.parametrize(
    ("mask", "causal", "has_mask", "diagonal"),
    [
        (np.ones((2, 1, 4, 1), bool), False, False, None),
        (np.zeros(6, "f4"), "bottom_right", False, 2),
        (EARLIER, False, False, 0),
        (np.where(EARLIER, 0, np.finfo("f4").min).astype("f4"), False, False, 0),
        (np.where(EARLIER, 0, -3).astype("f4"), False, True, None),
        (np.stack([EARLIER, np.tri(4, 6, 1, bool)]), False, True, None),
        (EARLIER[:1], False, True, None),
        (EARLIER, "bottom_right", True, 2),
    ],
)
def test_a_constant_mask_goes_if_attention_can_do_without(
    sim, draw, monkeypatch, mask, causal, has_mask, diagonal
):
    def function(q, k):
        return hal.attention(q, k, k, sim.tensor(mask), causal=causal)

    def spy(name, form, *rest, **others):
        if name == "attention":
            planned.append((form.problem.mask is not None, form.problem.diagonal))
        return prepare(name, form, *rest, **others)

    arguments, planned, prepare = (draw(2, 2, 4, 8), draw(2, 2, 6, 8)), [], choice.prepare
    monkeypatch.setattr(choice, "prepare", spy)
    hal.jit(function).explain(*arguments)
    assert planned == [(has_mask, diagonal)]
    assert steps(function, *arguments) == ["attention"]


def test_a_dense_block_writes_into_one_concatenation(draw):
    weights = [draw(4, 4 * n, 3, 3) for n in (1, 1, 2, 3)]
    mean, spread = draw(4, 1, 1), draw(4, 1, 1)

    def function(x):
        first = (hal.conv(x, weights[0], padding=1) - mean) * hal.exp(spread)
        features = [hal.activate(first, "relu")]
        for w in weights[1:]:
            features.append(hal.conv(hal.concat(features, 1), w, padding=1))
        return hal.mean(hal.abs(hal.concat(features, 1)), (2, 3))

    expected = ["copy", "conv subtract multiply relu", "conv", "conv", "conv", "abs mean"]
    assert steps(function, draw(2, 4, 5, 5), tolerance=1e-4) == expected


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("channels", "settings", "is_folded"),
    [(0, {}, True), (1, {}, False), (0, {"value": 2}, False), (0, {"mode": "reflect"}, False)],
)
def test_zeros_round_an_image_are_the_convolutions_own(draw, layout, channels, settings, is_folded):
    order = (0, 1, 2, 3) if layout == "channels_first" else (0, 2, 3, 1)
    widths = [[(0, 0), (channels, 0), (0, 1), (2, 1)][axis] for axis in order]
    x, w = (draw(*np.take(shape, order)) for shape in [(2, 4, 6, 5), (3, 4 + channels, 3, 3)])

    def function(x):
        return hal.conv(hal.pad(x, widths, **settings), w, stride=2, padding="same", layout=layout)

    assert ("pad" not in steps(function, x)) == is_folded


@pytest.mark.parametrize(
    ("image", "settings", "window"),
    [
        ((4, 9), {"padding": 6, "dilation": 6}, (1, 3)),
        ((1, 1), {"padding": "same"}, (1, 1)),
        ((2, 2), {"padding": 1, "stride": 2}, (2, 2)),
        ((2, 3), {"padding": ((2, 0), (0, 2)), "stride": 3, "flip": True}, (1, 3)),
        ((1, 5), {"padding": ((3, 5), (1, 1)), "dilation": (4, 1)}, (2, 3)),
        ((2, 2), {"padding": 1}, (3, 3)),
    ],
)
def test_taps_that_meet_only_padding_are_left_out(draw, image, settings, window):
    w, x = draw(4, 3, 3, 2), draw(1, *image, 2)

    def function(x):
        return hal.conv(x, w, layout="channels_last", **settings) * 2

    assert steps(function, x) == ["conv multiply"]
    (step,) = hal.jit(function).explain(x)
    assert step.nbytes == x.nbytes + function(x).nbytes + w.nbytes // 9 * math.prod(window)


@pytest.mark.parametrize(("order", "copies"), [((0, 1), 0), ((1, 0), 2), ((0, 0), 2)])
def test_slices_that_are_joined_again_in_order_are_not_copied(draw, order, copies):
    first, inner, last = draw(8, 3, 1, 1), draw(5, 5, 1, 1), draw(2, 16, 1, 1)

    def function(x):
        y = hal.conv(x, first)
        halves = y[:, :3], y[:, 3:]
        joined = hal.concat([*(halves[n] for n in order), hal.conv(halves[1], inner)], 1)
        return hal.conv(joined, last[:, : joined.shape[1]])

    assert steps(function, draw(2, 3, 4, 5)).count("concat") == copies


@pytest.mark.parametrize("start", [0, 2, 3])
def test_a_shuffle_keeps_channels_last(draw, start):
    first, last = draw(6, 3, 1, 1), draw(2, 6 - start, 1, 1)

    def function(x):
        y = hal.conv(x.transpose(0, 3, 1, 2), first).reshape(2, 2, 3, 4, 5)
        return hal.conv(y.transpose(0, 2, 1, 3, 4).reshape(2, 6, 4, 5)[:, start:], last)

    assert steps(function, draw(2, 4, 5, 3))[:-1] == ["conv", "copy", "conv"]


@pytest.mark.parametrize(("stride", "entry"), [(8, "linear"), (7, "conv")])
def test_windows_that_tile_an_image_are_rows_of_a_product(draw, stride, entry):
    w, bias, x = draw(5, 3, 8, 8), draw(5), draw(2, 3, 17, 24)

    def function(x):
        return hal.conv(x, w, bias, stride=stride).reshape(2, 5, -1).mT + 1

    steps(function, x)
    assert hal.jit(function)._find((x,), {})[0].program.lowered.steps[1].step.name == entry


def test_a_shift_that_cancels_is_not_folded_into_half_precision_weights(sim):
    w = sim.tensor([[[1]]], "float16")

    @hal.jit
    def function(x):
        return ((hal.conv(x, w).astype("float32") - 1000) / 0.3).astype("float16")

    y = function(sim.tensor([[[999, 1000, 1001]]], "float16")).numpy()
    np.testing.assert_allclose(y.ravel(), [-10 / 3, 0, 10 / 3], atol=2e-3)


def test_a_conversion_that_is_meant_to_round_still_does(sim):
    def rounded(x):
        return x.astype("float16").astype("float32")

    x, one = sim.tensor([1 + 2**-12], "float32"), sim.ones((1, 1))
    assert hal.jit(lambda x: (rounded(x) - x) * 4096)(x).item() == -1
    assert hal.jit(lambda x: (x - rounded(x)).astype("float16"))(x).item() == 2**-12
    assert hal.jit(lambda x: rounded(hal.linear(x, one)) * 2)(x).item() == 2


def test_a_cache_is_updated_in_place(sim, draw):
    @hal.jit
    def append(cache, row):
        cache[:, 3] = row * 2

    cache, row = sim.zeros((2, 1000, 8)), draw(2, 8)
    append(cache, row)
    assert np.array_equal(cache.numpy().sum(1), row.numpy() * 2)
    assert max(step.nbytes for step in append.explain(cache, row)) == 2 * row.nbytes


def test_a_quantised_network_stays_in_eight_bits(sim):
    random = np.random.default_rng(0)
    w = sim.tensor(random.integers(-127, 128, (4, 4, 3, 3)), "int8")
    scales, bias = np.float32([1, 2, 3, 4]) / 2048, sim.tensor([5, -90, 7, 0], "int32")

    def real(q):
        return hal.dequantize(q, 1 / 32, 3)

    def conv(q):
        weights = hal.dequantize(w, scales, axis=0)
        return hal.conv(real(q), weights, hal.dequantize(bias, scales / 32, axis=0), padding=1)

    def narrow(x):
        return hal.quantize(x, 1 / 32, 3, dtype="uint8")

    def function(q):
        q = narrow(hal.max_pool(real(narrow(conv(q))), 2))
        return narrow(hal.activate(conv(q) + real(q), "relu"))

    q = sim.tensor(random.integers(0, 64, (1, 6, 6, 4)), "uint8").transpose(0, 3, 1, 2)
    found = steps(function, q, tolerance=0)  # Scales of a few bits make every step exact.
    assert found[:3] == ["conv quantize", "max_pool", "conv add relu quantize"]
    assert hal.jit(function).explain(q)[2].nbytes < 400


def test_dynamically_quantised_layers_take_their_scales_and_are_merged(sim, draw):
    random = np.random.default_rng(0)
    weights = [sim.tensor(random.integers(-127, 128, (8, 6)), "int8") for _ in range(2)]
    scales, biases = [hal.abs(draw(6)) / 100 for _ in weights], [draw(6) for _ in weights]

    def function(q, scale, zero):
        a, b = (
            hal.matmul(q, w, quantization=hal.Quantization(x_zero=zero)).astype("float32")
            * (scale * of_w)
            + bias
            for w, of_w, bias in zip(weights, scales, biases, strict=True)
        )
        return a * b

    q = sim.tensor(random.integers(0, 256, (3, 8)), "uint8")
    assert len(steps(function, q, sim.tensor(0.02, "float32"), sim.tensor(120, "uint8"))) == 2


def test_an_epilogue_and_attention_keep_the_options_of_their_products(sim, draw, monkeypatch):
    planned, prepare = {}, choice.prepare

    def spy(name, form, outputs, options, **others):
        planned.setdefault(name, []).append(options.deterministic)
        return prepare(name, form, outputs, options, **others)

    def function(x, y):
        with hal.options(deterministic=True):
            first, scores = x @ y, y @ x.mT
        return first + y, hal.softmax(scores) @ x

    monkeypatch.setattr(choice, "prepare", spy)
    hal.jit(function).explain(draw(3, 3), draw(3, 3))
    assert (planned["linear"], planned["matmul"]) == ([True], [True, False])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("second_mask", [False, True])
def test_a_row_that_is_all_filled_in_weighs_its_values_equally(sim, dtype, second_mask):
    @hal.jit
    def function(k, keep):
        scores = hal.where(keep, k[:1] @ k.mT, -1e9)
        return hal.softmax(hal.where(keep, scores, -1e9) if second_mask else scores) @ k

    arguments = sim.tensor([[10], [20]], dtype), sim.tensor([[False, False]])
    assert function(*arguments).item() == 15
    assert second_mask or function.explain(*arguments)[-1].operations == ("attention",)


def test_a_small_term_that_keeps_an_activation_from_zero_stays(sim):
    function = hal.jit(lambda x: (hal.activate(x, "sigmoid") + 1e-3) / 1.001)
    assert function(sim.tensor([-30], "float16")).item() == pytest.approx(1e-3, rel=0.01)


def test_the_mean_square_of_whole_parts_is_no_norm(sim):
    function = hal.jit(lambda x: x / hal.sqrt(hal.mean(hal.square(hal.copy(x, "int32")))))
    assert function(sim.tensor([2.5, -2.5], "float32")).numpy().tolist() == [1.25, -1.25]


def test_a_max_pool_minds_a_negative_scale(sim):
    function = hal.jit(lambda q: hal.max_pool(hal.dequantize(q, sim.tensor(-1, "float32")), 2))
    assert function(sim.tensor([[[1, 2]]], "int8")).item() == -1

"""The float64 reference judges every entry, so PyTorch judges it."""

import itertools

import numpy as np
import pytest

from hal_core.contract import (
    Activation,
    ConvProblem,
    Direction,
    ElementwiseKind,
    ElementwiseProblem,
    MatmulProblem,
    PoolKind,
    PoolProblem,
    SoftmaxProblem,
    TensorSpec,
    dense_strides,
    reference,
)

torch = pytest.importorskip("torch")
F = torch.nn.functional

SEEDS = range(40)
TORCH_ACTIVATIONS = {name: getattr(F, name, None) for name in map(str, Activation)}
TORCH_ACTIVATIONS["gelu_tanh"] = torch.nn.GELU("tanh")
SPECIAL = [-np.inf, -800.0, -30.0, -3.0, -0.0, 0.0, 3.0, 6.0, 30.0, 800.0, np.nan]


def assert_same(result, expected):
    expected = expected.detach().numpy()
    assert result.dtype == np.float64
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-11, atol=1e-12)


def spec(array):
    shape = tuple(array.shape)
    return TensorSpec(
        shape=shape, strides=dense_strides(shape), dtype=np.dtype("float64"), alignment=8
    )


def tensor(array):
    return torch.tensor(array, requires_grad=True)


def padded(x, padding, value=0.0):
    return F.pad(x, [side for pair in reversed(padding) for side in pair], value=value)


def draw_sizes(rng, rank, low, high):
    return tuple(rng.integers(low, high + 1, rank).tolist())


def draw_conv(rng, rank):
    kernel, dilation = draw_sizes(rng, rank, 1, 3), draw_sizes(rng, rank, 1, 3)
    padding = tuple(draw_sizes(rng, 2, 0, 4) for _ in range(rank))
    sizes = [
        max(1, (taps - 1) * gap + 1 - sum(pads)) + rng.integers(5)
        for taps, gap, pads in zip(kernel, dilation, padding, strict=True)
    ]
    batch, groups, inputs, outputs = draw_sizes(rng, 4, 1, 3)
    x = rng.standard_normal((batch, groups * inputs, *sizes))
    w = rng.standard_normal((groups * outputs, inputs, *kernel))
    geometry = {"stride": draw_sizes(rng, rank, 1, 3), "padding": padding, "dilation": dilation}
    return x, w, {**geometry, "groups": groups, "flip": bool(rng.integers(2))}


def torch_conv(x, w, bias=None, *, padding, flip, **geometry):
    w = w.flip(list(range(2, w.ndim))) if flip else w
    return getattr(F, f"conv{x.ndim - 2}d")(padded(x, padding), w, bias, **geometry)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_with_its_epilogue_matches_pytorch(rank):
    for seed, activation in zip(SEEDS, itertools.cycle([None, *Activation])):
        rng = np.random.default_rng([rank, seed])
        x, w, geometry = draw_conv(rng, rank)
        bias = rng.standard_normal(len(w))
        y = torch_conv(tensor(x), tensor(w), tensor(bias), **geometry)
        residual = rng.standard_normal(y.shape)
        y = TORCH_ACTIVATIONS.get(activation, torch.clone)(y + tensor(residual))
        problem = ConvProblem(x=spec(x), w=spec(w), y=spec(y), activation=activation, **geometry)
        assert_same(reference.solve(problem, [x, w, bias, residual]), y)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_gradients_match_autograd(rank):
    for seed in SEEDS:
        rng = np.random.default_rng([rank, seed])
        x, w, geometry = draw_conv(rng, rank)
        leaves = tensor(x), tensor(w)
        y = torch_conv(*leaves, **geometry)
        dy = rng.standard_normal(y.shape)
        dx, dw = torch.autograd.grad(y, leaves, tensor(dy))
        geometry |= {"x": spec(x), "w": spec(w), "y": spec(y)}
        data = ConvProblem(direction=Direction.BACKWARD_DATA, **geometry)
        weights = ConvProblem(direction=Direction.BACKWARD_WEIGHTS, **geometry)
        assert_same(reference.solve(data, [dy, w]), dx)
        assert_same(reference.solve(weights, [x, dy]), dw)


def test_a_flipped_convolution_is_numpys_convolve():
    x, w = np.arange(7.0), np.array([1.0, 10.0, 100.0])
    geometry = {"stride": (1,), "padding": ((2, 2),), "dilation": (1,), "flip": True}
    y = reference.conv(x[None, None], w[None, None], **geometry)
    np.testing.assert_array_equal(y[0, 0], np.convolve(x, w))


@pytest.mark.parametrize("activation", list(Activation))
def test_activations_match_pytorch_on_ordinary_and_special_values(activation):
    x = np.concatenate([np.linspace(-9, 9, 181), SPECIAL])
    problem = ElementwiseProblem(
        kind=ElementwiseKind.ACTIVATE, a=spec(x), y=spec(x), activation=activation
    )
    assert_same(reference.solve(problem, [x, None]), TORCH_ACTIVATIONS[activation](tensor(x)))


@pytest.mark.parametrize("log", [False, True])
def test_softmax_and_its_gradient_match_pytorch_on_every_axis(log):
    rng = np.random.default_rng(0)
    x, dy = 30 * rng.standard_normal((3, 17, 5)), rng.standard_normal((3, 17, 5))
    for axis in (0, 1, 2, -1):
        leaf = tensor(x)
        y = (F.log_softmax if log else F.softmax)(leaf, axis)
        (dx,) = torch.autograd.grad(y, leaf, tensor(dy))
        assert_same(reference.softmax(x, axis, log=log), y)
        assert_same(reference.softmax_backward(y.detach().numpy(), dy, axis, log=log), dx)
        if axis == 1:
            forward = SoftmaxProblem(x=spec(x), y=spec(x), log=log)
            backward = SoftmaxProblem(x=spec(x), dy=spec(x), y=spec(x), log=log)
            assert_same(reference.solve(forward, [x, None]), y)
            assert_same(reference.solve(backward, [y.detach().numpy(), dy]), dx)


@pytest.mark.parametrize("log", [False, True])
def test_softmax_follows_pytorch_on_special_values(log):
    x = np.array([[-np.inf, -np.inf], [0, np.inf], [0, np.nan], [0, -np.inf], [1e4, 1e4 + 1]])
    expected = (F.log_softmax if log else F.softmax)(tensor(x), -1)
    assert_same(reference.softmax(x, log=log), expected)


def draw_pool(rng, rank):
    window = draw_sizes(rng, rank, 1, 4)
    x = rng.standard_normal((2, 3, *draw_sizes(rng, rank, 8, 11)))
    pads = tuple(int(rng.integers(taps // 2 + 1)) for taps in window)
    return x, window, draw_sizes(rng, rank, 1, 4), pads


def solve_pool(kind, x, y, window, stride, padding, dilation, **rest):
    geometry = {"window": window, "stride": stride, "padding": padding, "dilation": dilation}
    return reference.solve(PoolProblem(kind=kind, x=spec(x), y=spec(y), **geometry, **rest), [x])


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pooling_matches_pytorch(rank, ceil_mode):
    for seed in SEEDS:
        rng = np.random.default_rng([rank, seed])
        x, window, stride, pads = draw_pool(rng, rank)
        x.flat[rng.integers(x.size)] = np.nan
        dilation = draw_sizes(rng, rank, 1, 2)
        y = getattr(F, f"max_pool{rank}d")(tensor(x), window, stride, pads, dilation, ceil_mode)
        padding = tuple(zip(pads, pads, strict=True))
        geometry = window, stride, padding, dilation
        assert_same(solve_pool(PoolKind.MAX, x, y, *geometry, ceil_mode=ceil_mode), y)


@pytest.mark.parametrize("count_padding", [False, True])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_average_pooling_matches_pytorch(rank, ceil_mode, count_padding):
    for seed in SEEDS:
        x, window, stride, pads = draw_pool(np.random.default_rng([rank, seed]), rank)
        pool = getattr(F, f"avg_pool{rank}d")
        y = pool(tensor(x), window, stride, pads, ceil_mode, count_padding)
        geometry = window, stride, tuple(zip(pads, pads, strict=True)), (1,) * rank
        modes = {"ceil_mode": ceil_mode, "count_padding": count_padding}
        assert_same(solve_pool(PoolKind.AVERAGE, x, y, *geometry, **modes), y)


def test_pooling_with_dilation_and_uneven_padding_matches_its_composition_in_pytorch():
    x = np.random.default_rng(0).standard_normal((2, 1, 9, 8))
    geometry = window, stride, padding, dilation = (3, 2), (2, 1), ((0, 2), (1, 0)), (2, 3)
    highest = F.max_pool2d(padded(tensor(x), padding, -np.inf), window, stride, 0, dilation)
    assert_same(solve_pool(PoolKind.MAX, x, highest, *geometry), highest)
    sums, counts = (
        F.conv2d(
            padded(tensor(a), padding), tensor(np.ones((1, 1, *window))), None, stride, 0, dilation
        )
        for a in (x, np.ones_like(x))
    )
    assert_same(solve_pool(PoolKind.AVERAGE, x, sums, *geometry), sums / counts)
    assert_same(solve_pool(PoolKind.AVERAGE, x, sums, *geometry, count_padding=True), sums / 6)


def test_batched_matmul_with_its_epilogue_matches_pytorch():
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape) for shape in [(3, 4, 5), (3, 5, 6), (6,)])
    y = F.silu(torch.baddbmm(tensor(bias), tensor(a), tensor(b)))
    problem = MatmulProblem(a=spec(a), b=spec(b), y=spec(y), activation=Activation.SILU)
    assert_same(reference.solve(problem, [a, b, bias]), y)
    assert_same(reference.matmul(a, b), torch.bmm(tensor(a), tensor(b)))


@pytest.mark.parametrize(
    ("kind", "operation"), [(ElementwiseKind.ADD, "add"), (ElementwiseKind.MULTIPLY, "mul")]
)
def test_arithmetic_matches_pytorch_with_a_tensor_or_a_number(kind, operation):
    a, b = np.meshgrid(SPECIAL, SPECIAL)
    pair = ElementwiseProblem(kind=kind, a=spec(a), b=spec(b), y=spec(a))
    number = ElementwiseProblem(kind=kind, a=spec(a), y=spec(a), scalar=0.1)
    assert_same(reference.solve(pair, [a, b]), getattr(torch, operation)(tensor(a), tensor(b)))
    assert_same(reference.solve(number, [a, None]), getattr(torch, operation)(tensor(a), 0.1))


def test_a_copy_keeps_integers_that_float64_cannot_hold():
    a = np.array([2**62 + 1, -1])
    problem = ElementwiseProblem(kind=ElementwiseKind.COPY, a=spec(a), y=spec(a))
    assert reference.solve(problem, [a, None]).tolist() == [2**62 + 1, -1]


def test_narrow_operands_are_summed_in_float64():
    ones = np.ones((1, 4097, 1), np.float16)
    assert reference.conv(ones, ones, stride=(1,), padding=((0, 0),), dilation=(1,)).item() == 4097


@pytest.mark.parametrize(
    ("result", "expected", "error"),
    [
        ([1.0, -4.5], [1.0, -4.0], 0.125),
        ([0.5], [0.0], 0.5),
        ([np.nan, np.inf, 2.0], [np.nan, np.inf, 2.0], 0.0),
        ([np.nan, 1.0], [1.0, 1.0], np.inf),
        ([1.0, 1.0], [np.nan, 1.0], np.inf),
        ([-np.inf], [np.inf], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_the_error_is_relative_to_the_largest_value_and_infinite_for_a_stray_nan(
    result, expected, error
):
    assert reference.relative_error(np.array(result), np.array(expected)) == error

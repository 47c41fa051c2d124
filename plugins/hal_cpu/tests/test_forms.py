"""Each kernel family in each vector form."""

import itertools
import math
import re

import numpy as np
import pytest
from llvmlite import binding

import hal_core as hal
from hal_core.contract import reference
from hal_core.ops.mapping import mapper
from hal_cpu.jit import cache, compiler, forms
from hal_cpu.kernels.microkernel import microkernel
from hal_cpu.kernels.numbers import lanes_of

RANDOM = np.random.default_rng(0)


# A dot product changes only the kernels of test_integers.py, so one form of each family will do.
FAMILIES = {form.name.split("_")[0]: form for form in (*forms.FORMS, forms.host_forms()[0])}


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def cpu(request, open_form):
    return open_form(request.param)


def draw(*shape, dtype="float32", channels_last=False):
    values = RANDOM.standard_normal(shape).astype(dtype)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if channels_last else values


def check(result, expected):
    result = result.numpy()
    assert reference.relative_error(result, expected) < reference.TOLERANCE[result.dtype.name]


def geometry(stride=1, padding=1, groups=1):
    pads = [(padding, padding)] * 2
    return {"stride": [stride] * 2, "padding": pads, "dilation": [1, 1], "groups": groups}


@pytest.mark.parametrize(
    ("entry", "channels", "filters", "channels_last", "settings"),
    [
        ("packed_gemm", 64, 64, True, geometry()),
        ("direct", 3, 70, True, geometry()),
        ("gemm", 5, 64, False, geometry(stride=2)),
        ("small_gemm", 5, 64, False, geometry(stride=2)),
        ("winograd", 32, 64, True, geometry()),
        ("winograd", 32, 64, False, geometry()),
        ("depthwise", 70, 70, True, geometry(groups=70)),
        ("depthwise", 70, 70, True, geometry(stride=3, groups=70)),
        ("narrow_groups", 70, 70, True, geometry(groups=35)),
        ("narrow_groups", 76, 76, True, geometry(stride=2, groups=19)),
    ],
)
def test_forward_convolution_matches_the_reference(
    cpu, entry, channels, filters, channels_last, settings
):
    x = draw(2, channels, 15, 12, channels_last=channels_last)
    w = draw(filters, channels // settings["groups"], 3, 3, channels_last=channels_last)
    shape = reference.conv(x, w, **settings).shape
    residual, bias = draw(*shape, channels_last=channels_last), draw(filters)
    epilogue = {"residual": residual, "activation": "relu"}
    with hal.options(entry=f"cpu:{entry}"):
        y = hal.conv(x, w, bias, **epilogue, **settings)
    check(y, reference.conv(x, w, bias, **epilogue, **settings))


@pytest.mark.parametrize("form", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_narrow_groups_keep_nan_to_themselves(open_form, form, dtype):
    open_form(form)
    group = min(lanes_of(form, dtype), 8)
    x = draw(1, 5 * group, 4, 9, dtype=dtype, channels_last=True)
    w = draw(5 * group, group, 3, 3, dtype=dtype)
    expected = reference.conv(x, w, **geometry(groups=5))
    x[:, -1], expected[:, -group:] = np.nan, np.nan
    with hal.options(entry="cpu:narrow_groups"):
        y = hal.conv(x, w, **geometry(groups=5)).numpy()
    np.testing.assert_allclose(y, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("entry", "groups"), [("gemm", 1), ("winograd", 1), ("depthwise", 64)])
def test_both_gradients_match_the_reference(cpu, entry, groups):
    x, dy = (draw(2, 64, 15, 12, channels_last=True) for _ in range(2))
    w, settings = draw(64, 64 // groups, 3, 3, channels_last=True), geometry(groups=groups)
    with hal.options(entry=f"cpu:{entry}"):
        dx = hal.conv_backward_data(dy, w, x.shape, **settings)
        dw = hal.conv_backward_weights(x, dy, w.shape, **settings)
    check(dx, reference.conv_backward_data(dy, w, x.shape, **settings))
    check(dw, reference.conv_backward_weights(x, dy, w.shape, **settings))


@pytest.mark.parametrize(("dtype", "activation"), [("float16", "silu"), ("float64", "gelu")])
def test_matmul_with_a_ragged_edge_matches_the_reference(cpu, dtype, activation):
    a, b, bias = draw(4, 70, dtype=dtype), draw(70, 7, dtype=dtype), draw(7, dtype=dtype)
    y = hal.matmul(a, b, bias, activation=activation)
    check(y, reference.matmul(a, b, bias, activation=activation))


@pytest.mark.parametrize(("dtype", "axis"), [("float32", 0), ("float32", 1), ("float16", 1)])
def test_softmax_matches_the_reference(cpu, dtype, axis):
    x = draw(9, 83, dtype=dtype) * 5
    check(hal.softmax(x, axis=axis), reference.softmax(x, axis))


def test_norms_match_numpy(cpu):
    x = draw(2, 38, 9, channels_last=True)
    groups = x.astype(np.float64).reshape(2, 2, -1)
    expected = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)
    check(hal.group_norm(x, 2, eps=0), expected.reshape(x.shape))
    check(hal.layer_norm(x.reshape(2, 2, -1), eps=0), expected)


@pytest.mark.parametrize("queries", [1, 13])
def test_attention_matches_numpy(cpu, queries):
    q, k, v, mask = draw(1, queries, 19), draw(1, 75, 19), draw(1, 75, 64), draw(queries, 75) > 0
    weights = np.exp(q.astype(np.float64) @ k[0].T / 4) * mask
    check(hal.attention(q, k, v, mask, scale=0.25), weights @ v / weights.sum(2, keepdims=True))


@pytest.mark.parametrize(("pool", "kind"), [(hal.max_pool, "max"), (hal.avg_pool, "average")])
def test_pooling_matches_the_reference(cpu, pool, kind):
    x, settings = draw(2, 70, 9, 8, channels_last=True), geometry(stride=2)
    del settings["groups"]
    expected = reference.pool(x, kind, (5, 4), window=(3, 3), **settings)
    check(pool(x, 3, stride=2, padding=1), expected)


def test_elementwise_work_matches_numpy(cpu):
    a, b = draw(19, 37), draw(19, 1)
    assert np.array_equal(hal.add(a, b).numpy(), a + b)
    assert np.array_equal(hal.copy(a.T, order="C").numpy(), a.T)
    check(hal.activate(a, "tanh"), np.tanh(a.astype(np.float64)))


def test_transcendental_functions_are_within_a_few_units_in_the_last_place(cpu):
    edges = np.float32([0, -0.0, 1, -1, 1e-45, 88.72, -103.9, 10.05, np.inf, -np.inf, np.nan])
    x = np.concatenate([RANDOM.integers(1 << 32, size=3000, dtype="uint32").view("float32"), edges])
    x = np.concatenate([x, *(draw(1000) * scale for scale in (0.5, 3, 40, 1e6))])
    meanings = {"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc), "pow": np.power}
    names = [
        "exp",
        "expm1",
        "log",
        "log1p",
        "log2",
        "log10",
        "tanh",
        "sin",
        "cos",
        "tan",
        *meanings,
    ]
    powers = RANDOM.permutation(
        np.concatenate([x[::2], RANDOM.integers(-9, 9, len(x) // 2)], dtype="f")
    )

    def each(x, power):
        return [*(getattr(x, name)() for name in names[:-1]), x.pow(power)]

    results = mapper(2, "each").run((cpu.tensor(x), cpu.tensor(powers)), (each, None), None, None)
    for name, result in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            operands = np.float64([x, powers][: 1 + (name == "pow")])
            exact = (meanings.get(name) or getattr(np, name))(*operands)
            found, rounded = result.numpy(), exact.astype("float32")
        usual, numbers = np.isfinite(rounded) & (exact != 0), ~np.isnan(exact)
        assert (abs(found[usual] - exact[usual]) <= 4 * np.spacing(abs(rounded[usual]))).all(), name
        np.testing.assert_array_equal(found[~usual], rounded[~usual], name)
        np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(exact[numbers]), name)


def test_reductions_and_scans_match_numpy_along_and_across_their_vectors(cpu):
    x = RANDOM.integers(-50, 50, (23, 203)).astype("float32")
    x[[5, 9, 9], [170, 3, 170]] = np.nan
    x[:, 7] = x[7] = -np.inf
    for name, axis in itertools.product(("sum", "max", "argmax", "cumulative_sum"), (0, 1)):
        result = getattr(hal, name)(x, axis=axis).numpy()
        np.testing.assert_array_equal(result, getattr(np, name)(x, axis=axis), name)


@pytest.mark.parametrize("half", [np.float16, hal.bfloat16], ids=["float16", "bfloat16"])
def test_every_half_precision_number_widens_exactly_and_rounds_to_nearest_even(cpu, half):
    halves = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        assert np.array_equal(hal.copy(halves, np.float32).numpy(), exact, equal_nan=True)
        finite = np.flatnonzero(np.isfinite(exact[:-1]) & np.isfinite(exact[1:]))
        inner, outer, even = exact[finite], exact[finite + 1], exact[finite + finite % 2]
        for wide in (np.float32, np.float64):
            ties = ((inner.astype(np.float64) + outer) / 2).astype(wide)
            beside = [np.nextafter(ties, wide(0)), np.nextafter(ties, ties * np.inf)]
            values = np.concatenate([ties, *beside, np.array([3.4e38, -np.inf, np.nan], wide)])
            expected = np.concatenate([even, inner, outer, [np.inf, -np.inf, np.nan]])
            rounded = hal.copy(values, half).numpy().astype(np.float32)
            assert np.array_equal(rounded, expected, equal_nan=True)


@pytest.mark.parametrize("form", [forms.AVX512, forms.AVX2, forms.NEON], ids=lambda form: form.name)
def test_register_tiles_use_fused_multiply_adds_and_never_spill(form):
    for rows, vectors in form.register_tiles:
        text = cache.generate(form, microkernel, "float32", rows, vectors)
        blocks = re.split(r"^\S+:", compiler.compile_assembly(text, form), flags=re.M)
        loop = max(blocks, key=lambda block: len(re.findall("vfmadd|fmla", block)))
        loop = re.split(r"\n\s+(?:j\w+|b\.\w+)\s", loop)[0]
        assert len(re.findall("vfmadd|fmla", loop)) == 4 * rows * vectors
        assert not re.findall(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|\bq\d+.*\[sp", loop)


def test_the_hosts_forms_are_those_whose_features_llvm_finds():
    features = binding.get_host_cpu_features()
    ours = [form for form in forms.FORMS if form.triple == forms.GENERIC.triple]
    runnable = [form for form in ours if all(features.get(name) for name in form.needs.split())]
    assert forms.host_forms() == runnable


def test_the_setting_picks_the_form(monkeypatch):
    monkeypatch.setenv("HAL_CPU_FORM", "Generic")
    assert forms.chosen_form().name == "generic"


def test_a_form_that_the_host_cannot_run_is_refused(open_cpu, monkeypatch):
    foreign = next(form for form in forms.FORMS if form not in forms.host_forms())
    monkeypatch.setenv("HAL_CPU_FORM", foreign.name)
    with pytest.raises(hal.ArgumentError, match=f"HAL_CPU_FORM is '{foreign.name}'.*generic"):
        open_cpu().zeros((1,), np.float32)


@pytest.mark.parametrize(
    ("rows", "dtype", "activation"),
    [(1, "float32", "silu"), (7, "float16", None), (2, "float64", "relu")],
)
def test_few_rows_by_plain_weights_match_numpy(cpu, rows, dtype, activation):
    x, w = draw(rows, 203, dtype=dtype)[:, 2:], draw(1030, 205, dtype=dtype)[:, 1:202]
    bias, residual = (
        draw(1030, dtype=np.promote_types(dtype, "float32")),
        draw(rows, 1030, dtype=dtype),
    )
    a, b = draw(3, rows, 201, dtype=dtype), draw(3, 6, 201, dtype=dtype).swapaxes(1, 2)
    with hal.options(entry="cpu:dots"):
        y = hal.linear(x, w, bias, residual=residual, activation=activation)
        batch = hal.matmul(a, b, activation=activation)
    sums = reference.matmul(x, w.T, bias) + residual
    check(y, reference.matmul(sums, np.eye(1030), activation=activation))
    check(batch, reference.matmul(a, b, activation=activation))

"""Products of 8-bit integers in each vector form, and across the cuts of their plans."""

import re

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference
from hal_cpu import tuning
from hal_cpu.jit import cache, compiler, forms
from hal_cpu.kernels.integer_sums import strip_sums

RANDOM = np.random.default_rng(0)
_QUICK = forms.host_forms()[0], forms.AVX2, forms.NEON_DOT
every_form = pytest.mark.parametrize(
    "form",
    [
        pytest.param(f, id=f.name, marks=() if f in _QUICK else pytest.mark.long)
        for f in forms.FORMS
    ],
)


def draw(dtype, *shape):
    """Half of the values are the type's extremes."""
    limits = np.iinfo(dtype)
    values = RANDOM.integers(limits.min - 128, limits.max + 129, shape)
    return values.clip(limits.min, limits.max).astype(dtype)


def convolve(x, w, x_zero, w_zero, **geometry):
    """Return the exact sums of channels-last operands."""
    x, w = np.moveaxis(np.int64(x) - x_zero, -1, 1), np.moveaxis((w.T - np.int64(w_zero)).T, -1, 1)
    settings = {name: [geometry.get(name, 1)] * (x.ndim - 2) for name in ("stride", "dilation")}
    pads = [(geometry.get("padding", 0),) * 2] * (x.ndim - 2)
    sums = reference.conv(x, w, padding=pads, groups=geometry.get("groups", 1), **settings)
    return np.moveaxis(sums, 1, -1)


def check_sums(x_type, w_type, x_shape, w_shape, **geometry):
    x, w = draw(x_type, *x_shape), draw(w_type, *w_shape)
    x_zero, w_zero = draw(x_type, 1), draw(w_type, len(w))
    zeros = hal.Quantization(x_zero=x_zero, w_zero=w_zero)
    layer = hal.Conv(w, layout="channels_last", quantization=zeros, **geometry)
    assert re.fullmatch(r"cpu:integer_\w+", layer.plan(x).entry)
    assert np.array_equal(layer(x).numpy(), convolve(x, w, x_zero, w_zero, **geometry))


@every_form
def test_sums_are_exact_for_extreme_values(open_form, form):
    open_form(form)
    check_sums("uint8", "int8", (2, 9, 8, 3), (68, 3, 3, 3), padding=1)
    check_sums("int8", "uint8", (1, 5, 21), (68, 1, 21))
    check_sums("int8", "int8", (1, 6, 5, 68), (68, 3, 3, 1), padding=1, groups=68)
    pairs = hal.Quantization(w_zero=-1)
    y = hal.linear(np.uint8([250, 250, 0]), np.int8([[120, 120, 0]]), quantization=pairs)
    assert y.numpy().tolist() == [60500]


@pytest.mark.long
@every_form
@pytest.mark.parametrize(("dtype", "activation"), [("int8", "relu"), ("uint8", "hardswish")])
def test_results_are_quantized_as_numpy_rounds_them(open_form, form, dtype, activation):
    open_form(form)
    x, w, residual = draw("uint8", 7, 40), draw("int8", 70, 40), draw(dtype, 7, 70)
    bias, w_scale = np.float32(draw("int8", 70)), 2.0 ** RANDOM.integers(-6, -3, 70)
    scales = hal.Quantization(1 / 64, 120, w_scale, 0, 0.5, 11, dtype, 0.25, 3)
    y = hal.linear(x, w, bias, residual=residual, activation=activation, quantization=scales)
    real = (x - 120.0) @ w.T * w_scale / 64 + bias + (residual - 3.0) / 4
    limits = np.iinfo(dtype)
    expected = (np.round(reference.activate(real, activation) * 2) + 11).clip(
        limits.min, limits.max
    )
    assert np.abs(y.numpy() - expected).max() <= (activation != "relu")


@pytest.mark.parametrize("threads", [1, 3])
def test_any_cut_of_rows_and_panels_gives_the_same_sums(open_cpu, monkeypatch, threads):
    open_cpu(threads)
    monkeypatch.setattr(tuning, "SMALLEST_TILE_CYCLES", 10)
    monkeypatch.setattr(tuning, "INTEGER_BLOCK_ROWS", 20)
    for _ in range(40):
        rank, groups = RANDOM.integers(1, 4), int(RANDOM.choice([1, 1, 2, 70]))
        channels, filters = (1, 1) if groups == 70 else RANDOM.choice([1, 3, 4, 68, 132], 2)
        x = (RANDOM.integers(1, 4), *RANDOM.integers(5, 24 // rank, rank), channels * groups)
        w = (filters * groups, *RANDOM.choice([1, 1, 2, 3], rank), channels)
        geometry = {name: int(RANDOM.choice([1, 1, 2])) for name in ("stride", "dilation")}
        geometry |= {"padding": int(RANDOM.choice([0, 0, 1, 4])), "groups": groups}
        check_sums(*RANDOM.choice(["int8", "uint8"], 2), x, w, **geometry)


def test_a_new_number_of_rows_compiles_nothing(open_cpu, monkeypatch):
    open_cpu()
    layer = hal.Linear(draw("int8", 68, 24), quantization=hal.Quantization(w_zero=1))
    needed, load = set(), cache.load
    monkeypatch.setattr(cache, "load", lambda key, make: needed.add(key) or load(key, make))
    layer(draw("uint8", 8, 24))
    first = set(needed)
    for rows in (1, 5, 9, 130, 1000):
        layer(draw("uint8", rows, 24))
    assert first and needed == first


@pytest.mark.parametrize(
    ("form", "instruction"),
    [
        (forms.AVX512_VNNI, r"\tvpdpbusd"),
        (forms.AVX2_VNNI, r"\{vex\}\s+vpdpbusd"),
        (forms.AVX2, "vpmaddwd"),
        (forms.NEON_DOT, "sdot"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_sums_use_the_dot_product_and_never_spill(form, instruction):
    rows, vectors = form.register_tiles[0]
    assembly = compiler.compile_assembly(cache.generate(form, strip_sums, vectors), form)
    blocks = re.split(r"^\S+:|\n\s+(?:j\w+|b\.\w+)\s", assembly, flags=re.M)
    loop = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    assert len(re.findall(instruction, loop)) == rows * vectors
    assert not re.findall(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|\bq\d+.*\[sp", loop)

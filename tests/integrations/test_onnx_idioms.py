"""Runs of nodes that are joined before tracing, and near misses, against ONNX Runtime."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract.reference import relative_error
from hal_core.integrations.onnx import prepare
from hal_core.integrations.onnx.idioms import with_idioms_joined
from hal_core.integrations.onnx.reading import read
from hal_core.integrations.onnx.schedule import schedule

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": RANDOM.standard_normal((4, 4), "float32"),
    "gain": RANDOM.standard_normal(4, "float32"),
    "bias": RANDOM.standard_normal(4, "float32"),
    "lone": np.float32([3]),
    "place": np.int64(1),
    "last": np.int64(-1),
    **dict(zip(["half", "one", "two", "root"], np.float32([0.5, 1, 2, 2**0.5]), strict=True)),
}
NORM = """m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)
    e = Add(v, half)  r = Sqrt(e)  n = Div(d, r)  g = Mul(n, gain)  y = Add(bias, g)"""
GELU = "d = Div(x, root)  e = Erf(d)  s = Add(e, one)  p = Mul(x, s)  y = Mul(p, half)"
LAYER = "p = MatMul(x, w)  y = Add(bias, p)"
SIZE = "s = Shape(x)  n = Gather(s, place)  y = Unsqueeze<axes=[0]>(n)"

CASES = {
    "norm": (NORM, "LayerNormalization"),
    "norm with one gain": (NORM.replace("gain", "lone"), "LayerNormalization"),
    "norm of another axis": (NORM.replace("[-1]>(p)", "[1]>(p)"), None),
    "norm without kept axes": (NORM.replace("]>(x)", "], keepdims=0>(x)"), None),
    "norm about another mean": ("a = Abs(x) " + NORM.replace(">(x)", ">(a)"), None),
    "norm upside down": (NORM.replace("Div(d, r)", "Div(r, d)"), None),
    "gelu": (GELU, "Gelu"),
    "gelu with another factor": (GELU.replace("root", "two"), None),
    "gelu of two values": ("a = Abs(x) " + GELU.replace("Mul(x", "Mul(a"), None),
    "layer": (LAYER, "Gemm"),
    "layer with one bias": (LAYER.replace("bias", "lone"), "Gemm"),
    "layer whose product is shared": ("p = MatMul(x, w)  q = Add(p, bias)  y = Mul(p, q)", None),
    "size": (SIZE, "Shape"),
    "last size": (SIZE.replace("place", "last"), "Shape"),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_exact_idiom_is_joined_and_results_stay(name, parse, peer):
    text, kind = CASES[name]
    model = parse(f"(float[4, N, 4] x) => (y) {{ {text} }}", 11, **WEIGHTS)
    graph = read(model).graph
    (nodes,) = schedule(with_idioms_joined(graph), {}).stages
    assert [node.kind for node in nodes] == ([kind] if kind else [n.kind for n in graph.nodes])
    x = RANDOM.standard_normal((4, 4 if "kept" in name else 5, 4), "float32")
    assert relative_error(prepare(model, "cpu").run(x)[0], peer(model)(x)[0]) < 1e-5


def test_a_number_that_is_fed_is_not_taken_for_its_default(parse, peer):
    model = parse(f"(float[N] x, float root) => (y) {{ {GELU} }}", 11, **WEIGHTS)
    feeds = {"x": np.float32([-1, 0.5, 2]), "root": np.array(3, "float32")}
    assert relative_error(prepare(model, "cpu").run(feeds)[0], peer(model)(feeds)[0]) < 1e-5


def test_the_size_of_a_missing_axis_is_an_error(parse):
    model = parse(f"(float[N] x) => (y) {{ {SIZE} }}", 11, **WEIGHTS)
    with pytest.raises(hal.ArgumentError, match="axis is 1, but there are 1 axes"):
        prepare(model, "cpu").run(np.float32([1, 2]))

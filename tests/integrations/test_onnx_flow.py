"""Branches, loops, functions and the host's steps, against ONNX Runtime."""

import cProfile
import pstats

import numpy as np
import pytest

import hal_core as hal
from hal_core.integrations import onnx as backend
from hal_core.integrations.onnx import limits

WEIGHTS = {
    "w": np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4),
    "zero": np.float32(0),
    "ten": np.float32(10),
    "two": np.int64(2),
    "one": np.int64([1]),
    "rest": np.int64([-1]),
    "eights": np.int64([8]),
}

BRANCH_ON_SHAPE = """(float[N, 4] x) => (y) {
    rows = Shape<end=1>(x)
    pair = Equal(rows, two)
    y = If(pair) <
        then_branch = a() => (r) { r = Reshape(x, eights) },
        else_branch = b() => (r) { p = MatMul(x, w)  r = Relu(p) }>
}"""
BRANCHES_ON_DATA = """(float[N, 4] x) => (y, z) {
    p = MatMul(x, w)
    total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y, shape = If(positive) <
        then_branch = a() => (r, s) {
            large = Greater(total, ten)
            r = If(large) <
                then_branch = c() => (q) { q, i = TopK(p, one) },
                else_branch = d() => (q) { q = Exp(p) }>
            s = Shape(r)
        },
        else_branch = b() => (r, s) { r = Identity(w)  s = Identity(rest) }>
    z = Reshape(y, shape)
}"""
LOOP_ON_DATA = """(float[N, 4] x) => (y, totals) {
    turned = Transpose(w)
    limit = Size(x)
    start = Greater(ten, zero)
    y, totals = Loop(limit, start, x) <body = b(int64 turn, bool on, float[N, 4] v) => (go, u, t) {
        p = MatMul(v, turned)
        step = Cast<to=1>(turn)
        q = Tanh(p)
        u = Add(q, step)
        t = ReduceMax<keepdims=0>(u)
        go = Less(t, ten)
    }>
}"""
SCAN_BACKWARDS = """(float[N, 4] x) => (y, z) {
    start = ReduceMean<keepdims=0>(x, one)
    y, z = Scan(start, x) <
        num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
        body = b(float[N] state, float[N] column) => (new, out) {
            new = Add(state, column)
            out = Mul(new, start)
        }>
}"""
SIZES_FROM_DATA = """(float[N, 4] x) => (y, z) {
    high = Greater(x, zero)
    places = NonZero(high)
    rows = Transpose(places)
    chosen = GatherND(x, rows)
    squares = Mul(chosen, chosen)
    y = ScatterND(x, rows, squares)
    ones = Cast<to=7>(high)
    count = ReduceSum<keepdims=0>(ones)
    length = Add(count, one)
    shape = Concat<axis=0>(length, one)
    z = Expand(ten, shape)
}"""
FUNCTIONS = """(float[N, 4] x) => (y, z) { y = own.Twice<slope=0.5>(x)  z = own.Leak(x) }
<domain: "own", opset_import: ["": 20, "own": 1]>
Twice <slope> (a) => (c) {
    b = own.Leak<rate: float=@slope>(a)
    c = own.Leak<rate: float=@slope>(b)
}
<domain: "own", opset_import: ["": 20]>
Leak <rate: float=0.25> (a) => (b) { b = LeakyRelu<alpha: float=@rate>(a) }
"""


def samples():
    for rows, shift in [(2, 0.5), (3, -2), (3, 0.5), (3, 2), (2, -2)]:
        yield np.linspace(-1, 1, 4 * rows, dtype="float32").reshape(rows, 4) + shift


@pytest.mark.parametrize(
    ("text", "on_host"),
    [
        pytest.param(BRANCH_ON_SHAPE, [], id="branch on shape"),
        pytest.param(BRANCHES_ON_DATA, ["host:TopK"], id="branches on data"),
        pytest.param(LOOP_ON_DATA, ["host:Loop"], id="loop"),
        pytest.param(SCAN_BACKWARDS, ["host:Scan"], id="scan"),
        pytest.param(SIZES_FROM_DATA, ["host:NonZero"], id="sizes from data"),
        pytest.param(FUNCTIONS, [], id="functions"),
    ],
)
def test_it_matches_and_says_what_ran_on_the_host(parse, peer, device, text, on_host):
    model = parse(text, **WEIGHTS)
    reference = peer(model)
    for dtype, tolerance in ("float16", 2e-2), (None, 1e-5):
        prepared = backend.prepare(model, device, dtype=dtype)
        for x in samples():
            for got, wanted in zip(prepared.run(x), reference(x), strict=True):
                np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
    x = np.full((3, 4), 2, "float32")
    steps = prepared.explain(x)
    assert [step.entry for step in steps if step.device == "host"] == on_host
    assert [record.entry for record in prepared.profile(x)] == [step.entry for step in steps]
    assert not [s for s in prepared.explain(-x) if s.entry == "host:TopK"]


def test_new_data_and_more_turns_trace_nothing_anew(parse, monkeypatch):
    prepared = backend.prepare(parse(LOOP_ON_DATA, **WEIGHTS | {"ten": np.float32(3)}), "cpu")
    turns = len(prepared.run(np.zeros((3, 4), "float32")).totals)
    monkeypatch.setattr(hal, "label", None)
    assert len(prepared.run(np.full((3, 4), np.nan, "float32")).totals) != turns


def test_nodes_may_come_in_any_order(parse, peer):
    model = parse(BRANCHES_ON_DATA, **WEIGHTS)
    model.graph.node.reverse()
    x = next(samples())
    np.testing.assert_allclose(backend.run_model(model, x, "cpu").z, peer(model)(x)[1], 1e-5)


def test_random_numbers_are_new_each_run_and_follow_their_seed(parse):
    model = parse("(float[N] x) => (y) { y = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x) }")
    x, first, second = np.zeros(4000, "float32"), *(backend.prepare(model, "cpu") for _ in "ab")
    y = first.run(x).y
    np.testing.assert_allclose([y.mean(), y.std()], [3, 2], atol=0.15)
    assert (second.run(x).y == y).all()
    assert (first.run(x).y != y).all()


def chain_of_functions(parse, length, calls):
    header = '<domain: "own", opset_import: ["": 20, "own": 1]>'
    body = " ".join(f"v{n + 1} = own.F{{0}}(v{n})" for n in range(calls))
    functions = [
        f"{header} F{n} (v0) => (v{calls}) {{ {body.format(n + 1)} }}" for n in range(length)
    ]
    functions.append(f"{header} F{length} (a) => (b) {{ b = Neg(a) }}")
    return parse("(float[1] x) => (y) { y = own.F0(x) }" + "\n".join(functions))


def test_a_model_past_a_limit_is_refused_before_it_is_expanded(parse):
    deepest = chain_of_functions(parse, limits.DEEPEST - 1, 1)
    assert backend.run_model(deepest, np.float32([2]), "cpu").y.tolist() == [-2]
    recursive = chain_of_functions(parse, 2, 1)
    recursive.functions[1].node[0].op_type = "F0"
    for model, message in [
        (chain_of_functions(parse, limits.DEEPEST, 1), f"more than {limits.DEEPEST} deep"),
        (recursive, "a function calls itself"),
        (chain_of_functions(parse, 20, 10), f"more than {limits.MOST_NODES} nodes"),
    ]:
        with pytest.raises(hal.UnsupportedError, match=message):
            backend.prepare(model, "cpu")


def test_prepare_takes_work_in_proportion_to_the_nodes(builder):
    def calls(blocks):
        g, x = builder(), "x"
        for _ in range(blocks):
            x = g.Reshape(g.Add(g.MatMul(x, g.Transpose(g.normal(9, 9))), x), g.Shape(x))
            x = g.Compress(x, g.Cast([1, 1], to=9), axis=0)
        model = g.model({"x": [2, 9]}, x)
        with cProfile.Profile() as profile:
            backend.prepare(model, "cpu")
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(500) < 11 * calls(50)


@pytest.mark.parametrize("queued", [False, True])
def test_an_input_may_be_reused_once_run_returns(parse, queued):
    cpu = hal.device("cpu")
    prepared = backend.prepare(parse("(float[N] x) => (y, z) { y = Neg(x) z = Identity(x) }"), cpu)
    x, square, results = np.zeros(100, "float32"), cpu.ones((600, 600)), []
    with cpu.stream() if queued else cpu.default_stream:
        for value in range(4):
            x[:] = value
            hal.matmul(square, square)  # So a queue has not reached the model by the next turn.
            results.append(prepared.run(x, numpy=False))
    x[:] = -1
    assert [(y.numpy()[0], z.numpy()[0]) for y, z in results] == [(-n, n) for n in range(4)]

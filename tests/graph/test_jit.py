"""What callers of `hal.jit` rely on."""

import collections
import gc
import threading

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import Form, Operation
from hal_core.graph import function as kept
from hal_core.ops.named import function_of


def chain(x):
    """Three steps that do not fuse, so that a graph lies between the caller's memory."""
    return hal.cumulative_sum(hal.cumulative_sum(hal.cumulative_sum(x, 0), 0)[::-1], 0)


def expected(x):
    return x.cumsum(0).cumsum(0)[::-1].cumsum(0)


def test_no_call_overwrites_an_earlier_result(dev):
    double = hal.jit(lambda x: x * 2)
    results = [double(dev.tensor([n], "float32")) for n in (1, 2, 3, 4)]
    assert [y.item() for y in results] == [2, 4, 6, 8]
    assert double(double(double(dev.ones(1)))).item() == 8
    x = dev.ones(2)
    same = hal.jit(lambda x: x)(x)
    x += 1
    assert same.numpy().tolist() == [1, 1]


def test_arguments_may_stay_where_they_are_or_move(dev):
    compiled, array = hal.jit(chain), np.arange(5, dtype="float32")
    x, others = dev.tensor(array), []
    for turn in range(4):
        x.copy_from(array + turn)
        assert np.array_equal(compiled(x).numpy(), expected(array + turn))
    for turn in range(4):
        others.append(compiled(dev.tensor(array * turn)))
    assert all(np.array_equal(y.numpy(), expected(array * n)) for n, y in enumerate(others))


def test_a_call_is_one_submission_and_its_profile_has_each_step(dev):
    def labelled(x):
        with hal.label("first\x1b[31m"):
            x = hal.cumulative_sum(x, 0)
        return chain(x)

    compiled, x = hal.jit(labelled), dev.ones(4)
    with dev.stream(profiling=True) as stream:
        for _ in range(3):
            compiled(x)
    assert [record.name for record in stream.profile()] == ["jit"] * 3
    names = [record.name for record in compiled.profile(x)]
    assert names == ["first\x1b[31m", *["cumulative_sum"] * 3]
    assert "first\\x1b[31m" in str(compiled.explain(x))
    assert {(step.device, step.nbytes) for step in compiled.explain(x)} == {(str(dev), 32)}


def test_other_arguments_are_part_of_the_key(sim):
    traces, Pair = [], collections.namedtuple("Pair", "a b")

    @hal.jit
    def function(pair, *, by):
        traces.append(by)
        return {"quotient": pair.a / by, "sizes": [pair.b["x"].shape]}

    pair = Pair(sim.ones(1), {"x": sim.ones(3)})
    got = [function(pair, by=by)["quotient"].item() for by in (2, 2, 0.0, -0.0, 2.0)]
    assert got == [0.5, 0.5, np.inf, -np.inf, 0.5] and len(traces) == 4
    assert function(pair, by=2)["sizes"] == [(3,)]
    with pytest.raises(hal.ArgumentError, match="must be hashable"):
        function(pair, by={1})


def test_what_a_function_closes_over_is_taken_at_the_first_trace(sim):
    w, layer = sim.full((2, 2), 3.0), hal.Linear(sim.ones((2, 2)), activation="relu")
    compiled = hal.jit(lambda x: layer(x @ (w.T + 1)))
    assert compiled(sim.ones((1, 2))).numpy().tolist() == [[16, 16]]
    w += 100
    assert compiled(sim.ones((2, 2))).numpy().tolist() == [[16, 16]] * 2


def test_a_method_and_a_function_inside_another(sim):
    class Model:
        @hal.jit
        def forward(self, x):
            return inner(x) + 1

    inner, model = hal.jit(lambda x: x * 2), Model()
    assert model.forward(sim.ones(1)).item() == 3 and len(model.forward.explain(sim.ones(1))) == 1


@pytest.mark.parametrize("read", [float, bool, np.asarray, hal.Tensor.numpy, lambda x: x.to("cpu")])
def test_reading_a_traced_value_says_so(sim, read):
    with pytest.raises(hal.CaptureError, match=r"traced by hal\.jit"):
        hal.jit(lambda x: read(x + 1))(sim.ones(1))
    assert (sim.ones(1) + 1).item() == 2


def test_what_cannot_be_traced_is_refused(sim):
    escaped, state = [], sim.zeros(1)
    hal.jit(lambda x: escaped.append(x + 1))(sim.ones(1))
    for use in (lambda x: x + escaped[0], hal.jit(lambda x: x + escaped[0])):
        with pytest.raises(hal.CaptureError, match="traced"):
            use(sim.ones(1))
    with pytest.raises(hal.ArgumentError, match="Pass that tensor as an argument"):
        hal.jit(lambda x: hal.add(state, x, out=state))(sim.ones(1))
    kernel = sim.kernel(lambda config, x: None, "nothing")
    with pytest.raises(hal.CaptureError, match="A kernel of your own"):
        hal.jit(lambda: kernel(state, items=1))()
    with pytest.raises(hal.ArgumentError, match="w is None"):
        hal.jit(lambda x: hal.linear(x, None))(sim.ones(1))
    with pytest.raises(hal.ArgumentError, match="must be on one device"):
        hal.jit(lambda x, y: x)(sim.ones(1), np.ones(1))


def test_written_arguments_may_share_memory_or_have_gaps(sim):
    @hal.jit
    def function(a, b):
        a += 1
        return b * 2

    x = sim.zeros(4)
    assert function(x, sim.zeros(4)).numpy().tolist() == [0] * 4
    assert function(x, x).numpy().tolist() == [4] * 4
    assert function(x[::2], x[:2]).numpy().tolist() == [6, 4]
    with pytest.raises(hal.ArgumentError, match="overlaps another"):
        function.profile(x, x)


def test_a_wild_index_fails_its_own_call_alone(dev):
    lookup = hal.jit(lambda x, i: hal.cumulative_sum(hal.take(x, i), 0))
    x, good, wild = dev.tensor([10.0, 20.0], "float32"), dev.tensor([1]), dev.tensor([2])
    for _ in range(2):
        with pytest.raises(hal.HalError, match="index of take"):
            lookup(x, wild).numpy()
        assert lookup(x, good).item() == 20


def test_it_can_be_part_of_the_callers_graph(dev):
    compiled, x = hal.jit(lambda x: chain(x * dev.arange(3.0))), dev.ones(3)
    with dev.stream().capture() as graph:
        y = compiled(x)
    for value in (1, 5):
        x[...] = value
        graph.replay()
        assert np.array_equal(y.numpy(), expected(value * np.arange(3)))


def test_options_reach_the_steps(sim):
    def function(x):
        with hal.options(entry="no such entry"):
            return x @ x

    with pytest.raises(hal.UnsupportedError, match="no such entry"):
        hal.jit(function)(sim.ones((2, 2)))


def test_shapes_share_weights_and_activations_and_give_them_up(sim, monkeypatch):
    monkeypatch.setattr(kept, "_KEPT_BYTES", 1 << 20)
    weights = np.ones((256, 256), "float32")
    weights.flags.writeable = False

    @hal.jit
    def function(x):
        ramp = sim.arange(float(len(x) * 256)).reshape(-1, 256)
        return hal.sum(hal.softmax((x + ramp) @ (sim.tensor(weights) * 2)))

    def held():
        gc.collect()
        sim.synchronize()
        return sim.memory_stats().in_use

    for rows in range(128, 88, -1):
        assert function(sim.ones((rows, 1))).item() == pytest.approx(rows)
    one_shape = 128 * 256 * 4
    assert weights.nbytes + 2 * one_shape < held() < weights.nbytes + 8 * one_shape
    sim.empty_cache()
    assert weights.nbytes < held() <= weights.nbytes + one_shape
    assert function(sim.ones((128, 1))).item() == pytest.approx(128)


def test_threads_share_a_function(dev):
    compiled, wrong = hal.jit(chain), []

    def work(number):
        with dev.stream():
            for turn in range(12):
                array = np.full(3 + turn % 3 * 100, number, "float32")
                if not np.array_equal(compiled(dev.tensor(array)).numpy(), expected(array)):
                    wrong.append(number)
        wrong.append(None)

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [None] * 4


def test_a_child_that_is_forked_during_a_trace_can_use_it(python):
    program = """
        import os, threading
        inside, forked = threading.Event(), threading.Event()

        @hal.jit
        def function(x):
            if len(x) == 3 and not inside.is_set():
                inside.set()
                forked.wait()
            return hal.cumulative_sum(hal.cumulative_sum(x, 0), 0)[-1]

        assert [function(np.ones(2, "f")).item() for _ in range(3)] == [3] * 3
        threading.Thread(target=function, args=[np.ones(3, "f")]).start()
        inside.wait()
        if not os.fork():
            os._exit(sum(int(function(np.ones(n, "f"))) for n in (2, 3)))
        forked.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(program).stdout.split() == ["9"]


def test_a_call_passes_on_only_the_failures_of_what_it_reads(sim):
    lookup = hal.jit(lambda x, i, out, unused: hal.take(x, i, out=out))
    x, out = sim.tensor([10.0, 20.0], "float32"), sim.zeros(1)
    failed = lookup(x, sim.tensor([2]), out, x)
    with pytest.raises(hal.HalError, match="index of take"):
        out.numpy()
    lookup(x, sim.tensor([1]), out, failed)
    assert out.item() == 20
    lookup(failed, sim.tensor([0]), out, x)
    with pytest.raises(hal.HalError, match="index of take"):
        out.numpy()


@pytest.mark.parametrize("length", [3, 20_000])
def test_an_array_may_be_filled_anew_while_it_is_traced(length):
    scratch = np.empty(length, "float32")

    @hal.jit
    def function(by):
        parts = []
        for value in (1, by):
            scratch[:] = value
            parts += [hal.copy(scratch), hal.copy(hal.broadcast_to(scratch, (2, length)))[1]]
        return parts

    for by in (2, 3):
        assert [part.numpy()[-1] for part in function(by)] == [1, 1, by, by]


def test_integers_that_fit_are_copied_into_a_narrower_type(sim):
    @hal.jit
    def fill(x, value):
        x.copy_from([value, 2])

    x = sim.zeros(2, "int8")
    fill(x, 1)
    assert x.numpy().tolist() == [1, 2]
    with pytest.raises(hal.ArgumentError, match="int8 cannot hold"):
        fill(x, 300)


def test_calls_that_differ_only_in_how_a_second_output_lies_stay_apart(sim):
    def describe(call, x):
        outputs = [call.output(x.shape, x.dtype) for _ in range(2)]

        def steps(steps, x, *places):
            for place in places:
                steps.call("copy", x, out=place)

        return Form(None, [x, *outputs], steps=steps, name="copies")

    twice = function_of(Operation(name="twice", describe=describe, inputs=("x",), samples=list))

    @hal.jit
    def function(x):
        return twice(x)[1], twice(x, out=(sim.empty((2, 2)), sim.empty((2, 2)).T))[1]

    results = function(sim.tensor([[1, 2], [3, 4]], "float32"))
    assert [y.numpy().tolist() for y in results] == [[[1, 2], [3, 4]]] * 2


def test_arrays_that_are_made_for_each_shape_are_bounded_too(sim, monkeypatch):
    monkeypatch.setattr(kept, "_KEPT_BYTES", 2 << 20)
    traces = []

    @hal.jit
    def function(x, n):
        traces.append(n)
        return x + hal.sum(sim.tensor(np.full(1 << 18, n, "float32")))

    assert [function(sim.zeros(1), n).item() / 2**18 for n in (1, 2, 3, 1)] == [1, 2, 3, 1]
    assert traces == [1, 2, 3, 1]

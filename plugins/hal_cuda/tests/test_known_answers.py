"""The known-answer check, on kernels with planted faults."""

import ctypes
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import (
    Activation,
    ConvProblem,
    Direction,
    Entry,
    Options,
    TensorSpec,
    dense_strides,
    reference,
)
from hal_cuda.bindings import cudnn, driver
from hal_cuda.entries import cudnn_check, known_answers

ORDER = (0, 2, 3, 1)
PLAIN = Entry(name="engine", build=lambda: None)


def problem(dtype, direction, batch=64, side=224, channels=8, stride=1):
    def spec(*shape):
        strides = dense_strides(shape, ORDER)
        return TensorSpec(shape=shape, strides=strides, dtype=np.dtype(dtype), alignment=16)

    outputs = (side - 1) // stride + 1
    return ConvProblem(
        direction=direction,
        x=spec(batch, channels, side, side),
        w=spec(channels, channels, 3, 3),
        y=spec(batch, channels, outputs, outputs),
        stride=(stride, stride),
        padding=((1, 1), (1, 1)),
        dilation=(1, 1),
    )


def verdict(kernel, dtype, direction, entry=PLAIN, **options):
    sample = next(known_answers.samples(problem(dtype, direction), ORDER))
    findings = known_answers.examine(sample, lambda inputs: kernel(sample, inputs).astype(dtype))
    return known_answers.broken_promise(entry, Options(**options), findings)


def in_float32(sample, inputs):
    return reference.solve(sample, inputs).astype(np.float32)


def in_tf32(sample, inputs):
    # float16 has as many bits.
    return in_float32(sample, [each if each is None else each.astype("f2") for each in inputs])


def rounding_two_partial_sums(sample, inputs):
    x, other = inputs[:2]
    mask = np.random.default_rng(1).random(x.shape) < 0.5
    parts = [in_float32(sample, [np.where(m, x, 0), *inputs[1:]]) for m in (mask, ~mask)]
    return sum(part.astype(other.dtype).astype(np.float32) for part in parts)


def spreading_nan(sample, inputs):
    return in_float32(sample, inputs) + 0 * inputs[0].sum()


def losing_nan(sample, inputs):
    return np.nan_to_num(in_float32(sample, inputs))


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("dtype", [np.float16, hal.bfloat16])
def test_one_rounding_passes_and_a_sum_in_half_precision_does_not(dtype, direction):
    assert verdict(in_float32, dtype, direction) is None
    assert "rounds more" in verdict(rounding_two_partial_sums, dtype, direction)


@pytest.mark.parametrize("direction", Direction)
def test_tf32_passes_only_if_it_is_declared(direction):
    assert "rounds more" in verdict(in_tf32, np.float32, direction)
    assert verdict(in_tf32, np.float32, direction, replace(PLAIN, reduced_precision=True)) is None


@pytest.mark.parametrize("direction", Direction)
def test_nan_may_spread_unless_direct_only_is_on(direction):
    assert "spreads NaN" in verdict(spreading_nan, np.float32, direction, direct_only=True)
    assert verdict(in_float32, np.float32, direction, direct_only=True) is None
    assert verdict(spreading_nan, np.float32, direction) is None


@pytest.mark.parametrize("kernel", [losing_nan, lambda *args: in_float32(*args) * np.nan])
def test_no_trait_excuses_a_wrong_answer(kernel):
    lax = replace(PLAIN, reduced_precision=True, transform=True)
    assert verdict(kernel, np.float32, Direction.FORWARD, lax) is not None


@pytest.mark.parametrize("direction", Direction)
def test_problems_of_any_size_share_one_small_sample(direction):
    small = problem("float16", direction, batch=1, side=7, channels=128, stride=2)
    large = problem("float16", direction, channels=2048, stride=2)
    large = replace(large, options=Options(tune=True))
    sample, other = (next(known_answers.samples(each, ORDER)) for each in (small, large))
    assert repr(sample) == repr(other)
    assert sum(spec.nbytes for spec in sample.operands if spec) < 1 << 20


def test_a_long_stride_makes_no_huge_sample():
    (sample,) = known_answers.samples(problem("float32", Direction.FORWARD, 1, 4, 64, 999), ORDER)
    assert sample.x.nbytes < 32 << 20


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Check stand-ins for cuDNN's engines, on a card whose memory is the host's."""
    memory, runs = np.zeros(8 << 20, np.uint8), []
    stream = SimpleNamespace(
        pointer=None,
        close=lambda: None,
        copy_to_device=lambda to, source, nbytes: ctypes.memmove(to.address, source, nbytes),
        copy_to_host=lambda to, source, nbytes: ctypes.memmove(to, source.address, nbytes),
        fill=lambda to, byte, nbytes: ctypes.memset(to.address, byte, nbytes),
    )

    def call(function, *args):
        if function == "cuMemAllocAsync":
            args[0]._obj.value = memory.ctypes.data

    def view(spec, buffer):
        strides = [stride * spec.dtype.itemsize for stride in spec.strides]
        offset = buffer.address - memory.ctypes.data
        return np.ndarray(spec.shape, spec.dtype, memory, offset, strides)

    def check(whole, kernel=in_float32, *, card="A", version=91900, takes=True, proposed=None):
        context = SimpleNamespace(
            info=SimpleNamespace(name=card),
            capability=(9, 0),
            multiprocessors=1,
            planning=threading.RLock(),
            attribute=lambda _: 1,
            create_stream=lambda _: stream,
            raise_if_lost=lambda _: None,
        )

        def graph(context, problem, order):
            found = SimpleNamespace(context=context, problem=problem, order=order)
            found.engines = lambda _: [engine(found, proposed)]
            return found

        def on(other):
            if not takes:
                raise hal.BackendError("refused", call="cudnnBackendFinalize", code=3000)
            return engine(other)

        def engine(graph, index=7):
            def run(stream, buffers, workspace):
                runs.append(graph.problem)
                pairs = zip(graph.problem.operands, buffers, strict=True)
                *inputs, output = [spec and view(spec, buffer) for spec, buffer in pairs]
                output[...] = kernel(graph.problem, inputs)

            return SimpleNamespace(
                graph=graph, index=index, notes=(), on=on, build=lambda: run, workspace_bytes=int
            )

        monkeypatch.setattr(cudnn_check, "Graph", graph)
        monkeypatch.setattr(cudnn, "version", lambda: version)
        runs.clear()
        cudnn_check.build_checked(engine(graph(context, whole, ORDER)), PLAIN)
        return bool(runs)

    monkeypatch.setattr(driver, "call", call)
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))
    return check


@pytest.mark.parametrize("direction", Direction)
def test_an_engine_runs_once_for_each_card_and_version(check, direction):
    whole = problem("bfloat16", direction, stride=2)
    ran = [check(whole), check(whole), check(whole, card="B"), check(whole, version=92900)]
    assert ran == [True, False, True, True]


def test_a_fused_engine_is_checked_with_its_epilogue(check):
    bare = problem("float16", Direction.FORWARD)
    bias = TensorSpec(shape=(8,), strides=(1,), dtype=np.dtype("float32"), alignment=16)
    fused = replace(bare, bias=bias, residual=bare.y, activation=Activation.RELU)
    assert check(fused)
    with pytest.raises(hal.UnsupportedError, match="loses NaN"):
        check(fused, losing_nan, card="B")


def test_a_failed_check_is_remembered(check):
    for kernel in (in_tf32, in_float32):
        with pytest.raises(hal.UnsupportedError, match="rounds more than it declares"):
            check(problem("float32", Direction.FORWARD), kernel)


@pytest.mark.parametrize(
    ("direction", "proposed"), [(Direction.FORWARD, 8), (Direction.BACKWARD_WEIGHTS, 7)]
)
def test_an_engine_that_cannot_be_checked_is_refused_until_it_can(check, direction, proposed):
    whole = problem("float32", direction)
    with pytest.raises(hal.UnsupportedError, match="takes no problem that is small enough"):
        check(whole, takes=False, proposed=proposed)
    assert check(whole)


def test_an_engine_whose_knobs_suit_no_sample_is_checked_with_others(check):
    assert check(problem("float32", Direction.FORWARD), takes=False, proposed=7)

"""The short path of a repeated call must leave what the general one does."""

import gc
import weakref

import numpy as np
import pytest

import hal_core as hal
from hal_core.runtime.engine.ordering import ORDER_LOCK, Submission
from hal_core.runtime.engine.queue import Queue
from hal_core.runtime.tensors.view import View


@pytest.fixture
def general_submissions(monkeypatch):
    names, submit = [], Queue.submit

    def noted(queue, step, *accesses):
        names.append(step.name)
        return submit(queue, step, *accesses)

    monkeypatch.setattr(Queue, "submit", noted)
    return names


def test_only_work_that_follows_another_stream_takes_the_general_path(
    hal_sim, sim, general_submissions
):
    first, second, x = sim.stream(), sim.stream(), sim.zeros(8)
    sim.synchronize()
    with hal_sim.stall(first):
        y = hal.add(hal.add(x, 1, stream=first), 1, stream=first)
        assert general_submissions == []
        hal.multiply(y, 3, out=x, stream=second)
        assert general_submissions == ["multiply"]
    assert x.numpy().tolist() == [6] * 8


def test_it_sets_every_field_of_what_it_makes(hal_sim, sim):
    stream, x = sim.stream(), sim.zeros(8)
    with hal_sim.stall(stream):
        block = hal.softmax(x, stream=stream)._view.record
        y = hal.softmax(x, stream=stream)
        assert y._view.record is block
        assert [name for name in Submission.__slots__ if not hasattr(block.writer, name)] == []
        assert [name for name in View.__slots__ if not hasattr(y._view, name)] == []


def test_a_view_keeps_a_reused_block_from_the_pool(dev):
    x = dev.tensor(np.ones(64, "float32"))
    hal.add(x, 1)
    view = hal.add(x, 2)[::2]
    hal.add(x, 3)
    assert view.numpy().tolist() == [3] * 32


def test_a_block_that_goes_back_to_the_driver_needs_no_collector(sim):
    record = weakref.ref(sim.empty(1024)._view.record)
    gc.disable()
    try:
        sim.empty_cache()
        assert record() is None
    finally:
        gc.enable()


def test_a_plugins_events_are_dropped_outside_the_ordering_lock(hal_sim, sim):
    stream, x, locked = sim.stream(), sim.zeros(4), []
    with hal_sim.stall(stream):
        for _ in range(5):
            writer = hal.add(x, 1, stream=stream)._view.record.writer
            weakref.finalize(writer.event, lambda: locked.append(ORDER_LOCK._is_owned()))
    stream.synchronize()
    assert locked and not any(locked)


@pytest.mark.parametrize("operation", [hal.softmax, hal.log_softmax])
@pytest.mark.parametrize("equal_to_1", [True, 1.0])
def test_a_plan_does_not_serve_an_equal_argument_of_a_wrong_type(sim, operation, equal_to_1):
    x = sim.zeros((2, 2))
    operation(x, 1)
    with pytest.raises(hal.ArgumentError, match="must be an integer"):
        operation(x, equal_to_1)


@pytest.mark.parametrize("lock", ["ORDER_LOCK", "stream._state.queue.lock"])
def test_ctrl_c_while_a_call_waits_for_a_lock_leaves_it_with_its_holder(python, lock):
    program = f"""
        import signal, threading
        from hal_core.runtime.engine.ordering import ORDER_LOCK
        dev = hal.device("cpu")
        stream, x = dev.stream(), dev.zeros(4)
        hal.add(x, 1, out=x, stream=stream)
        held, interrupted = threading.Event(), threading.Event()
        def hold():
            with {lock}:
                held.set()
                interrupted.wait()
        threading.Thread(target=hold).start()
        held.wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            hal.add(x, 1, out=x, stream=stream)
        except KeyboardInterrupt:
            print("interrupted")
        finally:
            interrupted.set()
        print(hal.add(x, 1, stream=stream).numpy()[0])
    """
    ended = python(program)
    assert (ended.stdout, ended.stderr) == ("interrupted\n2.0\n", "")

"""An exception on every line of each main call, in turn."""

import contextlib
import dis
import functools
import gc
import inspect
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import _recovery

OURS = (str(Path(hal.__file__).parent), str(Path(hal.__file__).parents[1] / "plugins"))
DRIVERS = (OURS[1], f"{OURS[0]}/testing")


class Saboteur:
    """Raises on one line of ours that has not had its turn, or as one of our functions begins."""

    def __init__(self, error, seed):
        self.error, self.random = error, random.Random(seed)
        self.done, self.place = set(), None
        self.trace = self.trace  # CPython may still call a tracer that it has just let go of.

    def run(self, call):
        """Return whether there was a line left."""
        self.place, self.visits = None, {}
        sys.settrace(self.trace)
        try:
            call()
        except (self.error, hal.BackendError):  # A step's MemoryError is that step's failure.
            assert self.place
        finally:
            sys.settrace(None)
        return self.place is not None

    def trace(self, frame, event, argument):
        places = places_of(frame.f_code)
        if places is None:
            return None
        if event in ("call", "line") and frame.f_lasti in places:
            spot = frame.f_code, frame.f_lineno, frame.f_lasti
            # A line that runs several times is hit at the first, and then at one chosen by chance.
            turn = self.visits[spot] = spot in self.visits
            if (spot, turn) not in self.done and (not turn or self.random.random() < 0.5):
                self.place = spot, turn
                self.done.add(self.place)
                raise self.error
        return self.trace


@functools.cache
def places_of(code):
    """Return the instructions at which to raise; None if the code is not ours."""
    if not code.co_filename.startswith(OURS) or "/tests/" in code.co_filename:
        return None
    steps = list(dis.get_instructions(code))
    # No signal comes between a block's end and its lock's `__exit__`. Only plugins may rely on it.
    exits = {
        step.offset
        for place, step in enumerate(steps)
        if code.co_filename.startswith(DRIVERS)
        and [s.argrepr for s in steps[place : place + 4] if s.opname == "LOAD_CONST"]
        == ["None"] * 3
    }
    # Raising from a tracer at these would corrupt the interpreter's own stack.
    unsafe = {
        s.offset
        for s in steps
        if s.opname in ("PUSH_EXC_INFO", "POP_EXCEPT") or (s.opname == "RESUME" and s.arg)
    }
    return {step.offset for step in steps} - exits - unsafe


class Calls:
    """Each method makes a main call, and says whether its result is right."""

    def __init__(self, dev):
        self.dev, self.stream = dev, dev.stream()
        self.values = np.arange(8, dtype="float32").reshape(1, 2, 4)
        self.x = dev.tensor(self.values)
        self.w = dev.tensor(np.full((2, 2, 1), 0.5, "float32"))
        self.conv = hal.Conv(self.w)
        with self.stream.capture() as self.graph:
            both = dev.empty((2, 1, 2, 4))
            hal.add(self.x, 1, out=both[0]), hal.add(self.x, 2, out=both[1])
            self.replayed = hal.multiply(both, 2)
        self.number = 0
        self.function = hal.jit(lambda x: self.conv(self.conv(x) + 1))

    def round_trip(self):
        return (self.dev.tensor(self.values).numpy() == self.values).all()

    def operation(self):
        y = hal.add(hal.add(self.x, 1, stream=self.stream), self.x)
        return (y.numpy() == 2 * self.values + 1).all()

    def new_plan(self):
        self.number += 1
        return (hal.add(self.x, self.number).numpy() == self.values + self.number).all()

    def indexing(self):
        return (2 - self.x[0, [1, 0], 0]).numpy().tolist() == [-2, 2]

    def layer(self):
        results = self.conv(self.x), hal.Conv(self.w)(self.x, stream=self.stream)
        return all(y.numpy().tolist() == [[[2, 3, 4, 5]] * 2] for y in results)

    def capture(self):
        with self.stream.capture() as graph:
            y = hal.add(hal.add(self.x, 1), 1)
        graph.replay()
        return (y.numpy() == self.values + 2).all()

    def replay(self):
        self.graph.replay(stream=self.dev.default_stream)
        return (self.replayed.numpy() == [2 * self.values + 2, 2 * self.values + 4]).all()

    def compiled(self):
        return self.function(self.x).numpy().tolist() == [[[3, 4, 5, 6]] * 2]

    def _trace(self):
        function = hal.jit(lambda x: x + self.w[0])
        return (function(self.x).numpy() == self.values + 0.5).all()

    def empty_cache(self):
        y = hal.add(self.dev.zeros(1000), 1)
        self.dev.stream().record()
        self.dev.empty_cache()
        self.dev.synchronize()
        return y.numpy().sum() == 1000


CALLS = [name for name in vars(Calls) if name[0] != "_"]


def held_locks():
    locks = [reference() for reference in _recovery._locks.valuerefs()]
    return [lock for lock in locks if lock is not None and lock._is_owned()]


@pytest.fixture
def other_thread(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)  # Those in finalisers.
    with ThreadPoolExecutor(1) as thread:
        yield lambda call: thread.submit(call).result(60)


def settled_use(dev):
    dev.synchronize()
    gc.collect()
    dev.empty_cache()
    return dev.memory_stats().in_use


# These spend their lines in planning or in the pool, which are the same on every device.
ONE_DEVICE = {"new_plan": "cpu", "layer": "cpu", "indexing": "sim", "empty_cache": "sim"}
CASES = [
    pytest.param(
        device,
        name,
        marks=[pytest.mark.long] * (name != "replay") + [pytest.mark.gpu] * (device == "cuda"),
    )
    for name in CALLS
    for device in ("cpu", "sim", "cuda")
    if device in (ONE_DEVICE.get(name, device), "cuda")
]


@pytest.mark.parametrize(("dev", "name"), CASES, indirect=["dev"])
def test_a_call_is_right_after_ctrl_c_on_any_line(dev, name, other_thread):
    sabotage(dev, name, KeyboardInterrupt, other_thread)


@pytest.mark.long
def test_a_trace_is_right_after_ctrl_c_on_any_line(other_thread):
    sabotage(hal.device("cpu"), "_trace", KeyboardInterrupt, other_thread)


@pytest.mark.parametrize("name", ["round_trip", "new_plan", "capture"])
@pytest.mark.long
def test_a_call_is_right_after_a_memory_error_on_any_line(name, other_thread):
    sabotage(hal.device("cpu"), name, MemoryError, other_thread)


def sabotage(dev, name, error, other_thread):
    call, saboteur = getattr(Calls(dev), name), Saboteur(error, seed=0)
    assert call()
    before = settled_use(dev)
    while saboteur.run(call):
        assert not held_locks() and gc.isenabled(), saboteur.place
        assert dev.current_stream is dev.default_stream, saboteur.place
        assert call() and other_thread(call), saboteur.place
    assert len(saboteur.done) > 100
    assert settled_use(dev) <= before


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.long
def test_no_lease_outlasts_an_interrupt_on_any_line(hal_sim, error, other_thread):
    def lease():
        with hal.lease(len(hal_sim.devices), backend="sim") as lease:
            return not lease.released

    saboteur = Saboteur(error, seed=0)
    assert lease()
    while saboteur.run(lease):
        assert not held_locks() and not hal.leases(), saboteur.place
        assert other_thread(lease) and lease(), saboteur.place
    assert len(saboteur.done) > 100


def test_looking_at_a_leases_members_does_not_end_it(hal_sim):
    lease = hal.lease(backend="sim")
    assert dict(inspect.getmembers(lease))["released"] is False
    gc.collect()
    with contextlib.ExitStack() as stack:
        assert not stack.enter_context(lease).released
    assert lease.released


def test_calls_are_right_after_real_signals(dev, other_thread):
    calls, chance, armed, interrupts = Calls(dev), random.Random(0), [], 0

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt(armed.clear())

    def send(stop):
        while not stop.is_set():
            time.sleep(chance.uniform(0, 1e-3))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous, stop = signal.signal(signal.SIGUSR1, interrupt), threading.Event()
    (sender := threading.Thread(target=send, args=(stop,))).start()
    try:
        while interrupts < 100:
            call = getattr(calls, CALLS[interrupts % len(CALLS)])
            try:
                armed.append(True)
                while armed:
                    call()
            except KeyboardInterrupt:
                interrupts += 1
            assert not held_locks() and call()
    finally:
        armed.clear(), stop.set(), sender.join()
        signal.signal(signal.SIGUSR1, previous)

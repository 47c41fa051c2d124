"""The threads that all streams share."""

import ctypes
import importlib.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hal_core as hal

KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
PATIENCE = 60
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

PRELUDE = """
        KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
        cpu, big = hal.device("cpu"), np.ones(1 << 20, "f")
        threads = lambda: set(os.listdir("/proc/self/task"))
"""


def tiles(number, **more):
    return hal.LaunchConfig(grid=(number, 1, 1), **more)


def order_of_work(cpu, priority):
    """With one thread: two launches of three tiles wait, and a small job comes during the first."""
    order, began, go_on = [], threading.Event(), threading.Event()

    def backlog(begin, end):
        began.set()
        go_on.wait(PATIENCE)
        order.append("b")

    background, other = cpu.stream(), cpu.stream(priority=priority)
    slow = cpu.kernel(KERNEL(backlog), "backlog")
    job = cpu.kernel(KERNEL(lambda begin, end: order.append("j")), "job")
    slow(config=tiles(3), stream=background)
    slow(config=tiles(3), stream=background)
    assert began.wait(PATIENCE)
    job(config=tiles(2), stream=other)
    go_on.set()
    background.synchronize(PATIENCE)
    other.synchronize(PATIENCE)
    return "".join(order)


@pytest.mark.parametrize(
    ("priority", "order"), [("max", "bjjbbbbb"), ("default", "bbbjjbbb"), ("min", "bbbbbbjj")]
)
def test_urgent_work_starts_at_the_next_tile_and_equals_take_turns(open_cpu, priority, order):
    assert order_of_work(open_cpu(threads=1), priority) == order


def test_all_streams_together_use_as_many_threads_as_allowed(open_cpu):
    cpu, seen, meeting = open_cpu(threads=3), set(), threading.Barrier(3)

    def meet(begin, end):
        seen.add(threading.get_native_id())
        meeting.wait(PATIENCE)

    kernel, streams = cpu.kernel(KERNEL(meet), "meet"), [cpu.stream() for _ in range(6)]
    for stream in streams:
        kernel(config=tiles(1), stream=stream)
    cpu.synchronize()
    assert len(seen) == 3
    assert not meeting.broken


def test_the_calling_thread_counts_as_one_of_the_threads(open_cpu):
    cpu, seen = open_cpu(threads=3), set()
    cpu.zeros((4,), np.float32, stream=cpu.stream()).numpy()
    kernel = cpu.kernel(KERNEL(lambda begin, end: seen.add(threading.get_native_id())), "note")
    kernel(config=tiles(3000))
    assert 1 <= len(seen | {threading.get_native_id()}) <= 3


def test_a_stalled_stream_does_not_hold_up_the_default_stream(open_cpu):
    cpu, go_on = open_cpu(threads=1), threading.Event()
    stream = cpu.stream(priority="max")
    cpu.kernel(KERNEL(lambda begin, end: go_on.wait(PATIENCE)), "stall")(items=1, stream=stream)
    assert hal.add(np.ones(1 << 21, "f"), 1).numpy().sum() == 1 << 22
    assert not stream.query()
    go_on.set()
    stream.synchronize(PATIENCE)


def test_cooperative_launches_on_rival_streams_each_get_all_their_threads(open_cpu):
    cpu = open_cpu(threads=3)
    streams = [cpu.stream(priority="min"), cpu.stream(priority="max"), cpu.default_stream]
    meetings = [threading.Barrier(3) for _ in streams]
    met = []

    def launch(stream, meeting):
        kernel = cpu.kernel(KERNEL(lambda begin, end: met.append(meeting.wait(PATIENCE))), "meet")
        for _ in range(20):
            kernel(config=cpu.launch_config(3, cooperative=True), stream=stream)
        stream.synchronize()

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(launch, streams, meetings))
    assert sorted(met) == [0] * 60 + [1] * 60 + [2] * 60


@linux
def test_threads_start_when_needed_and_streams_add_none(python):
    program = """
        before = threads()
        hal.add(big[:8], 1)
        counts = [len(threads() - before)]
        hal.add(big, 1)
        counts.append(len(threads() - before))
        for _ in range(10_000):
            stream = cpu.stream()
            cpu.zeros((4,), np.float32, stream=stream)
            stream.close()
        print(*counts, len(threads() - before))
    """
    assert python(PRELUDE + program, HAL_NUM_THREADS=3) == "0 2 3"


@linux
def test_idle_threads_sleep_and_are_never_woken(python):
    program = """
        before = threads()
        hal.add(big, 1, stream=cpu.stream()).numpy()

        def states():
            texts = [open(f"/proc/self/task/{t}/status").read() for t in sorted(threads() - before)]
            return [line for text in texts for line in text.splitlines()
                    if line.startswith("State") or "ctxt_switches" in line]

        for _ in range(300):
            earlier = states()
            time.sleep(0.2)
            if earlier == states() and "".join(earlier).count("sleeping") == 2:
                print("asleep")
                break
    """
    assert python(PRELUDE + program, HAL_NUM_THREADS=2) == "asleep"


def test_a_child_forked_amid_work_computes_with_threads_of_its_own(python):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        stream = cpu.stream()
        for _ in range(5):
            hal.add(big, 1)
            for _ in range(20):
                hal.activate(np.ones(1 << 20, "f"), "tanh", stream=stream)
            if not os.fork():
                cpu, mine = hal.device("cpu"), np.ones(1 << 20, "f")
                sums = [hal.add(mine, 2, stream=s).numpy().sum() for s in (None, cpu.stream())]
                os._exit(sums != [3 << 20] * 2)
            print(os.wait()[1], end="")
    """
    assert python(PRELUDE + program, HAL_NUM_THREADS=2) == "00000"


def test_ctrl_c_stops_long_work_on_the_default_stream(python):
    program = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` ignores it.
        # Ten million calls of the C library's usleep(begin), with `begin` up to a millisecond.
        nap = ctypes.CDLL(None).usleep
        nap.argtypes = [ctypes.c_int64] * 2
        kernel = cpu.kernel(nap, "usleep")
        kernel(items=1)
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            kernel(config=hal.LaunchConfig(grid=(10**7, 1, 1), extra={"items": 1000}))
        except KeyboardInterrupt:
            print("stopped", hal.add(big, 1).numpy().sum() == 2 << 20)
    """
    assert python(PRELUDE + program, HAL_NUM_THREADS=2) == "stopped True"


def test_exit_drops_queued_work_but_serves_a_later_exit_handler(python):
    first = "import atexit; atexit.register(lambda: last_words())"
    program = """
        def last_words():
            print(hal.add(big, 1, stream=cpu.stream(priority="max")).numpy().sum() == 2 << 20)

        nap = ctypes.CDLL(None).usleep
        nap.argtypes = [ctypes.c_int64] * 2
        config = hal.LaunchConfig(grid=(10**7, 1, 1), extra={"items": 1000})
        cpu.kernel(nap, "usleep")(config=config, stream=cpu.stream())
    """
    assert python(PRELUDE + program, first=first, HAL_NUM_THREADS=2) == "True"


@linux
@needs_torch
@pytest.mark.parametrize("torch_first", [True, False])
def test_torchs_team_is_shared_in_either_import_order_but_not_after_fork(python, torch_first):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        hal.add(big[:8], 1)
        import torch
        torch.set_num_threads(2)
        theirs = torch.ones(1 << 20).add(1)
        before = threads()
        print(np.array_equal(hal.add(big, 1).numpy(), theirs), len(threads() - before), flush=True)
        if not os.fork():
            os._exit(int(hal.add(np.ones(1 << 20, "f"), 1).numpy().sum() != 2 << 20))
        print(os.wait()[1])
    """
    first = "import torch" if torch_first else ""
    assert python(PRELUDE + program, first=first, HAL_NUM_THREADS=2).split() == ["True", "0", "0"]

"""Fork, Ctrl-C and exit, each in a process of its own."""

import contextlib
import threading

import pytest

BACKLOG = """
import ctypes, os, signal, threading, time
dev = hal.device({name!r})
stream = dev.stream()
size = {{"cuda": 2048, "cpu": 256, "sim": 32}}[dev.info.backend]
a = dev.tensor(np.eye(size, dtype="float32"))
y = hal.matmul(a, a)
dev.synchronize()
def queue_backlog(seconds):
    if dev.info.backend == "sim":
        nap = dev.kernel(lambda config, tensor: time.sleep(seconds / 50), "nap")
        for _ in range(50):
            nap(y, items=1, stream=stream)
        return
    with stream.capture() as graph:
        for _ in range(20):
            hal.matmul(a, a, out=y)
    graph.replay().synchronize()
    began = time.perf_counter()
    graph.replay().synchronize()
    with stream.capture() as longer:
        for _ in range(1 + int(seconds / 50 / (time.perf_counter() - began))):
            graph.replay()
    for _ in range(50):
        longer.replay()
"""


def test_exit_with_queued_work_and_live_objects_is_prompt_and_silent(dev, python):
    program = (
        """
capsule = dev.zeros(4).__dlpack__(dl_device=(1, 0))
queue_backlog(1000)  # Far past the runner's time-out, if exit waited for it.
"""
        if dev.info.backend != "cuda"
        else """
capsule = dev.zeros(4).__dlpack__()
queue_backlog(2)  # No long backlog is left on a card that others may share.
"""
    )
    ended = python(BACKLOG.format(name=dev.info.backend) + program + "print(stream.query())")
    assert (ended.stdout, ended.stderr) == ("False\n", "")


def test_ctrl_c_interrupts_a_wait_and_leaves_the_stream_usable(dev, python):
    program = """
signal.signal(signal.SIGINT, signal.default_int_handler)
gate = threading.Event()
if dev.info.backend == "cuda":
    queue_backlog(3)
else:  # Held until the end, since a busy machine could outlast any backlog.
    hold = lambda *arguments: gate.wait(60)
    if dev.info.backend == "cpu":
        hold = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(hold)
    dev.kernel(hold, "hold")(y, items=1, stream=stream)
del a
for wait in (stream.synchronize, y.numpy, dev.synchronize):
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        wait()
    except KeyboardInterrupt:
        print("finished" if stream.query() else "interrupted")
gate.set()
print(hal.add(y, 1, stream=stream).numpy()[0, :2].tolist())
"""
    output = python(BACKLOG.format(name=dev.info.backend) + program).stdout.splitlines()
    assert output == ["interrupted"] * 3 + ["[2.0, 1.0]"]


def test_interrupts_at_any_moment_leave_the_ordering_sound(dev, python):
    program = f"""
        import signal
        dev = hal.device({dev.info.backend!r})
        streams = [dev.default_stream, dev.stream(), dev.stream(kind="out_of_order")]
        x = dev.tensor(np.ones(64, "float32"))
        def work():
            y = x
            for stream in streams * 3:
                y = hal.add(y, x, stream=stream)
            return y.numpy()
        work()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupts = 0
        for turn in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + turn % 200 * 3e-6)
                result = work()
                signal.setitimer(signal.ITIMER_REAL, 0)
                assert (result == 10).all()
            except KeyboardInterrupt:
                interrupts += 1
        dev.synchronize(timeout=60)
        print(interrupts > 0, (work() == 10).all())
    """
    assert python(program).stdout == "True True\n"


def test_ctrl_c_cannot_stop_a_simulated_streams_thread_from_starting(hal_sim, sim, monkeypatch):
    start = threading.Thread.start

    def interrupted_where_signals_arrive(thread):
        if threading.get_ident() == threading.main_thread().ident:
            raise KeyboardInterrupt
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", interrupted_where_signals_arrive)
    stream = sim.stream()
    with contextlib.suppress(KeyboardInterrupt):
        sim.zeros(4, stream=stream)
    stream.synchronize(timeout=30)


FORK = """
import os, warnings
warnings.simplefilter("ignore", DeprecationWarning)
def in_child(work):
    if os.fork() == 0:
        try:
            print(work(), flush=True)
        except hal.HalError as error:
            print(type(error).__name__, error, flush=True)
        raise SystemExit
    assert os.wait()[1] == 0
"""


def test_a_child_forked_after_enumeration_can_use_the_device(dev, python):
    program = f"""
dev = hal.device({dev.info.backend!r})
hal.devices(), dev.usage(), dev.libraries
in_child(lambda: hal.add(dev.zeros(2), 1).numpy().tolist())
"""
    assert python(FORK + program).stdout == "[1.0, 1.0]\n"


def test_a_child_forked_after_use_works_on_the_cpu_and_is_told_to_spawn_elsewhere(dev, python):
    program = f"""
dev = hal.device({dev.info.backend!r})
stream = dev.stream()
x = hal.add(dev.zeros(2), 1, stream=stream)
stream.synchronize()
in_child(lambda: hal.add(x, 1, stream=stream).numpy().tolist())
in_child(lambda: hal.devices(dev.info.backend)[-1].zeros(2).numpy().tolist())
print(hal.add(x, 2, stream=stream).numpy().tolist())
"""
    ended = python(FORK + program)
    *children, parent = ended.stdout.splitlines()
    assert (parent, ended.stderr) == ("[3.0, 3.0]", "")
    if dev.info.backend == "cpu":
        assert children == ["[2.0, 2.0]", "[0.0, 0.0]"]
    else:
        assert [c.startswith("DeviceLostError") and "'spawn'" in c for c in children] == [True] * 2


@pytest.mark.long
def test_work_that_was_queued_at_a_fork_is_an_error_in_the_child_not_a_hang(python):
    program = """
queue_backlog(1000)
in_child(y.numpy)
in_child(lambda: hal.matmul(a, a, stream=stream).numpy()[0, :2].tolist())
"""
    first, second = python(FORK + BACKLOG.format(name="cpu") + program).stdout.splitlines()
    assert "still queued when the process forked" in first and second == "[1.0, 0.0]"


def test_a_profiling_stream_starts_afresh_in_a_child(python):
    program = """
stream = dev.stream(profiling=True)
start = stream.record(timing=True)
queue_backlog(1000)
end = stream.record(timing=True)
stream.reset_profile()
hal.copy(a, stream=stream)
in_child(lambda: start.elapsed(end))
in_child(lambda: (hal.add(a, 1, stream=stream), [record.name for record in stream.profile()])[1])
"""
    first, second = python(FORK + BACKLOG.format(name="cpu") + program).stdout.splitlines()
    assert "still queued when the process forked" in first and second == "['add']"

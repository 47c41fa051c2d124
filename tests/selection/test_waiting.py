import os
import signal
import threading

import pytest

import hal_core as hal
from hal_core.selection import records

WAIT = "lease = hal.lease({}, timeout=None); say(names(lease)); pause()"


def waiters():
    return [one.pid for one in hal.leases() if one.state != "holding"]


@pytest.fixture
def waiter(program, until):
    def start(arguments="1"):
        process = program(WAIT.format(arguments))
        until(lambda: process.pid in waiters())
        return process

    return start


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a loaded machine a waiter may go unscheduled for long, and must not count as frozen."""
    monkeypatch.setattr(records, "SILENCE_SECONDS", 600)


@pytest.mark.hal_sim(count=1)
def test_waiters_are_served_in_order(hal_sim, until):
    served = []

    def work(number):
        with hal.lease(timeout=120):
            served.append(number)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    with hal.lease():
        for number, thread in enumerate(threads):
            thread.start()
            until(lambda number=number: len(waiters()) == number + 1)
    for thread in threads:
        thread.join()
    assert served == [0, 1, 2, 3, 4, 5]


def test_a_job_for_two_devices_is_not_starved_by_jobs_for_one(hal_sim, waiter, program):
    first, second = hal.lease(), hal.lease()
    big = waiter("2")
    first.release()
    latecomer = program("""
        from hal_core.selection import records
        records.SILENCE_SECONDS = 600
        try:
            hal.lease()
        except hal.DeviceBusyError as error:
            say(str(error).replace("\\n", " "))
    """)
    assert "sim:0 is kept for an earlier waiter" in latecomer.line()
    second.release()
    assert big.line() == "sim:0,sim:1"


def test_a_waiter_keeps_nobody_from_a_device_that_it_cannot_use(hal_sim, waiter, program):
    hal.lease()
    waiter("exclude=[1]")
    assert program("say(names(hal.lease()))").line() == "sim:1"


def test_a_waiter_for_memory_keeps_nobody_from_a_device_that_lacks_it(hal_sim, until):
    for device in hal_sim.devices:
        hal_sim.set_load(device, free_memory="1GiB")
    got = []
    thread = threading.Thread(target=lambda: got.append(hal.lease(min_memory="2GiB", timeout=120)))
    thread.start()
    until(waiters)
    hal.lease(2).release()
    hal_sim.set_load("sim:1", free_memory="3GiB")
    thread.join()
    assert str(got[0].device) == "sim:1"


def test_a_holder_that_asks_for_more_does_not_deadlock_with_a_waiter(hal_sim, waiter):
    with hal.lease():
        big = waiter("2")
        hal.lease().release()
    assert big.line() == "sim:0,sim:1"


def test_a_dead_waiter_blocks_nobody(hal_sim, waiter):
    with hal.lease(2):
        waiter("2").die()
    assert waiters() == []
    hal.lease(2)


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs /proc")
def test_a_stopped_waiter_blocks_nobody_and_is_served_once_it_goes_on(hal_sim, waiter):
    with hal.lease(2):
        stopped = waiter("2")
        stopped.send_signal(signal.SIGSTOP)
        os.waitpid(stopped.pid, os.WUNTRACED)
    assert [one.state for one in hal.leases()] == ["stopped"]
    hal.lease(2).release()
    stopped.send_signal(signal.SIGCONT)
    assert stopped.line() == "sim:0,sim:1"


def test_a_waiter_frozen_in_another_container_is_passed_once_it_falls_silent(
    hal_sim, waiter, monkeypatch
):
    monkeypatch.setattr(records, "_pid_namespace", lambda: 1)
    with hal.lease(2):
        frozen = waiter("2")
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
    with pytest.raises(hal.DeviceBusyError, match="earlier waiter"):
        hal.lease()
    monkeypatch.setattr(records, "SILENCE_SECONDS", 0.1)
    hal.lease(timeout=120)


def test_a_waiter_keeps_showing_that_it_is_alive(hal_sim, waiter, until):
    hal.lease(2)
    waiter()
    (record,) = (e.path for e in os.scandir(os.environ["HAL_LOCK_DIR"]) if e.name[-5:] == ".wait")
    os.utime(record, (0, 0))
    until(lambda: os.stat(record).st_mtime > 0)


def test_a_waiter_that_times_out_or_is_interrupted_leaves_the_line(hal_sim, program, until):
    hal.lease(2)
    with pytest.raises(hal.DeviceBusyError, match=r"within 0\.05 s"):
        hal.lease(timeout=0.05)
    assert waiters() == []
    interrupted = program("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            hal.lease(timeout=None)
        except KeyboardInterrupt:
            say("interrupted")
            pause()
    """)
    until(waiters)
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.line() == "interrupted"
    assert waiters() == []

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest

import hal_core as hal

HAL_RUN = [sys.executable, "-m", "hal_core", "run"]
PYTHON = [sys.executable, "-S", "-u", "-c"]
# pytest may itself have been started with some signals ignored, or without a terminal.
PREPARE = """
import fcntl, os, signal, sys, termios
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
if os.isatty(0):
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execvp(sys.argv[1], sys.argv[1:])
"""
REPORT_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 16))
print("ready")
while (number := signal.sigwait(range(1, 16))) != signal.SIGTERM:
    print(int(number))
raise SystemExit(42)
"""


@pytest.fixture
def launch(hal_sim):
    started = []

    def start(*argv, before=(), **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*PYTHON, PREPARE, *before, *HAL_RUN, *argv]
        started.append(
            subprocess.Popen(command, text=True, start_new_session=True, **pipes | options)
        )
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(ValueError):
            process.communicate()


def test_the_command_gets_its_devices_arguments_and_streams_and_gives_its_status(launch):
    hal.lease(exclude=[1])
    script = 'read line; echo "$HAL_SIM_VISIBLE_DEVICES $line $*"; echo oops >&2; exit 7'
    process = launch("--", "sh", "-c", script, "sh", "--", "--count", "a b")
    assert process.communicate("hello\n") == ("1 hello -- --count a b\n", "oops\n")
    assert process.returncode == 7
    assert [one.devices for one in hal.leases()] == [("sim:0",)]


def test_a_command_that_a_signal_ends_gives_128_plus_its_number(launch):
    assert launch("sh", "-c", "kill -KILL $$").wait() == 137


def test_descriptors_that_the_shell_opened_reach_the_command(launch):
    reader, writer = os.pipe()
    launch("--", *PYTHON, f"import os; os.write({writer}, b'hi')", pass_fds=[writer])
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == "hi"


def test_signals_are_passed_on(launch):
    process = launch("--", *PYTHON, REPORT_SIGNALS)
    assert process.stdout.readline() == "ready\n"
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        process.send_signal(number)
        assert process.stdout.readline() == f"{number:d}\n"
    process.terminate()
    assert (*process.communicate(), process.returncode) == ("", "", 42)


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="a signal's sender is unknown")
def test_ctrl_c_at_a_terminal_reaches_the_command_once(launch):
    keyboard, terminal = pty.openpty()
    process = launch("--", *PYTHON, REPORT_SIGNALS, stdin=terminal)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGUSR1)  # Once this is through, the launcher has settled too.
    assert process.stdout.readline() == f"{signal.SIGUSR1:d}\n"
    for _ in range(5):
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == f"{signal.SIGINT:d}\n"
        process.send_signal(signal.SIGUSR1)  # A second SIGINT would come before this.
        assert process.stdout.readline() == f"{signal.SIGUSR1:d}\n"
    process.terminate()
    assert process.wait() == 42
    os.close(keyboard)
    os.close(terminal)


def test_no_vendors_thread_can_take_the_terminals_signals(hal_sim, python):
    """It would hide who sent one, and the command would get a Ctrl-C twice."""
    program = """
        import os, signal, threading
        from hal_core.cli.main import main
        from hal_core.discovery.plugin import Plugin

        masks, enumerate_devices = [], Plugin._enumerate
        def with_a_thread(plugin):
            note = lambda: masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
            thread = threading.Thread(target=note)
            thread.start(), thread.join()
            return enumerate_devices(plugin)
        Plugin._enumerate = with_a_thread
        out = open(os.dup(1), "w")  # The launcher leaves its own to the command.
        assert main(["run", "--", "grep", "SigBlk", "/proc/self/status"]) == 0
        blocked = {(signal.SIGINT in mask, signal.SIGQUIT in mask) for mask in masks}
        print(blocked, file=out, flush=True)
    """
    assert python(program).stdout.split() == ["SigBlk:", "0" * 16, "{(True,", "True)}"]


def test_a_launcher_that_was_suspended_invents_no_signal(launch):
    process = launch("--", *PYTHON, REPORT_SIGNALS)
    assert process.stdout.readline() == "ready\n"
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        process.send_signal(number)
        assert process.stdout.readline() == f"{number:d}\n"
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.3)
        process.send_signal(signal.SIGCONT)
        time.sleep(0.02)
    process.terminate()
    assert (*process.communicate(), process.returncode) == ("", "", 42)


def test_under_nohup_the_command_ignores_hangups_too(launch):
    code = "import signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)"
    assert launch("--", *PYTHON, code, before=["nohup"]).communicate()[0] == "True\n"


def test_the_lease_outlives_a_killed_launcher_and_ends_with_the_command(launch):
    script = "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; echo ready; read line"
    process = launch("--count", "2", "--", "sh", "-c", script)
    assert process.stdout.readline() == "ready\n"
    process.kill()
    process.wait()
    with pytest.raises(hal.DeviceBusyError, match="sh -c"):
        hal.lease()
    process.communicate("\n")
    hal.lease(2, timeout=120)


def test_the_lease_ends_with_the_command_even_if_it_leaves_a_daemon(launch):
    process = launch("--", "sh", "-c", "exec 3<&0; cat <&3 & exit")
    assert process.wait() == 0
    assert hal.leases() == []


def test_a_second_run_fails_at_once_or_waits_if_it_is_told_to(launch):
    first = launch("--count", "2", "--", "sh", "-c", "echo ready; read line")
    assert first.stdout.readline() == "ready\n"
    impatient, patient = launch("echo", "ran"), launch("--timeout", "inf", "echo", "ran")
    out, err = impatient.communicate()
    assert (impatient.returncode, out, err.count("\n")) == (2, "", 1)
    assert f"pid {first.pid}" in err
    assert patient.stderr.readline().startswith("hal: waiting: sim:0, sim:1 are held by")
    assert patient.poll() is None
    first.communicate("\n")
    assert (*patient.communicate(), patient.returncode) == ("ran\n", "", 0)


def test_ctrl_c_while_waiting_runs_nothing_and_leaves_the_line(launch):
    hal.lease(2)
    process = launch("--timeout", "inf", "echo", "ran")
    assert "waiting" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert (*process.communicate(), process.returncode) == ("", "", 130)
    assert len(hal.leases()) == 1


def test_a_nested_run_adopts_the_lease(launch):
    inner = [*HAL_RUN, "--", "sh", "-c", "echo $HAL_SIM_VISIBLE_DEVICES"]
    assert launch("--exclude", "0", "--", *inner).communicate() == ("1\n", "")


def test_with_a_fallback_the_command_sees_no_device_and_is_told(launch):
    hal.lease(2)
    out, err = launch(
        "--cpu-fallback", "sh", "-c", 'echo "[$HAL_SIM_VISIBLE_DEVICES]"'
    ).communicate()
    assert out == "[]\n"
    assert err.startswith("hal: warning: Using the CPU")


def test_pipes_that_the_command_closes_are_closed_while_it_goes_on(launch):
    reader, writer = os.pipe()
    code = f"import os, signal; [os.close(n) for n in (0, {writer}, 1, 2)]; signal.pause()"
    process = launch("--", *PYTHON, code, pass_fds=[writer])
    os.close(writer)
    with open(reader) as extra:
        for pipe in (process.stdout, process.stderr, extra):
            assert select.select([pipe], [], [], 60)[0] and pipe.read() == ""
    with pytest.raises(BrokenPipeError):
        os.write(process.stdin.fileno(), b"unread")
    assert len(hal.leases()) == 1
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM

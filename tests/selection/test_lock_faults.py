"""How locks between processes are known to go wrong."""

import fcntl
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import hal_core as hal
from hal_core.selection import lockfiles

pytestmark = pytest.mark.hal_sim(count=1)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

LOCK = "sim-00000000-0000-4000-8000-000000000000.lock"
# The interpreter's own files may be unreadable to the new user, so all is loaded first.
BECOME = """
import pwd, shutil, tempfile
hal.lease, hal.leases, hal.HalError, hal.DeviceBusyError, hal.backends()
if os.geteuid() == 0:
    os.setgroups([]); os.setgid({0}); os.setuid({0})
os.umask(0o077)
"""
TRY = """
try:
    say(names(hal.lease(cpu_fallback={fallback})))
except hal.HalError as error:
    say(type(error).__name__, error)
pause()
"""


@pytest.fixture
def locks(hal_sim):
    return Path(os.environ["HAL_LOCK_DIR"])


@pytest.fixture
def public(hal_sim):
    """A folder that every user can write, unlike pytest's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


@pytest.fixture
def lease_as(program):
    def start(uid, folder, fallback=False):
        code = BECOME.format(uid) + TRY.format(fallback=fallback)
        return program(code, HAL_LOCK_DIR=str(folder))

    return start


def is_locked(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize("below", ["", "locks"])
def test_an_unwritable_directory_is_an_error_that_names_it_and_the_setting(public, lease_as, below):
    public.chmod(0o555)
    answer = lease_as(61001, public / below, fallback=True).line()
    assert answer.startswith(f"HalError The lock directory {public / below} cannot be used")
    assert "Permission denied" in answer
    assert "HAL_LOCK_DIR" in answer


def test_the_default_directory_is_the_same_for_every_user(monkeypatch, tmp_path):
    monkeypatch.delenv("HAL_LOCK_DIR", raising=False)
    for name in ("HOME", "TMPDIR", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    assert lockfiles.directory_path() == "/tmp/hal-locks"


@needs_root
def test_two_users_exclude_each_other_whatever_their_umask(public, lease_as):
    folder = public / "locks"
    first = lease_as(61001, folder)
    assert first.line() == "sim:0"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o1777
    assert f"sim:0 is held by 61001 (pid {first.pid}" in lease_as(61002, folder).line()
    first.die()
    assert lease_as(61002, folder).line() == "sim:0"


@needs_root
def test_a_lock_file_that_is_only_readable_still_locks(public, lease_as):
    (public / LOCK).touch()
    (public / LOCK).chmod(0o644)
    assert lease_as(61002, public).line() == "sim:0"
    assert is_locked(public / LOCK)
    assert stat.S_IMODE((public / LOCK).stat().st_mode) == 0o644


def test_an_existing_file_is_never_opened_with_the_create_flag(locks, monkeypatch):
    hal.lease().release()
    real_open = os.open

    def open_as_a_protected_kernel_does(path, flags, *args, **options):
        if flags & os.O_CREAT and (locks / path).exists():
            raise PermissionError(13, "Permission denied")
        return real_open(path, flags, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_as_a_protected_kernel_does)
        hal.lease()
    assert is_locked(locks / LOCK)


def test_a_lock_is_free_the_moment_that_its_holder_dies(locks, program):
    holder = program("say(names(hal.lease())); pause()")
    assert holder.line() == "sim:0"
    with pytest.raises(hal.DeviceBusyError, match=f"pid {holder.pid}"):
        hal.lease()
    holder.die()
    hal.lease().release()
    assert sorted(os.listdir(locks)) == [LOCK, "turn"]


@pytest.mark.parametrize("ending", ["lease.release(); os._exit(0)", "sys.exit()"])
def test_a_forked_child_cannot_unlock_its_parents_lease(locks, program, ending):
    parent = program(f"""
        lease = hal.lease()
        if os.fork() == 0:
            {ending}
        say(os.wait()[1])
        pause()
    """)
    assert parent.line() == "0"
    assert is_locked(locks / LOCK)
    assert [one.pid for one in hal.leases()] == [parent.pid]


@pytest.mark.parametrize("released", [True, False])
def test_a_forked_child_does_not_keep_its_parents_lease(locks, program, released):
    parent = program(f"""
        lease = hal.lease()
        if os.fork() == 0:
            say("forked")
            pause()
            os._exit(0)
        if {released}:
            lease.release()
        say("forked")
        time.sleep(600)
    """)
    assert parent.line() == parent.line() == "forked"
    if not released:
        parent.die()
    assert str(hal.lease().device) == "sim:0"


def test_releasing_deletes_no_lock_file(locks):
    with hal.lease():
        inode = (locks / LOCK).stat().st_ino
    assert (locks / LOCK).stat().st_ino == inode


def test_a_file_deleted_just_before_it_is_locked_is_not_trusted(locks, monkeypatch):
    real_lock, deleted = lockfiles.LockFile.try_lock, []

    def delete_then_lock(file, **options):
        if file.name == LOCK and not deleted:
            deleted.append(os.unlink(file.path))
        return real_lock(file, **options)

    monkeypatch.setattr(lockfiles.LockFile, "try_lock", delete_then_lock)
    hal.lease()
    assert deleted
    assert is_locked(locks / LOCK)


@pytest.mark.parametrize("victims", ["*.lock", "*.hold"])
def test_deleting_a_holders_lock_or_its_record_makes_no_second_holder(locks, victims):
    hal.lease()
    (victim,) = locks.glob(victims)
    victim.unlink()
    with pytest.raises(hal.DeviceBusyError):
        hal.lease()
    assert [(one.state, one.devices) for one in hal.leases()] == [("holding", ("sim:0",))]


def test_a_waiter_survives_the_removal_of_the_directory(locks, program, until):
    hal.lease()
    waiter = program("say(names(hal.lease(timeout=None)))")
    until(lambda: len(hal.leases()) == 2)
    moved = locks.rename(f"{locks}.moved")
    try:
        assert waiter.line() == "sim:0"
    finally:
        shutil.rmtree(moved)


def test_a_lock_taken_by_another_tool_counts(locks):
    with open(locks / LOCK, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(hal.DeviceBusyError, match="held by an unknown process"):
            hal.lease()


def test_a_process_stopped_in_its_turn_blocks_nobody(locks, monkeypatch):
    monkeypatch.setattr(lockfiles, "_PATIENCE_SECONDS", 0.05)
    with open(locks / "turn", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert str(hal.lease().device) == "sim:0"


PLANTS = {
    "link": lambda path, target: path.symlink_to(target),
    "dangling link": lambda path, target: path.symlink_to(target.with_name("absent")),
    "fifo": lambda path, target: os.mkfifo(path),
    "folder": lambda path, target: path.mkdir(),
}


@pytest.mark.hal_sim(count=2)
@pytest.mark.parametrize("plant", PLANTS)
def test_nothing_but_a_regular_file_is_used(locks, tmp_path, plant):
    target = tmp_path / "precious"
    target.write_text("untouched")
    target.chmod(0o600)
    for name in (LOCK, "turn", "0-a.hold", "0-a.wait"):
        PLANTS[plant](locks / name, target)
    assert str(hal.lease().device) == "sim:1"
    with pytest.raises(hal.DeviceBusyError, match=f"{LOCK} is not a regular file; remove it"):
        hal.lease()
    assert [one.devices for one in hal.leases()] == [("sim:1",)]
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("untouched", 0o600)
    assert os.listdir(tmp_path) == ["precious"]
    assert not is_locked(target)


def test_a_link_at_the_default_path_is_refused_but_a_configured_one_is_used(
    hal_sim, tmp_path, monkeypatch
):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with monkeypatch.context() as patch:
        patch.setenv("HAL_LOCK_DIR", str(tmp_path / "link"))
        hal.lease().release()
        patch.delenv("HAL_LOCK_DIR")
        patch.setattr(lockfiles, "DEFAULT_DIRECTORY", str(tmp_path / "link"))
        with pytest.raises(hal.HalError, match="it is a symbolic link"):
            hal.lease()


def test_a_holders_description_is_inert(locks):
    hal.lease()
    (path,) = locks.glob("*.hold")
    record = json.loads(path.read_text()) | {"command": "a\x1b[2J\nb\u202e\x9b" + "c" * 9999}
    path.write_text(json.dumps(record) + "\n")
    (holder,) = hal.leases()
    assert holder.command.startswith(r"a\x1b[2J\nb\u202e\x9b")
    assert len(holder.command) < 300


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\xfe\n", b"[]\n", b"[" * 50000 + b"\n", b'{"version": 2}\n', b'{"version": 1}\n'],
    ids=["empty", "binary", "list", "deep", "newer", "partial"],
)
def test_a_holder_with_an_unreadable_record_still_holds(locks, content):
    hal.lease()
    (path,) = locks.glob("*.hold")
    path.write_bytes(content)
    assert [(one.devices, one.pid) for one in hal.leases()] == [(("sim:0",), None)]
    with pytest.raises(hal.DeviceBusyError):
        hal.lease()

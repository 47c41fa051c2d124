"""64 processes compete for 4 devices while some are killed. Prints what happened, as JSON.

Who is on which device is tracked in shared memory, so the locks do not vouch for themselves.
Arguments: the uids to run as, if any.
"""

import importlib
import json
import mmap
import os
import random
import signal
import sys
import time
import traceback

from hal_core import lease, leases
from hal_core.discovery.registry import registry

PROCESSES, DEVICES, ROUNDS, KILLS = 64, 4, 2, 16
NOBODY = -1


def shared_integers(count):
    return memoryview(mmap.mmap(-1, 4 * count)).cast("i")


occupant = shared_integers(DEVICES)
doomed, served, clashes = (shared_integers(PROCESSES) for _ in range(3))


def contend(me):
    chance = random.Random(me)
    for _ in range(ROUNDS):
        count = 2 if me % 4 == 0 else 1
        with lease(count, backend="sim", timeout=240) as held:
            slots = [info.index for info in held.infos]
            assert len(set(slots)) == count
            for slot in slots:
                previous, occupant[slot] = occupant[slot], me
                clashes[me] += previous != NOBODY and not doomed[previous]
            time.sleep(chance.uniform(0.005, 0.03))
            for slot in slots:
                clashes[me] += occupant[slot] != me
                occupant[slot] = NOBODY
        served[me] += 1


def start(me, uids, gate):
    pid = os.fork()
    if pid:
        return pid
    try:
        if uids:
            os.setgroups([])
            os.setgid(uids[me % len(uids)])
            os.setuid(uids[me % len(uids)])
        os.umask(0o077)
        os.read(gate, 1)
        contend(me)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill_some(pids):
    """Kill holders and others in turn, spread over the run by its progress and not by time."""
    chance = random.Random(0)
    killed_holding = 0
    for kill in range(KILLS):
        alive = [n for n in range(PROCESSES) if not doomed[n] and served[n] < ROUNDS]
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            holders = [n for n in occupant if n in alive]
            if sum(served) >= 4 * kill and holders:
                break
            time.sleep(0.002)
        if alive:
            victim = chance.choice(holders if kill % 2 and holders else alive)
            doomed[victim] = 1
            os.kill(pids[victim], signal.SIGKILL)
            killed_holding += victim in occupant
    return killed_holding


def main(uids):
    registry().backends()
    # Needed later, when the interpreter's files may be unreadable.
    for module in ("pwd", "shutil", "tempfile"):
        importlib.import_module(module)
    for slot in range(DEVICES):
        occupant[slot] = NOBODY
    gate, opener = os.pipe()
    pids = [start(me, uids, gate) for me in range(PROCESSES)]
    os.write(opener, bytes(PROCESSES))
    killed_holding = kill_some(pids)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    survivors = [n for n in range(PROCESSES) if not doomed[n]]
    report = {
        "clashes": sum(clashes),
        "killed_holding": killed_holding,
        "survivors": len(survivors),
        "failed": [n for n in survivors if statuses[n] or served[n] != ROUNDS],
        "left": len(leases()),
        "free": len(lease(DEVICES, backend="sim").infos),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main([int(uid) for uid in sys.argv[1:]])

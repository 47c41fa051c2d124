"""The thread pool's machine code. No Python runs between a submission and its end.

A thread claims a tile with one compare-and-swap, and whoever finishes a step's last tile publishes
the next step. Workers look for the most urgent queue again whenever the pool's epoch changes.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from hal_cpu.jit.builder import Code, Module
from hal_cpu.jit.values import I32, WORD, Pointer, Value
from hal_cpu.kernels.layout import LINE, MOST_SHARES, OPERANDS, Mode, Node, Pool, Queue, Step

BYTES_PER_TILE = 256 << 10
_SECOND = 10**9
_PAUSES_PER_YIELD = 64
_WAITER_SPIN_NANOSECONDS = 30_000
_NAP_MICROSECONDS = 100
_SLICE_NANOSECONDS = 100_000_000
"""How long a calling thread works before it lets Python look for signals."""


def scheduler(module: Module) -> None:
    """Emit the pool, and the tasks that streams need."""
    for part in (_clock, _linger, _publish, _announce, _link, _advance, _take_tile, _submit):
        part(module)
    for part in (_worker, _work_on, _run, _run_alone, _wait, _halt, _stream_tasks):
        part(module)


@contextmanager
def _locked(code: Code, pool: Pointer) -> Iterator[None]:
    code.call("pthread_mutex_lock", pool + Pool.MUTEX, result=I32)
    yield
    code.call("pthread_mutex_unlock", pool + Pool.MUTEX, result=I32)


def _now(code: Code, clock: int = time.CLOCK_MONOTONIC) -> Value:
    return code.call("nanoseconds", clock)


def _clock(module: Module) -> None:
    with module.function("nanoseconds", 1, exported=False) as code:
        reading = code.stack(WORD, 2)
        code.call("clock_gettime", code.arguments[0], reading, result=I32)
        code.give(reading[0] * _SECOND + reading[1])


def _linger(module: Module) -> None:
    """linger(word, seen, deadline): spin until the word changes (1) or the deadline passes (0)."""
    with module.function("linger", 3, exported=False) as code:
        address, seen, deadline = code.arguments
        with code.repeat() as leave_if:
            with code.loop(_PAUSES_PER_YIELD):
                with code.when(code.pointer(address).atomic_load().ne(seen)):
                    code.give(1)
                code.relax()
            leave_if(_now(code) >= deadline)
            # On a crowded machine the thread that we wait for may need this very core.
            code.call("sched_yield", result=I32)


def _share_count(code: Code, queue: Pointer) -> Value:
    return code.pointer(queue[Queue.POOL])[Pool.THREADS].at_most(MOST_SHARES)


def _publish(module: Module) -> None:
    """publish(queue, step): make the step's tiles available. No tile of the queue is running."""
    with module.function("publish", 2, exported=False) as code:
        queue, step = (code.pointer(argument) for argument in code.arguments)
        tiles, shares = step[Step.TILES], _share_count(code, queue)
        queue[Queue.STEP] = step.address
        (queue + Queue.GATE).atomic_store(step[Step.GATE])
        (queue + Queue.GATE_COUNT).atomic_store(step[Step.GATE_COUNT])
        with code.loop(shares) as index:
            share = queue + Queue.SHARES + index * LINE
            share[0] = tiles * index // shares
            share[1] = tiles * (index + 1) // shares
        (queue + Queue.PUBLISHED).atomic_add(tiles)


def _announce(module: Module) -> None:
    """announce(pool, to_workers, to_spare): change the epoch, and wake those who are meant."""
    with module.function("announce", 3, exported=False) as code:
        pool = code.pointer(code.arguments[0])
        (pool + Pool.EPOCH).atomic_add(1)
        beds = ((Pool.SLEEPERS, Pool.WORK), (Pool.SPARE_SLEEPERS, Pool.SPARE_WORK))
        for meant, (sleepers, bed) in zip(code.arguments[1:], beds, strict=True):
            with code.when(meant.ne(0) & (pool + sleepers).atomic_load().ne(0)):
                # Once the mutex has been free, each counted sleeper is really asleep.
                with _locked(code, pool):
                    pass
                code.call("pthread_cond_broadcast", pool + bed, result=I32)


def _announce_step(code: Code, queue: Pointer, mode: Value) -> None:
    to_workers, to_spare = mode.ne(Mode.TEAM).select(1, 0), mode.eq(Mode.WORKERS).select(1, 0)
    code.call("announce", queue[Queue.POOL], to_workers, to_spare)


def _link(module: Module) -> None:
    """start(queue): publish its first submission, and list it last among its equals. Locked."""
    with module.function("start", 1, exported=False) as code:
        queue = code.pointer(code.arguments[0])
        link = code.variable(code.pointer(queue[Queue.POOL]) + Pool.FIRST)
        with code.repeat() as leave_if:
            other = code.pointer(code.pointer(link.value).load())
            leave_if(other.address.eq(0))
            leave_if(other[Queue.RANK] > queue[Queue.RANK])
            link.value = (other + Queue.NEXT).address
        (queue + Queue.NEXT).atomic_store(code.pointer(link.value).load())
        code.pointer(link.value).atomic_store(queue.address)
        code.call("publish", queue, code.pointer(queue[Queue.HEAD]) + Node.STEPS)


def _advance(module: Module) -> None:
    """advance(queue): its step has ended, so go on to the next step or submission."""
    with module.function("advance", 1, exported=False) as code:
        queue = code.pointer(code.arguments[0])
        pool, node = code.pointer(queue[Queue.POOL]), code.pointer(queue[Queue.HEAD])
        following, mode = code.pointer(queue[Queue.STEP]) + Step.SIZE, queue[Queue.MODE]
        with code.when(following.address < node[Node.END]):
            code.call("publish", queue, following)
            _announce_step(code, queue, mode)
            code.give()
        with _locked(code, pool):
            link = code.variable(pool + Pool.FIRST)
            with code.repeat() as leave_if:
                other = code.pointer(code.pointer(link.value).load())
                leave_if(other.address.eq(queue.address))
                link.value = (other + Queue.NEXT).address
            code.pointer(link.value).atomic_store(queue[Queue.NEXT])
            queue[Queue.HEAD] = node[Node.NEXT]
            completed = (queue + Queue.COMPLETED).atomic_add(1) + 1
            with code.when(queue[Queue.WAKE_AT].eq(completed)):
                queue[Queue.WAKE_AT] = 0
                code.call("pthread_cond_broadcast", pool + Pool.PROGRESS, result=I32)
            with code.when(queue[Queue.HEAD].ne(0)):
                code.call("start", queue)
            any_work = pool[Pool.FIRST].ne(0).select(1, 0)
        code.call("announce", pool, any_work, any_work)
        code.call("free", node, result=I32)


def _take_tile(module: Module) -> None:
    """take_tile(queue, slot): run one of its tiles (1), if any is available (0)."""
    with module.function("take_tile", 2, exported=False) as code:
        queue, slot = code.pointer(code.arguments[0]), code.arguments[1]
        with code.repeat() as leave_if:
            claimed = (queue + Queue.CLAIMED).atomic_load()
            published = (queue + Queue.PUBLISHED).atomic_load()
            with code.when(claimed >= published):
                code.give(0)
            gate = code.pointer((queue + Queue.GATE).atomic_load())
            with code.when(gate.address.ne(0)):
                needed = (queue + Queue.GATE_COUNT).atomic_load()
                with code.when((gate + Queue.COMPLETED).atomic_load() < needed):
                    code.give(0)
            leave_if((queue + Queue.CLAIMED).compare_and_swap(claimed, claimed + 1))
        # The claim is for some tile of this step, so one of the shares still has it.
        shares, turn, tile = _share_count(code, queue), code.variable(slot), code.variable(0)
        with code.repeat() as leave_if:
            share = queue + Queue.SHARES + turn.value % shares * LINE
            turn.value += 1
            tile.value = share.atomic_load()
            with code.when(tile.value < share[1]):
                tile.value = share.atomic_add(1)
            leave_if(tile.value < share[1])
        step = code.pointer(queue[Queue.STEP])
        with code.when((queue + Queue.CANCELLED).atomic_load().eq(0)):
            code.call(step[Step.TASK], step[Step.PARAMETERS], step + Step.OFFSETS, tile.value, slot)
        with code.when(((queue + Queue.FINISHED).atomic_add(1) + 1).eq(published)):
            code.call("advance", queue)
        code.give(1)


def _resolve(step: Pointer, addresses: Pointer, operands: Pointer) -> None:
    for index in range(OPERANDS):
        operands[index] = addresses[step[Step.SOURCES + index]] + step[Step.OFFSETS + index]


def _submit(module: Module) -> None:
    """submit(queue, program, addresses): queue a program (1), unless memory has run out (0)."""
    with module.function("submit", 3) as code:
        queue, program, addresses = (code.pointer(argument) for argument in code.arguments)
        words = program[0] * Step.SIZE
        node = code.pointer(code.call("malloc", (words + Node.STEPS) * WORD.size))
        with code.when(node.address.eq(0)):
            code.give(0)
        steps = node + Node.STEPS
        node[Node.NEXT] = 0
        node[Node.END] = (steps + words).address
        code.call("memcpy", steps, program + 1, words * WORD.size)
        with code.loop(words, step=Step.SIZE) as offset:
            _resolve(steps + offset, addresses, steps + offset + Step.OFFSETS)
        with _locked(code, code.pointer(queue[Queue.POOL])):
            queue[Queue.SUBMITTED] += 1
            was_idle = queue[Queue.HEAD].eq(0)
            for idle in code.branches(was_idle):
                if idle:
                    queue[Queue.HEAD] = node.address
                    code.call("start", queue)
                else:
                    code.pointer(queue[Queue.TAIL])[Node.NEXT] = node.address
            queue[Queue.TAIL] = node.address
        with code.when(was_idle):
            _announce_step(code, queue, queue[Queue.MODE])
        code.give(1)


def _worker(module: Module) -> None:
    """worker(pool): the life of a thread. It spins for a while after its last tile, then sleeps."""
    with module.function("worker", 1) as code:
        pool = code.pointer(code.arguments[0])
        slot, epoch = (pool + Pool.STARTED).atomic_add(1), pool + Pool.EPOCH
        spare = slot.eq(pool[Pool.THREADS] - 1)
        deadline = code.variable(0)
        with code.repeat():
            seen = epoch.atomic_load()
            worked, aside = code.variable(0), code.variable(0)
            (pool + Pool.BUSY).atomic_add(1)
            listed = code.variable((pool + Pool.FIRST).atomic_load())
            with code.repeat() as leave_if:
                queue = code.pointer(listed.value)
                leave_if(listed.value.eq(0) | (pool + Pool.HALTED).atomic_load().ne(0))
                mode = (queue + Queue.MODE).atomic_load()
                aside.value = (spare & mode.ne(Mode.WORKERS)).select(1, 0)
                leave_if(aside.value.ne(0))
                with code.when(mode.ne(Mode.TEAM)), code.repeat() as leave_queue_if:
                    leave_queue_if(epoch.atomic_load().ne(seen))
                    leave_queue_if(code.call("take_tile", queue, slot).eq(0))
                    worked.value = code.word(1)
                leave_if(epoch.atomic_load().ne(seen))
                listed.value = (queue + Queue.NEXT).atomic_load()
            (pool + Pool.BUSY).atomic_add(-1)
            with code.when(worked.value.ne(0)):
                deadline.value = _now(code) + pool[Pool.SPIN_NANOSECONDS]
            changed = code.variable(0)
            with code.when(aside.value.eq(0) & (_now(code) < deadline.value)):
                changed.value = code.call("linger", epoch, seen, deadline.value)
            with code.when(changed.value.eq(0)), _locked(code, pool):
                sleepers = pool + spare.select(Pool.SPARE_SLEEPERS, Pool.SLEEPERS)
                sleepers.atomic_add(1)
                with code.when(epoch.atomic_load().eq(seen)):
                    bed = pool + spare.select(Pool.SPARE_WORK, Pool.WORK)
                    code.call("pthread_cond_wait", bed, pool + Pool.MUTEX, result=I32)
                    # Woken too late for this step, it should be in time for the next.
                    deadline.value = _now(code) + pool[Pool.SPIN_NANOSECONDS]
                sleepers.atomic_add(-1)


def _is_drained(queue: Pointer) -> Value:
    return (queue + Queue.COMPLETED).atomic_load() >= queue[Queue.SUBMITTED]


def _work_on(module: Module) -> None:
    """work_on(queue, slot): run this queue's tiles until it is empty or its deadline passes."""
    with module.function("work_on", 2, exported=False) as code:
        queue, slot = code.pointer(code.arguments[0]), code.arguments[1]
        pool = code.pointer(queue[Queue.POOL])
        patience = code.variable(_now(code) + pool[Pool.SPIN_NANOSECONDS])
        with code.repeat() as leave_if:
            seen = (pool + Pool.EPOCH).atomic_load()
            leave_if(_is_drained(queue))
            for worked in code.branches(code.call("take_tile", queue, slot).ne(0)):
                if worked:
                    patience.value = _now(code) + pool[Pool.SPIN_NANOSECONDS]
                    continue
                with code.when(code.call("linger", pool + Pool.EPOCH, seen, patience.value).eq(0)):
                    code.call("usleep", _NAP_MICROSECONDS, result=I32)
            leave_if(_now(code) >= queue[Queue.DEADLINE])
    with module.function("team_member", 1, exported=False) as code:
        queue = code.pointer(code.arguments[0])
        slot = code.call(code.pointer(queue[Queue.POOL])[Pool.TEAM_SLOT], result=I32)
        code.call("work_on", queue, slot.cast("sext", WORD.storage))


def _run(module: Module) -> None:
    """run(queue, program, addresses) and resume(queue): work for one slice of time.

    They give 1 at the end, 0 before it, and -1 without memory. cancel(queue) drops what is left.
    """
    with module.function("resume", 1) as code:
        queue = code.pointer(code.arguments[0])
        pool = code.pointer(queue[Queue.POOL])
        queue[Queue.DEADLINE] = _now(code) + _SLICE_NANOSECONDS
        for by_team in code.branches(queue[Queue.MODE].eq(Mode.TEAM)):
            if by_team:
                member = code.address_of("team_member")
                code.call(pool[Pool.TEAM_RUN], member, queue, pool[Pool.THREADS], 0)
            else:
                code.call("work_on", queue, pool[Pool.THREADS] - 1)
        code.give(_is_drained(queue).select(1, 0))
    with module.function("run", 3) as code:
        with code.when(code.call("submit", *code.arguments).eq(0)):
            code.give(-1)
        code.give(code.call("resume", code.arguments[0]))
    with module.function("cancel", 1) as code:
        queue = code.pointer(code.arguments[0])
        (queue + Queue.CANCELLED).atomic_store(1)
        with code.repeat() as leave_if:
            leave_if(code.call("resume", queue).ne(0))
        (queue + Queue.CANCELLED).atomic_store(0)


def _run_alone(module: Module) -> None:
    """run_alone(program, addresses): run steps of one tile each, in this thread."""
    with module.function("run_alone", 2) as code:
        program, addresses = (code.pointer(argument) for argument in code.arguments)
        operands = code.stack(WORD, OPERANDS)
        with code.loop(program[0]) as index:
            step = program + 1 + index * Step.SIZE
            _resolve(step, addresses, operands)
            code.call(step[Step.TASK], step[Step.PARAMETERS], operands, 0, 0)


def _wait(module: Module) -> None:
    """completed(queue), and wait(queue, count, nanoseconds), which says if it got that far."""
    with module.function("completed", 1) as code:
        code.give((code.pointer(code.arguments[0]) + Queue.COMPLETED).atomic_load())
    with module.function("wait", 3) as code:
        queue, (count, patience) = code.pointer(code.arguments[0]), code.arguments[1:]
        pool, completed = code.pointer(queue[Queue.POOL]), queue + Queue.COMPLETED
        # The spin is short, because the workers need every core.
        deadline = _now(code) + patience.at_most(_WAITER_SPIN_NANOSECONDS)
        with code.repeat() as leave_if:
            seen = completed.atomic_load()
            with code.when(seen >= count):
                code.give(1)
            leave_if(_now(code) >= deadline)
            code.call("linger", completed, seen, deadline)
        until = code.write(divmod(_now(code, time.CLOCK_REALTIME) + patience, _SECOND))
        with _locked(code, pool), code.repeat() as leave_if:
            leave_if(completed.atomic_load() >= count)
            wake_at = queue[Queue.WAKE_AT]
            queue[Queue.WAKE_AT] = wake_at.eq(0).select(count, wake_at.at_most(count))
            bed, mutex = pool + Pool.PROGRESS, pool + Pool.MUTEX
            leave_if(code.call("pthread_cond_timedwait", bed, mutex, until, result=I32).ne(0))
        code.give((completed.atomic_load() >= count).select(1, 0))


def _halt(module: Module) -> None:
    """halt(pool, nanoseconds): start no more tiles, and wait that long for the running ones."""
    with module.function("halt", 2) as code:
        pool, deadline = code.pointer(code.arguments[0]), _now(code) + code.arguments[1]
        (pool + Pool.HALTED).atomic_store(1)
        (pool + Pool.EPOCH).atomic_add(1)
        with code.repeat() as leave_if:
            leave_if((pool + Pool.BUSY).atomic_load().eq(0) | (_now(code) >= deadline))
            code.call("usleep", _NAP_MICROSECONDS, result=I32)
    with module.function("carry_on", 1) as code:
        (code.pointer(code.arguments[0]) + Pool.HALTED).atomic_store(0)
        code.call("announce", code.arguments[0], 1, 1)


def _stream_tasks(module: Module) -> None:
    """Tasks whose operands are (destination, source or byte, size), (cell,) and none."""
    for name, routine in (("copy_bytes", "memcpy"), ("fill_bytes", "memset")):
        with module.function(name, 4) as code:
            operands, start = code.pointer(code.arguments[1]), code.arguments[2] * BYTES_PER_TILE
            source = operands[1] + start if routine == "memcpy" else operands[1]
            size = (operands[2] - start).at_most(BYTES_PER_TILE)
            code.call(routine, operands[0] + start, source, size)
    with module.function("stamp", 4) as code:
        code.pointer(code.pointer(code.arguments[1])[0]).store(_now(code))
    with module.function("nothing", 4):
        pass

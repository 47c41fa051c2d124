"""From jobs to entries: sharing long rows between workers, compiling, and launching."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hal_core.contract._rounding import ceil_div
from hal_core.contract.caching import BoundedCache
from hal_core.contract.context import Buffer
from hal_core.contract.entries import Entry, Run
from hal_core.contract.operations.conv import ConvProblem
from hal_core.contract.operations.elementwise import ElementwiseProblem
from hal_core.contract.operations.gather import GatherProblem
from hal_core.contract.operations.map import MapProblem
from hal_core.contract.operations.matmul import MatmulProblem
from hal_core.contract.operations.pool import PoolProblem
from hal_core.contract.operations.reduce import ReduceProblem
from hal_core.contract.operations.scan import ScanProblem
from hal_core.contract.operations.scatter import ScatterProblem
from hal_core.contract.operations.softmax import SoftmaxProblem
from hal_core.contract.problem import Problem
from hal_core.contract.specs import NumberSpec
from hal_core.contract.toolkit.portable import primitives, windows
from hal_core.contract.toolkit.portable.job import Fields, Job, number_bits
from hal_core.contract.toolkit.portable.source import (
    Dialect,
    Stage,
    kernel_name,
    kernel_source,
    type_code,
)

PORTABLE = -10
"""The portable kernels' rank: above a decomposition, and below any entry of a vendor's own."""

Launch: TypeAlias = Callable[[Any, int, Sequence[Any], bytes], None]
"""`launch(stream, workers, handles, fields)` queues a kernel for that many workers, or more.

`handles` has a `Buffer.handle` for each pointer: pass the start of that allocation, since the
offsets are among the fields. `fields` holds the struct's bytes. Any thread may call it.
"""

_KINDS: dict[type[Problem], tuple[str, Callable[[Any], list[Job]]]] = {
    ElementwiseProblem: ("strided", primitives.elementwise_jobs),
    MapProblem: ("strided", primitives.map_jobs),
    GatherProblem: ("strided", primitives.gather_jobs),
    ScatterProblem: ("strided", primitives.scatter_jobs),
    ReduceProblem: ("direct", primitives.reduce_jobs),
    ScanProblem: ("direct", primitives.scan_jobs),
    SoftmaxProblem: ("direct", primitives.softmax_jobs),
    ConvProblem: ("direct", windows.conv_jobs),
    MatmulProblem: ("direct", windows.matmul_jobs),
    PoolProblem: ("direct", windows.pool_jobs),
}
_KERNELS_KEPT = 1024
_SHORTEST_SPLIT = 256
_LONGEST_PART = 1 << 20  # Beyond this, a sum in two levels starts to lose digits.
_PARTIAL_BYTES = 24
_FAULT_BYTES = 4


class PortableKernels:
    """The entries of one device. Workers never cooperate, so the device needs no barriers.

    Args:
        dialect: Its language.
        compile: `compile(source, name)` returns the `Launch` of the file's one kernel.
        workers: How many keep the device busy. With fewer rows, several workers share each.
        lockstep: Neighbouring workers run together, as on a GPU, so they should read neighbours.
        rank: That of the entries. One that shares rows has one more.
    """

    def __init__(
        self,
        dialect: Dialect,
        compile: Callable[[str, str], Launch],
        *,
        workers: int = 1024,
        lockstep: bool = False,
        rank: int = PORTABLE,
    ) -> None:
        self.dialect = dialect
        self._compile = compile
        self._workers = workers
        self._lockstep = lockstep
        self._rank = rank
        self._launches: BoundedCache[str, Launch] = BoundedCache(_KERNELS_KEPT)

    def entries(self, problem: Problem) -> list[Entry]:
        """Answer `hal_entries`. A higher operation gets none: the core decomposes it."""
        if type(problem) not in _KINDS:
            return []
        name, jobs_of = _KINDS[type(problem)]
        jobs = jobs_of(problem)
        if not jobs or not all(_types(job) <= self.dialect.spelling.types.keys() for job in jobs):
            return []
        whole = Entry(name=name, rank=self._rank, build=functools.partial(self._build, jobs, 1))
        parts = self._parts(jobs[0])
        if parts == 1:
            return [whole]
        split = Entry(
            name="split",
            rank=self._rank + 1,
            workspace_bytes=jobs[0].rows * parts * _PARTIAL_BYTES,
            build=functools.partial(self._build, jobs, parts),
        )
        return [split, whole]

    def _parts(self, job: Job) -> int:
        if job.terms < _SHORTEST_SPLIT:
            return 1
        wanted = max(self._workers // job.rows, ceil_div(job.terms, _LONGEST_PART))
        # One worker goes through a row's parts, so more than the root would take longer again.
        parts = min(wanted, math.isqrt(job.terms))
        return ceil_div(job.terms, ceil_div(job.terms, parts))  # None is left empty.

    def _build(self, jobs: Sequence[Job], parts: int) -> Run:
        stages = [Stage.WHOLE] if parts == 1 else [Stage.PARTS, Stage.FINISH]
        runs = [self._bind(job, stage, parts) for job in jobs for stage in stages]
        fault = jobs[-1].operands.get("fault")
        if len(runs) == 1 and fault is None:
            return runs[0]

        def run(stream: Any, buffers: Sequence[Buffer], workspace: Buffer | None) -> None:
            if fault is not None:
                stream.fill(buffers[fault.buffer], 0, _FAULT_BYTES)
            for each in runs:
                each(stream, buffers, workspace)

        return run

    def _bind(self, job: Job, stage: Stage, parts: int) -> Run:
        workers = job.rows * (1 if stage is Stage.FINISH and not job.writes_terms else parts)
        numbers = {n: o.buffer for n, o in job.operands.items() if isinstance(o.spec, NumberSpec)}
        tensors = {name: operand for name, operand in job.operands.items() if name not in numbers}
        fixed: Fields = {
            "workers": workers,
            **{f"{name}_type": type_code(operand.spec) for name, operand in tensors.items()},
            **job.fields,
            **(self._sharing(job, stage, parts) if job.terms else {}),
        }
        # The workspace follows the buffers. A pointer that is not used still needs some memory.
        last = [*job.operands.values()][-1].buffer, 0
        pointers = {
            name: (number, start * spec.dtype.itemsize) if spec else last
            for name, (number, spec, start) in tensors.items()
        }
        if job.terms:
            pointers["workspace"] = last if stage is Stage.WHOLE else (-1, 0)
        varying = dict.fromkeys([*(f"{name}_offset" for name in pointers), *numbers], 0)
        source = kernel_source(self.dialect, job, list(pointers), {**varying, **fixed})
        launch = self._launches.get(source) or self._launches.put(
            source, self._compile(source, kernel_name(job))
        )
        values = [
            n for field in fixed.values() for n in ([field] if isinstance(field, int) else field)
        ]
        head, tail = struct.Struct(f"{len(varying)}q"), struct.pack(f"{len(values)}q", *values)
        places = list(pointers.values())

        def run(stream: Any, buffers: Sequence[Any], workspace: Buffer | None) -> None:
            given: Sequence[Any] = (*buffers, workspace)
            offsets = [given[number].offset + start for number, start in places]
            bits = [number_bits(given[number].handle) for number in numbers.values()]
            handles = [given[number].handle for number, _ in places]
            launch(stream, workers, handles, head.pack(*offsets, *bits) + tail)

        return run

    def _sharing(self, job: Job, stage: Stage, parts: int) -> Fields:
        return {
            "stage": stage,
            "rows": job.rows,
            "terms": job.terms,
            "parts": parts,
            "part_terms": ceil_div(job.terms, parts),
            "interleaved": self._lockstep and job.terms_adjoin,
        }


def _types(job: Job) -> set[str]:
    """Return the types that a job computes in."""
    return {job.scalar, *(node.dtype for node in (job.expression.nodes if job.expression else ()))}

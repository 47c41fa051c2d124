"""Launch limits, and launches sized as MMCV and mlu-ops size theirs.

There is one level of dimensions: each of the x * y * z tasks runs on one core, so a block is
always (1, 1, 1). A job's tasks start together, and x must be a multiple of their number.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hal_core.contract import LaunchConfig, LaunchLimits, LaunchRequest, ceil_div, pad_up
from hal_mlu.bindings.cndrv import Attribute, ContextSetting, JobClass

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_ALIGNMENT = 128
_LEAST_ITEMS_A_CORE = 256
_CLASSES = {int(job_class): job_class for job_class in JobClass}


@dataclass(frozen=True)
class Topology:
    """The cores that the calling thread may use now."""

    clusters: int
    cores_per_cluster: int
    job_limit: int
    """A JobClass, or a value that is none."""

    @classmethod
    def read(cls, context: MluContext) -> Topology:
        """Ask the driver."""
        limit = context.setting(ContextSetting.UNION_LIMIT)
        return cls(
            context.setting(ContextSetting.VISIBLE_CLUSTERS),
            context.attribute(Attribute.CORES_PER_CLUSTER),
            _CLASSES.get(limit, limit),
        )

    def cores(self, job_class: int) -> int:
        """Return the cores of one job. An unknown class counts as that many clusters."""
        if job_class == JobClass.BLOCK:
            return 1
        known = _CLASSES.get(job_class)
        return self.cores_per_cluster * (known.clusters if known else max(job_class, 1))

    def legal_classes(self) -> list[JobClass]:
        """List the classes that may be launched, the smallest first."""
        unions = [
            job_class
            for job_class in JobClass
            if 1 <= job_class.clusters <= self.clusters and job_class <= self.job_limit
        ]
        return [JobClass.BLOCK, *(unions if self.cores_per_cluster > 1 else ())]


def limits(context: MluContext) -> LaunchLimits:
    """Return what a launch may ask of this card."""
    topology, read = Topology.read(context), context.attribute
    return LaunchLimits(
        max_grid=(read(Attribute.MAX_X), read(Attribute.MAX_Y), read(Attribute.MAX_Z)),
        max_block=(1, 1, 1),
        max_block_workers=1,
        alignment=_ALIGNMENT,
        max_cooperative_workers=topology.cores(topology.job_limit),
        extra={
            "job_limit": topology.job_limit,
            "clusters": topology.clusters,
            "cores_per_cluster": topology.cores_per_cluster,
            "nram_per_core": context.optional_attribute(Attribute.NRAM_PER_CORE),
            "wram_per_core": context.optional_attribute(Attribute.WRAM_PER_CORE),
            "sram_per_cluster": context.optional_attribute(Attribute.SRAM_PER_CLUSTER),
        },
    )


def configure(context: MluContext, request: LaunchRequest) -> LaunchConfig:
    """Take the largest legal class that the work fills along x, and a round of jobs along y."""
    topology = Topology.read(context)
    busy_cores = max(request.items // _LEAST_ITEMS_A_CORE, 1)
    job_class = max(c for c in topology.legal_classes() if topology.cores(c) <= busy_cores)
    cores, jobs = topology.cores(job_class), 1
    if not request.cooperative:
        at_once = topology.clusters * topology.cores_per_cluster // cores
        jobs = max(min(at_once, ceil_div(request.items, cores * _LEAST_ITEMS_A_CORE)), 1)
    share = ceil_div(request.items, cores * jobs)
    return LaunchConfig(
        grid=(cores, jobs, 1),
        # Each task's run then starts on a 128-byte boundary, whatever the size of an item.
        items_per_worker=pad_up(share, _ALIGNMENT) if cores * jobs > 1 else share,
        cooperative=request.cooperative,
        extra={"job_class": job_class},
    )

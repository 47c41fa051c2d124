"""Launch limits and sizing, and the loading of users' kernels."""

from __future__ import annotations

import math

from hal_core.contract import (
    ArgumentError,
    LaunchConfig,
    LaunchLimits,
    LaunchRequest,
    UnsupportedError,
)
from hal_core.testing.conformance.catalog import (
    ConformanceError,
    Finding,
    Status,
    check,
    core,
    native,
    require,
    unsupported,
)
from hal_core.testing.conformance.rig import open_rig
from hal_core.testing.conformance.subject import Subject

_NO_LIMITS = "hal_launch_limits gives nothing, so it launches no kernels"


@check("launch.limits")
def the_limits_allow_some_launch(subject: Subject) -> Finding:
    with open_rig(subject):
        limits = subject.plugin.launch_limits(subject.context)
    if limits is None:
        return unsupported(_NO_LIMITS)
    require(len(limits.max_grid) == len(limits.max_block) == 3, f"not three axes: {limits}")
    counts = (*limits.max_grid, *limits.max_block, limits.max_block_workers, limits.alignment)
    require(min(*counts, limits.max_cooperative_workers) >= 1, f"a limit is below 1: {limits}")
    require(limits.alignment.bit_count() == 1, f"alignment {limits.alignment} is no power of 2")
    return native(f"grid {limits.max_grid}, block {limits.max_block}")


@check("launch.{mode}", mode=("sizing", "cooperative"))
def a_launch_is_legal_and_covers_its_items(subject: Subject, mode: str) -> Finding:
    """From 0 to 2**40 items: at random, and on each side of powers of two and of the limits."""
    cooperative, own = mode == "cooperative", set()
    with open_rig(subject):
        limits = subject.plugin.launch_limits(subject.context)
        if limits is None:
            return unsupported(_NO_LIMITS)
        edges = [1 << power for power in range(41)] + [limits.max_cooperative_workers]
        edges += [size * n for size in limits.max_grid for n in (1, limits.max_block_workers)]
        counts = {edge + offset for edge in edges for offset in (-1, 0, 1)} | set(range(70))
        counts |= {int(2 ** subject.random.uniform(0, 40)) for _ in subject.rounds(300)}
        try:
            for items in sorted(count for count in counts if count <= 1 << 40):
                if items:
                    request = LaunchRequest(items=items, cooperative=cooperative)
                    config = subject.plugin.launch_config(subject.context, request)
                    own.add(config is not None)
                    if config is not None:
                        _check_config(config, limits, items, cooperative)
                config = subject.device.launch_config(items, cooperative=cooperative)
                _check_config(config, limits, items, cooperative)
        except UnsupportedError as error:
            require(cooperative, f"sizing a launch of {items} items was refused: {error}")
            return unsupported(str(error))
    if any(own) and not all(own):
        return Finding(
            Status.CORE, "some by the plugin, others from the limits", partly_native=True
        )
    return native() if any(own) else core("from the limits")


@check("launch.kernels")
def what_is_not_a_kernel_is_refused(subject: Subject) -> Finding:
    """The suite cannot write in a vendor's language, so running a kernel is the plugin's test."""
    with open_rig(subject):
        for code in (object(), "this is no kernel", b"\0this is no kernel"):
            try:
                kernel = subject.plugin.load_kernel(subject.context, code, "absent")
            except ArgumentError:
                continue
            except UnsupportedError as error:
                return unsupported(str(error))
            if kernel is None:
                return unsupported("hal_load_kernel gives nothing")
            raise ConformanceError(f"{code!r} was loaded as a kernel; it must raise ArgumentError")
    return native("bad code is refused; no kernel was run")


def _check_config(
    config: LaunchConfig, limits: LaunchLimits, items: int, cooperative: bool
) -> None:
    def rule(condition: bool, fault: str) -> None:
        require(condition, f"the launch for {items} items {fault}: {config}, with {limits}")

    sizes = zip((*config.grid, *config.block), (*limits.max_grid, *limits.max_block), strict=True)
    rule(all(1 <= size <= most for size, most in sizes), "is illegal in its grid or block")
    rule(math.prod(config.block) <= limits.max_block_workers, "is illegal in its block's workers")
    # Both ways of dealing items out give each to one worker, if there are places for them all.
    rule(config.workers * config.items_per_worker >= items, "leaves some uncovered")
    if not items:
        rule(config.items_per_worker == 0, "would launch something")
    elif cooperative:
        rule(config.workers <= limits.max_cooperative_workers, "has too many cooperative workers")

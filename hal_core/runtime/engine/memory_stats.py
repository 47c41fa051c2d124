"""What a device's pools hold."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """The bytes that this process holds through hal on one device, from `Device.memory_stats`.

    Attributes:
        in_use: Held by tensors, graphs and workspaces.
        cached: Kept for reuse; `empty_cache` gives it back.
        reserved: Taken from the driver: the sum of those two.
        peak_in_use: The most that `in_use` has been.
        peak_reserved: The most that `reserved` has been.
        workspace: The streams' share of `in_use`.
        pinned: Pinned host memory, in use or cached.
        queued: What queued work keeps alive, which `Device.queue_limit` bounds: dropped tensors,
            and other libraries' and devices' memory.
    """

    in_use: int
    cached: int
    reserved: int
    peak_in_use: int
    peak_reserved: int
    workspace: int
    pinned: int
    queued: int = 0

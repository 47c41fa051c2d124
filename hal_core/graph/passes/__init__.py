"""The rewrites of a graph. Each makes a node compute its value in another way, or from others.

None changes a value that another node may need, so no right result depends on a count of users.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from hal_core.graph.graph import Graph
from hal_core.graph.passes.activations import find_activations
from hal_core.graph.passes.attention import find_attention
from hal_core.graph.passes.copies import skip_copies
from hal_core.graph.passes.epilogues import fuse_epilogues
from hal_core.graph.passes.group_norms import restore_group_norms
from hal_core.graph.passes.integers import find_integer_work
from hal_core.graph.passes.maps import fuse_maps
from hal_core.graph.passes.masks import drop_plain_masks
from hal_core.graph.passes.neighbours import merge_neighbours
from hal_core.graph.passes.norms import find_norms
from hal_core.graph.passes.padding import drop_idle_taps, fold_padding
from hal_core.graph.passes.patches import cut_patches
from hal_core.graph.passes.rotations import read_halves_together
from hal_core.graph.passes.scales import fold_scales
from hal_core.graph.passes.siblings import merge_siblings
from hal_core.graph.passes.spelling import respell

Pass: TypeAlias = Callable[[Graph], bool]
"""Says whether it has changed anything."""

_WITHOUT_MAPS: Sequence[Pass] = (
    skip_copies,
    respell,
    find_integer_work,
    fold_padding,
    drop_idle_taps,
    cut_patches,
    find_norms,
    restore_group_norms,
    find_attention,
    drop_plain_masks,
    find_activations,
    fold_scales,
    fuse_epilogues,
    merge_siblings,
    skip_copies,
)
_MAPS = read_halves_together, fuse_maps, merge_neighbours, skip_copies
LEVELS: Sequence[Sequence[Pass]] = ((*_WITHOUT_MAPS, *_MAPS), _WITHOUT_MAPS, ())
"""What is tried, in turn, until the device has an entry for every step."""

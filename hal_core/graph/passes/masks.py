"""Attention whose mask is a constant that hides nothing, or just what `causal` would."""

from __future__ import annotations

from functools import partial

import numpy as np

from hal_core.contract._arrays import wide
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Use
from hal_core.graph.passes.attention import SWAMPS


def drop_plain_masks(graph: Graph) -> bool:
    """transformers makes such masks while it is traced, and entries are faster without one."""
    has_changed = False
    for node in graph.nodes:
        mask = node.inputs[3] if node.kind == "attention" else None
        if not (mask and mask.node.is_constant and mask.size):
            continue
        scores = node.inputs[0].shape[-2], node.inputs[1].shape[-2]
        find = partial(_as_causal, graph, mask.compact(), scores)
        causal = graph.constants.fact(mask.node, ("causal", mask[1:], scores), find)
        if causal is False or (causal and not node.parameters["causal"]):
            node.inputs[3] = None
            node.parameters = {**node.parameters, "causal": causal or node.parameters["causal"]}
            has_changed = True
    return has_changed


def _as_causal(graph: Graph, mask: Use, scores: tuple[int, int]) -> bool | None:
    """Return the value of `causal` that does the mask's work, if there is one."""
    values = graph.constants.read(mask)
    shown = values if values.dtype == bool else values == 0
    if shown.all():
        return False
    hidden = ~values if values.dtype == bool else wide(values) <= SWAMPS
    return True if np.where(np.tri(*scores, dtype=bool), shown, hidden).all() else None

"""Rewrites a network into fewer nodes: constants and batch norms folded, epilogues fused."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from hal_core.integrations.onnx.network import FLOATS, Array, Network, Node
from hal_core.integrations.onnx.views import VIEWS, channels_first, channels_last

ACTIVATIONS = {"HardSwish": "hardswish", "Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_CLIPS = {(0, 6): "relu6", (0, math.inf): "relu"}


def rewrite(network: Network) -> None:
    """Change the network in place."""
    _simplify(network)
    _drop_unused(network)
    _find_silu(network)
    _drop_unused(network)
    _fuse(network)
    for node in network.nodes:
        _lay_out_weights(network, node)
    _drop_unused(network)


def is_layer(network: Network, node: Node) -> bool:
    """Say whether a node is a convolution whose weights and bias are constant."""
    return node.operator == "Conv" and _are_constant(network, node.inputs[1:3])


def _are_constant(network: Network, names: list[str]) -> bool:
    return all(not name or name in network.constants for name in names)


def _add_constant(network: Network, values: Array) -> str:
    name = f"\0constant {len(network.constants)}"  # No exporter's name looks like this.
    network.constants[name] = values
    return name


def _simplify(network: Network) -> None:
    """Fold constants, skip what changes nothing, and spell each activation in one way."""
    constants, kept = network.constants, []
    aliases: dict[str, str] = {}
    for node in network.nodes:
        node.inputs = [aliases.get(name, name) for name in node.inputs]
        if node.operator == "Dropout":
            if node.input(2) and np.any(constants.get(node.input(2), True)):
                raise node.refusal("it may be in training mode. Export the model for inference")
            node.operator, node.inputs = "Identity", node.inputs[:1]
        if node.operator == "Identity":
            aliases[node.output] = node.inputs[0]
        elif node.operator in VIEWS and _are_constant(network, node.inputs):
            operands = (constants.get(name) for name in node.inputs)
            constants[node.output] = np.asarray(VIEWS[node.operator](node, *operands))
        else:
            if node.operator == "BatchNormalization":
                _simplify_batch_norm(network, node)
            elif activation := _activation(network, node):
                _make_activation(node, node.inputs[0], activation)
            elif node.operator == "Clip" and node.attributes:
                _bounds_to_inputs(network, node)
            kept.append(node)
    network.nodes = kept
    network.outputs = [aliases.get(name, name) for name in network.outputs]


def _make_activation(node: Node, source: str, activation: str) -> None:
    node.operator, node.inputs, node.attributes = "activate", [source], {"activation": activation}


def _activation(network: Network, node: Node) -> str | None:
    given = node.attributes
    if node.operator == "Gelu" and given.get("approximate", "none") == "none":
        return "gelu"
    if node.operator == "Swish" and given.get("alpha", 1) == 1:
        return "silu"
    if node.operator == "Clip" and _are_constant(network, node.inputs[1:]):
        low = np.asarray(network.constants.get(node.input(1), given.get("min", -math.inf)))
        high = np.asarray(network.constants.get(node.input(2), given.get("max", math.inf)))
        return _CLIPS.get((low.item(), high.item())) if low.dtype in FLOATS else None
    return ACTIVATIONS.get(node.operator)


def _bounds_to_inputs(network: Network, node: Node) -> None:
    bounds = (node.attributes.get(name) for name in ("min", "max"))
    node.inputs += [
        "" if at is None else _add_constant(network, np.array(at, np.float32)) for at in bounds
    ]


def _simplify_batch_norm(network: Network, node: Node) -> None:
    if node.attributes.get("training_mode") or not node.attributes.get("spatial", 1):
        raise node.refusal("it must be in inference mode, with one statistic for each channel")
    epsilon, variance = node.attributes.get("epsilon", 1e-5), node.inputs[4]

    def spread(values: Array) -> Array:
        return np.asarray(1 / np.sqrt(values.astype(np.float64) + epsilon))

    if _are_constant(network, node.inputs[1:]):
        gain, offset, mean = (network.constants[n].astype(np.float64) for n in node.inputs[1:4])
        scale = gain * spread(network.constants[variance])
        node.operator = "affine"
        node.inputs[1:] = [_add_constant(network, v) for v in (scale, offset - mean * scale)]
    elif variance in network.constants:
        values = network.constants[variance]
        node.inputs[4] = _add_constant(network, spread(values).astype(values.dtype))
    elif variance in network.inputs:  # hal has no square root, so the host takes it.
        node.inputs[4] = f"\0spread of {node.output}"
        network.derived[node.inputs[4]] = (variance, lambda v: spread(v).astype(v.dtype))
    else:
        raise node.refusal("its variance must be a constant or an input of the model")


def _find_silu(network: Network) -> None:
    sigmoids = {
        node.output: node.inputs[0]
        for node in network.nodes
        if node.attributes.get("activation") == "sigmoid"
    }
    for node in network.nodes:
        if node.operator == "Mul":
            for x, gate in (node.inputs, node.inputs[::-1]):
                if sigmoids.get(gate) == x:
                    _make_activation(node, x, "silu")


def _drop_unused(network: Network) -> None:
    needed, kept = set(network.outputs), []
    for node in reversed(network.nodes):
        if node.output in needed:
            needed.update(node.inputs)
            kept.append(node)
    network.nodes = kept[::-1]


def _fuse(network: Network) -> None:
    uses = Counter([*network.outputs, *(name for node in network.nodes for name in node.inputs)])
    makers: dict[str, Node] = {}
    for node in network.nodes:
        for name in node.inputs:
            maker = makers.get(name)
            if maker is not None and uses[name] == 1 and _absorb(network, maker, node):
                # It moves to the later place, where its residual has been computed too.
                del makers[name]
                maker.output = node.output
                makers[node.output] = maker
                break
        else:
            makers[node.output] = node
    network.nodes = list(makers.values())


def _absorb(network: Network, maker: Node, user: Node) -> bool:
    """Make `maker` do the work of the only node that uses it, if it can."""
    layer = is_layer(network, maker)
    if "activation" in maker.attributes or not (layer or maker.operator in ("Gemm", "MatMul")):
        return False
    if user.operator == "activate":
        maker.attributes["activation"] = user.attributes["activation"]
        return True
    others = [name for name in user.inputs if name != maker.output]
    is_sum = user.operator in ("Add", "Sum") and len(others) == 1
    if not layer:
        if is_sum and maker.operator == "MatMul" and not maker.input(2):
            maker.inputs.append(others[0])
            return True
        return False
    if maker.input(3):
        return False
    w = network.constants[maker.inputs[1]]
    if user.operator == "affine":
        return _fold(network, maker, *(network.constants[name] for name in others))
    if is_sum or user.operator == "Mul":
        values = network.constants.get(others[0])
        per_channel = (1, len(w), *[1] * (w.ndim - 2))
        if values is not None and _stretches_to(values.shape, per_channel):
            flat = np.broadcast_to(values.ravel().astype(np.float64), len(w))
            return _fold(network, maker, *((1, flat) if is_sum else (flat, 0)))
    if is_sum:
        maker.inputs = [*maker.inputs[:2], maker.input(2), others[0]]
    return is_sum


def _stretches_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _fold(network: Network, conv: Node, scale: Any, shift: Any) -> bool:
    """Fold `y * scale + shift` into a convolution's weights and bias."""
    w = network.constants[conv.inputs[1]]
    if any(np.shape(values) not in ((), (len(w),)) for values in (scale, shift)):
        return False
    bias = network.constants.get(conv.input(2), np.zeros(len(w))).astype(np.float64)
    wide = np.promote_types(w.dtype, np.float32)
    scaled = w.astype(wide) * np.asarray(scale, wide).reshape(-1, *[1] * (w.ndim - 1))
    folded = (scaled.astype(w.dtype, copy=False), (bias * scale + shift).astype(wide))
    conv.inputs[1:] = [_add_constant(network, values) for values in folded]
    return True


def _lay_out_weights(network: Network, node: Node) -> None:
    """Store weights as their operation reads them, so that no run has to move them."""
    w = network.constants.get(node.input(1))
    if w is None:
        return
    if node.operator == "affine":  # Kept wide until now for folding, but not all devices have that.
        if all(value.dtype != np.float64 for value in network.inputs.values()):
            narrow = (network.constants[name].astype(np.float32) for name in node.inputs[1:])
            node.inputs[1:] = [_add_constant(network, values) for values in narrow]
    elif node.operator == "ConvTranspose" and w.ndim > 2:
        w = channels_first(np.ascontiguousarray(channels_last(w)))
        node.inputs[1] = _add_constant(network, w)
    elif node.operator == "Gemm" and w.ndim == 2 and node.attributes.pop("transB", 0):
        node.inputs[1] = _add_constant(network, np.ascontiguousarray(w.T))

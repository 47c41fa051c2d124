"""RNN, GRU and LSTM. Their steps are traced one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import rounded_once

_ACTIVATIONS = {
    "RNN": ("Tanh",),
    "GRU": ("Sigmoid", "Tanh"),
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
}


def _gates(x: Any, count: int) -> list[Any]:
    size = x.shape[-1] // count
    return [x[..., n * size : (n + 1) * size] for n in range(count)]


def _rnn(node: Node, act: Any, fed: Any, r: Any, bias: Any, peepholes: Any, h: Any) -> Any:
    return (act(0, fed + hal.linear(h, r, bias)),)


def _gru(node: Node, act: Any, fed: Any, r: Any, bias: Any, peepholes: Any, h: Any) -> Any:
    size = h.shape[1]
    gated, candidate = slice(2 * size), slice(2 * size, None)
    update, reset = _gates(act(0, fed[:, gated] + hal.linear(h, r[gated], bias[gated])), 2)
    if node["linear_before_reset"]:
        recalled = reset * hal.linear(h, r[candidate], bias[candidate])
    else:
        recalled = hal.linear(reset * h, r[candidate], bias[candidate])
    return ((1 - update) * act(1, fed[:, candidate] + recalled) + update * h,)


def _lstm(node: Node, act: Any, fed: Any, r: Any, bias: Any, peepholes: Any, h: Any, c: Any) -> Any:
    *gates, candidate = _gates(fed + hal.linear(h, r, bias), 4)

    def gate(place: int, cell: Any) -> Any:
        total = gates[place]
        return act(0, total if peepholes is None else total + _gates(peepholes, 3)[place] * cell)

    admit = gate(0, c)
    c = (1 - admit if node["input_forget"] else gate(2, c)) * c + admit * act(1, candidate)
    return gate(1, c) * act(2, c), c


def _recurrent(step: Callable[..., Any]) -> Operator:
    @rounded_once
    def run(xp: Any, node: Node, x: Any, w: Any, r: Any, *optional: Any) -> Any:
        bias, lengths, h, c, peepholes = (*optional, *[None] * 5)[:5]
        if node["layout"]:
            x, h, c = (v if v is None else v.transpose(1, 0, 2) for v in (x, h, c))
        zeros = xp.full((w.shape[0], x.shape[1], r.shape[2]), 0, x.dtype)
        starts = [zeros if v is None else v for v in (h, c)[: 1 + (step is _lstm)]]
        bias = xp.full((w.shape[0], 2 * w.shape[1]), 0, x.dtype) if bias is None else bias
        shown, ends = {}, []
        for side in range(w.shape[0]):
            (input_bias, state_bias), states = _gates(bias[side], 2), [v[side] for v in starts]
            fed = hal.linear(x, w[side], input_bias)
            weights = r[side], state_bias, None if peepholes is None else peepholes[side]
            for time in range(x.shape[0])[:: -1 if side or node["direction"] == "reverse" else 1]:
                new = step(node, _activator(node, side), fed[time], *weights, *states)
                if lengths is None:
                    shown[time, side], states = new[0], new
                else:
                    is_live = (lengths > time)[:, None]
                    shown[time, side] = hal.where(is_live, new[0], 0)
                    states = [hal.where(is_live, *pair) for pair in zip(new, states, strict=True)]
            ends.append(states)
        # Stacked, the states are written straight into their places.
        rows = [shown[place] for place in sorted(shown)]
        shape = x.shape[0], *zeros.shape
        y = hal.stack(rows).reshape(shape) if rows else xp.device.empty(shape, x.dtype)
        finals = [
            hal.stack(states, int(bool(node["layout"]))) for states in zip(*ends, strict=True)
        ]
        return y.transpose(2, 0, 1, 3) if node["layout"] else y, *finals

    return Operator(run, Place.DEVICE, obstacle=_other_activations)


def _activator(node: Node, side: int) -> Callable[[int, Any], Any]:
    usual, limit = _ACTIVATIONS[node.kind], node["clip"]
    names = (node["activations"] or usual * 2)[side * len(usual) :]
    # The cell's own state is not clipped.
    return lambda place, x: hal.activate(
        hal.clip(x, -limit, limit) if limit and place < 2 else x, names[place].lower()
    )


def _other_activations(node: Node) -> str | None:
    others = {name.lower() for name in node["activations"] or ()} - {"relu", "sigmoid", "tanh"}
    return f"it uses {sorted(others)}, and not just Relu, Sigmoid and Tanh" if others else None


TABLE = {"GRU": _recurrent(_gru), "LSTM": _recurrent(_lstm), "RNN": _recurrent(_rnn)}

"""Operators that run on NumPy: their size depends on data, or they are awkward on a device."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Array, Node, Operator, Place
from hal_core.integrations.onnx.namespaces import along, rounded_once, widened
from hal_core.integrations.onnx.operators.reductions import running


def _output_type(node: Node) -> Any:
    assert node.outputs[0]
    return node.outputs[0].dtype


def _top_k(xp: Any, node: Node, x: Array, k: Any = None) -> Any:
    axis, count = node["axis"], node["k"] if k is None else k.item()
    if not 0 <= count <= x.shape[axis]:
        raise hal.ArgumentError(f"k is {count}, but the axis has {x.shape[axis]} elements.")
    keys = widened(xp, x)
    if node["largest"] != 0:
        keys = ~keys if keys.dtype.kind in "iu" else -keys
    places = along(np.argsort(keys, axis, kind="stable"), axis, slice(count))
    return np.take_along_axis(x, places, axis), places


def _unique(xp: Any, node: Node, x: Array) -> Any:
    axis = node["axis"]
    _, firsts, inverse, counts = np.unique(widened(xp, x), True, True, True, axis)
    order = np.arange(firsts.size) if node["sorted"] else np.argsort(firsts)
    return (
        x.take(firsts[order], axis),
        firsts[order],
        np.argsort(order)[inverse.ravel()],
        counts[order],
    )


def _suppress(xp: Any, node: Node, boxes: Array, scores: Array, *limits: Any) -> Any:
    most, overlap, least = (
        default if given is None or not given.size else given.ravel()[0]
        for default, given in itertools.zip_longest((0, 0, -np.inf), limits)
    )
    first, second = boxes[..., :2], boxes[..., 2:]
    if node["center_point_box"]:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    kept = []
    for image, kind in np.ndindex(scores.shape[:2]):
        low, high, score = lows[image], highs[image], scores[image, kind]
        left, areas = np.flatnonzero(score > least), (high - low).prod(1)
        left = left[np.argsort(-score[left], kind="stable")]
        for _ in range(int(most)):
            if not left.size:
                break
            best, left = left[0], left[1:]
            kept.append((image, kind, best))
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = sides.clip(0).prod(1)
            left = left[~(shared / (areas[left] + areas[best] - shared) > overlap)]
    return np.array(kept, np.int64).reshape(-1, 3)


@rounded_once
def _roi_align(xp: Any, node: Node, x: Array, regions: Array, images: Array) -> Any:
    bins = node["output_height"], node["output_width"]
    is_centred = node["coordinate_transformation_mode"] == "half_pixel"
    y = np.empty((len(regions), x.shape[1], *bins), x.dtype)
    for n, region in enumerate(regions * node["spatial_scale"] - 0.5 * is_centred):
        taps = []
        for (start, end), count, size in zip(
            (region[1::2], region[::2]), bins, x.shape[2:], strict=True
        ):
            length = end - start if is_centred else max(end - start, 1)
            samples = node["sampling_ratio"] or max(int(np.ceil(length / count)), 1)
            points = start + (np.arange(count * samples) + 0.5) * length / (count * samples)
            is_near, points = (points >= -1) & (points <= size), points.clip(0, size - 1)
            below, fraction = points.astype(np.int64), points % 1
            sources = np.stack([below, np.minimum(below + 1, size - 1)], 1)
            weights = np.stack([1 - fraction, fraction], 1) * is_near[:, None]
            taps.append((sources.reshape(count, -1), weights.reshape(count, -1).astype(x.dtype)))
        (rows, down), (columns, across) = taps
        terms = x[images[n]][:, rows[..., None, None], columns] * (down[..., None, None] * across)
        y[n] = terms.max((2, 4)) if node["mode"] == "max" else terms.mean((2, 4)) * 4
    return y


def _complex(x: Array) -> Any:
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def _parts(node: Node, y: Array) -> Any:
    return np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(_output_type(node))


def _dft(xp: Any, node: Node, x: Array, length: Any = None, axis: Any = None) -> Any:
    axis = (-2 if node["axis"] is None else node["axis"]) if axis is None else axis.item()
    transforms: Any = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))
    transform = transforms[node["inverse"]][node["onesided"]]
    signal, length = _complex(widened(xp, x)), None if length is None else length.item()
    return _parts(node, transform(signal, length, axis % x.ndim))


def _stft(
    xp: Any, node: Node, x: Array, step: Array, window: Any = None, length: Any = None
) -> Any:
    length = len(window) if length is None else length.item()
    signal = _complex(np.atleast_3d(x).astype("float64"))
    frames = np.lib.stride_tricks.sliding_window_view(signal, length, 1)[:, :: step.item()]
    spectrum = np.fft.fft(frames if window is None else frames * window.astype("float64"))
    return _parts(node, spectrum[..., : length // 2 + 1] if node["onesided"] else spectrum)


def _cumulative_product(xp: Any, node: Node, x: Array, axis: Array) -> Any:
    multiply = partial(np.cumulative_prod, axis=axis.item(), dtype=x.dtype, include_initial=True)
    return running(node, x, axis.item(), multiply)


def _random(draw: Callable[..., Any], *, reads: bool = False) -> Operator:
    def run(xp: Any, node: Node, *like: Any) -> Any:
        # With a seed, each prepared model gives the same series of draws.
        turn = next(node.attributes.setdefault("turns", itertools.count()))
        seed = None if node["seed"] is None else [*np.float32(node["seed"]).tobytes(), turn]
        shape = like[0].shape if like else node["shape"] or ()
        drawn = draw(np.random.default_rng(seed), node, shape, *like[:reads])
        return np.asarray(drawn).astype(_output_type(node))

    return Operator(run, Place.HOST, unread=() if reads else [0], random=True)


def _multinomial(random: Any, node: Node, shape: Any, logits: Array) -> Any:
    noise = random.gumbel(size=(shape[0], node["sample_size"], shape[1]))
    return (logits.astype("float64")[:, None] + noise).argmax(2)


_NORMAL = _random(lambda random, node, shape: random.normal(node["mean"], node["scale"], shape))
_UNIFORM = _random(lambda random, node, shape: random.uniform(node["low"], node["high"], shape))

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "BitCast": lambda xp, node, x: x.view(_output_type(node)),
    "Compress": lambda xp, node, x, wanted: np.compress(wanted, x, node["axis"]),
    "CumProd": _cumulative_product,
    "DFT": _dft,
    "Det": rounded_once(lambda xp, node, x: np.linalg.det(x)),
    "NonMaxSuppression": _suppress,
    "NonZero": lambda xp, node, x: np.argwhere(x).T,
    "RoiAlign": _roi_align,
    "STFT": _stft,
    "TopK": _top_k,
    "Unique": _unique,
}

TABLE = {
    "Bernoulli": _random(lambda random, node, shape, p: random.random(shape) < p, reads=True),
    "Multinomial": _random(_multinomial, reads=True),
    "RandomNormal": _NORMAL,
    "RandomNormalLike": _NORMAL,
    "RandomUniform": _UNIFORM,
    "RandomUniformLike": _UNIFORM,
} | {kind: Operator(function, Place.HOST) for kind, function in _FUNCTIONS.items()}

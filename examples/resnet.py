"""A ResNet of any depth on the hal API, from weights named as timm and torchvision name them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import hal_core as hal

BATCH_NORM_EPSILON = 1e-5


class ModelError(Exception):
    """The weights are not those of a plain ResNet."""


class ResNet:
    """Maps images (N, height, width, 3) to logits (N, classes)."""

    def __init__(
        self, weights: Mapping[str, NDArray[Any]], device: hal.Device, dtype: DTypeLike = "float32"
    ) -> None:
        self._unread = dict(weights)
        self._device, self._dtype = device, dtype
        self.stem = self._conv("conv1", "bn1", stride=2)
        self.blocks = [block for stage in range(1, 5) for block in self._stage(stage)]
        self.fc_weight = self._tensor(self._take("fc.weight", ndim=2).T)
        self.fc_bias = self._tensor(self._take("fc.bias", ndim=1))
        # Leaving a layer out would give wrong answers without a word.
        extra = sorted(name for name in self._unread if not name.endswith("num_batches_tracked"))
        if extra:
            raise ModelError(f"it has layers that a plain ResNet lacks, such as {extra[0]}")

    def __call__(self, images: hal.Tensor) -> hal.Tensor:
        x = hal.max_pool(self.stem(images), 3, stride=2, padding=1, layout="channels_last")
        for (*layers, last), shortcut in self.blocks:
            y = x
            for layer in layers:
                y = layer(y)
            x = last(y, residual=x if shortcut is None else shortcut(x))
        batch, height, width, channels = x.shape
        features = hal.avg_pool(x, (height, width), layout="channels_last")
        return hal.matmul(features.reshape(batch, channels), self.fc_weight, self.fc_bias)

    def _stage(self, stage: int) -> list[tuple[list[hal.Conv], hal.Conv | None]]:
        blocks: list[tuple[list[hal.Conv], hal.Conv | None]] = []
        for index in itertools.count():
            name = f"layer{stage}.{index}"
            if blocks and f"{name}.conv1.weight" not in self._unread:
                break
            stride = 2 if stage > 1 and index == 0 else 1
            # In both kinds of block, the first 3x3 layer takes the stride.
            bottleneck = f"{name}.conv3.weight" in self._unread
            layers = [
                self._conv(f"{name}.conv{number}", f"{name}.bn{number}", stride=step)
                for number, step in enumerate((1, stride, 1) if bottleneck else (stride, 1), 1)
            ]
            shortcut = None
            if f"{name}.downsample.0.weight" in self._unread:
                names = f"{name}.downsample.0", f"{name}.downsample.1"
                shortcut = self._conv(*names, stride=stride, activation=None)
            blocks.append((layers, shortcut))
        return blocks

    def _conv(self, conv: str, norm: str, stride: int, activation: str | None = "relu") -> hal.Conv:
        """Make one layer of a convolution and the batch norm that follows it."""
        w = self._take(f"{conv}.weight", ndim=4)
        gain, offset, mean, variance = statistics = [
            self._take(f"{norm}.{part}", ndim=1)
            for part in ("weight", "bias", "running_mean", "running_var")
        ]
        if any(len(values) != len(w) for values in statistics):
            raise ModelError(f"{norm} does not have the {len(w)} channels of {conv}")
        scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        return hal.Conv(
            self._tensor(w.transpose(0, 2, 3, 1) * scale[:, None, None, None]),
            self._tensor(offset - mean * scale),
            stride=stride,
            padding=w.shape[-1] // 2,
            layout="channels_last",
            activation=activation,
        )

    def _take(self, name: str, ndim: int) -> NDArray[np.float32]:
        if name not in self._unread:
            raise ModelError(f"it has no tensor called {name}")
        values = self._unread.pop(name)
        if values.ndim != ndim:
            raise ModelError(f"{name} has the shape {values.shape}, but should have {ndim} axes")
        return values.astype(np.float32)

    def _tensor(self, values: NDArray[Any]) -> hal.Tensor:
        return self._device.tensor(np.ascontiguousarray(values), self._dtype)

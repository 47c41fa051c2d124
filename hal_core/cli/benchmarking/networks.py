"""The convolutions of the built-in networks, from their architectures, for one 224 x 224 image."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from hal_core.cli.benchmarking.shapes import Case, ConvShape

IMAGE = "image"
"""The source of a network's first layer."""


@dataclass(frozen=True)
class Layer:
    """`pool(activation(conv(source) + bias + residual))`; sources are earlier layers' names."""

    name: str
    shape: ConvShape
    source: str
    residual: str | None = None
    activation: str | None = None
    pool: tuple[int, int] | None = None
    """The window and padding of a max pooling that halves the image."""


class Architecture:
    """A network's layers, in the order in which they run."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._outputs = {IMAGE: (3, 224)}

    def channels(self, name: str) -> int:
        """Return the channels of a layer's output."""
        return self._outputs[name][0]

    def conv(
        self,
        name: str,
        source: str,
        channels: int,
        kernel: int = 1,
        *,
        stride: int = 1,
        groups: int = 1,
        residual: str | None = None,
        activation: str | None = None,
        pool: tuple[int, int] | None = None,
    ) -> str:
        """Add a layer that is padded by half its kernel, and return its name."""
        inputs, size = self._outputs[source]
        output = (size - 1) // stride + 1
        shape = ConvShape(
            x_shape=(1, inputs, size, size),
            w_shape=(channels, inputs // groups, kernel, kernel),
            y_shape=(1, channels, output, output),
            stride=(stride, stride),
            padding=((kernel // 2, kernel // 2),) * 2,
            dilation=(1, 1),
            groups=groups,
        )
        self.layers.append(Layer(name, shape, source, residual, activation, pool))
        self._outputs[name] = channels, output // 2 if pool else output
        return name


def resnet50() -> list[Layer]:
    """ResNet-50 v1.5, whose 3x3 layers take the stride."""
    net = Architecture()
    x = net.conv("stem", IMAGE, 64, 7, stride=2, activation="relu", pool=(3, 1))
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        for block in range(blocks):
            name = f"stage{stage}.{block}"
            stride = 2 if stage > 1 and block == 0 else 1
            y = net.conv(f"{name}.reduce", x, width, activation="relu")
            y = net.conv(f"{name}.3x3", y, width, 3, stride=stride, activation="relu")
            if block == 0:
                x = net.conv(f"{name}.shortcut", x, 4 * width, stride=stride)
            x = net.conv(f"{name}.expand", y, 4 * width, residual=x, activation="relu")
    return net.layers


def mobilenet_v2() -> list[Layer]:
    """MobileNetV2 at width 1."""
    net = Architecture()
    x = net.conv("stem", IMAGE, 32, 3, stride=2, activation="relu6")
    # Channels, blocks, and the first block's stride.
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (channels, blocks, first_stride) in enumerate(stages, 1):
        for block in range(blocks):
            name, y = f"stage{stage}.{block}", x
            if stage > 1:
                y = net.conv(f"{name}.expand", x, 6 * net.channels(x), activation="relu6")
            width, stride = net.channels(y), 1 if block else first_stride
            y = net.conv(
                f"{name}.depthwise", y, width, 3, stride=stride, groups=width, activation="relu6"
            )
            x = net.conv(f"{name}.project", y, channels, residual=x if block else None)
    net.conv("head", x, 1280, activation="relu6")
    return net.layers


NETWORKS: dict[str, Callable[[], list[Layer]]] = {
    "resnet50": resnet50,
    "mobilenet_v2": mobilenet_v2,
}


def distinct_layers(network: str) -> list[Case]:
    """Return the first layer of each shape, with the number of layers that share it."""
    layers = NETWORKS[network]()
    counts = Counter(layer.shape for layer in layers)
    return [
        Case(
            name=layer.name,
            shape=layer.shape,
            activation=layer.activation,
            network=network,
            count=counts.pop(layer.shape),
        )
        for layer in layers
        if layer.shape in counts
    ]

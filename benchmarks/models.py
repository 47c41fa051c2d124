"""Networks written by hand for hal, PyTorch and ONNX, with batch norm already folded.

Each builder imports its own library, so that a process that runs one pays for no other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hal_core.cli.benchmarking.networks import IMAGE, NETWORKS, Architecture, Layer

Weights = Mapping[str, Any]
CLASSES = 1000


def vgg19() -> list[Layer]:
    """VGG-19's sixteen convolutions, with the pools between them."""
    net, x = Architecture(), IMAGE
    for stage, (channels, depth) in enumerate([(64, 2), (128, 2), (256, 4), (512, 4), (512, 4)], 1):
        for place in range(1, depth + 1):
            pool = (2, 0) if place == depth and stage < 5 else None
            x = net.conv(f"conv{stage}_{place}", x, channels, 3, activation="relu", pool=pool)
    return net.layers


ARCHITECTURES = {**NETWORKS, "vgg19": vgg19}


def random_images(batch: int) -> Any:
    """Return channels-first images."""
    return np.random.default_rng(1).standard_normal((batch, 3, 224, 224), np.float32)


def random_weights(network: str) -> Weights:
    """Return weights that keep the activations near 1 at every depth."""
    rng, layers = np.random.default_rng(0), ARCHITECTURES[network]()
    weights = {}

    def draw(name: str, shape: tuple[int, ...], gain: float) -> None:
        scale = math.sqrt(gain / math.prod(shape[1:]))
        weights[f"{name}.w"] = rng.standard_normal(shape, np.float32) * scale
        weights[f"{name}.b"] = rng.standard_normal(shape[0], np.float32) * 0.1

    for layer in layers:
        draw(
            layer.name, layer.shape.w_shape, 0.1 if layer.residual else 2 if layer.activation else 1
        )
    if network != "vgg19":
        draw("classifier", (CLASSES, layers[-1].shape.y_shape[1]), 1)
    return weights


def walk(layers: list[Layer], images: Any, apply: Callable[[Layer, Any, Any], Any]) -> Any:
    """Call `apply(layer, x, residual)` on each layer, dropping each value after its last use."""
    last_reader = {name: layer for layer in layers for name in (layer.source, layer.residual)}
    values = {IMAGE: images}
    for layer in layers:
        values[layer.name] = apply(layer, values[layer.source], values.get(layer.residual))
        values = {name: x for name, x in values.items() if last_reader.get(name) is not layer}
    return values[layers[-1].name]


def hal_network(network: str, weights: Weights, images: Any, stream: Any, dtype: str) -> Any:
    """Return the captured graph, and the tensor that each replay fills."""
    import hal_core as hal

    layers, last = ARCHITECTURES[network](), {"layout": "channels_last"}

    def tensor(array: Any) -> hal.Tensor:
        array = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
        return stream.device.tensor(np.ascontiguousarray(array), dtype)

    def apply(layer: Layer, x: hal.Tensor, residual: hal.Tensor | None) -> hal.Tensor:
        y = convs[layer.name](x, residual=residual)
        if layer.pool:
            y = hal.max_pool(y, layer.pool[0], stride=2, padding=layer.pool[1], **last)
        return y

    with stream:
        x = tensor(images)
        convs = {
            layer.name: hal.Conv(
                tensor(weights[f"{layer.name}.w"]),
                tensor(weights[f"{layer.name}.b"]),
                activation=layer.activation,
                **layer.shape.geometry,
                **last,
            )
            for layer in layers
        }
        classifier = None
        if "classifier.w" in weights:
            classifier = tensor(weights["classifier.w"].T), tensor(weights["classifier.b"])
    with stream.capture() as graph:
        y = walk(layers, x, apply)
        if classifier:
            y = hal.avg_pool(y, y.shape[1:3], **last)
            y = hal.matmul(y.reshape(y.shape[0], y.shape[3]), *classifier)
    return graph, y if classifier else y.transpose(0, 3, 1, 2)


def torch_network(network: str, weights: Weights, device: str, dtype: str) -> Any:
    """Return a channels-last module."""
    import torch
    from torch.nn import functional

    layers = ARCHITECTURES[network]()

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            for name, values in weights.items():
                parameter = torch.nn.Parameter(torch.from_numpy(values), requires_grad=False)
                self.register_parameter(name.replace(".", "_"), parameter)

        def weight_and_bias(self, name: str) -> list[Any]:
            return [getattr(self, f"{name}.{part}".replace(".", "_")) for part in "wb"]

        def step(self, layer: Layer, x: Any, residual: Any) -> Any:
            shape = layer.shape
            geometry = shape.stride, shape.padding[0], shape.dilation, shape.groups
            y = functional.conv2d(x, *self.weight_and_bias(layer.name), *geometry)
            y = y if residual is None else y + residual
            y = getattr(functional, layer.activation)(y, inplace=True) if layer.activation else y
            return functional.max_pool2d(y, layer.pool[0], 2, layer.pool[1]) if layer.pool else y

        def forward(self, images: Any) -> Any:
            y = walk(layers, images, self.step)
            if "classifier.w" not in weights:
                return y
            return functional.linear(y.mean((2, 3)), *self.weight_and_bias("classifier"))

    return Network().to(device, getattr(torch, dtype), memory_format=torch.channels_last).eval()


def onnx_network(network: str, weights: Weights, batch: int) -> bytes:
    """Return a float32 ONNX model."""
    from onnx import TensorProto, helper, numpy_helper

    nodes = []

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def apply(layer: Layer, x: str, residual: str | None) -> str:
        shape = layer.shape
        geometry = {"strides": shape.stride, "pads": shape.padding[0] * 2, "group": shape.groups}
        geometry["kernel_shape"] = shape.w_shape[2:]
        y = node("Conv", x, f"{layer.name}.w", f"{layer.name}.b", **geometry)
        y = y if residual is None else node("Add", y, residual)
        if layer.activation:
            y = node("Relu", y) if layer.activation == "relu" else node("Clip", y, "zero", "six")
        if layer.pool:
            window, pad = layer.pool
            y = node("MaxPool", y, kernel_shape=[window] * 2, strides=[2, 2], pads=[pad] * 4)
        return y

    y = walk(ARCHITECTURES[network](), IMAGE, apply)
    if "classifier.w" in weights:
        features = node("Flatten", node("GlobalAveragePool", y))
        y = node("Gemm", features, "classifier.w", "classifier.b", transB=1)
    constants = {**weights, "zero": np.array(0, np.float32), "six": np.array(6, np.float32)}
    used = dict.fromkeys(name for n in nodes for name in n.input if name in constants)
    graph = helper.make_graph(
        nodes,
        network,
        [helper.make_tensor_value_info(IMAGE, TensorProto.FLOAT, (batch, 3, 224, 224))],
        [helper.make_tensor_value_info(y, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(constants[name], name) for name in used],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def onnxruntime_network(model: bytes | str, images: Any, threads: int) -> Callable[[], Any]:
    """Return a function that runs a model, or its file, with every optimisation on."""
    from hal_core.cli.benchmarking.model_check import onnxruntime_session

    session = onnxruntime_session(model, threads)
    return lambda: session.run(None, {IMAGE: images})[0]

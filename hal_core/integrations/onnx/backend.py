"""The `onnx.backend` interface."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.backend import base

import hal_core as hal
from hal_core.contract._arguments import read_array
from hal_core.integrations.onnx import fusion
from hal_core.integrations.onnx.arithmetic import ARITHMETIC
from hal_core.integrations.onnx.network import FLOATS, Input, Network, read
from hal_core.integrations.onnx.program import Program
from hal_core.integrations.onnx.views import VIEWS
from hal_core.integrations.onnx.windows import WINDOWS

OPERATORS = frozenset([*VIEWS, *ARITHMETIC, *WINDOWS, *fusion.ACTIVATIONS, "Dropout"])
"""The operators that a model may have."""

_Model = onnx.ModelProto | str | os.PathLike[str]


class PreparedModel(base.BackendRep):
    """A model with its weights on `device`. Threads may share it, and then take turns."""

    def __init__(self, model: _Model, device: Any = "auto") -> None:
        model = _loaded(model)
        network = _network(model)
        self.device = hal.device(device)
        self._inputs, self._derived = network.inputs, network.derived
        self._program = Program(network, self.device)
        self._results = base.namedtupledict("Outputs", [y.name for y in model.graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the outputs as arrays, to be picked by place or by name.

        `inputs` is a list in the model's order, a mapping by name, or the only input itself.
        """
        names = list(self._inputs)
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(names):
                raise hal.ArgumentError(f"run: {len(listed)} inputs were given for {names}.")
            inputs = dict(zip(names, listed, strict=True))
        if set(inputs) != set(names):
            raise hal.ArgumentError(f"run: the inputs are {list(inputs)}, but must be {names}.")
        feeds = {name: _checked(name, inputs[name], self._inputs[name]) for name in names}
        for name, (source, derive) in self._derived.items():
            feeds[name] = derive(np.asarray(feeds[source]))
        return self._results(*self._program.run(feeds))


class Backend(base.Backend):
    """A device is anything that `hal.device` takes, which includes ONNX's "CPU" and "CUDA:1"."""

    @classmethod
    def prepare(cls, model: _Model, device: Any = "auto", **kwargs: Any) -> PreparedModel:
        """Put a model, or the one in a file, on a device. Raise UnsupportedError if it cannot."""
        return PreparedModel(model, device)

    @classmethod
    def is_compatible(cls, model: _Model, device: Any = "auto", **kwargs: Any) -> bool:
        """Say whether `prepare` accepts the model's operators and types."""
        try:
            _network(_loaded(model))
        except hal.UnsupportedError:
            return False
        return True

    @classmethod
    def run_model(
        cls, model: _Model, inputs: Any, device: Any = "auto", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepare a model and run it once."""
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: Any = "auto",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on a list of arrays, in `opset_version` or else the newest."""
        helper, names = onnx.helper, [name for name in node.input if name]
        if len(inputs) != len(names):
            raise hal.ArgumentError(f"run_node: {len(inputs)} inputs were given for {names}.")
        feeds = dict(zip(names, map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        # The checker wants a type for each output, but nothing reads it.
        outputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ())
            for name in node.output
            if name
        ]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)

    @classmethod
    def supports_device(cls, device: Any) -> bool:
        """Say whether this machine has such a device."""
        try:
            return hal.device_info(device).validity is hal.Validity.VALID
        except hal.ArgumentError:
            return False


def _loaded(model: _Model) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    if not isinstance(model, str | os.PathLike):
        raise hal.ArgumentError(
            f"The model is of type {type(model).__name__}, but must be a ModelProto or a path."
        )
    try:
        return onnx.load(model)
    except (OSError, DecodeError) as error:
        raise hal.ArgumentError(f"{os.fspath(model)} cannot be read as ONNX: {error}") from None


def _network(model: onnx.ModelProto) -> Network:
    network = read(model, OPERATORS)
    fusion.rewrite(network)
    return network


def _checked(name: str, value: Any, wanted: Input) -> Any:
    shared = wanted.dtype in FLOATS and hasattr(value, "__dlpack__")
    if shared and not isinstance(value, np.ndarray):
        value = hal.from_dlpack(value)
    else:
        value = read_array(value, f"run: the input {name!r}")
    if value.dtype != wanted.dtype:
        raise hal.ArgumentError(
            f"run: the input {name!r} is {value.dtype.name}, but the model takes "
            f"{wanted.dtype.name}. Convert it with `astype`."
        )
    # The batch may differ from the declared one, which is often just that of the exporter's sample.
    if wanted.shape is not None and (
        value.ndim != len(wanted.shape)
        or any(n not in (None, m) for n, m in zip(wanted.shape[1:], value.shape[1:], strict=True))
    ):
        raise hal.ArgumentError(
            f"run: the input {name!r} has shape {value.shape}, but the model takes {wanted.shape}."
        )
    return value

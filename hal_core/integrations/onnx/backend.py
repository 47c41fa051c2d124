"""The `onnx.backend` interface."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import hal_core as hal
from hal_core.contract._arrays import as_dtype
from hal_core.contract._collector import uncollected
from hal_core.integrations.onnx import batches
from hal_core.integrations.onnx.feeds import checked_feeds
from hal_core.integrations.onnx.files import Model
from hal_core.integrations.onnx.graph import Graph, Node, ValueInfo
from hal_core.integrations.onnx.idioms import with_idioms_joined
from hal_core.integrations.onnx.namespaces import HALVES
from hal_core.integrations.onnx.precision import in_half_precision
from hal_core.integrations.onnx.reading import read
from hal_core.integrations.onnx.runner import Call, HostStep, Part, Runner, call_stage


class PreparedModel(base.BackendRep):
    """A model that is ready to run on a device. Threads may share it.

    Attributes:
        device: Where it runs.
        inputs: What `run` must be given, in order.
        outputs: What it returns.
    """

    @uncollected
    def __init__(self, model: Model, device: Any = "auto", *, dtype: Any = None) -> None:
        self._dtype = np.dtype("float32") if dtype is None else as_dtype(dtype)
        if self._dtype not in (*HALVES, np.dtype("float32")):
            raise hal.ArgumentError(
                f"prepare: dtype is {self._dtype}, but must be float16, bfloat16, float32 or None."
            )
        self._network = network = read(model)
        self.device = hal.device(device)
        self.inputs = tuple(info for info, x in network.inputs.items() if x.array is None)
        self.outputs = network.outputs
        self._optional = [info for info, x in network.inputs.items() if x.array is not None]
        self._results = base.namedtupledict("Outputs", [info.name for info in self.outputs])
        self._runners: dict[tuple[tuple[ValueInfo, ...], bool], Runner | Node] = {}
        self._runner(self.inputs)

    def run(self, inputs: Any, *, numpy: bool = True, **kwargs: Any) -> tuple[Any, ...]:
        """Run on the device's current stream.

        Args:
            inputs: A list in the model's order, a mapping by name, or the only input itself. Each
                is an array, or a tensor on any device.
            numpy: With False the results are tensors on the device, and nothing waits for them.
            **kwargs: Ignored, with a warning.

        Returns:
            The outputs, to be picked by place or by name.

        Raises:
            ArgumentError: An input does not fit the model, or a node cannot take what it gets.
            UnsupportedError: No entry of the device can do a node.
        """
        _warn_of("run", kwargs)
        feeds = checked_feeds(inputs, self.inputs, self._optional)
        outputs = self._run(feeds, call_stage)
        if numpy:
            return self._results(*map(_own_array, outputs))
        taken = {id(x) for x in feeds.values()}
        return self._results(*(self._own_tensor(y, taken) for y in outputs))

    def explain(self, inputs: Any) -> hal.Explanation:
        """Run, and return the steps. One on the host has the entry "host:<operator>"."""
        steps: list[hal.ExplainedStep] = []

        def call(stage: Part | HostStep, arguments: list[Any]) -> Sequence[Any]:
            results = call_stage(stage, arguments)
            if isinstance(stage, Part):
                steps.extend(stage.function.explain(*arguments).steps)
            else:
                kind = stage.node.kind
                step = hal.ExplainedStep(
                    operations=(kind,),
                    labels=(stage.node.name,),
                    entry=f"host:{kind}",
                    device="host",
                    nbytes=sum(x.nbytes for x in (*arguments, *results) if x is not None),
                )
                steps.append(step)
            return results

        self._run(checked_feeds(inputs, self.inputs, self._optional), call)
        return hal.Explanation(tuple(steps))

    def profile(self, inputs: Any) -> list[hal.ProfileRecord]:
        """Run step by step, and return the time of each step of `explain`."""
        records: list[hal.ProfileRecord] = []

        def call(stage: Part | HostStep, arguments: list[Any]) -> Sequence[Any]:
            if isinstance(stage, Part):
                records.extend(stage.function.profile(*arguments))
                return call_stage(stage, arguments)
            self.device.current_stream.synchronize()
            start = time.perf_counter_ns()
            results = call_stage(stage, arguments)
            self.device.current_stream.synchronize()
            record = hal.ProfileRecord(
                name=stage.node.name,
                entry=f"host:{stage.node.kind}",
                start_ns=start,
                duration_ns=time.perf_counter_ns() - start,
            )
            records.append(record)
            return results

        self._run(checked_feeds(inputs, self.inputs, self._optional), call)
        return records

    def _run(self, feeds: dict[ValueInfo, Any], call: Call) -> Any:
        names, other = tuple(feeds), batches.other_batch(feeds)
        if not other:
            return self._runner(names).run([*feeds.values()], call)
        whole = None
        if len(other) == len(feeds) and len(set(other.values())) == 1:
            whole = self._runner(names, any_batch=True)
        if isinstance(whole, Runner):
            return whole.run([*feeds.values()], call)
        return batches.sample_by_sample(feeds, lambda x: self._runner(names).run(x, call), whole)

    def _runner(self, inputs: tuple[ValueInfo, ...], *, any_batch: bool = False) -> Any:
        """Return the runner for these inputs, or else the node that forbids `any_batch`."""
        if (key := (inputs, any_batch)) not in self._runners:
            # A weight that is fed becomes an input, and so is no longer a constant.
            graph = replace(self._network.graph, inputs=[self._network.inputs[x] for x in inputs])
            found = batches.for_any_batch(graph, inputs) if any_batch else graph
            self._runners[key] = self._new_runner(found) if isinstance(found, Graph) else found
        return self._runners[key]

    def _new_runner(self, graph: Graph) -> Runner:
        graph = with_idioms_joined(graph)
        if self._dtype in HALVES:
            graph = in_half_precision(graph, self._dtype)
        return Runner(graph, self.device)

    def _own_tensor(self, y: Any, taken: set[int]) -> hal.Tensor:
        """Return a result on the device, copied if it is an input or another result."""
        if not isinstance(y, hal.Tensor):
            return self.device.tensor(y)
        own: hal.Tensor = hal.copy(y) if id(y) in taken else y
        taken.add(id(y))
        return own.to(self.device)


def _own_array(y: Any) -> Any:
    return np.asarray(y.numpy(), order="C") if isinstance(y, hal.Tensor) else np.array(y, order="C")


def _warn_of(call: str, unknown: dict[str, Any]) -> None:
    if unknown:
        warnings.warn(f"{call}: {sorted(unknown)} are ignored.", hal.HalWarning, stacklevel=3)


class Backend(base.Backend):
    """A device is anything that `hal.device` takes, which includes ONNX's "CPU" and "CUDA:1"."""

    @classmethod
    def prepare(
        cls, model: Model, device: Any = "auto", *, dtype: Any = None, **kwargs: Any
    ) -> PreparedModel:
        """Read a model for a device.

        Args:
            model: A `ModelProto`, or a file's path.
            device: Anything that `hal.device` takes.
            dtype: "float16" or "bfloat16" computes a float32 model in that type. Its inputs and
                outputs stay float32.
            **kwargs: Ignored, with a warning.

        Returns:
            The model, which compiles itself for each set of shapes as it meets them.

        Raises:
            ArgumentError: The model is damaged, or its weights are missing.
            UnsupportedError: It has an operator or type that cannot run there, or is too large.
            DeviceNotFoundError: There is no such device.
        """
        _warn_of("prepare", kwargs)
        return PreparedModel(model, device, dtype=dtype)

    @classmethod
    def is_compatible(cls, model: Model, device: Any = "auto", **kwargs: Any) -> bool:
        """Say whether the device is there, and `prepare` accepts the model for it."""
        try:
            cls.prepare(model, device, **kwargs)
        except (hal.UnsupportedError, hal.DeviceNotFoundError):
            return False
        return True

    @classmethod
    def run_model(
        cls, model: Model, inputs: Any, device: Any = "auto", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepare a model and run it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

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
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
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

"""From Dynamo's graph, through AOTAutograd, to graphs that hal runs."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import attention, functional

import hal_core as hal
from hal_core.integrations.torch.compiler import cutting, private
from hal_core.integrations.torch.compiler.aten import TABLE
from hal_core.integrations.torch.compiler.decompositions import decompositions
from hal_core.integrations.torch.compiler.running import CompiledGraph, Role, is_native
from hal_core.integrations.torch.compiler.whole import keep_whole
from hal_core.integrations.torch.placement import _hal_device

_DEFAULTS = {"device": None, "freeze": False, "strict": False}
_DROPOUT_ARGUMENT = {
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `torch.compile(model, backend="hal")` calls this.

    Args:
        module: The graph.
        inputs: Examples of its inputs.
        options: "device" is where a model on the CPU runs, by default HAL_DEVICE or else the CPU.
            "freeze" makes the weights constants in inference. "strict" refuses to run an operator
            in torch.
        mode: Ignored, since torch's modes are settings of its own compiler.

    Returns:
        A function of the inputs. It raises what is wrong with the options or the graph, because
        Dynamo would wrap an error from here in one of its own, or hide it.
    """
    try:
        compiler = _Compiler(_checked(options or {}), _place_of(module, inputs))
    except hal.HalError as error:
        return private.disable(_raising(error))
    compile_module = private.aot_autograd(
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        partition_fn=compiler.partition,
        decompositions=decompositions(),
        # Elsewhere torch writes the new values to its own tensors.
        keep_inference_input_mutations=compiler.is_native,
    )
    # A fused kernel draws its own random numbers, which nothing else can draw again.
    drops = any(map(_drops_attention, module.graph.nodes))
    keep_whole(module)
    with attention.sdpa_kernel(attention.SDPBackend.MATH) if drops else contextlib.nullcontext():
        return compile_module(module, inputs)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name not in _DEFAULTS:
            raise hal.ArgumentError(
                f"torch.compile: hal has no option {name!r}. It has: {', '.join(_DEFAULTS)}."
            )
        if name != "device" and not isinstance(value, bool):
            raise hal.ArgumentError(
                f"torch.compile: the option {name!r} is {value!r}, but must be True or False."
            )
    return _DEFAULTS | dict(options)


def _place_of(module: GraphModule, inputs: Sequence[Any]) -> torch.device:
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    places = (x.device for x in values if isinstance(x, torch.Tensor))
    return next((x for x in places if x.type not in ("cpu", "meta")), torch.device("cpu"))


def _drops_attention(node: Node) -> bool:
    if node.op != "call_function" or node.target not in _DROPOUT_ARGUMENT:
        return False
    position, name = _DROPOUT_ARGUMENT[node.target]
    rate = node.args[position] if position < len(node.args) else node.kwargs.get(name)
    return bool(rate) and node.kwargs.get("training") is not False


def _raising(error: hal.HalError) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        raise error.with_traceback(None)

    return call


class _Compiler:
    """Compiles the graphs that AOTAutograd makes of one of Dynamo's."""

    def __init__(self, options: dict[str, Any], place: torch.device) -> None:
        self._options, self._place = options, place
        self._device = _device_for(options["device"], place)
        self.is_native = is_native(place, self._device)
        self._first_saved: int | None = None
        self._warned: set[str] = set()

    def partition(self, joint: GraphModule, inputs: Any, **settings: Any) -> Any:
        self._first_saved = settings["num_fwd_outputs"]
        if not self.is_native:
            _take_views_where_used(joint)
        return private.default_partition(joint, inputs, **settings)

    def forward(self, module: GraphModule, inputs: Any) -> Any:
        is_frozen = self._options["freeze"] and self._first_saved is None
        return self._compile(module, Role(private.weight_positions(), is_frozen, self._first_saved))

    def backward(self, module: GraphModule, inputs: Any) -> Any:
        private.describe_redrawn(module.graph)
        return self._compile(module, Role(is_backward=True))

    def _compile(self, module: GraphModule, role: Role) -> Any:
        cut = cutting.cut(module.graph, self._place)
        if cut.lacking and self._options["strict"]:
            error = hal.UnsupportedError(
                f"hal cannot run {', '.join(sorted(cut.lacking))} with these arguments, and the "
                "option 'strict' forbids running it in torch. Drop the option, or the operator."
            )
            return private.boxed(_raising(error))
        for name in sorted(cut.lacking - self._warned):
            warnings.warn(
                f"hal cannot run {name} with these arguments, so it runs in torch.",
                hal.HalWarning,
                stacklevel=1,
            )
        self._warned |= cut.lacking
        return private.boxed(CompiledGraph(module.graph, cut, self._device, role))


def _device_for(named: Any, place: torch.device) -> hal.Device:
    if named is None:
        is_chosen = place.type == "cpu" and os.environ.get("HAL_DEVICE", "").strip()
        return hal.device() if is_chosen else _hal_device(place)
    device = hal.device(str(named) if isinstance(named, torch.device) else named)
    if place.type != "cpu" and not is_native(place, device):
        raise hal.ArgumentError(
            f"torch.compile: the option 'device' is {named!r}, but the model is on {place}. Only "
            "a model on the CPU can run elsewhere. Move it there, or drop the option."
        )
    return device


def _take_views_where_used(joint: GraphModule) -> None:
    """Have the backward pass take its own views, so that whole tensors are what is saved.

    Those are the ones that a device keeps.
    """
    graph = joint.graph

    def own(source: Node, user: Node) -> Node:
        if source.target not in TABLE or not TABLE[source.target].is_view:
            return source
        with graph.inserting_before(user):
            view = graph.node_copy(source)
        view.meta["partitioner_tag"] = user.meta.get("partitioner_tag")
        view.update_arg(0, own(source.all_input_nodes[0], view))
        return view

    for node in list(graph.nodes):
        if node.op == "call_function" and node.meta.get("partitioner_tag") == "is_backward":
            for source in node.all_input_nodes:
                if source.meta.get("partitioner_tag") != "is_backward":
                    node.replace_input_with(source, own(source, node))
    joint.recompile()

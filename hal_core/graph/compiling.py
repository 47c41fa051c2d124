"""From a function and the layouts of its arguments to a program."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from hal_core.contract import ArgumentError, UnsupportedError
from hal_core.contract._collector import uncollected
from hal_core.graph import arguments, passes
from hal_core.graph.constants import Constants
from hal_core.graph.graph import Graph
from hal_core.graph.labels import LABEL
from hal_core.graph.lowering import lower
from hal_core.graph.program import Program
from hal_core.graph.tracing import Tracer
from hal_core.planning.options import SETTING, Setting, current_options
from hal_core.runtime.streams.recording import CAPTURE
from hal_core.runtime.streams.tracing import TRACE
from hal_core.runtime.tensors.layout import layout_of
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View

_HOLE: Any = Tensor.__new__(Tensor)


def _program(graph: Graph, externals: Any, results: Any, written: Any) -> Program:
    device = externals[0].device
    return Program(device, lower(graph, device, externals), results, written)


@uncollected
def compile_call(
    function: Callable[..., Any],
    call: Any,
    views: Sequence[View],
    constants: Constants,
    finish: Callable[..., Program | None] = _program,
) -> tuple[Program | None, Any]:
    """Return the program of `function(*call[0], **call[1])`, and the nest of its results.

    A function without tensors has no program. If the device has no entry for what the passes have
    made, fewer of them are tried.
    """
    *bolder, plainest = passes.LEVELS
    attempt = functools.partial(_compile, function, call, views, constants, finish)
    for level in bolder:
        try:
            return contextvars.copy_context().run(attempt, level)
        except UnsupportedError:
            continue
    return contextvars.copy_context().run(attempt, plainest)


def _compile(
    function: Callable[..., Any],
    call: Any,
    views: Sequence[View],
    constants: Constants,
    finish: Callable[..., Program | None],
    level: Sequence[passes.Pass],
) -> tuple[Program | None, Any]:
    graph = Graph(constants)
    tracer = Tracer(graph)
    CAPTURE.set(None)  # Constants are made now, and not each time that the caller's graph runs.
    LABEL.set(None)
    SETTING.set(Setting(current_options()))  # No plan has it in its key, so every call is traced.
    TRACE.set(tracer)
    args, keywords = arguments.replaced(call, map(tracer.argument, views), is_argument=True)
    returned = function(*args, **keywords)
    results, written = tracer.finish([view_of(x) for x in arguments.tensors_in(returned)])
    TRACE.set(None)
    nest = arguments.replaced(returned, itertools.repeat(_HOLE))
    externals = [*(layout_of(*view.layout.signature) for view in views), *results]
    devices = dict.fromkeys(layout.device for layout in externals)
    if len(devices) > 1:
        raise ArgumentError(
            f"jit: the arguments and results are on {' and '.join(map(str, devices))}, but must "
            "be on one device. Move them with `tensor.to(device)`, outside the function."
        )
    if not devices:
        return None, nest
    try:
        graph.tidy()
        if not any(node.options and node.options.entry for node in graph.nodes):
            for rewrite in level:
                if rewrite(graph):
                    graph.tidy()
        return finish(graph, externals, results, written), nest
    finally:
        for node in graph.nodes:
            node.users, node.others = [], ()  # Cycles would keep constants until a collection.

"""Prints the entry of a call of each kind. With `tune`, it fills the store first.

The frozen plugin is the backend, so that the store's keys do not depend on the machine.
"""

import sys
import time
from types import SimpleNamespace

import numpy as np
from hal_frozen import plugin as frozen

import hal_core as hal
from hal_core.contract import Entry, PluginInfo, hookimpl, reference
from hal_core.discovery.registry import Registry, replace_registry


def entries(problem):
    def build(seconds):
        def run(stream, buffers, workspace):
            time.sleep(seconds)
            *inputs, output = (
                s
                and np.ndarray(
                    s.shape, s.dtype, b.handle, b.offset, [n * s.dtype.itemsize for n in s.strides]
                )
                for s, b in zip(problem.operands, buffers, strict=True)
            )
            output[...] = reference.solve(problem, inputs)

        return run

    return [
        Entry(name="guess", rank=9, build=lambda: build(0.02)),
        Entry(name="winner", rank=8, build=lambda: build(0)),
    ]


class Rival:
    hal_plugin = staticmethod(hookimpl(lambda: PluginInfo(name="rival", contract_version=1)))
    hal_conv_entries = hal_pool_entries = hal_matmul_entries = staticmethod(hookimpl(entries))
    hal_softmax_entries = hal_elementwise_entries = hal_conv_entries


points = [
    SimpleNamespace(name=name, value=name, dist=None, load=lambda target=target: target)
    for name, target in [("frozen", frozen), ("rival", Rival())]
]
replace_registry(Registry(points))
new = hal.device("frozen").zeros
x, w, y, bias = new((2, 4, 6, 6)), new((8, 4, 3, 3)), new((2, 8, 4, 4)), new(8)
last, half = x.transpose(0, 2, 3, 1), new((3, 1, 5), "float16")
CALLS = [
    (hal.conv, (x, w, bias), {"padding": "same", "stride": 2, "activation": "relu"}),
    (hal.conv, (last, new((4, 1, 2, 2))), {"layout": "NHWC", "groups": 2, "flip": True}),
    (hal.Conv(w, bias), (x, y), {}),
    (hal.conv_backward_data, (y, w, x.shape), {}),
    (hal.conv_backward_weights, (x, y, w.shape), {}),
    (hal.max_pool, (x, 3), {"stride": 2, "ceil_mode": True}),
    (hal.avg_pool, (last, 2), {"padding": 1, "count_padding": True, "layout": "NHWC"}),
    (hal.matmul, (x, new((6, 8)), bias), {"activation": "gelu"}),
    (hal.matmul, (x, x.transpose(0, 1, 3, 2)), {}),
    (hal.matmul, (bias, bias), {}),
    (hal.log_softmax, (last, 1), {}),
    (hal.softmax_backward, (half, half), {}),
    (hal.add, (half, new((4, 1), "float16")), {}),
    (hal.multiply, (x[:, 1:], new(6)), {}),
    (hal.activate, (last, "silu"), {}),
    (hal.copy, (last, "bfloat16"), {"order": "C"}),
]
for number, (operation, args, keywords) in enumerate(CALLS):
    with hal.options(tune=sys.argv[1:] == ["tune"], deterministic=bool(number % 2)):
        print(hal.plan(operation, *args, **keywords).entry)

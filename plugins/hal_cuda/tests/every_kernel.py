"""A program that runs each of our own kernels on awkward shapes, and prints their names.

Operands are allocations of their exact size, so that compute-sanitizer sees any overrun. With an
argument such as `7.5`, the kernels are built for that generation, and the driver translates them.
"""

import sys

import numpy as np
from cupy.cuda import runtime

import hal_core as hal
from hal_core.contract import reference
from hal_cuda import compiler
from hal_cuda.context import CudaContext
from hal_cuda.entries import kernel

random = np.random.default_rng(0)
seen = set()


def imitate(capability):
    open_context, output = CudaContext.__init__, compiler._output

    def open_older(self, info):
        open_context(self, info)
        self.capability, self.has_clusters, self.has_early_launch = capability, False, False

    CudaContext.__init__ = open_older
    kernel.compiler_options = lambda _: ["-arch=compute_{}{}".format(*capability), "-std=c++17"]
    compiler._output = lambda program, kind: output(program, "PTX" if kind == "CUBIN" else kind)


def exact(shape, dtype):
    host = random.standard_normal(shape).astype(dtype)
    tensor = device.wrap(runtime.malloc(host.nbytes), shape, dtype)
    tensor.copy_from(host)
    return tensor


def check(expected, operation, *args, out=None, **options):
    options["out"] = exact(expected.shape, args[0].dtype) if out is None else out
    spoiled = 99 if options["out"].dtype.kind == "i" else np.nan
    for candidate in hal.plan(operation, *args, **options).candidates:
        if candidate.name.startswith(("cuda:cudnn", "cuda:cublas", "core:")):
            continue
        options["out"].copy_from(np.full(expected.shape, spoiled, options["out"].dtype))
        with hal.options(entry=candidate.name):
            result = operation(*args, **options).numpy()
        error = reference.relative_error(result, expected)
        assert error <= reference.TOLERANCE.get(result.dtype.name, 0), (candidate.name, args, error)
        seen.add(candidate.name.removeprefix("cuda:"))


def convolutions(shape, filters, taps, dtype, stride=1, groups=1, backward=False):
    x, w = exact(shape, dtype), exact((filters, taps, taps, shape[-1] // groups), dtype)
    bias, pad = exact((filters,), np.float32), taps // 2
    plain = {"stride": (stride,) * 2, "padding": ((pad, pad),) * 2, "dilation": (1, 1)}
    plain["groups"] = groups
    geometry = {**plain, "layout": "channels_last"}
    y = exact(hal.conv_output_shape(shape, w.shape, **geometry), dtype)
    xs, ws, ys = (np.moveaxis(tensor.numpy(), -1, 1) for tensor in (x, w, y))
    expected = reference.conv(xs, ws, bias.numpy(), residual=ys, activation="silu", **plain)
    epilogue = {"residual": y, "activation": "silu"}
    check(np.moveaxis(expected, 1, -1), hal.conv, x, w, bias, **epilogue, **geometry)
    if backward:
        expected = np.moveaxis(reference.conv_backward_data(ys, ws, xs.shape, **plain), 1, -1)
        check(expected, hal.conv_backward_data, y, w, x.shape, **geometry)
        expected = np.moveaxis(reference.conv_backward_weights(xs, ys, ws.shape, **plain), 1, -1)
        check(expected, hal.conv_backward_weights, x, y, w.shape, **geometry)


def softmaxes(shape, dtype):
    x, dy = exact(shape, dtype), exact(shape, dtype)
    check(reference.softmax(x.numpy(), 1), hal.softmax, x, axis=1)
    check(reference.softmax_backward(x.numpy(), dy.numpy(), 1), hal.softmax_backward, x, dy, axis=1)


def others(dtype):
    x = exact((3, 9, 11, 40), dtype)
    first = np.moveaxis(x.numpy(), -1, 1)
    for window, sizes in ((3, (5, 6)), (7, (3, 4))):
        geometry = {"window": (window,) * 2, "stride": (2, 2), "padding": ((1, 1),) * 2}
        expected = reference.pool(first, "max", sizes, dilation=(1, 1), **geometry)
        check(np.moveaxis(expected, 1, -1), hal.max_pool, x, layout="channels_last", **geometry)
    planes, w = exact((2, 5, 9, 11), dtype), exact((5, 1, 3, 3), dtype)
    geometry = {"stride": (2, 1), "padding": ((0, 1), (1, 1)), "dilation": (1, 2), "groups": 5}
    check(reference.conv(planes.numpy(), w.numpy(), **geometry), hal.conv, planes, w, **geometry)
    check(first, hal.copy, x.transpose(0, 3, 1, 2))
    check(x.numpy().repeat(2, 1).repeat(2, 2), hal.resize, x, scale=2, layout="channels_last")
    row, matrix = exact((40,), dtype), exact((40, 7), dtype)
    check(x.numpy().astype(float) + row.numpy().astype(float), hal.add, x, row)
    check(reference.matmul(x.numpy(), matrix.numpy()), hal.matmul, x, matrix)


def primitives(dtype):
    x, tall = exact((3, 20011), dtype), exact((9001, 13), dtype)
    for tensor, axis in ((x, 1), (tall, 0), (tall, 1)):
        host = tensor.numpy().astype(float)
        check(host * host, hal.square, tensor)
        check(host.sum(axis), hal.sum, tensor, axis=axis)
        check(host.cumsum(axis), hal.cumulative_sum, tensor, axis=axis)
    host, updates = tall.numpy(), exact((70, 13), dtype)
    indices = random.integers(-9001, 9001, (70, 13))
    check(
        np.take_along_axis(host, indices, 0),
        hal.take_along_axis,
        tall,
        device.tensor(indices),
        axis=0,
    )
    np.maximum.at(host, (indices, np.arange(13)), updates.numpy())
    check(host, hal.scatter, tall, device.tensor(indices), updates, reduce="max")


def layers(dtype):
    for length in (104, 2056, 32760):
        x = exact((3, length), dtype)
        host = x.numpy().astype(float)
        check((host - host.mean(1)[:, None]) / host.std(1)[:, None], hal.layer_norm, x, eps=0)
    q, k, v = (exact((1, 2, length, 72), dtype) for length in (131, 150, 150))
    queries, keys, values = (tensor.numpy().astype(float) for tensor in (q, k, v))
    weights = np.exp(queries @ keys.swapaxes(2, 3) / 8) * np.tri(131, 150)
    expected = weights @ values / weights.sum(3, keepdims=True)
    check(expected, hal.attention, q, k, v, scale=1 / 8, causal=True)


def integers(shape, filters, taps, groups=1, w_zero=0):
    x, w = exact(shape, np.int8), exact((filters, taps, taps, shape[-1] // groups), np.int8)
    plain = {"stride": (1, 1), "padding": ((taps // 2,) * 2,) * 2, "dilation": (1, 1)}
    xs, ws = (np.moveaxis(tensor.numpy().astype(int), -1, 1) for tensor in (x, w))
    sums = np.moveaxis(reference.conv(xs - 1, ws - w_zero, groups=groups, **plain), 1, -1)
    scales = {"x_scale": 0.5, "w_scale": 0.25, "y_scale": 1.0}
    plain["quantization"] = hal.Quantization(x_zero=1, w_zero=w_zero, **scales)
    expected = np.clip(np.round(sums / 8), -128, 127)
    check(expected, hal.conv, x, w, groups=groups, layout="channels_last", **plain)


if len(sys.argv) > 1:
    imitate(tuple(map(int, sys.argv[1].split("."))))
device = hal.device("cuda")
convolutions((1, 7, 9, 136), 72, 3, np.float16, backward=True)
convolutions((3, 47, 45, 24), 184, 1, hal.bfloat16)
convolutions((1, 67, 65, 72), 160, 1, np.float16)
convolutions((1, 17, 19, 58), 51, 3, np.float16)
convolutions((1, 7, 9, 44), 72, 3, np.float32)
convolutions((3, 47, 45, 20), 104, 1, np.float32)
convolutions((2, 21, 37, 3), 40, 5, np.float16, stride=2)
convolutions((2, 9, 11, 24), 24, 3, hal.bfloat16, groups=24)
convolutions((2, 9, 11, 12), 24, 3, np.float16, stride=2, groups=12)
convolutions((3, 1, 1, 70), 13, 1, np.float16)
integers((1, 7, 9, 112), 40, 3)
integers((1, 7, 9, 48), 24, 1, w_zero=-1)
integers((2, 11, 19, 3), 40, 3)
integers((2, 9, 11, 12), 12, 3, groups=12)
softmaxes((5, 1001), np.float32)
softmaxes((2, 40008), np.float16)
softmaxes((3, 150, 22), hal.bfloat16)
others(np.float16)
primitives(np.float16)
layers(np.float16)
print(*sorted(seen))

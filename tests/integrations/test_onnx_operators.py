"""Forms of operators that ONNX's node tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest

from hal_core.integrations import onnx as backend


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


@pytest.fixture
def check(peer, device):
    """`check("Abs", x)` compares one node, whose inputs after the first are weights."""

    def check(kind, x, *weights, outputs=1, opset=21, tolerance=1e-5, **attributes):
        helper, names = onnx.helper, [f"w{n}" * (w is not None) for n, w in enumerate(weights)]
        results = [f"y{n}" for n in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(kind, ["x", *names], results, **attributes)],
            kind,
            [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), None)],
            [onnx.ValueInfoProto(name=name) for name in results],
            [
                onnx.numpy_helper.from_array(np.asarray(w), n)
                for n, w in zip(names, weights, strict=True)
                if n
            ],
        )
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10
        )
        for got, wanted in zip(backend.run_model(model, x, device), peer(model)(x), strict=True):
            np.testing.assert_allclose(
                got, wanted, tolerance, tolerance, err_msg=str(attributes), strict=True
            )

    return check


@pytest.mark.parametrize(
    "mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "linear", "cubic"]
)
def test_resize(check, mode):
    kinds = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    options = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    targets = [(np.float32([1, 1, *scales]), None) for scales in [(2, 3), (1.7, 0.6)]]
    targets += [(None, [1, 2, *sizes]) for sizes in [(3, 14), (13, 5)]]
    for kind, target in itertools.product(kinds, targets):
        x = normal(1, 2, 6, 10)
        check("Resize", x, None, *target, coordinate_transformation_mode=kind, **options)


def test_older_resizes(check):
    for mode in ("nearest", "linear"):
        check("Upsample", normal(1, 2, 3, 4), scales=[1, 1, 2, 1.5], mode=mode, opset=7)
        check("Resize", normal(1, 2, 6, 5), np.float32([1, 1, 0.6, 1.5]), mode=mode, opset=10)


@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"clip": 0.5}),
        ("LSTM", 4, {"clip": 0.5}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_both_ways_over_several_lengths(check, kind, gates, options):
    weights = [normal(2, gates * 4, 5), normal(2, gates * 4, 4), normal(2, gates * 8)]
    states = [normal(2, 3, 4), normal(2, 3, 4) / 2, normal(2, 12)][: 3 if kind == "LSTM" else 1]
    options |= {"direction": "bidirectional", "hidden_size": 4, "outputs": 2 + (kind == "LSTM")}
    check(kind, normal(4, 3, 5), *weights, np.int32([4, 1, 3]), *states, **options, tolerance=1e-4)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("...ij,...jk", [(3, 1, 2, 4), (1, 5, 4, 3)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum(check, equation, shapes):
    check("Einsum", *(normal(*shape) for shape in shapes), equation=equation)


def test_windows(check):
    x = normal(2, 3, 7, 8)
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    check("MaxPool", x, **window, outputs=2)
    check("MaxPool", x, **window, outputs=2, storage_order=1)
    check("LpPool", x, **window, p=3)
    check("LRN", x, size=3, alpha=0.5)
    check("Pad", x, [2, -1, -3, 2], None, [2, -1], mode="reflect")


def test_detection(check):
    corners = normal(2, 40, 2)
    boxes = np.concatenate([corners, corners + 2 + normal(2, 40, 1) / 4], 2)
    check("NonMaxSuppression", boxes, normal(2, 3, 40), [9], np.float32([0.4]), np.float32([0.1]))
    check("TopK", np.int64([[3, -(2**63), 3, 9, 3]]), [4], outputs=2)
    check("RoiAlign", normal(2, 3, 7, 8), boxes[0] * 2, np.arange(40) % 2, output_height=2)


def test_integers(check):
    a, b = (np.int32(normal(*shape) * 9) for shape in [(2, 3, 4), (4, 5)])
    check("MatMul", a, b)
    check("ReduceMean", a, [1, 2])
    check("Mod", a, np.int32([3, -3, 4, -4]), fmod=1)


def test_8_bit_products_with_a_scale_for_each_channel(check):
    x, w = np.uint8(normal(1, 4, 5, 5) * 20 + 100), np.uint8(normal(6, 2, 3, 3) * 20 + 128)
    data, result = (np.float32(0.1), np.uint8(100)), (np.float32(0.7), np.uint8(120))
    scales, zeros = np.linspace(0.01, 0.03, 6, dtype="float32"), np.full(6, 128, "uint8")
    bias, geometry = np.arange(6, dtype="int32") * 99, {"group": 2, "pads": [1, 0, 1, 2]}
    check("QLinearConv", x, *data, w, scales, zeros, *result, bias, **geometry)
    check("ConvInteger", x, w, data[1], zeros[0], **geometry)
    rows, columns = x.reshape(2, 5, 10)[..., :9], w.reshape(2, 9, 6)[0]
    check("QLinearMatMul", rows, *data, columns, scales, zeros, *result)
    check("MatMulInteger", rows, columns, data[1], np.arange(6, dtype="uint8"))
    check("DequantizeLinear", w, scales * (np.arange(6) != 2), zeros, axis=0)
    check("DynamicQuantizeLinear", np.zeros(3, "float32"), outputs=3)

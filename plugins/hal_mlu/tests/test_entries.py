"""CNNL's entries under other names and numbers. A wrong guess must never give a wrong number."""

import math
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

pytestmark = pytest.mark.standin
GEOMETRY = {"stride": (2, 1), "padding": ((0, 1), (2, 1)), "dilation": (1, 1)}
ACTIVATIONS = ["relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"]
CONVOLUTIONS = ["conv", "depthwise", "backward_data", "backward_weights"]
SOFTMAXES = ["softmax", "softmax_inner", "log_softmax", "softmax_backward"]


def operations():
    """Return, by name, a call on the device and its right result."""
    device, random = hal.device("mlu"), np.random.default_rng(0)
    shapes = (2, 4, 7, 6), (8, 4, 3, 2), (8, 1, 3, 2), (2, 8, 3, 8), (6, 5)
    x, w, thin, dy, b = (3 * random.standard_normal(shape).astype(np.float32) for shape in shapes)
    on = device.tensor
    return {
        "conv": (lambda: hal.conv(on(x), on(w), **GEOMETRY), reference.conv(x, w, **GEOMETRY)),
        "depthwise": (
            lambda: hal.conv(on(x), on(thin), groups=4, **GEOMETRY),
            reference.conv(x, thin, groups=4, **GEOMETRY),
        ),
        "backward_data": (
            lambda: hal.conv_backward_data(on(dy), on(w), x.shape, **GEOMETRY),
            reference.conv_backward_data(dy, w, x.shape, **GEOMETRY),
        ),
        "backward_weights": (
            lambda: hal.conv_backward_weights(on(x), on(dy), w.shape, **GEOMETRY),
            reference.conv_backward_weights(x, dy, w.shape, **GEOMETRY),
        ),
        "softmax": (lambda: hal.softmax(on(x)), reference.softmax(x)),
        "softmax_inner": (lambda: hal.softmax(on(x), 1), reference.softmax(x, 1)),
        "log_softmax": (lambda: hal.log_softmax(on(x)), reference.softmax(x, log=True)),
        "softmax_backward": (
            lambda: hal.softmax_backward(on(x), on(x + 1), 1),
            reference.softmax_backward(x, x + 1, 1),
        ),
        "max_pool": (
            lambda: hal.max_pool(on(x), 2),
            x[:, :, :6].reshape(2, 4, 3, 2, 3, 2).max((3, 5)),
        ),
        "matmul": (lambda: hal.matmul(on(x[0]), on(b)), x[0] @ b),
        "add": (lambda: hal.add(on(x), on(x[0, 0])), x + x[0, 0]),
        "multiply": (lambda: hal.multiply(on(x), 3), 3 * x),
        "gather": (lambda: hal.copy(on(x)[:, ::-1, :, ::2]), x[:, ::-1, :, ::2]),
        "cast": (lambda: hal.copy(on(x), "int32"), x.astype(np.int32)),
        **{
            name: (lambda name=name: hal.activate(on(x), name), reference.activate(x, name))
            for name in [*ACTIVATIONS, "hardswish"]
        },
    }


def refusals():
    """Run everything. What is not refused must be right."""
    warnings.simplefilter("ignore", hal.HalWarning)
    found = {}
    for name, (call, expected) in operations().items():
        try:
            result = call().numpy()
        except hal.UnsupportedError as error:
            found[name] = str(error)
        else:
            assert reference.relative_error(result, expected) < 1e-5, name
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {"build": "old", "CARDS": "370"},
        {"build": "shuffled", "CARDS": "370-S4"},
        {"build": "new", "CARDS": "590"},
    ],
)
def test_everything_is_right_with_the_header_whatever_its_numbers(settings):
    assert refusals() == {}


@pytest.mark.standin(CARDS="290")
def test_the_mlu200_series_does_all_but_the_products():
    assert refusals().keys() == {*CONVOLUTIONS, "matmul"}


@pytest.mark.standin("old-without-include")
def test_right_guesses_need_no_header_and_what_has_no_guess_asks_for_it():
    refused = refusals()
    assert refused.keys() == {"cast", "hardswish"}
    assert all("cnnl.h" in message for message in refused.values())


@pytest.mark.standin("shuffled-without-include")
def test_wrong_guesses_are_refused():
    refused = refusals()
    guessed = {*SOFTMAXES, *ACTIVATIONS, "multiply"}
    assert refused.keys() == guessed | {*CONVOLUTIONS, "cast", "hardswish"}
    for name in guessed:
        assert "known-answer check" in refused[name] and "cnnl.h" in refused[name], name
    for name in CONVOLUTIONS:
        assert "cnnlGetConvolution" in refused[name] and "cnnl.h" in refused[name], name


@pytest.mark.standin("shuffled-without-include")
def test_a_header_of_another_release_is_no_licence():
    with tempfile.TemporaryDirectory() as home:
        enums = Path(__file__).parent / "standin" / "enums"
        shutil.copytree(Path(os.environ["NEUWARE_HOME"], "lib64"), Path(home, "lib"))
        shutil.copytree(enums, Path(home, "include"))
        shutil.copy(enums / "guessed.h", Path(home, "include", "cnnl.h"))
        os.environ["NEUWARE_HOME"] = home
        assert f"{home}/include/cnnl.h belongs to that release" in refusals()["relu"]


@pytest.mark.standin("shuffled-without-include")
def test_the_owners_one_command_fails_on_a_wrong_guess():
    from hal_core.testing.conformance import run_conformance

    (result,) = run_conformance("mlu", only=["elementwise.multiply.float32"]).results
    assert result.status == "failed" and "known-answer check" in result.detail


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"QUIRKS": "pads_swapped"}, CONVOLUTIONS),
        ({"QUIRKS": "always_tf32", "CARDS": "590"}, [*CONVOLUTIONS, "matmul"]),
        ({"QUIRKS": "tanh_gelu"}, ["gelu"]),
        ({"QUIRKS": "rough_activations"}, [*ACTIVATIONS, "hardswish"]),
        ({"QUIRKS": "drops_nan"}, [*ACTIVATIONS, "hardswish"]),
        ({"QUIRKS": "rounding_casts"}, ["cast"]),
        ({"QUIRKS": "ignores_inner_stride"}, ["gather"]),
    ],
)
def test_a_library_that_behaves_otherwise_than_assumed_is_refused(settings, expected):
    refused = refusals()
    assert refused.keys() == set(expected)
    assert all("known-answer check" in message for message in refused.values())


@pytest.mark.standin("old-without-libcnnl.so")
def test_without_cnnl_devices_and_queues_work_and_operations_say_why_not():
    device, values = hal.device("mlu"), np.arange(12, dtype=np.float32).reshape(3, 4)
    with device.stream(priority="max"):
        x = device.tensor(values)
        assert np.array_equal(x[::-1, ::2].numpy(), values[::-1, ::2])
        device.kernel(b"standin-fatbin 372", "add_scaled")(x, x, 1.0, 12, 12, items=1)
        with pytest.raises(hal.UnsupportedError, match=r"libcnnl\.so was not found"):
            hal.softmax(x)
        with hal.options(host_fallback=True), pytest.warns(hal.HalWarning, match="host"):
            assert np.array_equal(hal.add(x, 1).numpy(), 2 * values + 1)


@pytest.mark.standin(CARDS="590")
def test_tf32_is_off_unless_allowed():
    device, fine = hal.device("mlu"), 1 + 2**-12
    x = device.tensor(np.full((1, 4, 4, 64), fine, np.float32))
    identity = device.tensor(np.eye(64, dtype=np.float32))
    for allowed, expected in ((False, fine), (True, 1)):
        with hal.options(allow_tf32=allowed):
            convolved = hal.conv(x, identity.reshape(64, 1, 1, 64), layout="channels_last")
            assert (convolved.numpy() == expected).all()
            assert (hal.matmul(x.reshape(16, 64), identity).numpy() == expected).all()


@pytest.mark.standin(CARDS="590")
def test_bfloat16_is_native_on_an_mlu590():
    x = hal.device("mlu").tensor(np.zeros((2, 4)), hal.bfloat16)
    assert hal.plan(hal.softmax, x).entry == "mlu:cnnl"
    assert (hal.softmax(x).numpy().astype(float) == 0.25).all()


def test_a_number_leaves_infinities_alone_and_either_input_may_be_the_output():
    device = hal.device("mlu")
    x, row = device.tensor(np.float16([[math.inf, -1], [0, 2]])), device.tensor(np.float16([1, 3]))
    assert hal.multiply(x, -2).numpy().tolist() == [[-math.inf, 2], [0, -4]]
    assert hal.add(x, 2).numpy().tolist() == [[math.inf, 1], [2, 4]]
    assert hal.add(row, x, out=x).numpy().tolist() == [[math.inf, 2], [1, 5]]


def test_a_number_too_large_for_cnnl_is_refused_and_not_cut_short():
    device = hal.device("mlu")
    x, w = device.zeros((1, 3, 3, 2), "float32"), device.zeros((2, 1, 1, 2), "float32")
    with pytest.raises((hal.UnsupportedError, hal.ArgumentError), match=str(2**32 + 1)):
        hal.conv(x, w, stride=2**32 + 1, layout="channels_last")

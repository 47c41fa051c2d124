"""Maps, reductions, gathers and norms: what is right, what is declined, and what is refused."""

import math
import re
import warnings

import numpy as np
import pytest

import hal_core as hal

pytestmark = pytest.mark.standin
RELEASES = [{"build": "old", "CARDS": "370"}, {"build": "new", "CARDS": "590"}]
TESTS = "equal not_equal less less_equal greater greater_equal logical_and logical_xor"
BINARY = f"add subtract multiply maximum minimum {TESTS}"


def spread(random, dtype, *shape):
    """Return values of every magnitude that the type has, some of them equal."""
    if dtype == "float32":
        values = random.standard_normal(shape) * 10.0 ** random.integers(-2, 3, shape)
        values.flat[:7] = 0, -0.0, 1, 2.5, math.inf, -math.inf, math.nan
    else:
        bits = 8 * np.dtype(dtype).itemsize
        values = random.integers(-(2**63), 2**63, shape) >> random.integers(64 - bits, 64, shape)
        values.flat[:4] = 0, -1, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return values.astype(dtype)


@pytest.mark.parametrize(
    ("settings", "dtype", "unary", "binary"),
    [
        (RELEASES[0], "int64", "abs negative sign bitwise_invert", BINARY),
        (RELEASES[0], "int8", "abs negative", "multiply less"),
        (RELEASES[1], "int32", "abs negative square", BINARY),
        (RELEASES[0], "float32", "exp log sqrt", "divide pow"),
        (
            RELEASES[1],
            "float32",
            "exp log log2 log10 sqrt floor ceil trunc round isinf signbit",
            f"divide pow copysign {BINARY}",
        ),
    ],
)
def test_functions_are_numpys_on_broadcast_and_reversed_operands(settings, dtype, unary, binary):
    device, random = hal.device("mlu"), np.random.default_rng(0)
    a, b = spread(random, dtype, 40, 1), spread(random, dtype, 60)
    x, y = device.tensor(a), device.tensor(b)[::-1]
    calls = [(name, [y], [b[::-1]]) for name in unary.split()]
    calls += [(name, [x, y], [a, b[::-1]]) for name in binary.split()]
    calls += [("where", [x < y, x, y], [a < b[::-1], a, b[::-1]])]
    for name, tensors, arrays in calls:
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*arrays)
        found = getattr(hal, name)(*tensors).numpy()
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, 3e-6, 1e-37, err_msg=name)
        else:
            np.testing.assert_array_equal(found, expected, name, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_wild_index_is_an_error_and_the_card_lives(dtype):
    device, table = hal.device("mlu"), np.arange(12, dtype=np.float32).reshape(4, 3)
    limits = np.iinfo(dtype)
    for wild in (4, -5, limits.min, limits.max // 2 + 2):
        with pytest.raises(hal.HalError, match="take"):
            hal.take(
                device.tensor(table), device.tensor(np.array([1, wild], dtype)), axis=0
            ).numpy()
    rows = hal.take(device.tensor(table), device.tensor(np.array([3, -4], dtype)), axis=0)
    assert np.array_equal(rows.numpy(), table[[3, 0]])


def test_a_large_table_is_not_copied_and_temporaries_share_their_memory():
    device = hal.device("mlu")
    table, ids = device.empty((30000, 384), "float32"), device.zeros((2, 128), "int64")
    assert hal.plan(hal.take, table, ids, axis=0).workspace_bytes < 3 * 256 * 384 * 4
    assert hal.plan(hal.exp, table).workspace_bytes < 2.1 * table.nbytes


def test_what_cnnl_is_not_known_to_have_is_declined_with_the_reason():
    device = hal.device("mlu")
    x, i = device.ones(4, "float32"), device.ones(4, "int32")
    for reason, call in {
        "sin of float32": lambda: hal.sin(x),
        "bitwise_and of int32": lambda: i & i,
        "less of uint32": lambda: device.ones(4, "uint32") < device.ones(4, "uint32"),
        "prod of int64": lambda: hal.prod(i),
        "CNNL's scatter": lambda: hal.scatter(x, i, x),
    }.items():
        with pytest.raises(hal.UnsupportedError, match=reason):
            call()


def outcomes():
    """Return the warnings or the error of each call that has any. A result must be right."""
    device, random = hal.device("mlu"), np.random.default_rng(1)
    x, i = random.uniform(1, 3, (2, 4, 6)).astype("float32"), np.int32([2**31 - 1, -5])
    far, on = np.float32(30000 + 2 * np.arange(48)).reshape(x.shape), device.tensor

    def normed(x, centred=True):
        x = x.astype(float) - (x.mean(-1, float, keepdims=True) if centred else 0)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    calls = {
        "sqrt": (lambda: hal.sqrt(on(x)), np.sqrt(x)),
        "less": (lambda: on(x) < 2, x < 2),
        "sum": (lambda: hal.sum(on(x), axis=1), x.sum(1)),
        "square": (lambda: hal.square(on(i)), i * i),
        "layer_norm": (lambda: hal.layer_norm(on(far)), normed(far)),
        "rms_norm": (lambda: hal.rms_norm(on(x), eps=1e-5), normed(x, False)),
        "group_norm": (lambda: hal.group_norm(on(far), 4), normed(far)),
    }
    found = {}
    for name, (call, expected) in calls.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                np.testing.assert_allclose(call().numpy(), expected, 1e-5, err_msg=name)
            except hal.UnsupportedError as error:
                found[name] = f"error: {error}"
        if caught and name not in found:
            found[name] = f"warning: {caught[0].message}"
    return found


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (RELEASES[1], {}),
        ({"QUIRKS": "rough_functions"}, {"sqrt": "error: .*known-answer"}),
        ({"QUIRKS": "saturates"}, {"square": "error: .*known-answer"}),
        (
            {"QUIRKS": "one_pass_variance"},
            dict.fromkeys(["layer_norm", "group_norm"], "warning: .*known-answer"),
        ),
        (
            {"build": "new-without-include"},
            dict.fromkeys(["less", "sum", "square"], "error: .*cnnl.h"),
        ),
        (
            {"build": "shuffled-without-include"},
            {"less": "error: .*cnnl.h", "sum": "error: .*known-answer", "square": "error: .*known"},
        ),
    ],
)
def test_a_library_that_is_not_as_assumed_never_gives_a_wrong_number(settings, expected):
    found = outcomes()
    assert found.keys() == expected.keys()
    for name, pattern in expected.items():
        assert re.match(pattern, found[name], re.DOTALL), found[name]

"""Tensors as arrays: operators, subscripts and conversions."""

import copy
import operator
import pickle

import numpy as np
import pytest

import hal_core as hal

VALUES = np.arange(24, dtype="int32").reshape(2, 3, 4) + 1


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_an_operator_is_numpys_plain_reflected_and_in_place(sim, name):
    plain, small = getattr(operator, f"__{name}__"), VALUES[0, 0]
    x, y = sim.tensor(VALUES), sim.tensor(small)
    for ours, theirs in (
        ((x, y), (VALUES, small)),
        ((y, 2), (small, 2)),
        ((np.int8(3), y), (3, small)),
    ):
        np.testing.assert_array_equal(plain(*ours).numpy(), plain(*theirs), strict=True)
    for mixed in (plain(x, small), plain(VALUES, y)):
        assert type(mixed) is np.ndarray and (mixed == plain(VALUES, small)).all()
    if in_place := getattr(operator, f"__i{name}__", None):
        assert in_place(x, y) is x and (x.numpy() == plain(VALUES, small)).all()


def test_the_other_operators(sim):
    a = VALUES[0, :, :3].astype("float64")
    x = sim.tensor(a)
    assert ((1 / abs(-x) @ +x.mT).numpy() == 1 / a @ a.T).all()
    assert (~(x > 2)).numpy().tolist() == (a <= 2).tolist()
    x @= x
    assert (x.numpy() == a @ a).all()
    assert (x == None, x != "text", {x: 1}[x]) == (False, True, 1)  # noqa: E711
    with pytest.raises(TypeError):
        x + "text"


def test_work_in_place_keeps_the_type_and_allows_overlap(sim):
    x = sim.tensor([1, 2, 3], "int8")
    x += sim.tensor([1, 1, 1], "int64")
    x[1:] += x[:-1]
    assert (x.dtype, x.numpy().tolist()) == ("int8", [2, 5, 7])
    for other in (0.5, sim.ones(3)):
        with pytest.raises(hal.ArgumentError, match="float32"):
            x *= other


SUBSCRIPTS = [
    [1, 0, -1],
    np.s_[:, [[0], [2]]],
    np.s_[..., [3, 1], None],
    np.s_[[0, 1], [2, 1]],
    np.s_[[[0], [1]], :, [0, -2, 3]],
    np.s_[1, :, [0, 2]],
    np.s_[:, 1, [0, 2]],
    np.s_[None, :, [2, 0], [1, 3]],
    np.s_[::-1, [0, 1], 1:3],
    np.s_[:, []],
    np.s_[0, 1:, ::2],
    VALUES[..., 0] > 5,
]


@pytest.mark.parametrize("index", SUBSCRIPTS, ids=str)
def test_subscripts_read_and_write_as_in_numpy(dev, index):
    items = index if isinstance(index, tuple) else (index,)
    as_tensors = tuple(
        dev.tensor(item, "int32") if isinstance(item, list) else item for item in items
    )
    for ours in (index, as_tensors):
        x, expected = dev.tensor(VALUES), VALUES.copy()
        np.testing.assert_array_equal(x[ours].numpy(), expected[index], strict=True)
        x[ours], expected[index] = -x[ours], -expected[index]
        assert (x.numpy() == expected).all()
        x[ours] = expected[index] = 7
        assert (x.numpy() == expected).all()


def test_other_assignments(sim):
    x = sim.zeros((2, 3))
    x[0], x[1, :2] = [1, 2, 3], np.float64([[4, 5]])
    x[x > 3] = -1
    x[:, 1:] = x[:, :-1]
    assert x.numpy().tolist() == [[1, 1, 2], [-1, -1, -1]]
    for index, error in (
        ([2], IndexError),
        ([True], IndexError),
        ([0.5], hal.ArgumentError),
        (x > 0, hal.ArgumentError),
    ):
        with pytest.raises(error):
            x[index]
    with pytest.raises(hal.ArgumentError, match="read-only"):
        hal.broadcast_to(x, (2, 2, 3))[0] = 1


@pytest.mark.parametrize("wild", [3, -4, 2**40])
def test_an_index_out_of_range_fails_the_operation_and_no_other(dev, wild):
    x, indices, stream = dev.tensor([10, 20, 30]), dev.tensor([0, wild]), dev.stream()
    with stream:
        results = {"take": x[indices] + 1, "scatter": hal.scatter(x, indices, x)}
        pairs, good = x[None][indices * 0, indices], x[indices[:1]]
    for name, result in (*results.items(), ("take", pairs)):
        with pytest.raises(hal.HalError, match=f"an index of {name} is out of range"):
            result.numpy()
    assert good.numpy().tolist() == [10]
    with pytest.raises(hal.HalError, match="out of range"):
        x[indices], dev.default_stream.synchronize()
    dev.synchronize()


def test_each_replay_has_its_own_verdict_on_its_indices(dev):
    x, indices, stream = dev.tensor([10, 20, 30]), dev.tensor([0]), dev.stream()
    with stream.capture() as graph:
        y = x[indices]
    results = []
    for index in (1, 3, 2):
        indices.copy_from([index], stream=stream)
        graph.replay()
        results.append(hal.copy(y, stream=stream))
    with pytest.raises(hal.HalError, match="an index of take"):
        results[1].numpy()
    assert (results[0].item(), results[2].item()) == (20, 30)


def test_a_tensor_gives_python_its_values(sim):
    x = sim.tensor(VALUES)
    assert (int(x.max()), float(x.mean()), x[0, 0, :1].item(), bool(x.all())) == (24, 12.5, 1, True)
    assert x.argmin(axis=1, keepdims=True).shape == (2, 1, 4)
    assert x.astype("int32", copy=False) is x and x.astype(hal.bfloat16).dtype == hal.bfloat16
    assert str(x[0, 0]) == "Tensor([1, 2, 3, 4], dtype=int32, device=sim:0)"
    for convert in (float, int, bool, hal.Tensor.item):
        with pytest.raises(hal.ArgumentError):
            convert(x)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "max", "min", "argmax", "argmin", "any", "all"]
)
def test_numpys_reductions_of_a_tensor_give_arrays(sim, name):
    result = getattr(np, name)(sim.tensor(VALUES), axis=1)
    assert type(result) is np.ndarray and (result == getattr(np, name)(VALUES, axis=1)).all()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_tensor_is_pickled_with_its_device(dev, clone):
    x = dev.tensor(VALUES, hal.bfloat16)
    y = clone(x.T)
    x.copy_from(VALUES * 0)
    assert (y.device, y.dtype) == (dev, hal.bfloat16) and (y.numpy() == VALUES.T).all()


def test_a_device_makes_filled_tensors(dev):
    for result, expected in (
        (dev.ones((2, 1)), np.ones((2, 1), "float32")),
        (dev.full(2, 2**62 + 1), np.full(2, 2**62 + 1)),
        (dev.full((), True), np.array(True)),
        (dev.arange(5), np.arange(5)),
        (dev.arange(9, -1, -4, "uint8"), np.uint8([9, 5, 1])),
        (dev.arange(1, 2, 0.25), np.float32([1, 1.25, 1.5, 1.75])),
        (dev.arange(3, 1), np.arange(0)),
    ):
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)
    for bad in (
        lambda: dev.full(1, 300, "int8"),
        lambda: dev.arange(0, 1, 0),
        lambda: dev.full(1, "1"),
    ):
        with pytest.raises(hal.ArgumentError):
            bad()


def test_numpys_integers_index_as_pythons_do(sim):
    x = sim.tensor(VALUES)
    for one in (np.int8(1), np.array(1)):
        x[one].copy_from(VALUES[0])  # A view, so this writes to x.
        assert (x[one, :, [0, 2]].numpy() == VALUES[0, :, [0, 2]]).all()
        x.copy_from(VALUES)

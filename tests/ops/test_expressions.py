"""Scalar functions: their lowering, and the public functions against NumPy."""

import itertools
import math

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import lowering
from hal_core.contract._arrays import FLOAT_TYPES, OTHER_TYPES
from hal_core.contract._functions import FUNCTIONS, kind_of
from hal_core.contract.expression import apply, expression_of, trace

TYPES = [
    np.dtype(hal.bfloat16 if name == "bfloat16" else name) for name in FLOAT_TYPES + OTHER_TYPES
]
COMPUTED = [dtype for dtype in TYPES if dtype.name not in ("float16", "bfloat16")]


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        small = np.array([-9, -4, -1, 0, 1, 2, 3, 9, limits.bits - 1, limits.bits]).astype(dtype)
        return np.concatenate([small, np.array([limits.min, limits.max], dtype)])
    sizes = np.array([0, 0.3, 1, 2.5, 3, 9, 128, 2.0**31, 2.0**63, np.inf])
    return np.array([*sizes, *-sizes, np.nan], dtype)


def basic(kind):
    return {
        name for kinds, names in lowering.BASIC.items() if kind in kinds for name in names.split()
    }


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_lowering_keeps_each_functions_meaning_and_asks_nothing_undefined(dtype):
    values = awkward(dtype)
    functions = {
        name: lambda *x, name=name: apply(name, *x[: FUNCTIONS[name].arity])
        for name, known in FUNCTIONS.items()
        if kind_of(dtype) in known.kinds
        and name not in ("quotient", "fmod", "shift_left", "shift_right")
    }
    functions |= {f"to {to}": lambda x, *_, to=to: x.astype(to) for to in COMPUTED}
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    inputs = a, b, np.roll(a, 5)
    for name, function in functions.items():
        expression = expression_of(trace(function, [dtype] * 3))
        lowered = expression.lowered()
        with np.errstate(all="ignore"):
            (expected,), (found,) = expression.evaluate(inputs), lowered.evaluate(inputs)
            each = type(lowered)(lowered.nodes, tuple(range(len(lowered.nodes)))).evaluate(inputs)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, 2e-6, 1e-7, err_msg=name)
        else:
            np.testing.assert_array_equal(found, expected, name)
        for node in lowered.nodes:
            last = each[node.operands[-1]] if node.operands else a
            assert node.function in basic(kind_of(last.dtype)), name
            if node.function in ("quotient", "fmod") and last.dtype.kind != "f":
                assert not {0, -1} & set(last.tolist()), name
            if node.function.startswith("shift"):
                assert 0 <= last.min() <= last.max() < 8 * last.itemsize, name
            if node.function == "convert" and last.dtype.kind == "f" and "int" in node.dtype:
                limits = np.iinfo(node.dtype)
                assert all(limits.min <= int(x) <= limits.max for x in last.tolist()), name


PUBLIC = [name for name in FUNCTIONS if name in dir(hal)]
MEANINGS = {"erf": np.vectorize(math.erf), "rsqrt": lambda x: x**-0.5}


def test_each_public_function_is_numpys(sim):
    random = np.random.default_rng(0)
    for name in PUBLIC:
        known = FUNCTIONS[name]
        dtype = "float64" if "f" in known.kinds else "int16"
        arrays = [
            (random.uniform(0.1, 1.9, 9) * (1 if dtype == "float64" else 7)).astype(dtype)
            for _ in range(known.arity)
        ]
        arrays[0] = arrays[0] > 1 if name == "where" else arrays[0]
        with np.errstate(all="ignore"):
            expected = (MEANINGS.get(name) or getattr(np, name))(*arrays)
        result = getattr(hal, name)(*map(sim.tensor, arrays)).numpy()
        np.testing.assert_allclose(result, expected, 1e-14, err_msg=name, strict=True)
    assert len(PUBLIC) > 60


def test_types_are_promoted_as_in_pytorch(sim):
    torch = pytest.importorskip("torch")
    names = [dtype.name for dtype in TYPES if dtype.name not in ("uint16", "uint32", "uint64")]
    for a, b in itertools.product(names, [*names, True, 2, 2.5]):
        ours = [sim.ones(1, x) if isinstance(x, str) else x for x in (a, b)]
        theirs = [
            torch.ones(1, dtype=getattr(torch, x)) if isinstance(x, str) else x for x in (a, b)
        ]
        for function, peer in ((hal.multiply, torch.mul), (hal.divide, torch.div)):
            assert f"torch.{function(*ours).dtype.name}" == str(peer(*theirs).dtype), (a, b)


def test_unsigned_types_are_promoted_as_in_the_standard(sim):
    assert (sim.ones(1, "uint32") + sim.ones(1, "int8")).dtype == "int64"
    assert (sim.ones(1, "uint16") + sim.ones(1, "uint64")).dtype == "uint64"
    with pytest.raises(hal.ArgumentError, match="No type holds both"):
        sim.ones(1, "uint64") + sim.ones(1, "int8")


def test_a_new_number_needs_no_new_plan(dev):
    x = dev.tensor([1, 2], "int32")
    assert hal.plan(hal.subtract, x, 1) is hal.plan(hal.subtract, x, 12345)
    assert [(x - n).numpy().tolist() for n in (1, 5)] == [[0, 1], [-4, -3]]
    with dev.stream().capture() as graph:
        y = 10 - (x - 3)
    graph.replay()
    assert y.numpy().tolist() == [12, 11]


def test_a_number_must_fit_unless_it_is_compared(sim):
    x = sim.tensor([0, 255], "uint8")
    assert [(x < 300).numpy().tolist(), (x > -1).numpy().tolist()] == [[True, True]] * 2
    assert (x == 254.5).numpy().tolist() == [False, False]
    assert (sim.tensor([2**63 - 1]) < 2**63).item()
    for half in ("float16", "bfloat16"):
        assert (sim.tensor([0.1, 0.2], half) == 0.1).numpy().tolist() == [True, False]
    for number in (256, -1, 10**400):
        with pytest.raises(hal.ArgumentError, match="outside the range of uint8"):
            x + number


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_axes_and_strides_match_numpy(dev, seed):
    random = np.random.default_rng(seed)
    dtype = ["int32", "float32", "uint8", "float64"][seed]
    shape = tuple(random.integers(1, 9, 3))

    def operand():
        sizes = [size if random.random() < 0.8 else 1 for size in shape]
        order = random.permutation(3)
        base = random.integers(1, 5, [2 * sizes[axis] for axis in order]).astype(dtype)
        cuts = tuple(slice(None, None, random.choice([2, -2])) for _ in order)
        return [x[cuts].transpose(tuple(np.argsort(order))) for x in (dev.tensor(base), base)]

    pairs = [operand() for _ in range(3)]
    for _ in range(5):
        name = random.choice(
            ["add", "subtract", "multiply", "maximum", "floor_divide", "remainder"]
        )
        (a, x), (b, y) = pairs[random.integers(len(pairs))], pairs[random.integers(3)]
        pairs.append([getattr(hal, name)(a, b), getattr(np, name)(x, y)])
        np.testing.assert_array_equal(pairs[-1][0].numpy(), pairs[-1][1], name, strict=True)
    for name in ("sum", "min", "argmax", "cumulative_sum"):
        tensor, array = pairs[random.integers(len(pairs))]
        axes = tuple(random.permutation(3)[: random.integers(4)].tolist())
        axis = axes if name in ("sum", "min") else int(random.integers(-3, 3))
        result = getattr(hal, name)(tensor, axis=axis).numpy()
        np.testing.assert_array_equal(
            result, getattr(np, name)(array, axis=axis), name, strict=True
        )


def test_a_backend_of_version_1_gets_what_its_entries_can_do(sim, monkeypatch):
    monkeypatch.setattr(sim._plugin, "info", type(sim._plugin.info)(name="sim", contract_version=1))
    x, y = sim.tensor([1, 2], "float16"), sim.tensor([[4], [8]], "float32")
    assert (y - x).numpy().tolist() == [[3, 2], [7, 6]]
    assert (-hal.square(x)).numpy().tolist() == [-1, -4]
    assert sim.full(2, 3).numpy().tolist() == [3, 3] and sim.arange(2).numpy().tolist() == [0, 1]
    assert hal.clip(5 - y * x, -9.5, 0.25).numpy().tolist() == [[0.25, -3], [-3, -9.5]]
    assert hal.mean(y * x, 0).numpy().tolist() == [6, 12]
    gelu = hal.activate(x, "gelu_tanh").numpy()
    np.testing.assert_allclose(gelu, [0.841192, 1.954598], rtol=1e-3)
    with pytest.raises(hal.UnsupportedError, match="host_fallback"):
        hal.exp(x)
    with hal.options(host_fallback=True), pytest.warns(hal.HalWarning):
        assert (x / 4).numpy().tolist() == [0.25, 0.5]

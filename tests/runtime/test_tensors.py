import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings, strategies as st
from hypothesis.extra import numpy as npst

import hal_core as hal

TYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", hal.bfloat16, "float32", "float64"]
SETTINGS = settings(
    max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_arrays_make_the_round_trip(dev, dtype, shape):
    array = (np.arange(np.prod(shape)) % 5).reshape(shape).astype(dtype)
    tensor = dev.tensor(array)
    assert (tensor.shape, tensor.dtype, tensor.device) == (shape, array.dtype, dev)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    np.testing.assert_array_equal(
        dev.zeros(shape, dtype).numpy(), np.zeros(shape, dtype), strict=True
    )


def test_odd_sources_are_converted(dev):
    packed = np.zeros(3, [("flag", "u1"), ("value", "<f4")])
    packed["value"] = 1, 2, 3
    for source in [packed["value"], np.array([1, 2, 3], ">f4"), np.array([3.0, 2, 1])[::-1]]:
        assert dev.tensor(source).numpy().tolist() == [1, 2, 3]
    assert dev.tensor([[1, 2]], "float16").dtype == np.float16
    assert np.asarray(dev.tensor(np.broadcast_to(7, (2, 2)))).tolist() == [[7, 7], [7, 7]]
    assert dev.tensor(np.ones((2, 3, 4), "float32").transpose(2, 0, 1)).strides == (4, 48, 16)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("text", None),
        ([[1], [1, 2]], None),
        (None, None),
        ([1j], None),
        ([300], "uint8"),
        ([1], "flaot"),
    ],
)
def test_what_is_not_numbers_is_refused(dev, source, dtype):
    with pytest.raises(hal.ArgumentError):
        dev.tensor(source, dtype)


def test_views_and_writes_through_them_match_numpy(dev):
    @seed(1)
    @SETTINGS
    @given(st.data())
    def check(data):
        shape = data.draw(npst.array_shapes(min_dims=1, max_dims=4, max_side=6))
        base = np.arange(np.prod(shape), dtype="int32").reshape(shape)
        whole = dev.tensor(base)
        order = data.draw(st.permutations(range(len(shape))))
        array, tensor = base.transpose(order), whole.transpose(order)
        index = data.draw(npst.basic_indices(array.shape, allow_newaxis=True))
        index = index if isinstance(index, tuple) else (index,)
        array, tensor = array[index if ... in index else (*index, ...)], tensor[index]
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        divisors = [n for n in range(1, array.size + 1) if array.size % n == 0] or [1]
        rows = data.draw(st.sampled_from(divisors))
        array, tensor = array.reshape(rows, 1, -1), tensor.reshape(rows, 1, -1)
        # Reaches the base exactly if NumPy's reshape gave a view too.
        tensor.copy_from(-array - 1)
        array[...] = -array - 1
        np.testing.assert_array_equal(whole.numpy(), base)

    check()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda t: t[2],
        lambda t: t[0, 0, 0],
        lambda t: t[[0, 2]],
        lambda t: t[True],
        lambda t: t[::0],
        lambda t: t["a":],
        lambda t: t[..., ...],
        lambda t: t.reshape(4),
        lambda t: t.reshape(-1, -1),
        lambda t: t.reshape(-2, -3),
        lambda t: t.transpose(0, 0),
        lambda t: t.transpose(0, 2),
        lambda t: t.copy_from(np.ones((3, 2), "int32")),
        lambda t: t.copy_from(np.full((2, 3), 0.5)),
        lambda t: t.numpy(copy=False),
    ],
)
def test_misuse_of_a_tensor_is_an_argument_error(sim, misuse):
    with pytest.raises(hal.ArgumentError):
        misuse(sim.zeros((2, 3), "int32"))


def test_tensors_move_between_any_two_devices(hal_sim, dev):
    array = np.arange(24, dtype="float32").reshape(2, 3, 4)
    devices = {dev, hal.device("cpu"), hal_sim.devices[1]}
    for source, target in itertools.product(devices, repeat=2):
        x = hal.add(source.tensor(array), 1, stream=source.stream())
        for view, expected in [(x, array), (x.T, array.T), (x[:, ::-2], array[:, ::-2])]:
            moved = view.to(target)
            assert moved.device is target
            np.testing.assert_array_equal(moved.numpy(), expected + 1)
        wide = target.zeros((2, 3, 8), "float64")
        wide[..., ::2].copy_from(x, stream=target.stream()).synchronize()
        assert wide.numpy()[1, 2].tolist() == [21, 0, 22, 0, 23, 0, 24, 0]


def test_an_overlapping_copy_reads_the_old_values(dev):
    x = dev.tensor(np.arange(6.0))
    x[1:].copy_from(x[:-1])
    assert x.numpy().tolist() == [0, 0, 1, 2, 3, 4]
    x.copy_from(x[::-1])
    assert x.numpy().tolist() == [4, 3, 2, 1, 0, 0]


@pytest.mark.parametrize("busy", [False, True])
def test_a_large_upload_may_be_reused_on_return(dev, pause, busy):
    source, stream = np.ones(17 << 20, "float32"), dev.stream()
    if busy:
        pause(dev.empty(1), 0.2, stream)
    x = dev.tensor(source, stream=stream)
    source[:] = 0
    assert x.numpy().all()


def test_integers_convert_only_where_no_value_is_lost(sim):
    small = sim.empty(2, "uint8")
    small.copy_from([1, 255])
    assert small.numpy().tolist() == [1, 255]
    for lossy in (np.array([1, 256]), np.array([-1, 1])):
        for convert in (small.copy_from, lambda values: sim.tensor(values, "uint8")):
            with pytest.raises(hal.ArgumentError, match="uint8"):
                convert(lossy)


def test_bfloat16_is_loaded_only_when_it_is_named(python):
    program = """
        import sys
        dev = hal.device("cpu")
        x = hal.softmax(dev.zeros(2))
        print("ml_dtypes" in sys.modules, hal.copy(x, "bfloat16").numpy().tolist())
    """
    assert python(program).stdout == "False [0.5, 0.5]\n"

"""Conversions, walks over many axes, and devices without float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import hal_core as hal

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture
def with_float64(opencl):
    if not opencl.info.extra["float64"]:
        pytest.skip("the device has no float64")


def converted(device, values, dtype):
    return hal.copy(device.tensor(values), dtype).numpy()


def assert_same(result, expected):
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_value_widens_exactly(opencl, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert_same(converted(opencl, values, "float32"), values)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrowing_rounds_as_numpy_does_at_and_beside_ties(opencl, dtype):
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    low = np.array([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (high | low).view(np.float32)
    with np.errstate(all="ignore"):
        assert_same(converted(opencl, values, dtype), values.astype(dtype))


def test_float64_is_rounded_to_half_once(opencl, with_float64):
    tie, nudge = 1 + 2**-11, 2**-40
    values = np.array([tie + nudge, -tie - nudge, tie + 2**-10 - nudge, tie, 1e-300])
    above = 1 + 2**-10
    assert converted(opencl, values, "float16").tolist() == [above, -above, above, 1, 0]


def test_integers_convert_exactly_at_the_ends_of_their_ranges(opencl):
    for source, target in itertools.product(INTEGERS, [*INTEGERS, "float32", "bool"]):
        ranges = [np.iinfo(name) for name in (source, target) if name in INTEGERS]
        values = np.array([max(r.min for r in ranges), 0, 1, min(r.max for r in ranges)], source)
        assert converted(opencl, values, target).tolist() == values.astype(target).tolist()


def test_a_strided_copy_keeps_the_bits_of_nans(opencl):
    bits = np.array([0x7F800001, 0, 0xFFC12345, 0, 1], np.uint32)
    copied = hal.copy(opencl.tensor(bits.view(np.float32))[::-2]).numpy()
    assert copied.view(np.uint32).tolist() == [1, 0xFFC12345, 0x7F800001]


def test_eleven_axes_that_cannot_be_merged_are_walked(opencl):
    a = np.arange(2**10 * 3, dtype=np.float32).reshape(2, 2, 3, *[2] * 8)
    b = np.ascontiguousarray(a.T) * 5000
    turned = opencl.tensor(a).transpose()
    np.testing.assert_array_equal(hal.copy(turned[::-1], order="C").numpy(), a.T[::-1])
    np.testing.assert_array_equal(hal.add(turned, opencl.tensor(b)).numpy(), a.T + b)


def test_float64_has_entries_where_the_device_has_it(opencl, with_float64):
    x = opencl.zeros((1, 8, 8, 8), "float64")
    calls = [(hal.conv, x, x), (hal.softmax, x), (hal.max_pool, x, 2), (hal.matmul, x, x)]
    for call in [*calls, (hal.add, x, x)]:
        assert hal.plan(*call).entry.startswith("opencl:")


def test_a_device_without_float64_stores_it_but_computes_in_float32_only(opencl, python):
    code = """
        import numpy as np
        from hal_opencl import kernels

        source = kernels._source
        kernels._source = lambda file: "#define double not_on_this_device\\n" + source(file)
        device = hal.device("opencl")
        device.info.extra["float64"] = False
        wide = device.tensor([0.1, 0.2, 0.3])
        print(hal.copy(wide[::-2]).numpy(), hal.copy(device.tensor([1, 2]), "float16").numpy())
        for call in (hal.softmax, lambda x: hal.add(x, x), lambda x: hal.copy(x, "float32")):
            try:
                call(wide)
            except hal.UnsupportedError:
                print("unsupported")
    """
    assert python(code).splitlines() == ["[0.3 0.1] [1. 2.]", *["unsupported"] * 3]

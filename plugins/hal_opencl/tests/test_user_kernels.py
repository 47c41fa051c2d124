from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import LaunchConfig

CODE = """
kernel void scale(global const float *x, global float *y, float factor, unsigned int count) {
    for (size_t i = get_global_id(0); i < count; i += get_global_size(0)) y[i] = factor * x[i];
}

typedef long Shift;

kernel __attribute__((reqd_work_group_size(8, 1, 1)))
void reverse(global long *x, local long *scratch, Shift shift) {
    scratch[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[get_global_id(0)] = scratch[7 - get_local_id(0)] + shift;
}
"""
VALUES = np.arange(4000, dtype=np.float32)


@pytest.fixture(scope="module")
def scale(opencl):
    return opencl.kernel(CODE, "scale")


@pytest.fixture(scope="module")
def reverse(opencl):
    return opencl.kernel(CODE, "reverse")


@pytest.mark.parametrize(("factor", "count"), [(3, 4000), (np.float64(3), np.int64(4000))])
def test_numbers_take_the_declared_types(opencl, scale, factor, count):
    x, y = opencl.tensor(VALUES), opencl.zeros(4000, "float32")
    scale(x, y, factor, count, items=4000, reads=[x])
    np.testing.assert_array_equal(y.numpy(), 3 * VALUES)


def test_an_aligned_view_is_passed_from_its_own_start(opencl, scale):
    skip = opencl.launch_limits.alignment // 4
    x, y = opencl.tensor(VALUES), opencl.zeros(4000, "float32")
    scale(x[2 * skip :], y[skip:], 1, 100, items=100)
    expected = np.zeros(4000)
    expected[skip : skip + 100] = VALUES[2 * skip : 2 * skip + 100]
    np.testing.assert_array_equal(y.numpy(), expected)


def test_a_required_block_local_memory_and_a_typedef_work(opencl, reverse):
    x = opencl.tensor(np.arange(16))
    reverse(x, 64, np.int64(1 << 40), items=16)
    assert (x.numpy() - (1 << 40)).tolist() == [*range(7, -1, -1), *range(15, 7, -1)]


def test_threads_do_not_mix_up_one_kernels_arguments(opencl, scale):
    x = opencl.tensor(VALUES)

    def work(factor):
        with opencl.stream():
            outputs = [opencl.zeros(4000, "float32") for _ in range(50)]
            for y in outputs:
                scale(x, y, factor, 4000, items=4000, reads=[x])
            return all(np.array_equal(y.numpy(), factor * VALUES) for y in outputs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (lambda x: (x, x, 1), "takes 4 arguments, but was given 3"),
        (lambda x: (x, 0, 1, 1), "y is 0, but must be a tensor"),
        (lambda x: (x, x, x, 1), "factor is a tensor, but must be a number"),
        (lambda x: (x, x, 1, -1), "count is -1, but must be a whole number from 0 to 4294967295"),
        (lambda x: (x, x, 1, 1.5), "count is 1.5, but must be a whole number"),
        (lambda x: (x, x, 1e300, 1), "factor is 1e.300, but must be within"),
        (lambda x: (x[1:], x, 1, 1), r"x is a tensor, but must be one that starts at a multiple"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(opencl, scale, arguments, complaint):
    with pytest.raises(hal.ArgumentError, match=complaint):
        scale(*arguments(opencl.tensor(VALUES)), items=1)


@pytest.mark.parametrize(
    ("local_bytes", "shift", "config", "complaint"),
    [
        (0, np.int64(0), {}, "size of that local array"),
        (1 << 30, np.int64(0), {}, "more local memory"),
        (64, 0, {}, "NumPy scalar"),
        (64, np.int64(0), {"block": (4, 1, 1)}, r"requires \(8, 1, 1\)"),
        (64, np.int64(0), {"cooperative": True}, "one block"),
    ],
)
def test_illegal_launches_are_refused(opencl, reverse, local_bytes, shift, config, complaint):
    config = LaunchConfig(**{"grid": (2, 1, 1), "block": (8, 1, 1), **config})
    with pytest.raises(hal.ArgumentError, match=complaint):
        reverse(opencl.zeros(16, "int64"), local_bytes, shift, config=config)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (CODE, "no kernel called 'f'. It has: .*scale"),
        ("kernel void f() { misspelt = 1; }", "(?s)does not compile.*misspelt"),
        ("kernel void f(read_only image2d_t picture) {}", "picture is of type .*image2d_t"),
        (b"\x7fELF", "of type bytes"),
        ("", "empty"),
    ],
    ids=["name", "syntax", "image", "bytes", "empty"],
)
def test_bad_code_is_refused_with_the_cause(opencl, code, complaint):
    with pytest.raises(hal.ArgumentError, match=complaint):
        opencl.kernel(code, "f")

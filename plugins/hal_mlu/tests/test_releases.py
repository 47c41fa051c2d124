"""What differs between CNNL's releases and between generations of cards."""

import itertools

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

pytestmark = pytest.mark.standin
both_releases = pytest.mark.parametrize("settings", [{"build": "old"}, {"build": "new"}])
LAST = {"layout": "channels_last"}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def chosen(plan):
    return next(candidate for candidate in plan.candidates if candidate.name == plan.entry)


@pytest.mark.standin("new")
def test_cnnl_2_convolves_without_a_function_that_picks_the_algorithm():
    on, x, w = hal.device("mlu").tensor, normal(2, 4, 7, 6), normal(8, 4, 3, 2)
    expected = reference.conv(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1))
    assert reference.relative_error(hal.conv(on(x), on(w)).numpy(), expected) < 1e-5
    assert chosen(hal.plan(hal.conv, on(x), on(w))).deterministic


def test_only_the_direct_algorithm_counts_as_deterministic_and_it_is_used_on_request():
    device = hal.device("mlu")
    x, w = device.tensor(normal(2, 7, 6, 4)), device.tensor(normal(8, 3, 3, 4))

    def distinct_results():
        return len({hal.conv(x, w, **LAST).numpy().tobytes() for _ in range(4)})

    with hal.options(deterministic=True):
        assert hal.plan(hal.conv, x, w, **LAST).entry == "mlu:cnnl"
        assert distinct_results() == 1
    assert distinct_results() > 1
    assert not chosen(hal.plan(hal.conv, x, w, **LAST)).deterministic


def long_convolutions(dtype):
    """Return each direction as a call that sums 4096 ones."""

    def ones(*shape):
        return hal.device("mlu").tensor(np.ones(shape), dtype)

    deep, tall = ones(1, 1, 1, 4096), ones(4096, 1, 1, 1)
    return [
        (hal.conv_backward_data, deep, tall, (1, 1, 1, 1)),
        (hal.conv_backward_weights, tall, tall, (1, 1, 1, 1)),
        (hal.conv, deep, deep),
    ]


@both_releases
@pytest.mark.standin(CARDS="590")
def test_half_types_are_convolved_in_float32_with_or_without_an_on_chip_type(settings):
    for dtype in (np.float16, hal.bfloat16):
        for function, *operands in long_convolutions(dtype):
            assert hal.plan(function, *operands, **LAST).entry == "mlu:cnnl"
            assert float(function(*operands, **LAST).numpy().item()) == 4096


@pytest.mark.standin("new", CARDS="590", QUIRKS="narrow_sums")
def test_a_release_that_ignores_the_compute_type_is_given_float32():
    for dtype in (np.float16, hal.bfloat16):
        for function, *operands in long_convolutions(dtype):
            with pytest.warns(hal.HalWarning, match="known-answer check"):
                assert float(function(*operands, **LAST).numpy().item()) == 4096


def halved(x, reduce):
    """Pool (N, ..., C) with windows of 2 that do not overlap."""
    pairs = [part for size in x.shape[1:-1] for part in (size // 2, 2)]
    return reduce(x.reshape(x.shape[0], *pairs, -1), tuple(range(2, len(pairs) + 1, 2)))


@both_releases
def test_nan_wins_a_2d_maximum_and_spoils_any_average_without_a_warning(settings):
    for pool, reduce, x in (
        (hal.max_pool, np.max, normal(2, 4, 6, 3)),
        (hal.avg_pool, np.mean, normal(2, 4, 6, 3)),
        (hal.avg_pool, np.mean, normal(2, 2, 4, 6, 3)),
    ):
        x.flat[0] = np.nan
        result = pool(hal.device("mlu").tensor(x), 2, **LAST).numpy()
        np.testing.assert_allclose(result, halved(x, reduce), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"build": "old"}, (2, 4, 6)),
        ({"build": "new"}, (2, 4, 6)),
        ({"QUIRKS": "drops_nan"}, (4, 6)),
        ({"QUIRKS": "pooling_refuses_nan", "build": "new"}, (4, 6)),
    ],
)
def test_max_pooling_that_loses_nan_runs_and_says_so(settings, sizes):
    x = normal(2, *sizes, 3)
    with pytest.warns(hal.HalWarning, match=f"{len(sizes)}-D max pooling does not propagate NaN"):
        result = hal.max_pool(hal.device("mlu").tensor(x), 2, **LAST).numpy()
    assert np.array_equal(result, halved(x, np.max))


@both_releases
def test_pooling_gets_the_extra_input_of_its_own_shape(settings):
    device = hal.device("mlu")
    for height, width in [(3, 9), (9, 3), (4, 4)] * 2:
        x = normal(2, height, width, 3)
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=np.nan)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        for pool, reduce in ((hal.avg_pool, np.nanmean), (hal.max_pool, np.nanmax)):
            more = {"count_padding": False} if pool is hal.avg_pool else {}
            result = pool(device.tensor(x), 3, stride=1, padding=1, **more, **LAST).numpy()
            np.testing.assert_allclose(result, reduce(windows, (4, 5)), atol=1e-6)


@pytest.mark.standin(CAP_MB=2)
def test_the_memory_of_an_extra_input_is_used_again_once_its_plan_is_gone():
    from hal_mlu.context import MluContext
    from hal_mlu.entries.session import Session

    context = MluContext(hal.device("mlu").info)
    context.activate()
    session, table = Session.of(context), np.zeros(300_000, np.uint8)
    kept = session.constant(table)
    addresses = {session.constant(table[fewer:]).address for fewer in range(20)}
    assert len(addresses) == 1 and kept.address not in addresses


@pytest.mark.parametrize("settings", [{"CARDS": "270"}, {"CARDS": "370", "build": "new"}])
def test_bfloat16_is_converted_on_the_host_or_refused_before_the_mlu500(settings):
    device, values = hal.device("mlu"), np.float32([[1, -2.5], [0.25, 96]])
    narrow, wide = device.tensor(values, hal.bfloat16), device.tensor(values)
    for call in (
        lambda: hal.copy(narrow, "float32"),
        lambda: hal.copy(narrow, "int8"),
        lambda: hal.copy(wide, hal.bfloat16),
        lambda: hal.softmax(narrow),
    ):
        with pytest.raises(hal.UnsupportedError, match=r"bfloat16 needs an MLU500.*host_fallback"):
            call()
    assert np.array_equal(hal.copy(narrow[:, ::-1]).numpy(), values[:, ::-1])
    wide.copy_from(narrow[::-1])
    assert np.array_equal(wide.numpy(), values[::-1])
    with hal.options(host_fallback=True), pytest.warns(hal.HalWarning, match="host"):
        assert np.array_equal(hal.add(narrow, narrow).numpy(), 2 * values)


@pytest.mark.parametrize("settings", [{"CARDS": "270"}, {"CARDS": "290", "build": "new"}])
def test_the_mlu200_series_is_offered_no_convolution_and_no_matmul(settings):
    square = hal.device("mlu").tensor(np.ones((2, 2), np.float32))
    for function, *operands in long_convolutions(np.float32) + long_convolutions(np.float16):
        with pytest.raises(hal.UnsupportedError, match="fixed-point"):
            function(*operands, **LAST)
    with pytest.raises(hal.UnsupportedError, match="fixed-point"):
        hal.matmul(square, square)
    assert hal.add(square, square).numpy().tolist() == [[2, 2], [2, 2]]


def telling_values(source, target):
    """Return values in the range of both types, which a detour through a narrower one spoils."""
    if target.kind == "b":
        return [0, 1, {"int64": 2**32, "float64": 1e-60}.get(source.name, 1)]
    most = min(np.iinfo(one).max if one.kind in "iu" else 2**31 for one in (source, target))
    if np.float16 in (source, target):
        most = min(most, 2**15)
    if source.kind in "iub":
        return [0, 1, most, most - 2, -3 * ("u" not in (source.kind, target.kind))]
    return [0, 1.75, most // 2, 3 - 1e-12]


@pytest.mark.standin("new", CARDS="590")
def test_types_that_no_cast_joins_go_through_int32_or_float32_unless_that_loses_digits():
    names = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
    device, refused = hal.device("mlu"), set()
    for source, target in itertools.permutations(map(np.dtype, [*names, hal.bfloat16]), 2):
        values = np.array(telling_values(source, target)).astype(source)
        try:
            result = hal.copy(device.tensor(values), target).numpy()
        except hal.UnsupportedError:
            refused.add((source.name, target.name))
        else:
            assert np.array_equal(result, values.astype(target)), (source, target)
    from_float64 = {("float64", name) for name in names[:6]}
    assert refused == from_float64 | {("int32", "float64"), ("int64", "float64")}

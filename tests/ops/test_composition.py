"""The core makes any convolution out of one very picky entry."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings, strategies as st

import hal_core as hal
from hal_core.contract import LAST_RESORT, Packing, reference

pytestmark = pytest.mark.usefixtures("only_plugin_convolves")


@pytest.fixture
def picky(add_plugin, entry):
    def entries(problem):
        specs = (problem.x, problem.w, problem.y)
        if (
            problem.x.ndim == 3
            or problem.flip
            or any(map(any, problem.padding))
            or (problem.bias, problem.residual, problem.activation) != (None, None, None)
            or not all(
                s.is_channels_last and s.alignment >= 16 and s.dtype == "float32" for s in specs
            )
        ):
            return []
        nbytes = problem.operands[1].nbytes

        def pack(stream, buffers, workspace):
            stream.copy_on_device(buffers[1], buffers[0], nbytes)

        packing = Packing(nbytes=nbytes, build=lambda: pack)
        return [entry(problem, "e", workspace_bytes=300, packing=packing)]

    add_plugin("picky", hal_conv_entries=entries)


def scattered(dev, array, style):
    """Return the values on the device, lying in one of several awkward ways."""
    if style == "reversed":
        return dev.tensor(array[..., ::-1].copy())[..., ::-1]
    if style == "offset":
        wide = dev.zeros((*array.shape[:-1], array.shape[-1] + 1), array.dtype)[..., 1:]
        wide.copy_from(array)
        return wide
    return dev.tensor(np.asfortranarray(array) if style == "fortran" else array)


@pytest.mark.long
def test_compositions_match_the_reference_in_every_direction(picky, sim):
    names = set()

    @seed(5)
    @settings(
        max_examples=120, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.data())
    def check(data):
        draw, random = data.draw, np.random.default_rng(0)
        rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))
        dtype = np.dtype(draw(st.sampled_from(["float32", "float16"])))

        def numbers(low, high):
            return tuple(draw(st.integers(low, high)) for _ in range(rank))

        def pair(shape):
            array = random.standard_normal(shape).astype(dtype)
            style = draw(st.sampled_from(["plain", "fortran", "reversed", "offset"]))
            return array, scattered(sim, array, style)

        def agree(tensor, expected):
            assert (
                reference.relative_error(tensor.numpy(), expected) < reference.TOLERANCE[dtype.name]
            )

        geometry = {
            "stride": numbers(1, 2),
            "padding": tuple(zip(numbers(0, 2), numbers(0, 1), strict=True)),
            "dilation": numbers(1, 2),
            "groups": groups,
            "flip": draw(st.booleans()),
        }
        x, on_x = pair((draw(st.integers(1, 3)), 2 * groups, *numbers(5, 6)))
        w, on_w = pair((3 * groups, 2, *numbers(1, 3)))
        bias, on_bias = pair(3 * groups)
        y, on_y = pair(hal.conv_output_shape(x.shape, w.shape, **geometry))
        layer, out = hal.Conv(on_w, on_bias, activation="tanh", **geometry), pair(y.shape)[1]
        expected = reference.conv(x, w, bias, residual=y, activation="tanh", **geometry)
        agree(layer(on_x, on_y, out=out), expected)
        agree(hal.conv(on_x, on_w, **geometry), reference.conv(x, w, **geometry))
        agree(
            hal.conv_backward_data(on_y, on_w, x.shape, **geometry),
            reference.conv_backward_data(y, w, x.shape, **geometry),
        )
        agree(
            hal.conv_backward_weights(on_x, on_y, w.shape, **geometry),
            reference.conv_backward_weights(x, y, w.shape, **geometry),
        )
        names.update(layer.plan(on_x, on_y).entry.split("+"))

    check()
    assert names >= {"picky:e", "2d", "flip", "pad", "float32", "bias", "epilogue", "channels_last"}


def test_a_workspace_limit_splits_the_batch(picky, sim):
    random = np.random.default_rng(1)
    x, w = (
        random.standard_normal((12, 4, 16, 16), "float32"),
        random.standard_normal((4, 4, 3, 3), "float32"),
    )
    geometry = {"stride": (1, 1), "padding": ((0, 0),) * 2, "dilation": (1, 1)}
    on_x, on_w = sim.tensor(x), sim.tensor(w)
    with hal.options(workspace_limit=32_000):
        y = hal.conv(on_x, on_w)
        dw = hal.conv_backward_weights(on_x, y, w.shape)
        assert hal.plan(hal.conv, on_x, on_w).entry == "picky:e+channels_last+split"
    assert sim.memory_stats().workspace <= 32_000
    expected = reference.conv(x, w, **geometry)
    assert reference.relative_error(y.numpy(), expected) < 1e-6
    gradient = reference.conv_backward_weights(x, expected, w.shape, **geometry)
    assert reference.relative_error(dw.numpy(), gradient) < 1e-6


def test_a_last_resort_is_taken_only_when_nothing_can_be_composed(picky, add_plugin, entry, sim):
    add_plugin("slow", hal_conv_entries=lambda problem: [entry(problem, "any", rank=LAST_RESORT)])
    operands = sim.zeros((1, 2, 4, 4)), sim.zeros((2, 2, 3, 3))
    assert hal.plan(hal.conv, *operands).entry == "picky:e+channels_last"
    with hal.options(workspace_limit=0):
        assert hal.plan(hal.conv, *operands).entry == "slow:any"


def test_what_cannot_be_composed_is_unsupported_or_runs_on_the_host(picky, sim):
    x, w = sim.tensor(np.ones((1, 1, 3))), sim.tensor(np.ones((1, 1, 2)))
    with pytest.raises(hal.UnsupportedError, match=r"float64\[1, 1, 3\]"):
        hal.conv(x, w)
    with hal.options(host_fallback=True), pytest.warns(hal.HalWarning, match="on the host"):
        assert hal.conv(x[..., ::-1], w).numpy().tolist() == [[[2, 2]]]

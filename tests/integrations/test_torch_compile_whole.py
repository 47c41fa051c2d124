"""Functions that `torch.compile` must not take apart: resampling and attention."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from hal_core.integrations.torch import explain
from hal_core.integrations.torch.compiler.whole import _attention, _resize

pytestmark = pytest.mark.long


def compiled(function, **how):
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.compile(function, backend="hal", options={"strict": True}, **how)


@pytest.mark.parametrize(
    ("shape", "settings", "is_whole"),
    [
        ((2, 16, 5, 7), {"scale_factor": 2}, True),
        ((2, 16, 5, 7), {"size": (9, 4), "mode": "bilinear"}, True),
        ((2, 16, 5, 7), {"scale_factor": (1.5, 0.7), "mode": "bicubic"}, True),
        ((2, 3, 5), {"scale_factor": 1.5, "mode": "linear", "recompute_scale_factor": True}, True),
        ((1, 2, 3, 4, 5), {"size": 6, "mode": "trilinear", "align_corners": True}, True),
        ((2, 16, 5, 7), {"size": (9, 4), "mode": "nearest-exact"}, False),
    ],
)
def test_it_gives_eagers_values_and_strides(device, shape, settings, is_whole):
    """With fewer than 16 channels on CUDA, torch itself traces other strides than it makes."""
    plain = functools.partial(functional.interpolate, **settings)
    function = compiled(lambda x: plain(x))
    x = torch.randn(shape, device=device).movedim(1, -1).contiguous().movedim(-1, 1)
    assert_close(function(x), plain(x), check_stride=x.ndim == 4)
    assert (explain(function, x).steps[0].operations == ("resize",)) == is_whole


def test_torch_can_run_the_operators_too():
    x = torch.randn(1, 2, 3, 4)
    y = functional.interpolate(x, scale_factor=1.5, mode="bilinear")
    assert_close(_resize(x, y.shape, y.stride(), [1.5, 1.5], "bilinear", False), y)
    y = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert_close(_attention(x, x, x, None, True, None, (0, 2, 1, 3)), y)


def enlarged(x):
    return functional.interpolate(x.sin(), (2 * x.shape[2], 9), mode="bilinear").cos()


def test_its_sizes_may_be_symbols():
    function = compiled(enlarged, dynamic=True)
    for height in (3, 5):
        x = torch.randn(2, 4, height, 6)
        assert_close(function(x), enlarged(x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: torch.func.grad(lambda x: enlarged(x).sum())(x),
        lambda x: torch.func.jvp(enlarged, (x,), (x * 2,)),
        lambda x: torch.vmap(enlarged)(x[None]),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_transforms_see_through_it(transform):
    function, x = compiled(transform, fullgraph=True), torch.randn(2, 4, 3, 6)
    assert_close(function(x), transform(x))


def test_gradients_flow_through_it():
    function, x = compiled(enlarged), torch.randn(2, 4, 3, 6, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (function, enlarged)))


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "aligned"),
    [
        (2, "bilinear", "zeros", False),
        (2, "bicubic", "reflection", True),
        (2, "nearest", "border", False),
        (3, "bilinear", "reflection", False),
    ],
)
def test_grid_sample_gives_eagers_values(device, rank, mode, padding, aligned):
    def plain(x, grid):
        return functional.grid_sample(x, grid, mode, padding, aligned)

    function = compiled(plain)
    x = torch.randn(2, 3, *(4, 5, 6)[:rank], device=device)
    grid = torch.randn(2, *(3, 7, 2)[:rank], rank, device=device)
    assert_close(function(x, grid), plain(x, grid), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("groups", "causal"), [(4, False), (2, False), (1, True)])
def test_attention_that_torch_would_do_in_pieces_is_one_step(device, dtype, groups, causal):
    def plain(q, k, keep):
        mask = None if causal else keep.expand(2, 1, 5, 7)
        settings = {"is_causal": causal, "scale": 0.3, "enable_gqa": True}
        return functional.scaled_dot_product_attention(q, k, k, mask, **settings).view(8, -1)

    function, keep = compiled(plain), torch.arange(5, device=device)[:, None] != 1
    q, k = (torch.randn(2, *s, 16, device=device, dtype=dtype) for s in [(4, 5), (groups, 7)])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        limit = 1e-5 if dtype == torch.float32 else 4e-3
        assert_close(function(q, k, keep), plain(q, k, keep), atol=limit, rtol=0)
        assert [step.operations for step in explain(function, q, k, keep).steps] == [("attention",)]

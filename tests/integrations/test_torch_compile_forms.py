"""Rows for operators that only CUDA's PyTorch emits, checked on the CPU."""

import pytest
import torch
from torch.testing import assert_close

import hal_core as hal
from hal_core.integrations.torch.compiler.aten import TABLE
from hal_core.integrations.torch.compiler.decompositions import decompositions

pytestmark = pytest.mark.long
aten = torch.ops.aten


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("causal", [False, True])
def test_cudas_forms_of_attention_are_read_by_their_schemas(kind, causal):
    """Their rows and gradients hold nothing of CUDA, so the CPU can check them."""
    torch.manual_seed(0)
    q, k, v, dy = (torch.randn(2, 2, n, 8, requires_grad=True) for n in (3, 5, 5, 3))
    bias = None if kind == "flash" else torch.randn(2, 2, 3, 5, requires_grad=True)
    seen = torch.ones(3, 5).tril(2 if kind == "flash" else 0) if causal else torch.ones(3, 5)
    y = (q @ k.mT * 0.3 + seen.log() + (0 if bias is None else bias)).softmax(-1) @ v
    inputs = [q, k, v, bias][: 4 if kind == "efficient" else 3]
    given = {"query": q, "key": k, "value": v, "attn_bias": bias, "grad_out": dy, "grad_out_": dy}
    given |= {"dropout_p": 0.0, "is_causal": causal, "scale": 0.3, "grad_input_mask": [True] * 4}
    forward, backward = (
        getattr(aten, f"_scaled_dot_product_{kind}_attention{end}").default
        for end in ("", "_backward")
    )
    values = [given.get(argument.name) for argument in forward._schema.arguments]
    values = [hal.from_dlpack(x.detach()) if torch.is_tensor(x) else x for x in values]
    assert_close(torch.from_dlpack(TABLE[forward].function(*values)[0]), y)
    values = [given.get(argument.name) for argument in backward._schema.arguments]
    ours = decompositions()[backward](*values[:-1], scale=0.3)
    assert_close(ours, torch.autograd.grad(y, inputs, dy))


def test_a_float32_mask_is_not_rounded_to_the_type_of_the_queries():
    q, v = torch.zeros(1, 1, 2, 8, dtype=torch.float16), torch.eye(2, 8).half()[None, None]
    mask = torch.tensor([4096.0, 4097.0])  # float16 has no number between 4096 and 4100.
    q, v, added = map(hal.from_dlpack, (q, v, mask))
    row = TABLE[aten._scaled_dot_product_flash_attention_for_cpu.default]
    (y,) = row.function(q, q, v, 0.0, False, added, None)
    assert_close(torch.from_dlpack(y)[0, 0, 0, :2], mask.softmax(0).half())

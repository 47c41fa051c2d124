"""The custom operators, against torch's own in float64 on the CPU."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F

import hal_core as hal
from hal_core.integrations import torch as hal_torch

ACTIVATIONS = ["relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "hardswish"]
GEOMETRY = ([2, 1], [1, 0, 2, 1], [1, 2], 2, False)


@pytest.fixture
def random(device):
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float64, channels_last=False):
        values = torch.randn(shape, dtype=torch.float64, generator=generator).to(device, dtype)
        if channels_last:
            values = values.movedim(1, -1).contiguous().movedim(-1, 1)
        return values.requires_grad_()

    return make


def exact(*tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def assert_same_with_gradients(got, inputs, expected, exact_inputs, tolerance=1e-10):
    dy = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).to(got.dtype)
    found = [got, *torch.autograd.grad(got, inputs, dy.to(got.device))]
    wanted = [expected, *torch.autograd.grad(expected, exact_inputs, dy.double())]
    for ours, theirs in zip(found, wanted, strict=True):
        limit = tolerance * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=limit)


def operator_calls(random, channels_last):
    def make(*shape):
        return random(*shape, dtype=torch.float32, channels_last=channels_last and len(shape) > 1)

    x, w, y = make(2, 4, 6, 5), make(6, 2, 3, 2), make(2, 6, 3, 6)
    return {
        "conv": (x, w, make(6), y, "relu", *GEOMETRY),
        "conv_backward_data": (y, w, list(x.shape), *GEOMETRY),
        "conv_backward_weights": (x, y, list(w.shape), *GEOMETRY),
        "softmax": (x, 1),
        "log_softmax": (x, -1),
        "softmax_backward": (x, make(*x.shape), 1, True),
    }


@pytest.mark.parametrize(
    ("name", "channels_last"),
    [
        ("conv", False),
        ("conv", True),
        ("conv_backward_data", True),
        ("conv_backward_weights", False),
        ("softmax", True),
        ("log_softmax", False),
        ("softmax_backward", False),
    ],
)
def test_opcheck_passes(random, name, channels_last):
    operator = getattr(torch.ops.hal, name).default
    results = torch.library.opcheck(operator, operator_calls(random, channels_last)[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("activation", [None, "tanh", "silu"])
def test_conv_passes_gradcheck_to_the_second_order(random, activation):
    def conv(x, w, bias, residual):
        geometry = {"stride": (2, 1), "padding": ((1, 0), 1), "groups": 2, "flip": True}
        return hal_torch.conv(x, w, bias, **geometry, residual=residual, activation=activation)

    inputs = (random(1, 2, 4, 2), random(2, 1, 3, 2), random(2), random(1, 2, 2, 3))
    with hal.options(deterministic=True):  # gradcheck compares two backward passes bit for bit
        assert torch.autograd.gradcheck(conv, inputs)
        assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


@pytest.mark.parametrize("function", [hal_torch.softmax, hal_torch.log_softmax])
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_passes_gradcheck_to_the_second_order(random, function, axis):
    assert torch.autograd.gradcheck(function, (random(3, 4), axis))
    assert torch.autograd.gradgradcheck(function, (random(3, 4), axis))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_takes_the_arguments_of_torchs_own(random, rank):
    inputs = random(2, 4, *[7] * rank), random(6, 2, *[3] * rank), random(6)
    copies = exact(*inputs)
    expected = getattr(F, f"conv{rank}d")(*copies, 2, 1, 2, 2)
    assert_same_with_gradients(hal_torch.conv(*inputs, 2, 1, 2, 2), inputs, expected, copies)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_fused_epilogue_has_the_gradients_of_separate_steps(random, activation):
    inputs = x, w, bias, residual = (
        random(2, 3, 5, 5),
        random(4, 3, 3, 3),
        random(4),
        random(2, 4, 3, 3),
    )
    copies = exact(*inputs)
    got = hal_torch.conv(x, w, bias, residual=residual, activation=activation)
    functions = {**vars(F), "gelu_tanh": torch.nn.GELU("tanh")}
    expected = functions[activation](F.conv2d(*copies[:3]) + copies[3])
    assert_same_with_gradients(got, inputs, expected, copies)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_channels_last_tensors_of_each_type_give_channels_last_results(random, dtype, tolerance):
    x, w = (random(n, 8, k, k, dtype=dtype, channels_last=True) for n, k in [(2, 6), (16, 3)])
    copies = exact(x, w)
    y = hal_torch.conv(x, w, padding=1)
    assert y.dtype == dtype
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_same_with_gradients(y, (x, w), F.conv2d(*copies, padding=1), copies, tolerance)


def test_the_channels_last_layout_names_the_axes(random):
    inputs = random(2, 5, 5, 3), random(4, 3, 3, 3)
    copies = exact(*inputs)
    expected = F.conv2d(*(tensor.permute(0, 3, 1, 2) for tensor in copies)).permute(0, 2, 3, 1)
    assert_same_with_gradients(hal_torch.conv(*inputs, layout="NHWC"), inputs, expected, copies)


@pytest.mark.parametrize(
    ("size", "taps", "stride", "padding", "expected"),
    [
        (4, 2, 1, "same", [3, 5, 7, 4]),
        (4, 2, 1, "same_lower", [1, 3, 5, 7]),
        (6, 3, 2, "same", [6, 12, 11]),
        (4, 2, 1, "valid", [3, 5, 7]),
    ],
)
def test_named_padding_puts_the_odd_zero_at_its_end(size, taps, stride, padding, expected):
    x, w = torch.arange(1.0, size + 1).reshape(1, 1, -1), torch.ones(1, 1, taps)
    assert hal_torch.conv(x, w, stride=stride, padding=padding).flatten().tolist() == expected


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_reads_views_with_gaps_and_repeats(random, name):
    x = random(4, 1, 9)
    (copy,) = exact(x)
    views = [tensor[1:, :, ::2].expand(3, 2, 5).transpose(0, 2) for tensor in (x, copy)]
    got = getattr(hal_torch, name)(views[0], dim=0)
    assert_same_with_gradients(got, (x,), getattr(F, name)(views[1], dim=0), (copy,))


def test_an_empty_batch_has_zero_gradients(random):
    x, w = random(0, 3, 5, 5), random(4, 3, 3, 3)
    y = hal_torch.softmax(hal_torch.conv(x, w), 1)
    y.sum().backward()
    assert y.shape == (0, 4, 3, 3)
    assert w.grad.count_nonzero() == 0


def test_softmax_of_a_single_number_is_one():
    assert hal_torch.softmax(torch.tensor(3.0)).tolist() == 1


def test_meta_tensors_give_shapes():
    x, w = torch.empty(2, 3, 9, 9, device="meta"), torch.empty(4, 3, 3, 3, device="meta")
    assert hal_torch.softmax(hal_torch.conv(x, w, stride=2)).shape == (2, 4, 4, 4)


def test_operands_are_used_where_they_lie(random, device):
    x, w = (random(n, 8, 3, 3, dtype=torch.float32, channels_last=True) for n in (2, 16))
    seen = []

    def spy(x, w, bias, **kwargs):
        seen.extend(torch.from_dlpack(tensor).data_ptr() for tensor in (x, w, kwargs["out"]))
        return real(x, w, bias, **kwargs)

    real = hal.conv
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hal, "conv", spy)
        y = hal_torch.conv(x, w)
    assert seen == [x.data_ptr(), w.data_ptr(), y.data_ptr()]


def test_memory_that_is_used_again_is_read_afresh(random):
    memory = random(16).detach()
    square = memory.view(4, 4)
    for x in (square, square.T, memory.view(2, 8), memory[:8].view(2, 4), square):
        memory.mul_(-1.5)
        torch.testing.assert_close(hal_torch.softmax(x), x.softmax(-1))
    narrow = memory.view(torch.float32)[:16].view(4, 4).normal_()
    torch.testing.assert_close(hal_torch.softmax(narrow), narrow.softmax(-1))


def test_the_backward_pass_has_the_forward_passs_options_in_any_thread(random, monkeypatch):
    seen, real = [], hal.softmax_backward

    def spy(*args, **kwargs):
        seen.append(hal.current_options().direct_only)
        return real(*args, **kwargs)

    monkeypatch.setattr(hal, "softmax_backward", spy)
    with hal.options(direct_only=True):
        loss = hal_torch.softmax(random(3, 4)).square().sum()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(loss.backward).result()
    assert seen == [True]


def test_torchs_deterministic_mode_is_hals_too(monkeypatch):
    seen, real = [], hal.softmax

    def spy(*args, **kwargs):
        seen.append(hal.current_options().deterministic)
        return real(*args, **kwargs)

    monkeypatch.setattr(hal, "softmax", spy)
    hal_torch.softmax(torch.ones(3))
    torch.use_deterministic_algorithms(True)
    try:
        hal_torch.softmax(torch.ones(3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == [False, True]


def test_a_current_stream_of_hals_does_not_make_the_cpus_operators_asynchronous():
    cpu = hal.device("cpu")
    with cpu.stream(profiling=True) as stream:
        assert hal_torch.current_stream(torch.ones(1)) is cpu.default_stream
        assert hal_torch.softmax(torch.zeros(4)).tolist() == [0.25] * 4
    assert stream.profile() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"w": torch.ones(4, 2, 3, 3)}, "x has 3 channels"),
        ({"w": torch.ones(4, 3, 3)}, "spatial axes"),
        ({"w": torch.ones(4, 3, 3, 3).double()}, "x is float32, but w is float64"),
        ({"x": torch.ones(1, 3, 5, 5).int()}, "torch.int32"),
        ({"stride": (1, 1, 1)}, "stride is"),
        ({"bias": [1, 2, 3, 4]}, "bias is of type list"),
        ({"x": torch.ones(1, 3, 5, 5).numpy()}, "x is of type ndarray"),
        ({"stride": 0}, "stride is"),
        ({"stride": 1.0}, "stride is 1.0"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": -1}, "padding is"),
        ({"layout": "CHWN"}, "layout is 'CHWN'"),
        ({"activation": "elu"}, "activation is 'elu'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(hal.ArgumentError, match=message):
        hal_torch.conv(**{"x": torch.ones(1, 3, 5, 5), "w": torch.ones(4, 3, 3, 3), **arguments})


def test_a_leased_device_has_a_torch_name(device):
    with hal.lease(backend=device, timeout=120) as lease:
        tensor = torch.ones(2, device=hal_torch.torch_device(lease.device))
        assert tensor.device.type == device
        assert hal_torch.current_stream(tensor).device is lease.device


def test_a_device_that_torch_does_not_know_is_refused(hal_sim):
    with pytest.raises(hal.UnsupportedError, match="no name for sim:0"):
        hal_torch.torch_device("sim:0")


def test_torchs_backend_slots_are_left_free():
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    assert not hasattr(torch.backends, "hal")

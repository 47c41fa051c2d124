"""Converted models under torch's transforms, tracers and exporters, against plain ones."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import hal_core as hal
from hal_core.integrations import torch as hal_torch

# Torch's own notices about TorchScript, which its forward mode and older exporter use.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
GEOMETRY = ([2, 1], [1, 0, 2, 1], [1, 2], 2, True)


def network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same"),
        nn.GroupNorm(2, 4),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.Softmax2d(),
        nn.Conv2d(2, 3, 3, 2, 1, padding_mode="reflect"),
        nn.Flatten(),
        nn.LayerNorm(48),
        nn.Linear(48, 5),
        nn.LogSoftmax(1),
    )


@pytest.fixture
def models(device):
    """A plain model, the same one converted, and an input."""
    torch.manual_seed(0)
    plain = network().to(device, torch.float64).eval()
    x = torch.randn(2, 2, 4, 4, dtype=torch.float64, device=device)
    return plain, hal_torch.convert(copy.deepcopy(plain)), x


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(2, 2, 3, 3))

    def forward(self, x):
        y = hal_torch.conv(x, self.w, padding=((2, 0), 1), flip=True, residual=x, activation="relu")
        return hal_torch.log_softmax(y, dim=1)


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def batched_gradients(function, x):
    y = function(x := x.clone().requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y, y.sin()]).detach(), is_grads_batched=True)


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "dual tensors": dual,
    "compiled dual tensors": lambda f, x: torch.compile(dual, backend="aot_eager")(f[:1], x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x)[0, 0])(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "batched gradients": batched_gradients,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_of_the_plain_model(models, name):
    plain, converted, x = models
    torch.testing.assert_close(TRANSFORMS[name](converted, x), TRANSFORMS[name](plain, x))


def test_each_registered_operator_has_the_derivative_of_its_kernel(device):
    x, w, y, bias = (
        torch.randn(shape, dtype=torch.float64, device=device)
        for shape in [(2, 4, 7, 5), (6, 2, 3, 2), (2, 6, 3, 6), (6,)]
    )
    ops = torch.ops.hal
    for function, operands in [
        (lambda *t: ops.conv(*t, "gelu_tanh", *GEOMETRY), (x, w, bias, y)),
        (lambda *t: ops.conv_backward_data(*t, x.shape, *GEOMETRY), (y, w)),
        (lambda *t: ops.conv_backward_weights(*t, w.shape, *GEOMETRY), (x, y)),
        (lambda t: ops.softmax(t, 1), (x,)),
        (lambda t: ops.log_softmax(t, 1), (x,)),
        (lambda *t: ops.softmax_backward(*t, 1, False), (x, x.sin())),
        (lambda *t: ops.softmax_backward(*t, 1, True), (x, x.sin())),
    ]:
        tangents = tuple(map(torch.randn_like, operands))
        behind, here, ahead = (
            function(*(t + step * dt for t, dt in zip(operands, tangents, strict=True)))
            for step in (-1e-6, 0, 1e-6)
        )
        got = torch.func.jvp(function, operands, tangents)
        torch.testing.assert_close(got, (here, (ahead - behind) / 2e-6), rtol=1e-6, atol=1e-6)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "hal":
            self.seen.append(function.name().removeprefix("hal::"))
        return function(*args, **kwargs or {})


TRACERS = {
    "symbolic_trace": lambda model, x: copy.deepcopy(torch.fx.symbolic_trace(model)),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("name", TRACERS)
def test_a_traced_model_still_runs_on_hal(models, name):
    plain, converted, x = models
    functions = Functions().to(x)
    traced = TRACERS[name](nn.Sequential(functions, converted), x)
    with Watcher() as watcher:
        y = traced(-x)
    torch.testing.assert_close(y, plain(functions(-x)))
    assert watcher.seen == [
        *("conv", "log_softmax"),
        *("conv", "conv_backward_data", "softmax", "conv", "log_softmax"),
    ]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscripts_tracer_records_torchs_own_operators(models):
    plain, converted, x = models
    traced = torch.jit.trace(converted, x, check_trace=False)
    assert "hal::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(-x[:1]), plain(-x[:1]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:Constant folding")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.long)])
def test_onnx_exporters_write_standard_operators(needs, tmp_path, dynamo):
    needs("onnxruntime")
    needs("onnxscript" if dynamo else "onnx")
    import onnxruntime

    torch.manual_seed(0)
    model, x = nn.Sequential(Functions(), network()).eval(), torch.randn(2, 2, 4, 4)
    expected, path = model.double()(-x.double()).float(), tmp_path / "model.onnx"
    hal_torch.convert(model.float())
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    (got,) = onnxruntime.InferenceSession(path).run(None, {"x": -x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), expected, rtol=1e-4, atol=1e-4)


def test_flops_are_counted_in_both_passes(models):
    def count(model):
        with FlopCounterMode(display=False) as counter:
            y = model(x.requires_grad_())
            forward = counter.get_total_flops()
            y.sum().backward()
        return forward, counter.get_total_flops()

    plain, converted, x = models
    assert count(converted) == count(plain)


def test_lazy_tensors_are_read_by_their_values():
    negated = torch.complex(torch.zeros(3), torch.arange(3.0)).conj().imag
    torch.testing.assert_close(hal_torch.softmax(negated), torch.tensor([0.0, -1, -2]).softmax(0))
    x = torch.ones(3, requires_grad=True)
    hal_torch.softmax(x).sgn().sum().backward()  # Its gradient is zeros without memory.
    assert x.grad.tolist() == [0, 0, 0]


def test_reverting_restores_torchs_own_modules(models):
    plain, converted, x = models
    assert hal_torch.revert(converted) is converted
    assert list(map(type, converted)) == list(map(type, plain))
    file = io.BytesIO()
    torch.save(converted, file)
    assert b"hal_core" not in file.getvalue()
    torch.testing.assert_close(torch.jit.script(converted)(x), plain(x))
    with pytest.raises(hal.ArgumentError, match=r"revert: .* not a torch\.nn\.Module"):
        hal_torch.revert(len)

"""Converted models, against the same models on torch's own kernels."""

import contextlib
import copy
import io
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hal_core as hal
from hal_core.integrations import torch as hal_torch

STEPS = 6
STALL_CYCLES = 2_000_000_000  # about a second


@pytest.fixture(autouse=True)
def peer_in_full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def calls(monkeypatch):
    """Count the operations that reach hal, from any thread."""
    counts = Counter()

    def counted(name, real):
        def call(*args, **kwargs):
            counts[name] += 1
            return real(*args, **kwargs)

        return call

    for name in ("conv", "conv_backward_data", "conv_backward_weights", "softmax_backward"):
        monkeypatch.setattr(hal, name, counted(name, getattr(hal, name)))
    return counts


def network():
    # Smooth throughout: a ReLU that flips on a rounding error would part the two runs.
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(inplace=True),
        nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8),
        nn.SiLU(inplace=True),
        nn.Conv2d(8, 5, 4),
        nn.Flatten(),
        nn.LogSoftmax(dim=1),
    )


def train(model, device, around_forward=contextlib.nullcontext):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(16, 3, 8, 8, generator=generator).to(device)
    labels = torch.randint(5, (16,), generator=generator).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        with around_forward():
            loss = F.nll_loss(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def plain_and_converted(device, memory_format=torch.contiguous_format):
    plain = network().to(device, memory_format=memory_format)
    return plain, hal_torch.convert(copy.deepcopy(plain))


def assert_follows(losses, expected, calls, rtol=1e-4):
    assert expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(losses, expected, rtol=rtol, atol=0)
    assert calls == {
        "conv": 3 * STEPS,
        "conv_backward_data": 2 * STEPS,
        "conv_backward_weights": 3 * STEPS,
        "softmax_backward": STEPS,
    }


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_follows_plain_pytorch(device, calls, memory_format):
    plain, converted = plain_and_converted(device, memory_format)
    assert_follows(train(converted, device), train(plain, device), calls)


def test_compiled_training_follows_plain_pytorch(device, calls, monkeypatch, tmp_path):
    # Torch's cache does not notice a change to an operator's fake kernel or gradient.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    plain, converted = plain_and_converted(device)
    # Scalar code, since probing and parsing the vector headers takes most of a minute.
    quick = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    compiled = torch.compile(converted, fullgraph=True, options=quick)
    assert_follows(train(compiled, device), train(plain, device), calls)


def test_one_compiled_graph_serves_every_size(device):
    def forward(x, w):
        return hal_torch.softmax(hal_torch.conv(x, w, stride=2, padding=1, activation="relu"), 1)

    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    w = torch.randn(4, 3, 3, 3, device=device)
    for stance, batch, height, width in [("default", 2, 9, 8), ("fail_on_recompile", 5, 12, 7)]:
        x = torch.randn(batch, 3, height, width, device=device)
        with torch.compiler.set_stance(stance):
            got = compiled(x, w)
        torch.testing.assert_close(got, F.conv2d(x, w, None, 2, 1).relu().softmax(1))


def test_training_under_autocast_follows_plain_pytorch(device, calls):
    def autocast():
        return torch.autocast(device, torch.bfloat16)

    plain, converted = plain_and_converted(device)
    with autocast():
        x = torch.ones(2, 3, 8, 8, device=device)
        assert converted[0](x).dtype == torch.bfloat16
        assert converted[-1](x.bfloat16()).dtype == plain[-1](x.bfloat16()).dtype
    calls.clear()
    assert_follows(train(converted, device, autocast), train(plain, device, autocast), calls, 5e-2)


@pytest.mark.gpu
def test_training_on_a_side_stream_follows_plain_pytorch(calls):
    @contextlib.contextmanager
    def delayed():  # Work on any other stream would now run ahead of its inputs.
        torch.cuda._sleep(STALL_CYCLES // 50)
        yield

    plain, converted = plain_and_converted("cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        losses = train(converted, "cuda", delayed)
    assert_follows(losses, train(plain, "cuda"), calls)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [False, True])
def test_both_passes_queue_behind_a_stalled_stream_and_the_host_goes_on(side):
    def step(conv, softmax, scale):
        y = softmax(conv(x * scale, w), 1)
        return y, *torch.autograd.grad(y.square().sum(), (x, w))

    stream = torch.cuda.Stream() if side else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        x = torch.randn(2, 8, 6, 6, device="cuda", requires_grad=True)
        w = torch.randn(8, 8, 3, 3, device="cuda", requires_grad=True)
        assert hal_torch.current_stream(x).handle == stream.cuda_stream
        for _ in range(2):  # Loading a kernel or growing a pool may wait.
            step(hal_torch.conv, hal_torch.softmax, 1.0)
            torch.cuda.synchronize()
        torch.cuda._sleep(2 * STALL_CYCLES)
        stall = stream.record_event()
        got = step(hal_torch.conv, hal_torch.softmax, 0.1)
        assert not stall.query()
        torch.testing.assert_close(got, step(F.conv2d, F.softmax, 0.1), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
def test_a_capture_by_torch_is_refused_before_it_is_harmed():
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        x += 1
        with pytest.raises(hal.CaptureError, match="PyTorch captures"):
            hal_torch.softmax(x)
    graph.replay()
    assert x.tolist() == [1] * 4


@pytest.mark.gpu
def test_the_compiler_keeps_the_operators_out_of_the_graphs_that_it_captures():
    def forward(x):
        return hal_torch.softmax(x.sin(), 1).cos()

    options = {"triton.cudagraphs": True, "compile_threads": 1}
    compiled = torch.compile(forward, fullgraph=True, options=options)
    for _ in range(4):  # It warms up, records, and then replays.
        x = torch.randn(4, 8, device="cuda")
        torch.testing.assert_close(compiled(x), x.sin().softmax(1).cos())


MODULES = {
    "1-D same": (lambda: nn.Conv1d(2, 4, 4, padding="same", dilation=3), (2, 2, 9)),
    "reflected": (lambda: nn.Conv2d(2, 4, 3, padding=(1, 2), padding_mode="reflect"), (2, 2, 5, 5)),
    "unbatched": (lambda: nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular"), (2, 5, 5)),
    "3-D": (lambda: nn.Conv3d(2, 4, 2, stride=(1, 2, 1), bias=False), (1, 2, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, (1, 0), 1, groups=2), (2, 4, 3, 4)),
    "transposed past a stride": (lambda: nn.ConvTranspose1d(2, 3, 2, 1, 0, 2, dilation=3), (2, 4)),
    "transposed 3-D": (lambda: nn.ConvTranspose3d(2, 2, 2, 2, bias=False), (1, 2, 2, 2, 2)),
    "softmax": (lambda: nn.Softmax(1), (2, 3, 4)),
    "softmax without an axis": (nn.Softmax, (2, 3, 4)),
    "log-softmax": (lambda: nn.LogSoftmax(-1), (2, 3)),
    "softmax over channels": (nn.Softmax2d, (2, 3, 4, 4)),
}


@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODULES)
def test_a_converted_module_gives_the_same_values_and_gradients(device, calls, name):
    make, shape = MODULES[name]
    plain, x = make().double(), torch.randn(shape, dtype=torch.float64)
    converted = hal_torch.convert(copy.deepcopy(plain).to(device))
    results = []
    for module, place in [(converted, device), (plain, "cpu")]:
        operand = x.to(place, copy=True).requires_grad_()
        y = module(operand)
        results.append([y, *torch.autograd.grad(y.sin().sum(), [operand, *module.parameters()])])
    torch.testing.assert_close(*results, check_device=False)
    assert calls


def test_a_transposed_convolution_takes_an_output_size():
    plain, x = nn.ConvTranspose2d(2, 2, 3, stride=2).double(), torch.randn(1, 2, 3, 3).double()
    expected = plain(x, output_size=(8, 7))
    torch.testing.assert_close(hal_torch.convert(plain)(x, output_size=(8, 7)), expected)


def test_converting_keeps_parameters_hooks_and_saving():
    model, seen = network().eval(), []
    parameters, keys = list(model.parameters()), list(model.state_dict())
    hook = model[0].register_forward_hook(lambda *_: seen.append("hook"))
    assert hal_torch.convert(hal_torch.convert(model)) is model
    x = torch.randn(16, 3, 8, 8)
    y = model(x)
    assert seen == ["hook"]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    hook.remove()
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=False)(x), y)


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.Softmax):
        def forward(self, x):
            return 2 * super().forward(x)

    assert hal_torch.convert(Doubled(0))(torch.zeros(2)).tolist() == [1, 1]


def test_only_modules_can_be_converted():
    with pytest.raises(hal.ArgumentError, match=r"not a torch\.nn\.Module"):
        hal_torch.convert(F.conv2d)


LAYERS = {
    "linear": (lambda: nn.Linear(256, 64), (2, 256, 256)),
    "layer_norm": (lambda: nn.LayerNorm((4, 256), eps=0.1), (256, 4, 256)),
    "rms_norm": (lambda: nn.RMSNorm(256), (4, 256, 256)),
    "group_norm": (lambda: nn.GroupNorm(4, 16, eps=0.1), (4, 16, 64, 64)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_linear_and_norm_modules_run_on_hal_only_in_large_inference(monkeypatch, name):
    def runs_on_hal(x):
        seen.clear()
        got, expected = converted(x), plain(x)
        torch.testing.assert_close(got, expected, check_stride=True)
        assert got.requires_grad == expected.requires_grad
        return bool(seen)

    seen, real = [], getattr(hal, name)
    monkeypatch.setattr(hal, name, lambda *args, **kwargs: seen.append(real(*args, **kwargs)))
    make, shape = LAYERS[name]
    plain, x = make(), torch.randn(shape)
    for parameter in plain.parameters():
        parameter.data.uniform_(-0.1, 0.1)
    converted = hal_torch.convert(copy.deepcopy(plain))
    assert not runs_on_hal(x)
    with torch.inference_mode():
        assert runs_on_hal(x)
        assert runs_on_hal(x * 1e-4)  # which shows the epsilon
        assert not runs_on_hal(x[:1])
        runs_on_hal(x.mT.contiguous().mT)
        with torch.autocast("cpu"):
            assert not runs_on_hal(x)
        with pytest.raises(RuntimeError):
            converted(x.reshape(-1, 2))

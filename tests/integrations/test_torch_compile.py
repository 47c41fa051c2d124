"""What `torch.compile(backend="hal")` promises, on small functions."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hal_core as hal
from hal_core.integrations.torch import explain, refresh
from hal_core.integrations.torch.compiler import parts, weights

pytestmark = pytest.mark.long


class Target:
    """A device of hal's, and where torch keeps the tensors for it."""

    def __init__(self, name):
        self.device = hal.device(name)
        self.place = "cuda" if name == "cuda" else "cpu"

    def compile(self, function, dynamic=None, **options):
        options = {"device": str(self.device), "strict": True} | options
        return torch.compile(function, backend="hal", dynamic=dynamic, options=options)

    def randn(self, *shape, **settings):
        return torch.randn(shape, device=self.place, **settings)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    if request.param == "sim":
        request.getfixturevalue("hal_sim")
    return Target(request.param)


@pytest.fixture
def cpu():
    return Target("cpu")


@pytest.fixture
def foreign(hal_sim):
    return Target("sim")


@pytest.fixture
def uploads(monkeypatch):
    """The shapes that are sent to a device."""
    shapes, send = [], hal.Device.tensor

    def noted(self, array, *args, **kwargs):
        shapes.append(array.shape)
        return send(self, array, *args, **kwargs)

    monkeypatch.setattr(hal.Device, "tensor", noted)
    return shapes


class Scale(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.w = nn.Parameter(torch.full((100,), value))

    def forward(self, x):
        return (x * self.w).mean()


def in_torch(function, *args):
    return [step.operations[0] for step in explain(function, *args).steps if step.entry == "torch"]


def gradients(function, *inputs):
    torch.manual_seed(1)
    y = function(*inputs)
    return y, torch.autograd.grad(y.float().square().sum(), [x for x in inputs if x.requires_grad])


def test_torch_finds_the_backend_and_hal_device_chooses_where_it_runs(python):
    program = """
        import torch
        compiled = torch.compile(lambda x: x * 2 + 1, backend="hal")
        assert compiled(torch.ones(2)).tolist() == [3, 3]
        from hal_core.integrations.torch import explain
        print(*{step.device for step in explain(compiled, torch.ones(2)).steps})
    """
    assert python(program, HAL_SIM_DEVICES=1, HAL_DEVICE="sim").stdout.strip() == "sim:0"


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_changed_weights_are_seen(target, freeze):
    model, x = Scale(2.0).to(target.place), torch.tensor(3.0, device=target.place)
    compiled = target.compile(model, freeze=freeze)
    results = [compiled(x)]
    model.load_state_dict(Scale(5.0).state_dict())
    results.append(compiled(x))
    model.load_state_dict(Scale(7.0).to(target.place).state_dict(), assign=True)
    results.append(compiled(x))
    model.w.data.mul_(2)
    refresh()
    results.append(compiled(x))
    model.w.grad = torch.ones_like(model.w)
    torch.optim.SGD(model.parameters(), 4, fused=True).step()
    results.append(compiled(x))
    assert [y.item() for y in results] == pytest.approx([6, 15, 21, 42, 30])


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Parameter(torch.arange(4.0)), nn.Parameter(torch.ones(()))
        self.register_buffer("first", torch.tensor(0))

    def forward(self, numbers, total=None):
        found = self.table[numbers - self.first] * self.gain
        return found if total is None else total.add_(found)


@pytest.mark.parametrize("writes", [False, True])
@torch.no_grad()
def test_a_change_of_any_frozen_weight_takes_effect_at_once_and_only_once(target, writes):
    model, numbers = Lookup().to(target.place), torch.tensor([1, 3], device=target.place)
    compiled = target.compile(model, freeze=True)
    changes = [
        *[lambda: None] * 2,
        lambda: model.gain.mul_(2),
        lambda: model.table.add_(1),
        lambda: (model.first.add_(100), numbers.add_(100)),
    ]
    for change in changes:
        change()
        total = [torch.zeros(2, device=target.place)] * writes
        assert_close(compiled(numbers, *total), model(numbers))
        target.device.synchronize()  # It would raise an index that was out of range.


@torch.no_grad()
def test_frozen_instances_keep_their_own_weights_and_only_while_they_live(target):
    models = [Scale(value).to(target.place) for value in (2.0, 5.0)]
    x = torch.tensor(3.0, device=target.place)
    run = target.compile(lambda model, x: model(x), freeze=True)
    assert [run(models[n], x).item() for n in (0, 1, 0, 1)] == pytest.approx([6, 15, 6, 15])
    memory = weakref.ref(models.pop().w.untyped_storage())
    target.device.synchronize()
    gc.collect()
    assert memory() is None


@torch.no_grad()
def test_a_models_graphs_share_their_frozen_weights(target, monkeypatch):
    refresh()  # Other models have counted towards the present store.
    stores, find = set(), weights.constants_for
    monkeypatch.setattr(weights, "constants_for", lambda x: stores.add(kept := find(x)) or kept)
    model = nn.Linear(256, 256).to(target.place)
    compiled = target.compile(model, dynamic=False, freeze=True)
    for rows in (2, 3):
        x = target.randn(rows, 256)
        assert_close(compiled(x), model(x))
    assert 1 <= sum(store.made_bytes for store in stores) / model.weight.nbytes < 2


@torch.no_grad()
def test_a_new_graph_takes_no_frozen_weight_that_has_changed(target):
    model = nn.Linear(256, 256).to(target.place)
    compiled = target.compile(model, dynamic=False, freeze=True)

    def replace_in_the_same_memory():
        model.weight = nn.Parameter(model.weight.data.neg_())

    def take_a_fused_step():
        model.weight.grad = torch.full_like(model.weight, 0.01)
        torch.optim.SGD([model.weight], 1, fused=True).step()

    changes = [
        lambda: None,
        lambda: model.weight.mul_(2),
        lambda: (model.weight.data.neg_(), refresh()),
        replace_in_the_same_memory,
        take_a_fused_step,
    ]
    for rows, change in enumerate(changes, 2):
        change()
        x = target.randn(rows, 256)
        assert_close(compiled(x), model(x))


@torch.no_grad()
def test_freezing_folds_batch_norm_into_the_convolution(cpu):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()).eval()
    x = torch.randn(1, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    plain, frozen = (explain(cpu.compile(model, freeze=freeze), x) for freeze in (False, True))
    assert len(frozen) == 1 < len(plain)


def test_a_later_call_overwrites_no_result(target):
    double = target.compile(lambda x: 2 * x)
    inputs = [torch.tensor([float(n)], device=target.place) for n in (1, 2, 3, 4)]
    assert [y.item() for y in list(map(double, inputs))] == [2, 4, 6, 8]
    assert double(double(double(inputs[0]))).item() == 8


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_and_floats_may_be_symbols(target, dynamic):
    compiled = target.compile(lambda x, gain: (x.sum(0) / len(x) + len(x)) * gain, dynamic)
    for n, gain in zip((4, 3, 7, 1, 4), (1.0, 1.0, 0.5, 2.0, 4.0), strict=True):
        y = compiled(torch.ones(n, 2, device=target.place), gain)
        assert y.tolist() == pytest.approx([(1 + n) * gain] * 2)


def test_gradients_follow_symbolic_sizes(target):
    def function(x, w):
        return functional.layer_norm(x.flatten(0, 1) @ w.T, (4,))[1:].cumsum(0)

    compiled, w = target.compile(function, True), target.randn(4, 6, requires_grad=True)
    for shape in ((2, 3, 6), (5, 7, 6)):
        x = target.randn(*shape, requires_grad=True)
        assert_close(gradients(compiled, x, w), gradients(function, x, w), rtol=1e-4, atol=1e-3)


def test_a_new_length_traces_only_what_depends_on_it_and_once_for_all_layers(cpu, monkeypatch):
    def decode(x, caches, weights):
        grown = []
        for cache, w in zip(caches, weights, strict=True):
            x = (x @ w).tanh()
            grown.append(torch.cat([cache, x]))
            x = ((grown[-1].mean(0, keepdim=True) @ w).sin() + 1) * 2
        return x, grown

    traced, trace = [], parts.trace
    monkeypatch.setattr(parts, "trace", lambda *args: traced.append(args[1]) or trace(*args))
    compiled, x, weights = cpu.compile(decode), torch.randn(1, 8), list(torch.randn(5, 8, 8))
    caches = [torch.randn(2, 8) for _ in weights]
    for _ in range(4):
        traced.clear()
        expected = decode(x, caches, weights)
        x, caches = compiled(x, caches, weights)
        assert_close((x, caches), expected, rtol=1e-4, atol=1e-4)
    assert len(traced) == 1 and not any("mm" in label for label in traced[0])


def test_outputs_have_torchs_strides_and_share_memory_as_in_torch(target):
    def function(x):
        y = x.permute(0, 3, 1, 2) + 1
        return y, y[:, ::2], y.sum(0).expand(3, -1, -1, -1), x[0], x.clone(), y.mT.contiguous()

    x = target.randn(2, 3, 4, 5)
    ours = target.compile(function)(x)
    assert_close(ours, function(x), check_stride=True)
    addresses = [y.untyped_storage().data_ptr() for y in (*ours, x)]
    assert [addresses.index(address) for address in addresses] == [0, 0, 2, 3, 4, 5, 3]


def test_inputs_are_written(target):
    def function(a, b):
        before = a.clone()
        a.copy_(b)
        b.copy_(before)
        b[1:].mul_(2)
        return before, a

    compiled, whole = target.compile(function), target.randn(4, 3)
    for pick in (lambda x: (x[0].clone(), x[1].clone()), lambda x: (x[:, 0], x.clone()[:, 1])):
        ours, theirs = pick(whole.clone()), pick(whole.clone())
        assert_close((compiled(*ours), ours), (function(*theirs), theirs))


def test_an_operator_that_hal_lacks_runs_in_torch_with_one_warning(target):
    def function(x):
        return (x * 2).sort().values.sin().sort().values + x[x > 0].sum()

    x, compiled = target.randn(9), target.compile(function, strict=False)
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        pytest.warns(hal.HalWarning) as warned,
    ):
        assert_close(compiled(x), function(x))
        names = in_torch(compiled, x)
    assert sum("aten.sort" in str(warning.message) for warning in warned) == 1
    assert names.count("aten.sort.default") == 2
    with pytest.raises(hal.UnsupportedError, match=r"aten\.sort.*strict"):
        target.compile(function)(x)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"frozen": True}, hal.ArgumentError, "no option 'frozen'. It has: device, freeze, strict"),
        ({"strict": "no"}, hal.ArgumentError, "'strict' is 'no', but must be True or False"),
        ({"device": "abacus"}, hal.DeviceNotFoundError, "abacus"),
    ],
)
def test_a_bad_option_is_named(options, error, text):
    with pytest.raises(error, match=text):
        torch.compile(lambda x: x + 1, backend="hal", options=options)(torch.ones(1))


@pytest.mark.parametrize("name", ["cpu", "sim"])
@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_raises_and_the_next_call_works(hal_sim, name, index):
    compiled, table = (
        Target(name).compile(lambda i, t: functional.embedding(i, t) + 1),
        torch.eye(3),
    )
    with pytest.raises(hal.HalError, match="out of range"):
        compiled(torch.tensor([index]), table)
    assert compiled(torch.tensor([1]), table).tolist() == [[1, 2, 1]]


@pytest.mark.filterwarnings("ignore::hal_core.HalWarning")
def test_an_index_out_of_range_raises_through_later_parts(cpu):
    def function(indices, table):
        return table[indices].sin() + table.sin().sort().values

    with pytest.raises(hal.HalError, match="out of range"):
        cpu.compile(function, strict=False)(torch.tensor([3]), torch.eye(3))


def test_dropout_draws_what_eager_does_and_cuts_no_part(target):
    def function(x):
        noise = x.new_empty(len(x), 1).bernoulli_(0.5)
        return functional.dropout(functional.dropout(x.sin(), 0.3) + noise, 0.5)

    x, compiled = target.randn(8, 16, requires_grad=True), target.compile(function)
    assert_close(gradients(compiled, x), gradients(function, x))
    assert not torch.equal(compiled(x), compiled(x))
    is_torchs = [step.entry == "torch" for step in explain(compiled, x).steps]
    assert is_torchs == sorted(is_torchs, reverse=True)


def test_checkpointing_draws_the_same_numbers_again(target):
    def function(x):
        return checkpoint(lambda x: functional.dropout(x.sin(), 0.5).cos(), x, use_reentrant=False)

    x = target.randn(8, 16, requires_grad=True)
    y, (gradient,) = gradients(target.compile(function), x)
    kept = 2 * x.sin() * (y != 1)
    assert_close((y, gradient), (kept.cos(), -4 * y * kept.sin() * x.cos()))


def test_whole_numbers_are_spaced_as_in_eager_torch(cpu):
    def function(x):
        return x + torch.linspace(4.3, -3, 50, dtype=torch.int64)

    x = torch.zeros(50, dtype=torch.int64)
    assert torch.equal(cpu.compile(function)(x), function(x))


def test_numbers_and_scalars_promote_as_in_torch(cpu):
    def function(x, scalar):
        classes = functional.one_hot(x.long(), 4)
        return x * scalar, x > scalar, x.long() * scalar, x.byte() + -3, x.byte() & -2, classes

    inputs = torch.tensor([0.5, 3.0]).half(), torch.tensor(1.5).double()
    assert_close(cpu.compile(function)(*inputs), function(*inputs))


def test_attentions_dropout_is_the_same_in_both_passes(target):
    def function(q, v):
        return functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    q = target.randn(1, 1, 8, 8)
    v = torch.eye(8, device=target.place)[None, None].requires_grad_()
    kept = target.compile(function)(q, v)
    kept.sum().backward()
    assert 0 < kept.count_nonzero() < 64
    assert_close(v.grad[..., 0], kept.sum(-2))


def test_autocast_gives_eagers_types_and_values(target):
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4))
    model, x = model.to(target.place), target.randn(8, 16, requires_grad=True)

    def function(x):
        with torch.autocast(target.place, torch.bfloat16):
            return model(x)

    assert_close(gradients(target.compile(function), x), gradients(function, x), rtol=0, atol=0.06)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_torchs_fast_paths_for_transformers_are_taken_apart(target, norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, norm_first=norm_first)
    layer, x = layer.eval().to(target.place), target.randn(2, 5, 16)
    absent = (torch.arange(5) >= torch.tensor([[5], [3]])).to(target.place)

    def function(x):
        return layer(x, src_key_padding_mask=absent), layer.self_attn(x, x, x, absent)

    assert_close(target.compile(function)(x), function(x), rtol=1e-4, atol=1e-4)


def test_forward_mode_gives_the_derivative_or_an_error(cpu):
    x, compiled = torch.tensor([1.0, 2.0]), cpu.compile(lambda x: x * x)
    inside = cpu.compile(lambda x: torch.func.jvp(lambda x: x * x, (x,), (torch.ones(2),))[1])
    assert inside(x).tolist() == [2, 4]
    # Which of the two depends on whether this version of Dynamo steps aside.
    with contextlib.suppress(hal.UnsupportedError), forward_ad.dual_level():
        y = compiled(forward_ad.make_dual(x, torch.ones(2)))
        assert forward_ad.unpack_dual(y).tangent.tolist() == [2, 4]


def test_only_inputs_and_changed_weights_travel(foreign, uploads):
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4, bias=False))
    twin, compiled, x = copy.deepcopy(model), foreign.compile(model), torch.randn(3, 6)
    weights = [(4, 5), (5,), (5, 6)]
    for _ in range(2):
        uploads.clear()
        compiled(x).sum().backward()
        # The input for each pass and the result's gradient, but no activation.
        assert sorted(uploads) == sorted([*weights, (3, 6), (3, 6), (3, 4)])
        twin(x).sum().backward()
        for weight in (*model.parameters(), *twin.parameters()):
            weight.data -= 0.1 * weight.grad  # Torch does not count this write.
    with torch.no_grad():
        assert_close(compiled(x), twin(x))
        uploads.clear()
        compiled(x[:2])
    assert uploads == [(2, 6)]


def test_statistics_that_eager_training_changed_travel_again(foreign):
    model, x = nn.BatchNorm1d(4), torch.randn(8, 4) + 3
    compiled = foreign.compile(model)
    for _ in range(2):
        model.train()(x)
        with torch.no_grad():
            assert_close(compiled.eval()(x), model(x))


def test_a_hook_on_saved_tensors_sees_their_values(foreign):
    def function(x):
        return x.sin().exp().cos()

    x = torch.randn(5, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_close(gradients(foreign.compile(function), x), gradients(function, x))


def test_no_input_or_result_is_kept_alive(target):
    compiled, x = target.compile(lambda x: x + 1), target.randn(4)
    compiled(target.randn(4))
    memories = [weakref.ref(y.untyped_storage()) for y in (x, compiled(x))]
    del x
    assert [memory() for memory in memories] == [None, None]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_of_cudas_attention_kernels_is_replaced(kernel):
    def function(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    gpu = Target("cuda")
    inputs = [gpu.randn(2, 4, 128, 64, dtype=torch.half, requires_grad=True) for _ in range(3)]
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, f"{kernel}_ATTENTION")):
        ours, theirs = gradients(gpu.compile(function), *inputs), gradients(function, *inputs)
    assert_close(ours, theirs, rtol=1e-2, atol=3e-2)


@pytest.mark.gpu
def test_work_joins_torchs_current_stream_and_the_host_does_not_wait():
    gpu = Target("cuda")
    compiled, stream = gpu.compile(lambda x, n: (x * n).cumsum(0) + 1), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x, gain = torch.zeros(1000, device="cuda"), torch.tensor(2.0)
        for _ in range(4):
            compiled(x.fill_(0), gain).clone()
        stream.synchronize()
        torch.cuda._sleep(2_000_000_000)
        y = compiled(x.fill_(1), gain).clone()
        assert not stream.query()
        assert y.tolist() == list(range(3, 2003, 2))

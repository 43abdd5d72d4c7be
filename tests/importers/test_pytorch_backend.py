"""torch.compile with Ingot as its backend."""

import tempfile
import warnings

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor

import ingot
from harness import INGOT, QUICK
from ingot import _backend, _export, _watch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The programs that the test has built. A graph that is left to PyTorch fails it."""
    monkeypatch.setenv("INGOT", str(INGOT))
    monkeypatch.setenv("CC", QUICK["CC"])
    made, finish = [], _export.Build.finish
    monkeypatch.setattr(_export.Build, "finish", lambda b: made.append(finish(b)) or made[-1])
    torch.manual_seed(0)
    torch.compiler.reset()
    _backend._reasons.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Ingot leaves")
        yield made


def compiled(f, **options):
    return torch.compile(f, backend=_backend.backend, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def network(place):
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout()).to(place).eval()


@torch.no_grad()
def test_weights_are_never_stale(place, builds):
    module, x = network(place), torch.randn(4, 16, device=place)
    fast = compiled(module)
    for change, count in [
        (lambda: None, 1),
        (lambda: module[0].weight.data_ptr(), 1),
        (lambda: module[0].weight.data.mul_(2), 2),
        (lambda: module[1].running_mean.add_(1), 3),
        (lambda: setattr(module[0].bias, "data", torch.randn(16, device=place)), 4),
        (lambda: module.load_state_dict(network(place).state_dict()), 4),
    ]:
        change()
        assert_same(fast(x), module(x))
        assert len(builds) == count


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_build_that_begins_before_the_first_call(mode, changes, monkeypatch, tmp_path):
    """It is used, unless the weights have changed since. Then nothing is left of it."""
    module, x, started = nn.Linear(4, 4), torch.randn(4), []
    start = _export.Build._start
    monkeypatch.setattr(_export.Build, "_start", lambda b: started.append(start(b)))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def backend(graph, examples):
        run = _backend.backend(graph, examples)
        assert len(started) == 1
        if changes:
            module.weight.data.neg_()
        return run

    with mode():
        assert_same(torch.compile(module, backend=backend)(x), module(x))
    assert len(started) == 1 + changes
    assert len(list(tmp_path.glob("ingot-*"))) == 1


@pytest.mark.slow
@torch.no_grad()
def test_the_callers_autocast_and_default_device_hold(place):
    module, x = nn.Linear(16, 16).to(place), torch.randn(4, 16, device=place)

    def f(x):
        return module(x), torch.arange(3)

    default = "meta" if place == "cpu" else place
    with torch.autocast(place, torch.bfloat16), torch.device(default):
        torch.testing.assert_close(compiled(f)(x), f(x), rtol=2e-2, atol=2e-2)


@torch.no_grad()
def test_a_change_is_seen_by_every_program_that_has_the_weight(place):
    module = network(place)
    fast, small, large = compiled(module), *(torch.randn(n, 16, device=place) for n in (2, 5))
    fast(small)
    module[0].weight.data.neg_()
    assert_same(fast(large), module(large))
    assert_same(fast(small), module(small))


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["freezing", "static address"])
@torch.no_grad()
def test_tensors_that_the_graph_holds_are_never_stale(setting):
    module, x, total = nn.Linear(4, 4), torch.randn(4), torch.zeros(4)
    if setting == "static address":
        for tensor in module.weight, total:
            torch._dynamo.mark_static_address(tensor, guard=True)
    fast = compiled(lambda x: total.add_(module(x)) * 2)
    with inductor.patch(freezing=setting == "freezing"):
        fast(x)
    expected = module(x)
    module.weight.data.neg_()
    expected += module(x)
    assert_same((fast(x), total), (expected * 2, expected))


@pytest.mark.slow
@torch.no_grad()
def test_weights_that_move_in_or_between_storages_are_seen(place):
    module, x = nn.Linear(4, 4).to(place), torch.randn(4, device=place)
    flat, other = torch.randn(40, device=place), torch.randn(4, 4, device=place)
    module.weight.data = flat[:16].view(4, 4)
    fast = compiled(module)
    fast(x)
    _watch.mark(other)
    for weight in flat[16:32].view(4, 4), other:
        module.weight.data = weight
        assert_same(fast(x), module(x))


@pytest.mark.slow
@torch.no_grad()
def test_weights_that_are_in_doubt_at_every_call_are_passed_in(builds):
    module, x = nn.Linear(4, 4), torch.randn(4)
    fast = compiled(module)
    for _ in range(_backend.MAX_DOUBTS + 3):
        module.weight.data_ptr()
        assert_same(fast(x), module(x))
    assert [len(build.model["run"].inputs) for build in builds] == [1, 3]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x.mul_(2)
        y = x + self.calls
        return y, y[1], x.t()


def test_changes_and_views_reach_the_caller(place):
    module, x = Counter().to(place), torch.ones(2, 3, device=place)
    fast = compiled(module)
    fast(x)
    y, row, turned = fast(x)
    row.zero_()
    turned[0] = 9
    assert module.calls == 2
    assert y.tolist() == [[6, 6, 6], [0, 0, 0]]
    assert x.tolist() == [[9, 4, 4], [9, 4, 4]]


def test_results_keep_their_strides_and_their_shared_memory(place):
    def views(a, b):
        low, high = (a * 2).chunk(2, 1)
        return a[1:], (a + b).t(), low, high, high[0], (b - 1).t()[::2]

    fast = compiled(views)
    fast(*torch.randn(6, 4, device=place).chunk(2))
    a, b = (torch.randn(3, 4, device=place) for _ in range(2))
    actual, expected = fast(a, b), views(a, b)
    for results in actual, expected:
        results[4].zero_()
    assert_same(actual, expected)
    assert [x.stride() for x in actual[:5]] == [x.stride() for x in expected[:5]]
    assert actual[5].t().is_contiguous()


def test_a_graph_may_have_only_effects(place):
    def effects(x):
        torch.set_grad_enabled(False)
        x[0] = 3

    x = torch.zeros(2, 2, device=place).t()
    with torch.enable_grad():
        compiled(effects)(x)
        assert not torch.is_grad_enabled()
    assert x.tolist() == [[3, 3], [0, 0]]


@torch.no_grad()
def test_floats_are_built_in_until_they_change(place, builds):
    norm, x = nn.LayerNorm(4).to(place), torch.randn(3, 4, device=place)

    def scaled(x, factor):
        return norm(x) * factor

    fast = compiled(scaled, dynamic=True)
    for factor in 0.5, 0.5, 0.7, 0.9, 0.5:
        assert_same(fast(x, factor), scaled(x, factor))
    assert len(builds) == 2


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_forms_of_transformer_layers(norm_first):
    kind = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0, kind, batch_first=True, norm_first=norm_first)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    later, attention = torch.ones(3, 3).triu(1).bool(), layer.eval().self_attn

    def both(x):
        return layer(x, src_key_padding_mask=padding), attention(x, x, x, attn_mask=later)

    assert_same(compiled(both)(x), both(x))


def test_what_cannot_be_compiled_is_left_to_pytorch_and_said_once(builds):
    def mixed(x):
        y = x.lgamma()
        torch._dynamo.graph_break()
        return y * 2

    fast, x = compiled(mixed), torch.rand(3)
    with pytest.warns(UserWarning, match=r"(?s)Ingot leaves.*aten\.lgamma"):
        assert_same(fast(x), mixed(x))
    assert_same(fast(x), mixed(x))
    assert len(builds) == 1


def test_training_is_refused():
    module, x = network("cpu"), torch.randn(4, 16)
    y = compiled(module)(x)
    assert_same(y, module(x))
    with pytest.raises(RuntimeError, match="Ingot only infers"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="Ingot only infers"):
        compiled(module.train())(x)


def test_what_wants_no_gradient_gets_none():
    module, x = nn.Linear(4, 4), torch.randn(4)

    def partly(x):
        with torch.no_grad():
            y = module(x)
        return y, module(y)

    assert [y.requires_grad for y in compiled(partly)(x)] == [False, True]


@pytest.mark.gpu
@torch.inference_mode()
def test_calls_follow_the_current_stream():
    module, x = network("cuda"), torch.zeros(4, 16, device="cuda")
    fast, stream = compiled(module), torch.cuda.Stream()
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
        y = fast(x)
    stream.synchronize()
    assert_same(y, module(x))


@pytest.mark.gpu
@torch.no_grad()
def test_a_call_is_one_launch_that_can_be_captured(builds):
    module, x = network("cuda"), torch.zeros(4, 16, device="cuda")
    fast, graph = compiled(module), torch.cuda.CUDAGraph()
    fast(x)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    fast(x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations + 1
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert_same(y, module(x))
    assert len(builds) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_a_gpu_takes_any_address_and_reports_a_fault_at_a_later_call():
    module, ids = nn.Embedding(5, 4).cuda(), torch.arange(6, device="cuda")
    fast = compiled(module)
    assert_same(fast(ids[1:4]), module(ids[1:4]))
    fast(ids[3:])
    torch.cuda.synchronize()
    with pytest.raises(ingot.Fault, match="index"):
        fast(ids[:3])
    assert_same(fast(ids[:3]), module(ids[:3]))

"""Programs from torch.export, as archives and through ingot.compile, against PyTorch itself."""

import copy
import json
import math
import re
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing._internal.two_tensor import TwoTensor

import ingot
from harness import INGOT, QUICK, Program


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    monkeypatch.setenv("INGOT", str(INGOT))
    monkeypatch.setenv("CC", QUICK["CC"])
    torch.manual_seed(0)


class Function(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


def saved(compiler, module, *inputs, decompose=False, **options):
    program = torch.export.export(module, inputs, **options)
    path = compiler.fresh("model.pt2")
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def refusal(compiler, path, *flags):
    return compiler("plan", path, "--target", "cpu", *flags, status=1).stderr


def rewritten(compiler, path, change):
    """A copy of the archive, with change(name, bytes) for each member; None leaves it out."""
    result = compiler.fresh("model.pt2")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return result


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 16)
        self.blocks = nn.ModuleList(nn.ModuleDict({"mix": nn.Linear(16, 16)}) for _ in range(2))
        self.head = nn.Linear(16, 20, bias=False)
        self.head.weight = self.words.weight
        self.turned = nn.Parameter(torch.randn(20, 32)[:, ::2].t())

    def forward(self, IDs, extra, scale=2):
        x = self.words(IDs) + extra["shift"][0] * scale
        for block in self.blocks:
            x = block["mix"](x).relu()
        return {"logits": self.head(x), "more": (x @ self.turned, None, scale)}


def nested_inputs():
    return torch.randint(20, (3,)), {"shift": [torch.randn(16)]}


def test_an_archive_keeps_the_names_of_arguments_results_and_modules(compiler):
    module, (ids, extra) = Nested(), nested_inputs()
    path, source = saved(compiler, module, ids, extra), compiler.fresh("model.ingot")
    inputs = {"IDs": ids.numpy(), "extra_shift_0": extra["shift"][0].numpy()}
    compiler("import", path, "-o", source)
    outputs = compiler.run(source, inputs, weights=source.with_suffix(".safetensors"))
    assert_same(torch.tensor(outputs["logits"]), module(ids, extra)["logits"].detach())
    assert_same(torch.tensor(outputs["more_0"]), module(ids, extra)["more"][0].detach())
    assert re.search(r"# blocks\.1\n +mix_1 = aten_linear\(", source.read_text())
    assert "weights.blocks.1.mix.weight" in source.read_text()
    assert "weights.head" not in source.read_text(), "tied weights are stored once"
    compiler("check", path, "--target", "cpu")


def test_compile_keeps_the_nesting_and_saves_a_build(compiler, tmp_path):
    module, (ids, extra) = Nested(), nested_inputs()
    compiled = ingot.compile(module, (ids, extra), {"scale": 3})
    ids, extra = nested_inputs()
    with torch.no_grad():
        assert_same(compiled(ids, scale=3, extra=extra), module(ids, extra, 3))
    with pytest.raises(ValueError, match="compiled in as 3, but is 4"):
        compiled(ids, extra, 4)
    with pytest.raises(TypeError, match="nested as the examples"):
        compiled(ids, [extra], 3)
    (mine := tmp_path / "Makefile").write_text("mine")
    with pytest.raises(FileExistsError, match="Makefile, which Ingot did not write"):
        compiled.save(tmp_path)
    assert mine.read_text() == "mine" and not (tmp_path / "model.h").exists()
    compiled.save(tmp_path / "kept")
    compiled.save(tmp_path / "kept")
    with ingot.load(tmp_path / "kept"), pytest.raises(ValueError, match="a model has read"):
        compiled.save(tmp_path / "kept")
    del compiled
    given = {"IDs": ids.numpy(), "extra_shift_0": extra["shift"][0].numpy()}
    logits = Program(compiler, tmp_path / "kept", "model").run(given)["logits"]
    assert_same(torch.tensor(logits), module(ids, extra, 3)["logits"].detach())


def writes(x):
    y = x.clone()
    row, column, flat, turned = y[1], y[:, 2], y.view(-1), y.t()
    copied, kept = turned.reshape(-1), y.contiguous()
    row.mul_(2)
    turned[3].add_(column)
    flat[::5] = -1
    y.split(2, 1)[1].neg_()
    y.diagonal().zero_()
    y.permute(1, 0).unsqueeze(0)[0, 1:3].clamp_(min=0)
    copied += 1
    y[y > 1] = 7
    torch.add(row, 1, out=y[0])
    whole = torch.arange(4)
    whole *= 3
    y[3].view(torch.int32).bitwise_and_(0x7FFFFFFF)
    x[2] += 1
    return y, row, column, flat, copied, kept, whole, y[1:].as_strided((2, 2), (1, 2))


@pytest.mark.parametrize("decompose", [False, True])
def test_writes_reach_every_view_and_no_copy(decompose):
    x = torch.randn(4, 4)
    program = torch.export.export(Function(writes), (x.clone(),))
    compiled = ingot.compile(program.run_decompositions() if decompose else program)
    ours, theirs = x.clone(), x.clone()
    assert_same(compiled(ours), writes(theirs))
    assert_same(ours, theirs)


def test_a_write_that_is_not_followed_is_refused():
    def diagonal(x):
        torch.einsum("ii->i", x).zero_()
        return x + 1

    with pytest.raises(ingot.CompileError, match="what einsum gave"):
        ingot.compile(Function(diagonal), torch.randn(3, 3))


def test_a_new_layout_of_an_input_is_refused(compiler):
    path = saved(compiler, Function(lambda x: x.t_() + 1), torch.randn(3, 3))
    assert "changes the shape or strides of an input" in refusal(compiler, path)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("x", torch.randn(12))
        self.register_buffer("cache", torch.zeros(2, 4, 12), persistent=False)
        self.register_buffer("count", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.x.mul_(0.5).add_(x)
        self.cache[1].index_copy_(0, self.count, self.x[None])
        self.count += 1
        return self.cache.sum((0, 1)) + self.count


@pytest.mark.parametrize("decompose", [False, True])
def test_buffers_that_change_are_state(decompose):
    module = Tally()
    program = torch.export.export(copy.deepcopy(module), (torch.randn(12),))
    compiled = ingot.compile(program.run_decompositions() if decompose else program)
    rows = torch.randn(3, 12)
    expected = [module(row) for row in rows]
    assert_same([compiled(row) for row in rows], expected)
    compiled.model.reset()
    assert_same(compiled(rows[0]), expected[0])


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        self.conv = nn.Conv1d(16, 4, 3, padding=1)
        self.places = nn.Embedding(12, 16)

    def forward(self, x):
        batch, tokens = x.shape[:2]
        y = self.layer(x + self.places(torch.arange(tokens)))
        z = torch.cat([self.conv(y.transpose(1, 2)), y[:, :, :4].mT], -1)
        z[:, 0, 1:] = 0
        return y[:, -1], z.reshape(batch, -1) / tokens, y[x[..., 0] > 0], tokens * 2


@pytest.mark.parametrize("decompose", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dims_vary_under_their_bounds(decompose):
    module = Sequence().eval()
    shapes = {"x": {0: Dim("batch", max=3), 1: Dim("tokens", min=3, max=12)}}
    program = torch.export.export(module, (torch.randn(2, 5, 16),), dynamic_shapes=shapes)
    program = program.run_decompositions() if decompose else program
    compiled = ingot.compile(program, flags=["--classes", "1"])
    for x in torch.randn(1, 3, 16), torch.randn(3, 12, 16), torch.randn(2, 7, 16):
        with torch.no_grad():
            assert_same(compiled(x), module(x))
    for tokens in 2, 13:
        with pytest.raises(ingot.SizeError):
            compiled(torch.randn(1, tokens, 16))


class Assuming(nn.Module):
    def forward(self, scale, parts):
        a, b = parts["a"], parts["b"][0]
        return a * scale if math.ceil(a.shape[0] / 4) > 1 else a, b + 1 if b.shape[0] % 3 else b


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_call_that_would_take_another_branch_is_refused(compiler, strict):
    def parts(m, n):
        return {"a": torch.randn(m), "b": [torch.randn(n)]}

    size = {0: Dim.AUTO(max=8)}
    shapes, module = (None, {"a": size, "b": [size]}), Assuming()
    program = torch.export.export(module, (2, parts(6, 4)), dynamic_shapes=shapes, strict=strict)
    compiled, given = ingot.compile(program, flags=["--classes", "1"]), parts(5, 7)
    assert_same(compiled(2, given), module(2, given))
    for sizes in (4, 7), (5, 6):
        with pytest.raises(ingot.SizeError, match="the export assumed"):
            compiled(2, parts(*sizes))

    torch.export.save(program, path := compiler.fresh("model.pt2"))
    path = rewritten(compiler, path, lambda _, data: data.replace(b"math.ceil", b"math.gamma"))
    assert "assumed what cannot be checked" in refusal(compiler, path)


@pytest.mark.slow
def test_an_axis_that_varies_is_not_squeezed():
    module, shapes = Function(torch.squeeze), ({0: Dim("rows", max=4)},)
    compiled = ingot.compile(module, torch.ones(3, 1, 2), dynamic_shapes=shapes)
    assert compiled(torch.ones(2, 1, 2)).shape == (2, 2)
    with pytest.raises(ingot.SizeError, match="squeeze would drop"):
        compiled(torch.ones(1, 1, 2))


def test_a_size_with_no_maximum_needs_a_flag(compiler):
    path = saved(compiler, Function(torch.relu), torch.randn(4), dynamic_shapes=({0: Dim.AUTO},))
    assert "-D x_0=SIZE" in refusal(compiler, path)
    assert "it has x_0" in refusal(compiler, path, "-D", "batch=2")
    x = torch.randn(7)
    outputs = compiler.run(path, {"x": x.numpy()}, "-D", "x_0=9", "--vary", "x_0")
    assert_same(torch.tensor(outputs["output"]), x.relu())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True)
        self.layers = nn.ModuleList(
            [
                nn.LSTM(4, 6, bias=False, proj_size=3),
                nn.GRU(4, 6, 2, bidirectional=True),
                nn.RNN(4, 6),
                nn.RNN(4, 6, bias=False, nonlinearity="relu"),
            ]
        )
        self.cells = nn.ModuleList(kind(4, 6) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell))

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        others = [layer(x) for layer in self.layers] + [cell(x[0]) for cell in self.cells]
        return y, c, torch.cat([h[-2], h[-1]], -1), others


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_recurrent_layers_and_their_states(place):
    module, x = Recurrent().eval(), torch.randn(3, 2, 4)
    expected = module(x)
    actual = ingot.compile(module.to(place), x.to(place))(x.to(place))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)


class Strided(nn.Module):
    def __init__(self, place):
        super().__init__()
        flat = torch.randn(40, device=place)
        self.gaps = nn.Parameter(flat[3:27].view(4, 6)[:, ::2])
        self.register_buffer("spread", torch.randn(4, 1, device=place).expand(4, 3))
        self.constant = torch.randn(6, 4, device=place).t()[:, 3:]

    def forward(self, x):
        return x * self.gaps + self.spread - self.constant


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_weights_that_are_parts_of_their_storage(place):
    module, x = Strided(place), torch.randn(4, 3, device=place)
    assert_same(ingot.compile(module, x)(x), module(x))


class Kept(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("größe/0", weight)
        self.register_buffer("nothing", torch.zeros(0))
        self.constant = torch.randn(4)

    def forward(self, x):
        return torch.cat([x * getattr(self, "größe/0") + self.constant, self.nothing])


def test_stored_tensors_of_any_name_stay_apart_and_a_subclass_is_refused():
    module, x = Kept(torch.randn(4)), torch.randn(4)
    assert_same(ingot.compile(module, x)(x), module(x))
    with pytest.raises(ingot.CompileError, match=r"'größe/0'.*a tensor subclass"):
        ingot.compile(Kept(TwoTensor(x + 1, x + 1)), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "rest", "options"),
    [
        ("efficient", (torch.randn(1, 2, 8, 8), False), {}),
        ("cudnn", (None, False), {"scale": 2.0}),
        # Earlier versions cannot save the types of its results.
        *([("flash", (), {"is_causal": True})] if torch.__version__ >= "2.16" else []),
    ],
)
def test_the_kernels_that_attention_is_decomposed_to(kernel, rest, options):
    op, x = (
        getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention"),
        torch.randn(3, 1, 2, 8, 8),
    )
    compiled = ingot.compile(Function(lambda x: op(*x, *rest, **options)[0]), x)
    assert_same(compiled(x), nn.functional.scaled_dot_product_attention(*x, *rest[:1], **options))


@pytest.mark.gpu
@torch.no_grad()
def test_a_gpu_model_that_is_decomposed():
    module = nn.TransformerEncoderLayer(32, 2, 24, batch_first=True).cuda().eval()
    x = torch.randn(2, 5, 32, device="cuda")
    compiled = ingot.compile(torch.export.export(module, (x,)).run_decompositions())
    assert_same(compiled(x), module(x))


def branches(x):
    y = torch.cond(x.sum() > 0, lambda a: a.cos(), lambda a: a * 2, (x,))
    count = torch.zeros((), dtype=torch.long)
    _, y = torch.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a + i), (count, y))
    return torch.while_loop(lambda i, a: a.max() > 4, lambda i, a: (i + 1, a / 2), (count, y))


def test_conditions_and_loops():
    program = torch.export.export(Function(branches), (torch.randn(3),))
    with pytest.raises(ingot.CompileError, match=r"while_loop: .* --bound N"):
        ingot.compile(program)
    compiled = ingot.compile(program, flags=["--bound", "3"])
    for x in torch.tensor([[1.0, 2, 3], [-20, 1, 2], [-20, 14, 1]]):
        y = (x.cos() if x.sum() > 0 else x * 2) + 3
        trips = next(n for n in range(9) if y.max() / 2**n <= 4)
        assert_same(compiled(x), (torch.tensor(trips), y / 2**trips))
    with pytest.raises(ingot.Fault, match="more trips than its bound of 3"):
        compiled(torch.tensor([-99.0, 50, 0]))


class Widened(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        big = self.up(x).float() * 1e6
        return self.down((big / big.square().mean(-1, keepdim=True).sqrt()).half())


def test_a_16_bit_model_stays_f32_where_it_says_so():
    module, x = Widened().half(), torch.randn(4, 16).half()
    torch.testing.assert_close(ingot.compile(module, x)(x), module(x), rtol=0, atol=4e-3)


def test_defaults_that_depend_on_a_16_bit_type():
    def defaults(x):
        return (x / 0).nan_to_num(), nn.functional.rms_norm(x, [4])

    x = torch.tensor([0.0, 0.01, -0.02, 0.01]).half()
    torch.testing.assert_close(ingot.compile(Function(defaults), x)(x), defaults(x))


def test_comparisons_round_as_pytorch_does():
    def compare(x):
        wide, narrow = x[0], x.float()
        filled = narrow.bfloat16().masked_fill(narrow > 1, -1e4)
        return narrow == wide, wide < narrow, x.half() == 0.1, filled == -1e4, x.long() > x.half()

    x = torch.tensor([0.1, 1, 2049], dtype=torch.float64)
    assert_same(ingot.compile(Function(compare), x)(x), compare(x))


@pytest.mark.slow
def test_compile_decomposes_only_what_is_missing():
    def rare(x):
        y = nn.functional.scaled_dot_product_attention(x, x, x)
        return torch.column_stack([y[0, 0], x[0, 0].arctan()]).max(1)

    x = torch.randn(1, 1, 4, 16)
    compiled = ingot.compile(Function(rare), x)
    assert_same(compiled(x).values, rare(x).values)
    assert "attention" in (compiled.folder / "model.plan.json").read_text()


def test_a_draw_is_refused_only_if_it_is_read(compiler):
    def layer_drop(x):
        torch.rand([])
        return x + 1

    x = torch.rand(3)
    path = saved(compiler, Function(layer_drop), x)
    assert any(
        node.target == torch.ops.aten.rand.default for node in torch.export.load(path).graph.nodes
    )
    (y,) = compiler.run(path, {"x": x.numpy()}).values()
    assert_same(torch.from_numpy(y), x + 1)
    for reads in (lambda x: x + torch.rand([]), lambda x: (x + 1, torch.rand([]))):
        assert "aten.rand.default" in refusal(compiler, saved(compiler, Function(reads), x))


def test_one_message_lists_every_missing_operator(compiler):
    def exotic(x):
        y = torch.cond(x.sum() > 0, lambda a: a.lgamma(), lambda a: a.digamma(), (x,))
        return y.lgamma().erfinv()

    message = refusal(compiler, saved(compiler, nn.Sequential(Function(exotic)), torch.rand(3)))
    assert "3 operators are not supported" in message
    assert "aten.erfinv.default, in 0" in message
    assert "aten.digamma" in message


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3)])
def test_training_mode_is_refused(layer):
    with pytest.raises(ingot.CompileError, match=r"in 0: .* call eval\(\)"):
        ingot.compile(nn.Sequential(layer), torch.randn(2, 3))


def test_damaged_archives_are_refused_with_the_cause(compiler):
    path = saved(compiler, nn.Linear(16, 16), torch.randn(16))

    def replaced(member, old, new):
        return lambda name, data: data.replace(old, new) if name.endswith(member) else data

    def cut(name, data):
        return data[:-4] if name.endswith("weight_0") else data

    def recursive(name, data):
        if not name.endswith("model.json"):
            return data
        program = json.loads(data)
        node = program["graph_module"]["graph"]["nodes"][0]
        node["inputs"][0]["arg"] = node["outputs"][0]
        return json.dumps(program)

    for change, cause in [
        (cut, "reaches past the end of its storage"),
        (recursive, "'linear' is used, but nothing gives it"),
        (lambda name, data: None if "weight_0" in name else data, "lacks the storage of 'weight'"),
        (lambda name, data: None if "models/" in name else data, "no exported program"),
        (replaced("config.json", b'pickle": false', b'pickle": true'), "pickles are never run"),
        (replaced("model.json", b'"major": 8', b'"major": 9'), "version of the format"),
        (replaced("model.json", b'"name": "bias"', b'"name": "x); print(1"'), "no proper name"),
        (replaced("model.json", b"{", b"["), "invalid JSON"),
    ]:
        assert cause in refusal(compiler, rewritten(compiler, path, change))
    path.write_bytes(path.read_bytes()[:-200])
    assert "truncated or damaged" in refusal(compiler, path)

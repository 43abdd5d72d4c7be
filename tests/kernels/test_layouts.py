"""Maps and reductions whose operands are not contiguous along the last axis, and long rows that are
cut into pieces, against NumPy and PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import relative_error
from sweep import Sweep

ROUNDS = pytest.mark.parametrize(
    "rounds", [1, pytest.param(None, marks=pytest.mark.slow, id="all")]
)


def families(plan):
    solutions = {kernel["name"]: kernel["solutions"][0] for kernel in plan["kernels"]}
    return [solutions[c["kernel"]].split()[0] for c in plan["entries"][0]["commands"]]


def distinct(sweep, *shape, dtype=np.float32):
    """Whole numbers that f16 holds, and that differ enough to show one in a wrong place."""
    return sweep.rng.integers(-1000, 1000, shape).astype(dtype)


@ROUNDS
def test_tiles(device, rounds):
    sweep = Sweep(np.random.default_rng(1))
    for shape, order, dtype in [
        ((2, 25, 16, 48), (0, 3, 1, 2), np.float16),
        ((181, 183), (1, 0), np.int64),
        ((3, 104, 108), (1, 2, 0), np.uint8),
        ((120, 96, 3), (2, 0, 1), np.float32),
    ]:
        x = distinct(sweep, *shape, dtype=dtype)
        sweep.expected[f"permute({sweep.input(x)}, {list(order)})"] = x.transpose(order)
    x, bias = distinct(sweep, 5, 136, 7, 7), distinct(sweep, 136, 1, 1)
    sweep.expected[f"f16({sweep.input(x)} + {sweep.weight(bias)})"] = x + bias
    x = distinct(sweep, 90, 777, dtype=np.float16)
    sweep.expected[f"{sweep.input(x)}[:, ::-1][:, 1::2]"] = x[:, ::-1][:, 1::2]
    x, picks = distinct(sweep, 44, 500), sweep.rng.integers(0, 500, 800)
    sweep.expected[f"take({sweep.input(x)}, {sweep.input(picks)}, 1)"] = x[:, picks]
    sweep.verify(device, rounds=rounds, family="tiles")


@ROUNDS
def test_turned_tiles(device, rounds):
    """With edges both ways, two results of different types, and a shuffle's three axes."""
    sweep = Sweep(np.random.default_rng(13))
    x = distinct(sweep, 3, 296, 40, dtype=np.float16)
    turned = f"permute({sweep.input(x)}, [0, 2, 1])"
    sweep.expected[f"f16({turned} + 1)"] = x.transpose(0, 2, 1) + 1
    sweep.expected[f"{turned} > 3"] = x.transpose(0, 2, 1) > 3
    x = distinct(sweep, 2, 392, 48, dtype=np.float16)
    sweep.expected[f"f16(permute({sweep.input(x)}, [0, 2, 1]))"] = x.transpose(0, 2, 1)
    x = distinct(sweep, 2, 10, 12, 35, 2, 2)
    sweep.expected[f"permute({sweep.input(x)}, [0, 3, 1, 4, 2, 5])"] = x.transpose(0, 3, 1, 4, 2, 5)
    sweep.verify(device, rounds=rounds, family="tiles.*turned=1")


@ROUNDS
def test_tiles_of_windows(device, rounds):
    """Taps come out of words, and those in the padding do not change a maximum."""
    sweep = Sweep(np.random.default_rng(12))
    x = distinct(sweep, 2, 18, 20, 48, dtype=np.float16) - 1000
    x[1, 0, 0, 5] = x[0, 7, 19, 40] = np.nan
    padded = np.pad(x, [(0, 0), (1, 1), (2, 2), (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 5), (1, 2))
    text = f"max_pool(channels_first({sweep.input(x)}), [3, 5], 1, [1, 2])"
    sweep.expected[text] = windows.max((-1, -2)).transpose(0, 3, 1, 2)
    picks = sweep.rng.integers(0, 500, 800)
    x = distinct(sweep, 500, 48, dtype=np.float16)
    sweep.expected[f"permute({sweep.input(x)}[{sweep.input(picks)}], [1, 0])"] = x[picks].T
    sweep.verify(device, rounds=rounds, family="tiles")


@ROUNDS
def test_columns(device, rounds):
    sweep = Sweep(np.random.default_rng(2))
    x = distinct(sweep, 3, 150, 40, dtype=np.float16)
    sweep.expected[f"{(name := sweep.input(x))} - amax({name}, 1, true)"] = x - x.max(1)[:, None]
    x = sweep.integers(2, 5, 77, dtype=np.int64)
    sweep.expected[f"{(name := sweep.input(x))} * sum({name}, 1, true)"] = x * x.sum(1)[:, None]
    x = sweep.integers(3001, 24)
    sweep.expected[f"sum({sweep.input(x)}, 0)"] = x.sum(0)
    x = sweep.integers(2, 2100, 6)
    sweep.expected[f"argmax({sweep.input(x)}, 1)"] = x.argmax(1)
    sweep.verify(device, rounds=rounds, family="columns")


def test_long_rows_of_an_odd_length(device):
    sweep = Sweep(np.random.default_rng(14))
    x = distinct(sweep, 5, 999, dtype=np.float16)
    sweep.expected[f"{(name := sweep.input(x))} - amax({name}, 1, true)"] = x - x.max(1)[:, None]
    sweep.verify(device, rounds=1, family="rows row_threads=32 ")


def standardized(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


GROUP_NORM = """entry f(x: f32[2, 41, 23, 40]) -> (y) {
    image = channels_first(x)
    return channels_last(reshape(standardize(reshape(image, [2, 4, -1])), image.shape))
}"""


def test_a_group_norm_with_channels_last(target):
    """A mean far from zero would show a variance that is taken from sums of squares."""
    x = np.random.default_rng(3).normal(300, 1, (2, 41, 23, 40)).astype(np.float32)
    expected = standardized(x.astype(np.float64).reshape(2, -1, 4, 10), (1, 3)).reshape(x.shape)
    assert_allclose(target.run(GROUP_NORM, {"x": x})["y"], expected, atol=3e-4)


def test_rows_in_pieces_keep_their_infinities(target):
    x = np.random.default_rng(4).normal(0, 9, (4, 17000)).astype(np.float32)
    x[1, :5000] = x[2] = -np.inf
    x[3, 9000] = np.inf
    source = """entry f(x: f32[4, 17000]) -> (y, total, spread) {
        return softmax(x), logsumexp(x), var(x, -1)
    }"""
    results, wide = target.run(source, {"x": x}), x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        raised = np.exp(wide - wide.max(-1, keepdims=True))
        assert_allclose(results["y"], raised / raised.sum(-1, keepdims=True), 2e-5, 1e-30)
        assert_allclose(results["total"], np.logaddexp.reduce(wide, -1), 1e-6)
        assert_allclose(results["spread"], wide.var(-1), 1e-5)


def test_large_pooling_windows(target):
    sweep = Sweep(np.random.default_rng(5))
    x = distinct(sweep, 2, 3, 21, 26)
    name, view = sweep.input(x), np.lib.stride_tricks.sliding_window_view
    padded = np.pad(x, [(0, 0), (0, 0), (4, 4), (4, 4)], constant_values=-np.inf)
    sweep.expected[f"max_pool({name}, 9, 1, 4)"] = view(padded, (9, 9), (2, 3)).max((4, 5))
    sweep.expected[f"avg_pool({name}, 8)"] = view(x, (8, 8), (2, 3))[:, :, ::8, ::8].mean((4, 5))
    sweep.verify(target, rounds=1)


@ROUNDS
def test_scans_in_pieces(device, rounds):
    sweep = Sweep(np.random.default_rng(6))
    x = sweep.integers(2, 66000)
    sweep.expected[f"cumsum({sweep.input(x)})"] = x.cumsum(-1)
    x = sweep.integers(3, 2501, dtype=np.int64)
    sweep.expected[f"cumsum({sweep.input(x)})"] = x.cumsum(-1)
    x = (np.arange(65537) + sweep.rng.integers(-9000, 9000, 65537)).astype(np.int32)
    sweep.expected[f"cummax({sweep.input(x)})"] = np.maximum.accumulate(x)
    sweep.verify(device, rounds=rounds)


SPECIAL = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1, 2])


def with_specials(rng, *shape):
    return np.where(rng.random(shape) < 0.1, rng.choice(SPECIAL, shape), rng.normal(size=shape))


def add_sort(sweep, x, keep=None):
    name = sweep.input(x)
    if keep is None:
        sweep.expected[f"argsort({name})"] = np.argsort(x, kind="stable")
    else:
        order = x.shape[-1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
        sweep.expected[f"topk({name}, {keep})[1]"] = order[:, :keep]


@ROUNDS
def test_radix_sorts(device, rounds):
    sweep = Sweep(np.random.default_rng(7))
    add_sort(sweep, with_specials(sweep.rng, 2, 4500).astype(np.float16), 4000)
    add_sort(sweep, with_specials(sweep.rng, 1, 2501).astype(np.float32))
    add_sort(sweep, sweep.rng.integers(-(2**62), 2**62, (1, 1100)))
    add_sort(sweep, sweep.rng.integers(0, 256, (1, 17001)).astype(np.uint8))
    sweep.verify(device, rounds=rounds, family="radix")


@ROUNDS
def test_few_of_many_short_rows(device, rounds):
    sweep = Sweep(np.random.default_rng(11))
    add_sort(sweep, with_specials(sweep.rng, 1027, 45).astype(np.float16), 5)
    add_sort(sweep, sweep.rng.integers(-3, 3, (1024, 9)) << 40, 2)
    sweep.verify(device, rounds=rounds, family="select_few")


def test_many_of_a_long_row(device):
    sweep = Sweep(np.random.default_rng(9))
    x = with_specials(sweep.rng, 2, 40003).astype(np.float32)
    x[1] = np.where(sweep.rng.random(40003) < 0.01, x[1].round(), -np.inf)
    add_sort(sweep, x, 600)
    sweep.verify(device, rounds=1)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 300, 400000])
def test_sorts_in_pieces(device, keep):
    """The second row is all but sorted, so that each share comes from few pieces."""
    sweep = Sweep(np.random.default_rng(8))
    x = with_specials(sweep.rng, 2, 525001)
    x[1] = np.arange(525001) // 300 + x[1].clip(0, 1)
    add_sort(sweep, x.astype(np.float16), keep)
    outputs = device.run(sweep.source(), sweep.inputs)
    np.testing.assert_array_equal(outputs["y0"], *sweep.expected.values())


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        ([32, 200, 200, 48], "channels_first(x)", "tiles"),
        ([4, 150, 256, 256], "softmax(x, 1)", "columns"),
        ([39, 43000], "standardize(x, 0)", "columns"),
        ([4, 64, 64, 96], "standardize(x, [1, 2])", "columns * *"),
        ([1, 128, 128, 256], "group_norm(weights, channels_first(x), 32)", "columns * *"),
        ([4, 128, 128, 128], 'resize(x, none, 2, "bilinear")', "*"),
        ([16, 151936], "softmax(x)", "rows rows *"),
        ([4096, 4096], "cumsum(x)", "scan"),
        ([2, 4000000], "cumsum(x)", "rows scan scan"),
        ([16, 151936], "argsort(x)", "radix"),
    ],
)  # fmt: skip
def test_no_needless_pass(compiler, shape, text, expected):
    source = f"entry f(x: f16{shape}) -> (y) {{ return {text} }}"
    found = families(compiler.plan(source, "--target", "cuda"))
    assert len(found) == len(expected.split()), found
    assert all(wanted in ("*", x) for x, wanted in zip(found, expected.split(), strict=True)), found


@pytest.mark.parametrize(
    ("index", "faults"),
    [
        ("clip(i, 0, 9)", False),
        ("clip(i, -4, 4) + 5", False),
        ("where(i < 0, 0, minimum(maximum(i, 0), 4) * 2)", False),
        ("clip(i, 0, 10)", True),
        ("clip(i, -5, 4) - 1", True),
        ("maximum(i, 0)", True),
        ("minimum(maximum(i, 0) + 1, 9)", True),  # the sum may wrap
        ("i64(i8(clip(i, 0, 200)))", True),
    ],
)
def test_only_indices_that_cannot_be_wrong_go_unchecked(compiler, index, faults):
    source = f"entry f(x: f32[10], i: i64[16384]) -> (y) {{ return lookup(x, [{index}]) }}"
    program = compiler.build(source)
    x, i = np.arange(10, dtype=np.float32), np.resize([-(2**63), -5, 3, 10, 200, 2**63 - 1], 16384)
    code = "".join(path.read_text() for path in program.folder.rglob("*.c"))
    assert ("checked_index" in code) == faults
    if faults:
        assert "out of range" in program.error({"x": x, "i": i})
    else:
        names = {"i": i, "clip": np.clip, "where": np.where}
        expected = x[eval(index, names | {"minimum": np.minimum, "maximum": np.maximum})]
        np.testing.assert_array_equal(program.run({"x": x, "i": i})["y"], expected)


def test_the_nucleus_of_a_large_vocabulary(hardware):
    """Masses are multiples of 2^-10, so that their sums are exact and many are equal."""
    rng = np.random.default_rng(10)
    masses = (np.round(rng.random((5, 16500)) ** 9 * 1024) / 1024).astype(np.float32)
    masses[4] = 2.0**-10
    shares = np.float32([[0.5], [0.875], [2**-20], [1], [0.25]])
    order = np.argsort(-masses, kind="stable")
    ranked, expected = np.take_along_axis(masses, order, -1), np.zeros(masses.shape, bool)
    kept = ranked.cumsum(-1) - ranked < shares * masses.sum(-1, keepdims=True)
    np.put_along_axis(expected, order, kept, -1)
    source = """entry f(masses: f32[5, 16500], shares: f32[5, 1]) -> (kept, ids) {
        return in_nucleus(masses, shares), sample(log(masses), arange(5), top_p = shares[:, 0])
    }"""
    results = hardware.run(source, {"masses": masses, "shares": shares})
    np.testing.assert_array_equal(results["kept"], expected)
    assert expected[np.arange(5), results["ids"]].all()


ODD_CHANNELS = """entry f(x: f16[2, 16, 9, 9]) -> (y) {
    h = silu(convolution(weights.a, x, 21, 3, padding = 1))
    h = h + log(convolution(weights.b, h, 21, 1) ** 2)
    h = convolution(weights.c, h, 16, 3)
    gate = convolution(weights.e, relu(convolution(weights.d, mean(h, [2, 3], true), 5, 1)), 16, 1)
    return channels_last(h * sigmoid(gate))
}"""


def test_odd_channels_between_products_need_no_copy(device):
    """The logarithm is infinite in the columns that are added."""
    import torch
    from torch.nn.functional import conv2d, silu

    torch.manual_seed(0)
    filters = {"a": (21, 16, 3, 3), "b": (21, 21, 1, 1), "c": (16, 21, 3, 3)}
    filters |= {"d": (5, 16, 1, 1), "e": (16, 5, 1, 1)}
    w = {f"{name}.weight": torch.randn(shape) / 16 for name, shape in filters.items()}
    w |= {
        f"{name}.bias": torch.rand(shape[0]) + 4 * (name == "b") for name, shape in filters.items()
    }
    x = torch.randn(2, 16, 9, 9).half()

    def conv(name, h, padding=0):
        return conv2d(h, w[f"{name}.weight"], w[f"{name}.bias"], padding=padding)

    h = silu(conv("a", x.float(), 1))
    h = conv("c", h + conv("b", h).square().log())
    expected = h * conv("e", conv("d", h.mean((2, 3), keepdim=True)).relu()).sigmoid()
    weights = {name: tensor.numpy() for name, tensor in w.items()}
    y = device.run(ODD_CHANNELS, {"x": x.numpy()}, "--dtype", "f16", weights=weights)["y"]
    assert relative_error(y, expected.movedim(1, -1).numpy()) < 2e-3

    now, before = (
        len(families(device.plan(ODD_CHANNELS, "--dtype", "f16", *flags)))
        for flags in ([], ["--old-layout"])
    )
    assert now == before - 3


@pytest.mark.slow
@pytest.mark.parametrize("level", ["12", "x[:, :1]"], ids=["constant", "computed"])
def test_added_channels_do_not_overflow(device, level):
    """In them the gain would be exp(12), which f16 cannot hold and tanh would hide."""
    source = f"""entry f(x: f32[40, 64]) -> (y) {{
        gain = exp({level} - x @ param(weights.a, [64, 21]))
        h = tanh(gain * (tanh(gain) @ param(weights.b, [21, 21])))
        return tanh(gain * (h @ param(weights.b, [21, 21]))) @ param(weights.c, [21, 16])
    }}"""
    rng = np.random.default_rng(0)
    x, a, b, c = (
        (rng.standard_normal(shape) / 16).astype(np.float16).astype(np.float32)
        for shape in [(40, 64), (64, 21), (21, 21), (21, 16)]
    )
    x[:, 0], a[0] = 12, 1
    gain = np.exp(12 - x @ a)
    expected = np.tanh(gain * (np.tanh(gain * (np.tanh(gain) @ b)) @ b)) @ c
    weights = {"a": a, "b": b, "c": c}
    y = device.run(source, {"x": x}, "--dtype", "f16", "--no-fusion", weights=weights)["y"]
    assert relative_error(y, expected) < 1e-2

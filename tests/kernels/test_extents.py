"""Kernels that skip the dead end of their work, under each family's solutions, against NumPy."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pytest

from harness import MODELS, relative_error
from sweep import Sweep, convolved, rotations

ROUNDS = pytest.mark.parametrize(
    "rounds", [1, pytest.param(None, marks=pytest.mark.slow, id="all")]
)
ONE_CLASS = ("--classes", "1")
HOPPER = ("--arch", "sm_90a", "--dtype", "f16")


@dataclass
class LiveSweep(Sweep):
    """Every input's first axis is `live` long, of at most `bound`."""

    live: int = 1
    bound: int = 1

    def varying(self, *shape):
        x = self.integers(self.live, *shape)
        return x, self.input(x)

    def source(self):
        text = super().source().replace(f"[{self.live},", "[B,")
        return f"dim B <= {self.bound}\n{text}"

    def weight(self, value):
        assert len(value) != self.live
        return super().weight(value)

    def linear(self, m, n, k, form="relu({})"):
        (x, name), w = self.varying(m, k), self.integers(n, k)
        y = x @ w.T
        self.expected[form.format(f"affine({name}, {self.weight(w)})")] = (
            np.maximum(y, 0) if "relu" in form else y
        )

    def residual(self, m, n, k):
        (x, name), (rest, other) = self.varying(m, k), self.varying(m, n)
        w, bias = self.integers(n, k), self.integers(n)
        text = f"affine({name}, {self.weight(w)}, {self.weight(bias)}) + {other}"
        self.expected[text] = x @ w.T + bias + rest

    def batched(self, m, n, k):
        (a, left), (b, right) = self.varying(m, k), self.varying(n, k)
        self.expected[f'einsum("bmk,bnk->bmn", {left}, {right})'] = a @ b.transpose(0, 2, 1)

    def conv(self, image, outputs, stride=1, groups=1):
        (x, name), w = self.varying(*image), self.integers(outputs, image[0] // groups, 3, 3)
        text = f"conv({name}, {self.weight(w)}, none, {stride}, 1, 1, {groups})"
        self.expected[text] = convolved(x, w, stride, 1, 1, groups)


def limited(compiler, model, *flags, entry=None, **how):
    """For each command of an entry, its kernel's name and the axis of its extent, or None."""
    plan = compiler.plan(model, *flags, **how)
    axes = {k["name"]: k.get("extent", {}).get("axis") for k in plan["kernels"]}
    chosen = next(e for e in plan["entries"] if entry in (None, e["name"]))
    return [(c["kernel"], axes[c["kernel"]]) for c in chosen["commands"]]


def flags_for(target):
    return (*ONE_CLASS, *(HOPPER if target.name != "cpu" else ()))


@ROUNDS
@pytest.mark.parametrize("live", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_every_kind_of_kernel(target, live, rounds):
    sweep = LiveSweep(np.random.default_rng(0), live=live, bound=7)
    sweep.linear(45, 40, 72)
    sweep.batched(20, 24, 16)
    sweep.conv((16, 9, 10), 16)
    sweep.conv((16, 9, 10), 16, stride=2, groups=16)
    x, name = sweep.varying(50, 40)
    sweep.expected[f"{name} - amax({name}, -1, true)"] = x - x.max(-1, keepdims=True)
    sweep.expected[f"cumsum({name}, -1)"] = x.cumsum(-1)
    sweep.expected[f"argsort({name})"] = x.argsort(-1, kind="stable")

    steps = limited(target, sweep.source(), *flags_for(target), weights=sweep.weights)
    assert all(axis for _, axis in steps), steps

    # Rows that are columns in memory: the second kind crosses the dead end, so all are needed.
    x, name = sweep.varying(12, 300)
    sweep.expected[f"{name} - amax({name}, 1, true)"] = x - x.max(1, keepdims=True)
    x, name = sweep.varying(4000)
    sweep.expected[f"{name} - amax({name}, 0, true)"] = x - x.max(0, keepdims=True)
    sweep.verify(target, *flags_for(target), "--guard", rounds=rounds)


@ROUNDS
@pytest.mark.parametrize("live", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_persistent_blocks_share_the_live_tiles(device, live, rounds):
    """Some blocks get several tiles, or none, and the last band of tiles is short."""
    sweep = LiveSweep(np.random.default_rng(1), live=live, bound=14)
    sweep.linear(1300, 264, 72, "f16({})")
    sweep.residual(1300, 192, 200)  # deeper than wide, so its tiles go backwards
    sweep.batched(650, 520, 16)
    sweep.conv((64, 37, 36), 64)
    sweep.verify(device, *ONE_CLASS, *HOPPER, rounds=rounds, family="gemm_persistent")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("conv_depthwise", "f16"),
        ("conv_depthwise", "f32"),
        ("conv_halo", "f16"),
        ("gemm_tf32", "f32"),
    ],
)
def test_convolutions_skip_dead_images(device, family, dtype):
    sweep = LiveSweep(np.random.default_rng(6), live=3, bound=7)
    sweep.conv((16, 19, 20), 24)
    sweep.conv((16, 9, 10), 16, groups=16)
    flags = (*ONE_CLASS, "--arch", "sm_90a", "--dtype", dtype, "--guard")
    sweep.verify(device, *flags, rounds=2, family=family)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "rows"), [("gemm_persistent", 1200), ("gemv", 2)])
def test_quantized_products(device, family, rows):
    source = f"""
    dim B <= 7
    entry f(x: f32[B, {rows}, 256]) -> (y) {{ return linear(weights.a, x, 75) }}"""
    flags = (*ONE_CLASS, *HOPPER, "--quantize", "int4:32", "--guard")
    inputs = {"x": np.random.default_rng(5).standard_normal((3, rows, 256), np.float32)}
    for forced, _ in rotations(device, source, *flags, rounds=2, family=family):
        assert "live rows" in device.check(source, *forced, inputs=inputs)


ATTENTION = """
dim {} <= 7
entry f(x: f32[B, 40 * T, 32]) -> (y) {{
    q, k, v = [reshape(linear(weights[name], x, 32), [B, -1, 2, 16]) for name in ["q", "k", "v"]]
    return attention(q, k, v)
}}"""


@ROUNDS
@pytest.mark.parametrize(("dim", "axis"), [("B", "batches"), ("T", "rows")])
def test_attention_skips_batches_or_queries(target, dim, axis, rounds):
    source = f"dim {'T' if dim == 'B' else 'B'} = 1" + ATTENTION.format(dim)
    rng = np.random.default_rng(2)
    x = rng.standard_normal((3, 40, 32) if dim == "B" else (1, 120, 32), np.float32)
    weights = {f"{n}.weight": rng.standard_normal((32, 32), np.float32) / 6 for n in "qkv"}
    weights |= {f"{n}.bias": np.zeros(32, np.float32) for n in "qkv"}
    q, k, v = (
        (x @ weights[f"{n}.weight"].T).reshape(len(x), -1, 2, 16).swapaxes(1, 2) for n in "qkv"
    )
    scores = np.exp(q @ k.swapaxes(2, 3) / 4)
    expected = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2)

    flags = (*flags_for(target), "--guard")
    steps = limited(target, source, *flags, weights=weights)
    assert all(axis for _, axis in steps), steps
    assert [a for name, a in steps if name.startswith("attention")] == [axis]
    for forced, choices in rotations(target, source, *flags, rounds=rounds, weights=weights):
        y = target.run(source, {"x": x}, *forced, weights=weights)["y"]
        assert relative_error(y, expected) < 3e-3, choices


@pytest.mark.parametrize(
    ("model", "entry", "flags"),
    [
        ("bert", "encode", "-DLAYERS=2 -DB=32 --vary=B"),
        ("bert", "encode", "-DLAYERS=2 -DB=1 -DT=512 --vary=T"),
        ("bert", "encode_packed", "-DLAYERS=2 -DB=32 --vary=N,B"),
        ("resnet", "classify", "-DB=32 --vary=B"),
        ("llama", "prefill", "-DLAYERS=2 -DT=512 --vary=T"),
        ("moe", "prefill", "-DLAYERS=2 -DT=512"),
        ("moe", "prefill", "-DLAYERS=2 -DT=512 --vary=T"),
    ],
)
def test_the_shipped_models_skip_their_heavy_work(compiler, model, entry, flags):
    compiler.flags = ("--target", "cuda", *HOPPER)
    plan = compiler.plan(MODELS / f"{model}.ingot", *flags.split(), *ONE_CLASS)
    kernels = {k["name"]: k for k in plan["kernels"]}
    commands = next(e for e in plan["entries"] if e["name"] == entry)["commands"]
    used = [kernels[c["kernel"]] for c in commands]
    if "vary" not in flags and model == "moe":
        used = [k for k in used if re.match(r"\d+ of ", k["problem"])]
    whole = sum(k["flops"] for k in used if "extent" not in k)
    assert whole < 0.01 * sum(k["flops"] for k in used)


IMAGE = """
dim H <= 41
entry f(x: f32[1, 32, H, 24]) -> (y) {
    x = conv(x, param(weights.a, [32, 32, 3, 3]), none, 1, 1)
    x = conv(relu(x), param(weights.b, [32, 1, 3, 3]), none, 2, 1, 1, 32)
    return transpose(conv(x, param(weights.c, [32, 32, 3, 3]), none, 1, 1), [0, 2, 3, 1])
}"""


def test_the_lines_of_one_image(target):
    rng = np.random.default_rng(3)
    shapes = {"a": (32, 32, 3, 3), "b": (32, 1, 3, 3), "c": (32, 32, 3, 3)}
    w = {name: rng.standard_normal(shape, np.float32) / 9 for name, shape in shapes.items()}
    steps = limited(target, IMAGE, *flags_for(target), weights=w)
    assert all(axis for name, axis in steps if name.startswith("product")), steps

    program = target.build(IMAGE, *flags_for(target), "--guard", weights=w)
    for height in [1, 6, 13, 41]:
        x = rng.standard_normal((1, 32, height, 24), np.float32)
        hidden = convolved(np.maximum(convolved(x, w["a"], 1, 1, 1, 1), 0), w["b"], 2, 1, 1, 32)
        expected = convolved(hidden, w["c"], 1, 1, 1, 1).transpose(0, 2, 3, 1)
        assert relative_error(program.run({"x": x})["y"], expected) < 3e-3, height


PICTURE = """
dim H = 1
dim W = 1
entry f(x: f32[1, 64, H, W]) -> (y) {
    a, b = param(weights.a, [64, 64, 3, 3]), param(weights.b, [64, 64, 3, 3])
    return permute(conv(relu(conv(x, a, none, 1, 1)), b, none, 1, 1), [0, 2, 3, 1])
}"""


@pytest.mark.parametrize(
    ("family", "height", "width"),
    [("gemm_wgmma", 24, 21), pytest.param("gemm_persistent", 260, 250, marks=pytest.mark.slow)],
)
def test_classes_share_their_code(device, family, height, width):
    """Each class gives it other rows, other divisors, and for persistent blocks, another count."""
    rng = np.random.default_rng(4)
    w = {name: rng.standard_normal((64, 64, 3, 3), np.float32) / 24 for name in "ab"}
    flags = (f"-DH={height}", f"-DW={width}", "--vary", "H,W", "--classes", 6, *HOPPER, "--guard")
    program = device.build(PICTURE, *flags, weights=w)
    entry, kernels = program.plan["entries"][0], program.plan["kernels"]
    borrowers = [k for k in kernels if k.get("code", k["name"]) != k["name"]]
    assert {family, "map"} <= {k["solutions"][0].split()[0] for k in borrowers}
    assert len(list(program.folder.glob("*.parts/images/*.cubin"))) == len(kernels) - len(borrowers)

    for bounds in (each["bounds"] for each in [entry, *entry["classes"]]):
        x = rng.standard_normal((1, 64, bounds["H"], max(bounds["W"] - 1, 1)), np.float32)
        hidden = np.maximum(convolved(x, w["a"], 1, 1, 1, 1), 0)
        expected = convolved(hidden, w["b"], 1, 1, 1, 1).transpose(0, 2, 3, 1)
        assert relative_error(program.run({"x": x})["y"], expected) < 3e-3, bounds


def test_tiles_suit_the_calls_that_a_class_runs(compiler):
    """With two classes the greater runs many calls that fill a small part of it."""
    source = "dim N <= 8192\nentry f(x: f16[N, 4096]) -> (y) { return linear(weights, x, 512) }"

    def tile_elements(classes):
        plan = compiler.plan(source, "--target", "cuda", *HOPPER, "--classes", classes)
        solution = next(k for k in plan["kernels"] if k["problem"].startswith("8192x"))["solutions"]
        return math.prod(map(int, re.findall(r"tile_[mn]=(\d+)", solution[0])))

    assert tile_elements(2) < tile_elements(1)


FROM_DATA = """
dim N <= 300
entry f(x: f32[N, 32], expert: i32[N]) -> (y, z) {
    up, down = param(weights.up, [4, 48, 32]), param(weights.down, [4, 32, 48])
    y = routed(relu(routed(x + x, up, expert)), down, expert)
    return y, affine(relu(affine(x[expert == 1], up[0])), down[0])
}"""


def test_counts_that_kernels_compute(target):
    rng = np.random.default_rng(4)
    w = {"up": rng.integers(-1, 2, (4, 48, 32)), "down": rng.integers(-1, 2, (4, 32, 48))}
    w = {name: value.astype(np.float32) for name, value in w.items()}
    steps = limited(target, FROM_DATA, *flags_for(target), weights=w)
    assert sorted(axis for name, axis in steps if name.startswith("product")) == [
        *["batches"] * 2,
        *["rows"] * 2,
    ]

    program = target.build(FROM_DATA, *flags_for(target), "--guard", weights=w)
    for expert in [np.full(300, 1), np.full(7, 3), rng.integers(0, 4, 170)]:
        x = rng.integers(-2, 3, (len(expert), 32)).astype(np.float32)
        got = program.run({"x": x, "expert": expert.astype(np.int32)})
        hidden = np.maximum(np.einsum("rk,rnk->rn", 2 * x, w["up"][expert]), 0)
        np.testing.assert_array_equal(got["y"], np.einsum("rk,rnk->rn", hidden, w["down"][expert]))
        hidden = np.maximum(x[expert == 1] @ w["up"][0].T, 0)
        np.testing.assert_array_equal(got["z"], hidden @ w["down"][0].T)
    inputs = {"x": x, "expert": expert.astype(np.int32)}
    assert "ok:" in target.check(FROM_DATA, *flags_for(target), inputs=inputs, weights=w)


GROUPED = """
entry f(x: f32[600, 64], expert: i32[600]) -> (y) {
    gate, up = param(weights.gate, [8, 128, 64]), param(weights.up, [8, 128, 64])
    h = silu(routed(x, gate, expert)) * routed(x, up, expert)
    return routed(h, param(weights.down, [8, 64, 128]), expert)
}"""


def test_an_extent_changes_no_fingerprint(compiler):
    """Weights and tuning files of the release, which had no extents, still suit grouped experts."""
    compiler.flags = ("--target", "cuda", "--arch", "sm_90a", "--dtype", "bf16")
    assert sum(axis == "batches" for _, axis in limited(compiler, GROUPED)) == 2
    assert compiler.plan(GROUPED)["fingerprint"] == "7b1e0b2e27b3f110"


OVERFLOWING = """
dim N <= 64
entry f(x: f32[N, 32]) -> (y) {
    w = param(weights.w, [32, 32])
    return affine(affine(affine(x * square(square(f32(arange(N))))[:, none], w), w), w)
}"""


def test_only_live_rows_can_overflow(device):
    """Row 12 would overflow, and lies in the same tile as the first nine."""
    weights = {"w": 2 * np.eye(32, dtype=np.float32)}
    program = device.build(OVERFLOWING, *ONE_CLASS, *HOPPER, weights=weights)
    x = np.ones((13, 32), np.float32)
    expected = 8 * x[:9] * np.arange(9)[:, None] ** 4
    np.testing.assert_allclose(program.run({"x": x[:9]})["y"], expected, rtol=1e-3)
    assert "f16" in program.error({"x": x})

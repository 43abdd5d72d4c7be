"""Sizes under a bound, in the language. Under --guard, dead elements of inputs are NaN."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file, save_file

from harness import MODELS, relative_error


def noise(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))


def as_model(dims, inputs, cases):
    outputs = ", ".join(f"y{i}" for i in range(len(cases)))
    results = ",\n        ".join(text for text, _ in cases)
    return f"{dims}\nentry f({inputs}) -> ({outputs}) {{\n    return {results}\n}}"


def agree(program, inputs, cases):
    got = program.run({name: value.numpy() for name, value in inputs.items()})
    assert len(got) == len(cases)
    for i, (text, expected) in enumerate(cases):
        want = np.asarray(expected(**inputs))
        assert got[f"y{i}"].shape == want.shape, (text, [x.shape for x in inputs.values()])
        assert relative_error(got[f"y{i}"], want) < 1e-5, (text, [x.shape for x in inputs.values()])


TOKENS = [
    ("mean(x, 1)", lambda x: x.mean(1)),
    ("var(x)", lambda x: x.var(correction=0)),
    ("max(x, [0, 2])", lambda x: x.amax((0, 2))),
    ("argmin(x, 1)", lambda x: x.argmin(1)),
    ("argmax(x)", lambda x: x.argmax()),
    ("softmax(x, 1)", lambda x: x.softmax(1)),
    ("log_softmax(flatten(x))", lambda x: x.flatten().log_softmax(0)),
    ("standardize(x, 0)", lambda x: (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()),
    ("cumsum(flatten(x, 0, 1), 0)", lambda x: x.flatten(0, 1).cumsum(0)),
    ("sort(x, 1)", lambda x: x.sort(1).values),
    ("topk(x, min(T, 3), 1)[1]", lambda x: x.topk(min(x.shape[1], 3), 1).indices),
    ("x[-1, -1]", lambda x: x[-1, -1]),
    ("x[:, -3:]", lambda x: x[:, -3:]),
    ("x[1:, 1:-1:2]", lambda x: x[1:, 1:-1:2]),
    ("x[:, T // 2, none]", lambda x: x[:, x.shape[1] // 2, None]),
    ("flip(x)", lambda x: x.flip((0, 1, 2))),
    ("roll(x, 2, 1)", lambda x: x.roll(2, 1)),
    ("concat([x, -x[:, :2], x], 1)", lambda x: torch.cat([x, -x[:, :2], x], 1)),
    ("pad(x, [[T, 2], [0, 1]], 7)", lambda x: F.pad(x, (0, 1, x.shape[1], 2), value=7)),
    ("reshape(x, [T, -1])", lambda x: x.reshape(x.shape[1], -1)),
    ("reshape(x.T, [2, B, 2 * T])", lambda x: x.permute(2, 1, 0).reshape(2, len(x), -1)),
    ("tile(x, [2, 1])", lambda x: x.tile(2, 1)),
    (
        "x * arange(T)[:, none] / sqrt(T)",
        lambda x: x * torch.arange(x.shape[1])[:, None] / x.shape[1] ** 0.5,
    ),
    ("swapaxes(x, 1, 2) @ x", lambda x: x.mT @ x),
    ("tril(x @ swapaxes(x, 1, 2))", lambda x: (x @ x.mT).tril()),
    ("softmax(x @ swapaxes(x, 1, 2)) @ x", lambda x: (x @ x.mT).softmax(-1) @ x),
    (
        "attention(x[:, :, none], x[:, :, none], x[:, :, none], causal = true)[:, :, 0]",
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    ),
    ("x[arange(B), argmax(x[..., 0], 1)]", lambda x: x[torch.arange(len(x)), x[..., 0].argmax(1)]),
    (
        "searchsorted(sort(x[..., 0]), x[..., 1])",
        lambda x: torch.searchsorted(x[..., 0].sort().values, x[..., 1].contiguous()),
    ),
    ("take_along_axis(x, argsort(x, 1), 1)", lambda x: x.sort(1).values),
    ("sum(trimmed(exp(x), 1, T, true), 1)", lambda x: x.exp().sum(1)),
    ("arange(3 - T, 2 * T, T)", lambda x: np.arange(3 - x.shape[1], 2 * x.shape[1], x.shape[1])),
    ("lookup(x, [u64([1]) << 63], checked = false)", lambda x: x[-1:]),
    ("x[x > 0]", lambda x: x[x > 0]),
    ("x[x[..., 0] > 0]", lambda x: x[x[..., 0] > 0]),
    ("sum(x[x > 9])", lambda x: x[x > 9].sum()),
    ("i64([B, T, B * T - 1])", lambda x: [len(x), x.shape[1], len(x) * x.shape[1] - 1]),
]  # fmt: skip


def test_tokens_and_batches_vary(target):
    model = as_model("dim B <= 3\ndim T <= 21", "x: f32[B, T, 4]", TOKENS)
    program = target.build(model, "--guard", "--classes", 2 if target.name != "emulated" else 1)
    for batch, tokens in (1, 1), (2, 2), (1, 7), (2, 20), (3, 21):
        agree(program, {"x": noise(batch, tokens, 4)}, TOKENS)


FILTER = (torch.arange(36.0).reshape(2, 2, 3, 3) - 17) / 9
IMAGES = [
    ("conv(x, w, padding = 1)", lambda x: F.conv2d(x, FILTER, padding=1)),
    (
        "conv(x, w, stride = 2, padding = 2, dilation = 2)",
        lambda x: F.conv2d(x, FILTER, None, 2, 2, 2),
    ),
    ("conv(x, w[..., :2, :2], stride = 2)", lambda x: F.conv2d(x, FILTER[..., :2, :2], stride=2)),
    (
        "conv_transpose(x, w, stride = 2, padding = 1)",
        lambda x: F.conv_transpose2d(x, FILTER, None, 2, 1),
    ),
    ("max_pool(x, 3, 2, 1)", lambda x: F.max_pool2d(x, 3, 2, 1)),
    ("max_pool(x, 2, ceil_mode = true)", lambda x: F.max_pool2d(x, 2, ceil_mode=True)),
    (
        "avg_pool(x, 3, 2, 1, true, false)",
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    ),
    ("adaptive_avg_pool(x, [2, 3])", lambda x: F.adaptive_avg_pool2d(x, (2, 3))),
    ("global_avg_pool(x)", lambda x: x.mean((2, 3))),
    ("resize(x, scale_factor = 2)", lambda x: F.interpolate(x, scale_factor=2)),
    ("resize(x, [5, 4])", lambda x: F.interpolate(x, (5, 4))),
    (
        'resize(x, scale_factor = 1.5, mode = "bilinear")',
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    ),
    (
        'resize(x[..., :2, :2], [H, W], mode = "bicubic", align_corners = true)',
        lambda x: F.interpolate(x[..., :2, :2], x.shape[2:], mode="bicubic", align_corners=True),
    ),
    ('pad(x, [[1, 1], [0, 1]], mode = "reflect")', lambda x: F.pad(x, (0, 1, 1, 1), "reflect")),
    ("reshape(standardize(reshape(x, [1, -1])), x.shape)", lambda x: F.group_norm(x, 1)),
]  # fmt: skip


def test_height_and_width_vary(target):
    dims = "dim H = 18\ndim W = 12\nw = (reshape(arange(36), [2, 2, 3, 3]) - 17) / 9"
    model = as_model(dims, "x: f32[1, 2, H, W]", IMAGES)
    classes = 2 if target.name != "emulated" else 1
    program = target.build(model, "--guard", "--vary", "H,W", "--classes", classes)
    for height, width in (2, 2), (3, 8), (7, 5), (17, 12), (18, 11):
        agree(program, {"x": noise(1, 2, height, width)}, IMAGES)
    assert "does not fit" in program.error({"x": noise(1, 2, 1, 4).numpy()})


def test_a_large_output_is_packed_exactly(target):
    """So many places are found by reciprocals, which must be exact up to the last."""
    source = "dim H <= 131\ndim W <= 255\nentry f(x: i32[3, H, W]) -> (y) { return x + 1 }"
    program = target.build(source, "--guard", "--classes", 1)
    for height, width in (1, 1), (131, 1), (1, 255), (128, 64), (127, 253), (131, 255):
        x = np.arange(3 * height * width, dtype=np.int32).reshape(3, height, width)
        np.testing.assert_array_equal(program.run({"x": x})["y"], x + 1)


ASSIGNMENTS = """
dim T <= 9
entry f(x: f32[T, 3], ids: i64[T]) -> (last, rows, masked, doubled, counts) {
    last, rows, masked, doubled, counts = x, x, x, x, zeros([T], i64)
    last[-1, 1:] = 5
    rows[::2, 0] -= x[::2, 2]
    masked[x < 0] = 0
    doubled[x[:, 0] > 0] *= 2
    counts[ids] += 1
    return last, rows, masked, doubled, counts
}"""


def test_assignments_reach_only_live_elements(compiler):
    program = compiler.build(ASSIGNMENTS, "--guard")
    for tokens in 1, 4, 9:
        x, ids = noise(tokens, 3).numpy(), np.arange(tokens) // 2
        want = {name: x.copy() for name in ("last", "rows", "masked", "doubled")}
        want["last"][-1, 1:] = 5
        want["rows"][::2, 0] -= x[::2, 2]
        want["masked"][x < 0] = 0
        want["doubled"][x[:, 0] > 0] *= 2
        want["counts"] = np.bincount(ids, minlength=tokens)
        got = program.run({"x": x, "ids": ids})
        assert {k: v.tolist() for k, v in got.items()} == {k: v.tolist() for k, v in want.items()}
    past_the_live_size = {"x": noise(4, 3).numpy(), "ids": np.array([0, 1, 4, 2])}
    assert "out of range" in program.error(past_the_live_size)


STATEFUL = """
dim B <= 4
state total: f32[B, 2]
state rows: f32[B, 3]
entry f(x: f32[B, 2], at: i64[B], n: i64) -> (steps) {
    total += x
    rows[arange(B), at] = x[:, 0]
    return arange(int(n))
}"""


def test_state_keeps_its_shape_and_what_a_call_does_not_reach(compiler, tmp_path):
    program, state = compiler.build(STATEFUL, "--guard", "--bound", 6), tmp_path / "state"

    def call(batch, n):
        return {"x": np.ones((batch, 2), "f") * batch, "at": np.full(batch, 1), "n": np.array(n)}

    assert program.run(call(3, 6), "--save-state", state)["steps"].tolist() == [0, 1, 2, 3, 4, 5]
    assert program.run(call(1, 0), "--load-state", state, "--save-state", state)["steps"].size == 0
    saved = load_file(state)
    assert saved["total"].tolist() == [[4, 4], [3, 3], [3, 3], [0, 0]]
    assert saved["rows"].tolist() == [[0, 1, 0], [0, 3, 0], [0, 3, 0], [0, 0, 0]]
    assert "more than its bound of 6" in program.error(call(2, 7))


def test_a_size_from_data_takes_the_bound_of_one_that_it_must_equal(compiler):
    model = "entry f(x: f32[5], n: i64) -> (y) { return x * arange(int(n)) }"
    program = compiler.build(model)
    x = np.ones(5, "f")
    assert program.run({"x": x, "n": np.array(5)})["y"].tolist() == [0, 1, 2, 3, 4]
    assert "must have the size 5" in program.error({"x": x, "n": np.array(3)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if T > 4 { x = -x }", "4 < T holds in some calls only"),
        ("for t in 0..T { x = x + t }", "must be an integer, but is T, which varies"),
        ("x = x + param(weights.w, [T])", "must be an integer, but is T, which varies"),
        ("x = x + ones([8])", "T cannot vary, since below 8 this fails"),
        ("x = squeeze(x)", "holds in some calls only"),
        ("x = x[8]", "index 8 is out of range for a size of T"),
        ("x = concat([], T)", "must be a list that is not empty"),
        ("x = tolist(x)", "whose size varies from call to call"),
        ("x = zeros([int(x[0])])", "give the most that it can be with --bound N"),
    ],
)
def test_what_cannot_follow_the_size_is_refused_at_its_line(compiler, body, message):
    error = compiler.error(
        f"dim T <= 8\nentry f(x: f32[T]) -> (y) {{\n    {body}\n    return x\n}}"
    )
    assert error.split(": ")[0].rpartition("/")[2].startswith("model.ingot:3:") and message in error


def test_flags_name_what_exists(compiler):
    model = "dim T = 4\nentry a(x: f32[T]) -> (y) { return x }\nentry b() -> (y) { return T }"
    assert "--vary t: " in compiler.error(model, "--vary", "t")
    assert "has no such entry; it has a, b" in compiler.error(model, "--entries", "a,c")
    assert [e["name"] for e in compiler.plan(model, "--entries", "b")["entries"]] == ["b"]


def test_attention_that_is_spelt_out_stays_fused(compiler):
    model = """dim B <= 4
    dim T <= 64
    entry f(q: f32[B, 2, T, 32], k: f32[B, 2, T, 32], v: f32[B, 2, T, 32],
            pad: f32[B, 1, 1, T]) -> (y) {
        return softmax(q @ swapaxes(k, 2, 3) / sqrt(32) + pad) @ v
    }"""
    kinds = {k["name"].partition("_")[0] for k in compiler.plan(model)["kernels"]}
    assert "attention" in kinds and "product" not in kinds


TINY = ("--random-weights", "-DLAYERS=1", "-DD=16", "-DH=2")


def test_a_shipped_source_leaves_its_own_names_free_in_an_importer(compiler):
    model = """import "bert.ingot"
    fn rows(x: [N, SIZE]) { return x[N - 1] }
    entry mine(x: f32[3, 2]) -> (y) { return rows(x) }"""
    assert compiler.plan(model, *TINY)["entries"]
    assert "D = 16" in compiler.error(model.replace("SIZE", "D"), *TINY)


def test_check_leaves_out_the_entries_that_its_inputs_do_not_suit(compiler, tmp_path):
    ids, file = np.ones((1, 4), np.int64), tmp_path / "inputs.safetensors"
    save_file({"input_ids": ids, "attention_mask": ids}, file)
    flags = (*TINY, "-DT=4", "-DVOCAB=9", "--input", file)
    report = compiler.command("check", MODELS / "bert.ingot", *flags).stdout
    assert "encode: hidden" in report and "left out  encode_packed" in report


def test_an_image_of_any_size_resizes_the_trained_positions(compiler):
    flags = ("-DB=2", "-DS=50", "-DCLASSES=3", "--vary", "B,S", "--classes", 1, "--guard")
    compiler.check(MODELS / "vit.ingot", *TINY, *flags)


@pytest.mark.parametrize(
    "mix",
    [
        "cumsum(flatten(rows), 0)",
        'reduce_window(reshape(rows, [1, -1, 1]), "add", [9], [1], [1], [8], [0])',
    ],
)
def test_what_looks_back_needs_the_dead_end_of_an_earlier_row(compiler, mix):
    model = f"""dim T <= 64
    entry f(x: f32[4, 64, 32], w: f32[4, 32, 1]) -> (y) {{
        rows = x @ w
        return reshape({mix}, [4, 64]).T[:T]
    }}"""
    compiler.check(model, "--guard", "--classes", 1, "--size", "T=3")


HEAVY = "dim T <= 64\nentry f(x: f32[256, T]) -> (y, z) {{ return x @ x.T, {} }}"


@pytest.mark.parametrize("small", ["(T + 1) / 2", "i8(x[0] > 0) + 30 * T"])
def test_every_class_has_the_types_of_the_entry_as_written(compiler, small):
    program = compiler.build(HEAVY.format(small), "--classes", 9)
    for tokens in 1, 3, 64:
        z = program.run({"x": np.zeros((256, tokens), "f")})["z"]
        assert np.all(z == ((tokens + 1) / 2 if "/" in small else 30 * tokens))


@pytest.mark.parametrize(
    ("small", "message"),
    [
        ("reshape(x.T[1:], [T - 1, -1])", "cannot reshape"),
        ("int(log(T - 1))", "within the range of an integer"),
        ("lookup(x[0, 1:], [i64(x[0, 0])], checked = false)", "has no elements to index"),
    ],
)
def test_a_size_that_a_fixed_build_refuses_is_refused_in_the_call(compiler, small, message):
    program = compiler.build(HEAVY.format(small), "--classes", 9)
    assert message in program.error({"x": np.zeros((256, 1), "f")})
    assert program.run({"x": np.zeros((256, 2), "f")})["z"].size


def test_a_layer_of_a_state_is_written_where_it_lies(compiler):
    model = """dim B <= 3
    dim T <= 9
    state kept: f32[2, B, 4, T, 32]
    entry f(x: f32[B, 4, T, 32], on: bool) -> (y) {
        kept[1] = exp(x)
        kept = put(kept, [0], x, on)
        y = stack([x, x])
        y[1] = sin(x)
        return y
    }"""
    compiler.check(model, "--guard", "--classes", 1)
    assert compiler.plan(model, "--classes", 1)["memory"]["arena"] < 2 * 3 * 4 * 9 * 32 * 4 * 2


LIBRARY = """
attention(q, k, k, key_mask = k[..., 0, 0] > -9, causal = true, window = T // 2 + 1)
segment_attention(q[0], q[0], q[0], n, true)
rope(q, ids)
cache_attention(q, cache_write(cache, 0, q, n), cache, 0, n)
last_token(x, n + 1 - n // T)
expert_linear(x[:, :, none], param(weights.experts, [3, 5, 4]), route(x[..., :3], 2)[1])
auc(v, x[0, :, 1] > 0)
gauc_terms(v, f32(x[0, :, 1] > 0), abs(v), n, 9)
sample(x[..., 0], counts[0], 0.7, 0, 0.9)
random_normal(counts[0], [B, T, 2])
segment_unpad(x, n, T)
segment_softmax(v, n)
segment_sort(v, n, 9, true)
embedding_bag(x[0], ids[0], n, 9, "mean")
linspace(0, 1, T)
split(x, [1, T - 1], 1)[1]
scatter_add(x[..., 0], 1, ids, x[..., 1])
pad(image, [[1, 2], [2, 1]], mode = "wrap")
conv(image, param(weights.filter, [2, 4, 3, 3]), stride = 2, padding = "same")
patches(image, [2, 2])
group_norm(weights.norm, image, 2)
pixel_shuffle(image, 2)
""".strip().splitlines()


def test_the_library_follows_the_sizes(compiler):
    dims = "dim B <= 3\ndim T <= 9\ndim S <= 7\nstate cache: f32[1, B, 2, 32, 4]"
    inputs = """x: f32[B, T, 4], v: f32[T], image: f32[B, 4, T + 2, S + 2], q: f32[B, T, 2, 4],
        k: f32[B, S, 2, 4], counts: i64[B], any_ids: i64[B, T]"""
    model = as_model(dims, inputs, [(text, None) for text in LIBRARY])
    model = model.replace("return", "n, ids = counts % (T // B + 1), any_ids % T\n    return")
    compiler.check(model, "--random-weights", "--guard", "--classes", 1)


def test_an_output_with_room_for_one_may_be_empty(compiler):
    model = "dim T <= 2\nentry f(x: f32[T], n: i64[T - 1]) -> (y, m) { return x[1:] * 2, n }"
    assert "T = 1: y" in compiler.check(model, "--guard", "--classes", 1)


def test_an_entry_gets_the_classes_that_it_asks_for(compiler):
    source = """
        dim R <= 8
        dim N <= 100
        entry main(x: f32[N, 4], y: f32[R, 4]) -> (z) {
            require(N != 3, "three will not do")
            for bound in [16, 3, 2, 16, 200, 50] { size_class(bound, N, R) }
            return x @ y.T
        }"""

    def classes(*flags):
        (entry,) = compiler.plan(source, *flags)["entries"]
        return [(each["bounds"]["N"], each["bounds"]["R"]) for each in entry["classes"]]

    assert classes("--classes", 9) == [(2, 2), (16, 8), (50, 8)]
    assert classes("--classes", 2) == [(16, 8)]
    assert "a dim" in compiler.error(source.replace("bound, N", "bound, N + 1"))

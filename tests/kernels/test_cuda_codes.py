"""Products whose E4M3 or int8 codes the tensor cores of sm_90a multiply, against NumPy."""

import re

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from harness import MODELS, QUICK, relative_error
from solutions import tunings
from sweep import Sweep, convolved, rotations

SLOW = pytest.mark.slow
HOPPER = ("--arch", "sm_90a", "--dtype", "f16")
TOPS = {"e4m3": 448, "i8": 127}
# Sums of integers are exact. Those of E4M3 have 14 bits, and the rounding of inputs costs 2e-2.
BOUNDS = {"e4m3": 1.5e-3, "i8": 1e-6}


def encoded(x, kind, group, scale=None):
    """The codes' numbers, and a scale for each group of the last axis."""
    parts, top = x.reshape(*x.shape[:-1], -1, group), np.float32(TOPS[kind])
    scales = np.abs(parts).max(-1, keepdims=True) / top if scale is None else np.float32([[scale]])
    steps = np.clip(parts / np.where(scales, scales, 1), -top, top)
    steps = steps.astype(float8_e4m3fn).astype("f4") if kind == "e4m3" else np.round(steps)
    return steps.reshape(x.shape), np.broadcast_to(scales[..., 0], parts.shape[:-1])


def rounded(x, kind, group, scale=None):
    steps, scales = encoded(x, kind, group, scale)
    return np.float64(steps) * scales.repeat(group, -1)


def varied(rng, *shape):
    """Each row, and each 128 of it, has a size of its own."""
    sizes = 2.0 ** rng.uniform(-3, 3, (*shape[:-1], -(-shape[-1] // 128)))
    return np.float32(
        np.float16(rng.standard_normal(shape) * sizes.repeat(128, -1)[..., : shape[-1]])
    )


def coded_weight(weights, name, w, kind, group, scale=None):
    """Adds its tensors to `weights`, and gives its text."""
    steps, weights[f"{name}.scales"] = encoded(w, kind, group)
    weights[name] = (
        steps.astype(float8_e4m3fn).view("u1") if kind == "e4m3" else np.uint8(steps + 128)
    )
    parts = f"param(weights.{name}, dtype = u8), param(weights.{name}.scales)"
    how = f"e4m3 = {str(kind == 'e4m3').lower()}, input_scale = {scale or 'none'}"
    return f"dequantize({parts}, round_inputs = true, {how})"


def multiplied(plan):
    return [k["problem"] for k in plan["kernels"] if re.search(r"\w\*\w", k["problem"])]


@pytest.mark.parametrize(
    ("kind", "group", "scale", "family"),
    [
        ("e4m3", 128, None, "gemm_wgmma"),
        *(
            pytest.param(*case, family, marks=SLOW)
            for case in [
                ("e4m3", 0, None),
                ("e4m3", 128, 0.02),
                ("i8", 0, None),
                ("i8", 0, 0.11),
                ("i8", 128, None),
            ]
            for family in ["gemm_wgmma", "gemm_persistent"]
        ),
        pytest.param("e4m3", 128, None, "gemm_persistent", marks=SLOW),
        pytest.param("e4m3", 128, None, "gemv_tiled", marks=SLOW),
        pytest.param("i8", 0, None, "gemv_tiled", marks=SLOW),
    ],
)
def test_scales(device, kind, group, scale, family, request):
    """By tensor, token, row and block. The few rows of `gemv` and its kin share the weights."""
    rng, weights = np.random.default_rng(0), {}
    m, n = (8500, 160) if family == "gemm_persistent" else (70, 136)
    k = 640 if group else 400
    x, w = varied(rng, m, k), varied(rng, n, k)
    x[3] = 0
    source = f"""entry f(x: f32[{m}, {k}]) -> (many, one, few) {{
        w = {coded_weight(weights, "w", w, kind, group or k, scale)}
        return x @ w.T, x[1] @ w.T, x[:12] @ w.T
    }}"""
    expected = rounded(x, kind, group or k, scale) @ rounded(w, kind, group or k).T
    plan = device.plan(source, *HOPPER, weights=weights)
    assert multiplied(plan) == [f"{m}x{n}x{k} {kind}*{kind}" + " in blocks" * bool(group)]
    assert plan["memory"]["weights"] < 1.5 * n * k

    rounds = 3 if request.node.get_closest_marker("slow") else 1
    for flags, choice in rotations(
        device, source, *HOPPER, rounds=rounds, family=family, weights=weights
    ):
        y = device.run(source, {"x": x}, *flags, weights=weights)
        assert relative_error(y["many"], expected) < BOUNDS[kind], choice
        assert relative_error(y["one"], expected[1]) < 6e-4
        assert relative_error(y["few"], expected[:12]) < 6e-4
        assert not y["many"][3].any()


@SLOW
@pytest.mark.parametrize(
    ("depth", "asked", "bound"),
    [(4096, (), 2e-3), (4096, ("--fast-sums",), 0.15), (16400, ("--fast-sums",), 2e-3)],
)
def test_long_sums_of_one_sign(device, depth, asked, bound):
    """The worst case for 14 bits, which hold a whole sum only if asked, and up to 16,384 terms."""
    rng = np.random.default_rng(1)
    x, w = (np.float32(np.float16(rng.uniform(0, 1, (rows, depth)))) for rows in (17, 16))
    source = f"entry f(x: f32[17, {depth}]) -> (y) {{ return linear(weights, x) }}"
    flags, how = (*HOPPER, "--quantize", "fp8", *asked), {"weights": {"weight": w}}
    expected = rounded(x, "e4m3", depth) @ rounded(w, "e4m3", depth).T
    tuning = next(tunings(device, source, *flags, words="gemm_wgmma split=1", **how))[1]
    flags = (*flags, "--tuning", tuning)
    assert relative_error(device.run(source, {"x": x}, *flags, **how)["y"], expected) < bound
    assert ("fast sums" in device.check(source, *flags, inputs={"x": x}, **how)) == (bound > 0.1)


@SLOW
@pytest.mark.parametrize("asked", [(), ("--fast-sums",)])
def test_persistent_tiles_with_tables_and_a_tail(device, asked):
    """Rows and columns bring values to the epilogue, which finds them in shared memory."""
    rng = np.random.default_rng(5)
    x, w, bias = np.abs(varied(rng, 8500, 400)), np.abs(varied(rng, 160, 400)), varied(rng, 160)
    source = (
        "entry f(x: f32[8500, 400], z: f32[8500, 160]) -> (y) { return linear(weights, x) + z }"
    )
    inputs, weights = {"x": x, "z": varied(rng, 8500, 160)}, {"weight": w, "bias": bias}
    expected = rounded(x, "e4m3", 400) @ rounded(w, "e4m3", 400).T + bias + inputs["z"]
    flags = (*HOPPER, "--quantize", "fp8", *asked)
    for words in "tabled=0", "tabled=1":
        found = tunings(device, source, *flags, words=f"gemm_persistent {words}", weights=weights)
        y = device.run(source, inputs, *flags, "--tuning", next(found)[1], weights=weights)["y"]
        assert relative_error(y, expected) < (1e-2 if asked else 2e-3)


@SLOW
@pytest.mark.parametrize(("kind", "group"), [("e4m3", 0), ("e4m3", 128), ("i8", 0)])
@pytest.mark.parametrize("placement", [(), ("--expert-budget", "40KiB")])
def test_experts(device, kind, group, placement):
    rng, weights = np.random.default_rng(2), {}
    x, w, chosen = varied(rng, 150, 256), varied(rng, 4, 72, 256), rng.integers(0, 3, 150)
    source = f"""entry f(x: f32[150, 256], chosen: i64[150]) -> (y) {{
        return routed(x, {coded_weight(weights, "w", w, kind, group or 256)}, chosen)
    }}"""
    x_seen, w_seen = (rounded(v, kind, group or 256) for v in (x, w))
    flags = (*HOPPER, *placement)
    assert len(multiplied(device.plan(source, *flags, weights=weights))) == 1

    y = device.run(source, {"x": x, "chosen": chosen}, *flags, weights=weights)["y"]
    expected = np.einsum("mk,mnk->mn", x_seen, w_seen[chosen])
    assert relative_error(y, expected) < max(BOUNDS[kind], 4e-4)


@pytest.mark.parametrize(
    ("size", "layer"),
    [
        (1, "conv(x, reshape(w, [24, 32, 1, 1]))"),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                (1, "conv(x, reshape(w, [24, 32, 1, 1])) * (1 + f32(arange(24)))[:, none, none]"),
                (2, "conv(x, reshape(w, [24, 32, 2, 2]), stride = 2, padding = 1)"),
            ]
        ),
    ],
)
def test_the_reference_rounds_a_convolution_where_the_program_does(hardware, size, layer):
    """That is where it becomes a product of the codes: not if a scale is folded in."""
    rng, weights, depth = np.random.default_rng(8), {}, 32 * size * size
    w = coded_weight(weights, "w", varied(rng, 24, depth), "e4m3", depth, 0.002)
    source = f"entry f(x: f32[2, 32, 6, 6]) -> (y) {{\n w = {w}\n return {layer}\n}}"
    assert "\nok: " in hardware.check(source, "--dtype", "f16", weights=weights)


@SLOW
def test_each_expert_has_its_own_static_scale(target):
    rng, weights, scales = np.random.default_rng(3), {}, [0.003, 0.02, 0.07]
    x, w, chosen = varied(rng, 150, 64), varied(rng, 3, 24, 64), rng.integers(0, 3, 150)
    each = [coded_weight(weights, f"w{i}", w[i], "e4m3", 64, s) for i, s in enumerate(scales)]
    source = f"""entry f(x: f32[150, 64], chosen: i64[150]) -> (y, few) {{
        w = stack([{", ".join(each)}])
        return routed(x, w, chosen), routed(x[:2], w, chosen[:2])
    }}"""
    inputs, flags = {"x": x, "chosen": chosen}, ("--dtype", "f16")
    y = target.run(source, inputs, *flags, weights=weights)
    seen = np.stack([rounded(x, "e4m3", 64, s) for s in scales])[chosen, np.arange(150)]
    expected = np.einsum("mk,mnk->mn", seen, rounded(w, "e4m3", 64)[chosen])
    assert relative_error(y["y"], expected) < BOUNDS["e4m3"]
    assert relative_error(y["few"], expected[:2]) < BOUNDS["e4m3"]
    report = target.check(source, *flags, inputs=inputs, weights=weights)
    assert ("e4m3*e4m3" in report) == (target.name != "cpu")


@SLOW
@pytest.mark.parametrize(("kind", "group"), [("e4m3", 128), ("i8", 0)])
def test_a_call_with_few_rows_gives_what_a_build_for_them_gives(device, kind, group):
    """Though its class multiplies codes, and that build does not."""
    rng, weights = np.random.default_rng(6), {}
    w = coded_weight(weights, "w", varied(rng, 24, 256), kind, group or 256)
    source = f"dim T = 40\nentry f(x: f32[T, 256]) -> (y) {{ return x @ {w}.T }}"
    inputs, varying = {"x": varied(rng, 5, 256)}, (*HOPPER, "--vary", "T", "--classes", 1)
    called, fixed = (
        device.run(source, inputs, *flags, weights=weights)["y"]
        for flags in (varying, (*HOPPER, "-DT=5"))
    )
    assert relative_error(called, fixed) < 1e-3
    assert f"{kind}*{kind}" in device.check(source, *varying, inputs=inputs, weights=weights)


def test_an_epilogue_encodes_for_a_static_scale(compiler):
    rng, weights = np.random.default_rng(4), {}
    a, b = (coded_weight(weights, n, varied(rng, 64, 64), "e4m3", 64, 0.1) for n in "ab")
    source = f"entry f(x: f32[64, 64]) -> (y) {{ return relu(x @ {a}.T) @ {b}.T }}"
    plan = compiler.plan(source, "--target", "cuda", *HOPPER, weights=weights)
    assert len(multiplied(plan)) == 2 and len(plan["entries"][0]["commands"]) == 3


SMALL = ["-DD=128", "-DH=2", "-DKV=1", "-DFFN=128", "-DLAYERS=1", "-DVOCAB=64", "-DCONTEXT=64"]


@SLOW
@pytest.mark.parametrize(
    "build",
    [
        "llama fp8 bf16",
        "llama w8a8 f32",
        "llama fp8:128 bf16 -DD=256 -DFFN=256",
        "llama fp8 f16 --vary T",
        "moe fp8 bf16 -DEXPERTS=4",
    ],
)
def test_decoders(device, build):
    model, form, dtype, *more = build.split()
    flags = (*SMALL, "-DT=40", "--arch", "sm_90a", "--quantize", form, "--dtype", dtype, *more)
    report = device.check(MODELS / f"{model}.ingot", *flags, "--entries", "prefill")
    assert report.count("i8*i8" if form == "w8a8" else "e4m3*e4m3") >= 4


@pytest.mark.parametrize("model", ["llama", "moe"])
def test_a_decoder_rounds_in_its_norms_and_keeps_one_copy_of_its_weights(compiler, model):
    flags = (
        *SMALL,
        "-DT=64",
        "-DLAYERS=2",
        "--target",
        "cuda",
        "--arch",
        "sm_90a",
        "--dtype",
        "bf16",
    )
    coded, wide = (
        compiler.plan(MODELS / f"{model}.ingot", *flags, "--quantize", form)
        for form in ("fp8", "int8")
    )
    assert coded["memory"]["weights"] < 1.15 * wide["memory"]["weights"]
    counts = [len(plan["entries"][0]["commands"]) for plan in (coded, wide)]
    assert counts[0] == counts[1] + 2 * 2  # after attention, and after the gate


def test_other_gpus_widen(compiler):
    source = "entry f(x: f32[64, 256]) -> (y) { return linear(weights.a, x, 64) }"
    flags = ("--target", "cuda", "--dtype", "bf16", "--quantize", "fp8", "--arch")
    plans = [compiler.plan(source, *flags, arch) for arch in ("sm_90a", "sm_80", "sm_90a,sm_80")]
    assert [len(multiplied(plan)) for plan in plans] == [1, 0, 0]
    assert len({plan["memory"]["weights"] for plan in plans}) == 1


def any_bytes(sweep, dtype, *shape):
    return sweep.rng.integers(0, 256, shape, np.uint8).view(dtype)


def weight(sweep, w):
    return f"i32({sweep.weight(w)[:-1]}, dtype = {w.dtype.kind}8))"


def add_product(sweep, left, right, m, n, k):
    x, w = any_bytes(sweep, left, m, k), any_bytes(sweep, right, n, k)
    text = f'einsum("mk,nk->mn", i32({sweep.input(x)}), {weight(sweep, w)})'
    sweep.expected[text] = np.int32(np.float64(x) @ np.float64(w).T)


def add_convolution(sweep, image, outputs, taps, stride, padding):
    x, w = any_bytes(sweep, np.uint8, *image), any_bytes(sweep, np.int8, outputs, image[1], *taps)
    text = f"conv(i32({sweep.input(x)}), {weight(sweep, w)}, none, {stride}, {padding})"
    sweep.expected[text] = np.int32(convolved(np.float64(x), np.float64(w), stride, padding, 1, 1))


def assert_all_multiply_bytes(device, sweep):
    plan = device.plan(sweep.source(), *HOPPER, weights=sweep.weights)
    families = [k["solutions"][0].split()[0] for k in plan["kernels"] if "8*" in k["problem"]]
    assert len(families) == len(sweep.expected)
    assert set(families) <= {"gemm_wgmma", "gemm_persistent"}


@pytest.mark.parametrize("rounds", [1, pytest.param(4, marks=SLOW)])
def test_integer_products(device, rounds):
    sweep = Sweep(np.random.default_rng(1))
    add_product(sweep, np.uint8, np.int8, 1, 50, 100)
    add_product(sweep, np.int8, np.uint8, 40, 136, 1000)
    if rounds > 1:
        add_product(sweep, np.int8, np.int8, 150, 72, 272)
        a, b = any_bytes(sweep, np.uint8, 3, 27, 40), any_bytes(sweep, np.uint8, 3, 40, 33)
        text = f'einsum("bmk,bkn->bmn", i32({sweep.input(a)}), i32({sweep.input(b)}))'
        sweep.expected[text] = np.int32(a) @ np.int32(b)
    assert_all_multiply_bytes(device, sweep)
    sweep.verify(device, *HOPPER, rounds=rounds, family="gemm")


@SLOW
def test_integer_convolutions(device):
    sweep = Sweep(np.random.default_rng(2))
    add_convolution(sweep, (2, 3, 21, 18), 24, (7, 7), 2, 3)
    add_convolution(sweep, (3, 64, 7, 9), 72, (3, 3), 1, 1)
    add_convolution(sweep, (2, 136, 11, 8), 40, (3, 2), 2, 0)
    add_convolution(sweep, (2, 128, 9, 9), 33, (1, 1), 1, 0)
    assert_all_multiply_bytes(device, sweep)
    sweep.verify(device, *HOPPER, rounds=3, family="gemm")


@SLOW
def test_persistent_integer_products(device):
    sweep = Sweep(np.random.default_rng(3))
    add_product(sweep, np.uint8, np.int8, 8700, 160, 400)
    add_product(sweep, np.int8, np.int8, 17100, 36, 24)
    add_convolution(sweep, (5, 48, 59, 60), 64, (2, 2), 1, 1)
    sweep.verify(device, *HOPPER, rounds=2, family="gemm_persistent")


@SLOW
@pytest.mark.parametrize("form", ["fp8", "fp8 --fast-sums", "fp8:128", "w8a8"])
def test_nothing_spills(cuda, tmp_path, form):
    """Through the real ptxas, whose serialising of wgmma would stop the build."""
    sizes = ("-DLAYERS=1", "-DVOCAB=64", "-DD=4096", "-DH=32", "-DKV=8", "-DFFN=1024", "-DT=4096")
    flags = ("-DCONTEXT=4096", "--arch", "sm_90a", "--dtype", "bf16", "--entries", "prefill")
    dump = ("--quantize", *form.split(), "--dump", tmp_path / "dump")
    cuda.env |= QUICK
    plan = cuda.build(MODELS / "llama.ingot", *sizes, *flags, *dump).plan
    names = [k["name"] for k in plan["kernels"] if k["problem"] in multiplied(plan)]
    assert len(names) == 4
    for name in names:
        assert " 0 bytes spill stores" in (tmp_path / f"dump/{name}.sm_90a.log").read_text()

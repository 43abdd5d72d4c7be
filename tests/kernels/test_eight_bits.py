"""--quantize fp8 and w8a8, and --cache-dtype fp8, against NumPy and the E4M3 of ml_dtypes."""

import re

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from harness import MODELS, QUICK, relative_error

SLOW = pytest.mark.slow
CACHE = ("--cache-dtype", "fp8")
TARGETS = ["cpu", pytest.param("emulated", marks=SLOW), pytest.param("gpu", marks=pytest.mark.gpu)]


def e4m3(x):
    return np.clip(x, -448, 448).astype(float8_e4m3fn).astype(np.float32)


def by_rows(x, form):
    top, nearest = (448, e4m3) if form == "fp8" else (127, np.round)
    scales = np.abs(x).max(-1, keepdims=True) / np.float32(top)
    return nearest(x / np.where(scales, scales, 1)) * scales


def test_rounding_to_e4m3(target):
    numbers = np.arange(127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    ties = (numbers[1:] + numbers[:-1]) / 2
    x = [numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, 500), [470, 1e30, np.inf, np.nan]]
    x = np.concatenate(x, dtype=np.float32) * np.float32([[1], [-1]])
    source = f"""entry f(x: f32{list(x.shape)}) -> (computed, prepared) {{
        return snap_e4m3(x, 1), snap_e4m3(param(weights.x), 1)
    }}"""
    for y in target.run(source, {"x": x}, weights={"x": x}).values():
        np.testing.assert_array_equal(y, e4m3(x))


def test_rounding_by_any_scale(target):
    """At a tie, a quotient's last bit decides."""
    rng = np.random.default_rng(0)
    numbers = np.arange(127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    scale = np.float32(rng.uniform(-2, 2, (277, 1)) * 2.0 ** np.arange(-149, 128)[:, None])
    scale[:3, 0] = 0, np.inf, np.nan
    with np.errstate(all="ignore"):
        x = np.float32([*(numbers[1:] + numbers[:-1]) / 2, 0, -0.0]) * scale
        x = np.hstack([x, np.tile(np.float32([1, 3e38, -np.inf, 1e-45]), (277, 1))])
        expected = e4m3(x / np.where(scale == 0, 1, scale)) * scale
    source = "entry f(x: f32[277, 132], scale: f32[277, 1]) -> (y) { return snap_e4m3(x, scale) }"
    np.testing.assert_array_equal(target.run(source, {"x": x, "scale": scale})["y"], expected)


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=SLOW)])
@pytest.mark.parametrize("form", ["fp8", pytest.param("w8a8", marks=SLOW)])
@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_both_operands_are_rounded_by_rows(target, form, dtype):
    rng = np.random.default_rng(0)
    x = np.float16(rng.standard_normal((20, 200)) * 2.0 ** rng.integers(-4, 6, (20, 1)))
    x[3] = 0
    w = rng.standard_normal((40, 200), np.float32)
    if form == "w8a8":  # whole steps, which any way to choose int8's scale keeps
        w = np.round(w * 20) / 64
        w[:, 0] = -2
    source = """entry f(x: f32[20, 200]) -> (many, one) {
        return linear(weights, x), linear(weights, x[1])
    }"""
    x, flags = np.float32(x), ("--quantize", form, "--dtype", dtype)
    y = target.run(source, {"x": x}, *flags, weights={"weight": w})
    expected = by_rows(x, form) @ (by_rows(w, form) if form == "fp8" else w).T
    bound = 1e-5 if dtype == "f32" else 6e-4
    assert relative_error(y["many"], expected) < bound < relative_error(x @ w.T, expected) / 5
    assert relative_error(y["one"], expected[1]) < bound
    assert not y["many"][3].any()


# Uniform numbers in steps of 1/127 of the greatest are off by 1/254 of their root mean square. In
# E4M3 the steps are 32 from 256 to 448, and halve below that.
COSTS = {"w8a8": 1 / 254, "fp8": ((192 * 32**2 + 128 * 16**2 * 8 / 7) / 4 / 448**3) ** 0.5}


@pytest.mark.parametrize("form", COSTS)
def test_check_reports_the_cost_of_each_operand(compiler, form):
    source = "entry f(x: f32[4, 1024]) -> (y) { return linear(weights.a, x, 256, false) }"
    report = compiler.check(source, "--quantize", form)
    weights, values, result = map(
        float, re.search(r"(\S+) +(\S+) +(\S+) +a\.weight", report).groups()
    )
    assert [weights, values] == pytest.approx([COSTS[form]] * 2, rel=0.05)
    assert result == pytest.approx(COSTS[form] * 2**0.5, rel=0.1)


CACHED = """
state keys: cache_dtype[1, 2, 2, 16, 16]
state values: cache_dtype[1, 2, 2, 16, 16]
entry f(q: f32[2, 5, 4, 16], k: f32[2, 5, 2, 16], v: f32[2, 5, 2, 16], at: i64[2], pages: i32[2, 1])
    -> (y, codes) {
    keys = cache_write(keys, 0, k, at, pages = PAGES)
    values = cache_write(values, 0, v, at, pages = PAGES)
    return cache_attention(q, keys, values, 0, at, pages = PAGES), values[0, :, :, :5]
}
"""


@pytest.mark.parametrize("pages", ["none", pytest.param("pages", marks=SLOW)])
def test_a_cache_of_e4m3(target, pages):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, 5, heads, 16), np.float32) for heads in (4, 2, 2))
    v[0, 0, 0, :3] = 1000, -1e-3, -0.0
    v[1, 0, 1, 0] = np.nan
    inputs = {"q": q, "k": k, "v": v, "at": np.zeros(2, np.int64), "pages": np.int32([[0], [1]])}
    y = target.run(CACHED.replace("PAGES", pages), inputs, *CACHE)
    np.testing.assert_array_equal(
        y["codes"].view(float8_e4m3fn).astype("f4"), e4m3(v).swapaxes(1, 2)
    )

    scores = np.exp(np.einsum("bthd,bshd->bhts", q, e4m3(k).repeat(2, 2)) / 4) * np.tri(5)
    expected = np.einsum(
        "bhts,bshd->bthd", scores / scores.sum(-1, keepdims=True), e4m3(v).repeat(2, 2)
    )
    np.testing.assert_allclose(y["y"], expected, rtol=1e-4, atol=1e-5)


SMALL = [f"-D{d}" for d in ("D=64", "H=4", "KV=2", "FFN=96", "LAYERS=2", "VOCAB=50", "CONTEXT=32")]


@pytest.mark.parametrize("flags", [(), pytest.param(("--quantize", "fp8"), marks=SLOW)])
def test_a_decoder_with_a_cache_of_e4m3(hardware, flags):
    model, flags = MODELS / "llama.ingot", (*SMALL, "-D", "T=4", "--dtype", "bf16", *flags)
    sizes = [hardware.plan(model, *flags, *more)["memory"]["state"] for more in ((), CACHE)]
    assert sizes[0] - sizes[1] == 2 * 2 * 2 * 32 * 16
    report = hardware.check(model, *flags, *CACHE, "--entries", "prefill,decode")
    costs = [
        float(x)
        for x in re.findall(r"^  \S+ +([\d.e-]{8}) +\S+ +\S*(?:ingot|[kq]_proj)", report, re.M)
    ]
    assert len(costs) >= 4 and all(0.015 < cost < 0.04 for cost in costs)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("form", [("-DT=4",), ("-DSERVE=true", "-DTOKENS=4", "-DPAGES=512")])
def test_a_gpu_reads_the_codes_in_place(compiler, form, arch):
    compiler.flags = ("--target", "cuda", "--arch", arch)
    model, flags = MODELS / "llama.ingot", (*SMALL, *form, "-DCONTEXT=8192", "--dtype", "bf16")
    wide, narrow = (compiler.plan(model, *flags, *more) for more in ((), CACHE))
    assert narrow["memory"]["arena"] < 1.1 * wide["memory"]["arena"]
    problems = [k["problem"] for k in narrow["kernels"] if k["problem"].startswith("attention")]
    assert problems and all("bf16 e4m3" in problem for problem in problems)


EVERY_CODE = """entry f(q: f32[1, 1, 1, 8], k: u8[1, 1, 1, 8], v: u8[1, 1, 1, 256]) -> (y, values) {
    return attention(q, e4m3_value(k), e4m3_value(v)), e4m3_value(v)
}"""


@pytest.mark.parametrize(("dtype", "arch"), [("bf16", "sm_80"), ("f16", None)])
@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_every_code_is_widened_exactly(target, dtype, arch):
    v = np.arange(256, dtype=np.uint8).reshape(1, 1, 1, 256)
    inputs = {"q": np.ones((1, 1, 1, 8), np.float32), "k": v[..., :8], "v": v}
    flags = ("--arch", arch) if arch and target.name != "cpu" else ()
    for y in target.run(EVERY_CODE, inputs, "--dtype", dtype, *flags).values():
        np.testing.assert_array_equal(y, v.view(float8_e4m3fn).astype(np.float32))


BYTES = """
state marks: u8[1, 1, 1, 4, 8]
entry f(x: u8[1, 2, 1, 8], at: i64[1]) -> (y, rows) {
    marks = cache_write(marks, 0, x, at)
    return marks, cache_rows(marks, 0)
}
"""


def test_other_bytes_are_left_alone(compiler):
    x = np.arange(120, 136, dtype=np.uint8).reshape(1, 2, 1, 8)
    source = CACHED.replace("PAGES", "none").replace("entry f", "entry g") + BYTES
    y = compiler.run(source, {"x": x, "at": np.int64([1])}, *CACHE, "--entry", "f")
    assert y["rows"].dtype == np.uint8
    for stored in y.values():
        np.testing.assert_array_equal(stored.ravel(), np.pad(x.ravel(), 8))
    floats = source.replace("x: u8", "x: f32")
    assert "convert it with u8(...)" in compiler.error(floats, *CACHE)


ORIGINS = """
state keys: cache_dtype[1, 1, 1, 4, 8]
state marks: u8[1, 1, 1, 4, 8]
entry f(x: u8[1, 1, 1, 4, 8], on: bool[]) -> (y) {
    fn step(t, mine, other) { return flip(mine, 3), flip(other, 3), mine }
    %s
    return cache_rows(%s, 0)
}
"""
WAYS = {  # by which the bytes of x, in the state S, come to be read
    "assigned": ("S = x", "S"),
    "guarded": ('require(on, "off"); S = S + x', "S"),
    "cleared": ("S = 0; S = cache_write(S, 0, swapaxes(x[0], 1, 2), tensor([0]))", "S"),
    "chosen": ("S += x", "where(on, S, 0)"),
    "joined": ("S += x", "concat([S, S + 1], 0)"),
    "carried": ("S += x", "loop(2, step, [S, OTHER])[0]"),
    "stacked": ("S += x", "loop(2, step, [S, OTHER])[2][0]"),
    "in a trip": (
        "S += x; fn read(t, c) { return flip(c, 3), cache_rows(c, 0) }",
        "swapaxes(loop(2, read, [S])[1][:1], 2, 3)",
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("state", "other"), [("keys", "marks"), ("marks", "keys")])
def test_bytes_stay_what_their_state_was_declared(compiler, way, state, other):
    compiler.env |= QUICK
    x = np.arange(40, 72, dtype=np.uint8).reshape(1, 1, 1, 4, 8)
    source = re.sub(r"\bS\b", state, ORIGINS % WAYS[way]).replace("OTHER", other)
    y = compiler.run(source, {"x": x, "on": np.array(True)}, *CACHE)["y"]
    expected = x.view(float8_e4m3fn).astype(np.float32) if state == "keys" else x
    np.testing.assert_array_equal(y.ravel(), expected.ravel(), strict=True)


def test_the_flag_needs_a_cache(compiler):
    assert "no state as `cache_dtype`" in compiler.error(BYTES, *CACHE)
    assert "no state as `cache_dtype`" in compiler.error(MODELS / "digits.ingot", *CACHE)


@pytest.mark.parametrize("form", [("-DT=1",), ("-DSERVE=true", "-DTOKENS=4", "-DPAGES=512")])
def test_a_cpu_reads_the_codes_in_place(compiler, form):
    model, flags = MODELS / "llama.ingot", (*SMALL, *form, "-DCONTEXT=8192", "--dtype", "bf16")
    wide, narrow = (compiler.plan(model, *flags, *more)["memory"]["arena"] for more in ((), CACHE))
    assert narrow < 1.1 * wide

"""The CUDA families for products of few rows, on awkward shapes, against NumPy."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from harness import relative_error
from solutions import tunings


@dataclass
class Case:
    solution: str  # the one that the quick test uses
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    norm: bool = False
    bits: int = 0
    group: int = 0
    zeros: bool = False
    e4m3: bool = False
    experts: int = 0  # then each row has its own
    arch: str = ""
    x: str = "f32"  # the input's type. Up to 8 rows are converted by gemv itself.
    odd_zeros: bool = False  # they lie between the codes, or far from any


CASES = {
    "ring wraps": Case("", 1, 45, 40008),
    "ring almost holds": Case("ahead=2", 2, 30, 8192),
    "threads copy": Case("bulk=0", 3, 2211, 1032, "f16", norm=True, arch="sm_80"),
    "two token tiles": Case("warps=4", 13, 5403, 72, "f16"),
    "f32": Case("", 5, 1100, 100, "f32", norm=True),
    "routed": Case("early=0", 6, 410, 264, experts=5),
    "int4": Case("tile_rows=32", 1, 4500, 640, norm=True, bits=4, group=128),
    "int4 zeros": Case("warps=4", 8, 70, 1120, "f16", bits=4, group=32, zeros=True),
    "digits": Case("digits=1", 1, 4500, 1280, norm=True, bits=4, group=128),
    "digits zeros": Case("digits=1", 2, 77, 9472, "f16", bits=4, group=96, zeros=True),
    "digits routed": Case("digits=1", 3, 40, 512, bits=4, experts=4),
    "int4 odd group": Case("", 2, 50, 200, bits=4, group=20, zeros=True),
    "int8 rows": Case("bulk=0", 4, 90, 1000, bits=8, arch="sm_80"),
    "int8 routed": Case("", 3, 40, 96, "f16", bits=8, group=48, zeros=True, experts=4),
    "int2": Case("", 9, 33, 1216, bits=2, group=64),
    "int2 f32": Case("", 2, 33, 200, "f32", bits=2, group=32, zeros=True),
    "e4m3": Case("", 3, 50, 400, bits=8, group=128, e4m3=True),
    "e4m3 routed": Case("", 3, 40, 96, "f16", bits=8, e4m3=True, experts=4, arch="sm_80"),
    "e4m3 f32": Case("", 2, 33, 200, "f32", bits=8, group=20, e4m3=True),
}
DOZENS = {  # for gemv_tiled
    "ring wraps": Case("wgmma=1 tile_n=192 split=2", 60, 136, 4000, bits=4, group=128),
    "mma ring wraps": Case("wgmma=0 warps_k=4 split=1", 13, 4300, 2600, bits=4, group=128),
    "mma split": Case("wgmma=0 warps_k=2 split=4", 24, 1100, 1100, "f16", bits=4, group=256),
    "zeros": Case("wgmma=1 warps_k=4", 48, 70, 1120, "f16", bits=4, group=32, zeros=True),
    "odd zeros": Case("wgmma=0 split=2", 16, 64, 768, bits=4, group=96, zeros=True, odd_zeros=True),
    "odd zeros f16": Case(
        "split=1", 11, 33, 300, "f16", bits=4, group=16, zeros=True, odd_zeros=True
    ),
    "long groups": Case("wgmma=1 tile_n=256", 17, 250, 1100, bits=4, group=512),
    "int8 rows": Case("wgmma=1 split=4", 64, 90, 1000, bits=8),
    "mma int8 rows": Case("wgmma=0 split=8", 20, 90, 1000, bits=8),
    "int8 zeros": Case("wgmma=0", 9, 40, 400, bits=8, group=16, zeros=True, odd_zeros=True),
    "int8 zeros f16": Case("wgmma=1", 100, 40, 96, "f16", bits=8, group=48, zeros=True),
    "int2": Case("wgmma=0 split=2", 20, 33, 1216, bits=2, group=64, zeros=True),
    "int2 f16": Case("tile_m=8", 8, 33, 640, "f16", bits=2, group=16, x="f16"),
    "int2 bf16": Case("wgmma=1", 16, 33, 640, bits=2, group=32),
    "e4m3": Case("wgmma=1 split=2", 32, 50, 400, bits=8, group=128, e4m3=True),
    "mma e4m3": Case("wgmma=0", 32, 50, 400, "f16", bits=8, group=128, e4m3=True),
    "routed": Case("early=0", 60, 72, 512, "f16", bits=4, group=128, experts=3),
}


def random_problem(c):
    """The inputs, the checkpoint, and the weight that it stands for. Every number is exact in both
    16-bit types, so only what kernels hand to each other is rounded."""
    rng = np.random.default_rng(0)

    def floats(*shape):
        return np.round(rng.standard_normal(shape) * 32).astype(np.float32) / 32

    rows = (c.experts, c.n) if c.experts else (c.n,)
    inputs = {
        "x": floats(c.m, c.k).astype("f2" if c.x == "f16" else "f4"),
        "residual": floats(c.m, c.n),
    }
    stored = {"bias": floats(c.n)} | ({"norm.weight": floats(c.k)} if c.norm else {})
    if c.experts:
        inputs["chosen"] = rng.integers(0, c.experts, c.m, np.int32)
    if not c.bits:
        stored["w"] = floats(*rows, c.k)
        return inputs, stored, stored["w"]

    group = np.arange(c.k) // (c.group or c.k)
    shape = (*rows, group[-1] + 1)
    stored["codes"] = rng.integers(0, 1 << c.bits, (*rows, c.k), np.uint8)
    stored["scales"] = np.float32(2.0 ** rng.integers(-3, 1, shape))
    if c.e4m3:
        stored["codes"] -= stored["codes"] % 128 == 127  # no NaN
        values = stored["codes"].view(float8_e4m3fn).astype(np.float32)
        return inputs, stored, values * stored["scales"][..., group]
    zeros = np.full(shape, 1 << (c.bits - 1), np.float32)
    if c.zeros:
        zeros = stored["zeros"] = np.float32(rng.integers(0, 1 << c.bits, shape))
    if c.odd_zeros:
        zeros += rng.random(shape, np.float32) - 0.5
        zeros[0, :2], stored["scales"][0, :2] = (-3e6, 2e5), 2.0**-20
    return inputs, stored, (stored["codes"] - zeros[..., group]) * stored["scales"][..., group]


def source(c):
    w = "param(weights.w)"
    if c.bits:
        zeros = "param(weights.zeros)" if c.zeros else "none"
        parts = f"param(weights.codes), param(weights.scales), {zeros}"
        w = f"dequantize({parts}, {c.bits}, {c.group or c.k}, {c.e4m3})"
    x = "rms_norm(weights.norm, x)" if c.norm else "x"
    product = f"routed({x}, {w}, chosen)" if c.experts else f"affine({x}, {w})"
    chosen = f", chosen: i32[{c.m}]" if c.experts else ""
    return f"""
    entry f(x: {c.x}[{c.m}, {c.k}], residual: f32[{c.m}, {c.n}]{chosen}) -> (y) {{
        return {product} + param(weights.bias) + residual
    }}
    """


def reference(c, inputs, stored, w):
    x = inputs["x"].astype(float)
    if c.norm:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * stored["norm.weight"]
    y = np.einsum("mk,mnk->mn", x, w[inputs["chosen"]]) if c.experts else x @ w.T
    return y + stored["bias"] + inputs["residual"]


def check(device, c, words, most):
    inputs, stored, w = random_problem(c)
    model, expected, flags = source(c), reference(c, inputs, stored, w), ("--dtype", c.dtype)
    flags += ("--arch", c.arch) if c.arch else ()
    bound = {"f16": 4e-4, "bf16": 3e-3}.get(c.dtype, 1e-5) if c.norm or c.experts else 1e-5
    bound = {"f16": 3e-4, "bf16": 2e-3}[c.dtype] if c.odd_zeros else bound  # weights are rounded
    choices = tunings(device, model, *flags, words=words, weights=stored)
    for solution, tuning in itertools.islice(choices, most):
        y = device.run(model, inputs, *flags, "--tuning", tuning, weights=stored)["y"]
        assert relative_error(y, expected) < bound, solution
        if c.odd_zeros:
            assert relative_error(y[:, 0], expected[:, 0]) < 2 * bound, solution


@pytest.mark.parametrize("name", CASES)
def test_a_solution(device, name):
    check(device, CASES[name], "gemv " + CASES[name].solution, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_solution(device, name):
    check(device, CASES[name], "gemv", None)


def slow_but(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_but(DOZENS, "ring wraps", "odd zeros"))
def test_dozens_of_rows(device, name):
    check(device, DOZENS[name], "gemv_tiled " + DOZENS[name].solution, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["long groups", "zeros", "int8 rows"])
def test_more_solutions_for_dozens_of_rows(device, name):
    check(device, DOZENS[name], "gemv_tiled", 12)


def test_the_heaviest_of_three_products_cannot_share_a_processor_with_itself(cuda):
    """An H100's processor has 228 KiB, of which the driver takes 1 KiB for each block."""
    model = """entry f(x: f16[1, 256]) -> (y) {
        wide = relu(linear(weights.b, relu(linear(weights.a, x, 512)), 1024))
        return linear(weights.c, wide, 128)
    }"""
    program = cuda.build(model, "--random-weights", "--dtype", "f16", "--arch", "sm_90a")
    tables = "".join(path.read_text() for path in program.folder.glob("*.c"))
    before, heaviest, after = (int(n) + 1024 for n in re.findall(r"shared_bytes = (\d+)", tables))
    assert heaviest + max(before, after) <= 228 * 1024 < 2 * heaviest

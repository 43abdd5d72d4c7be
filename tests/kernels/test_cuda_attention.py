"""The CUDA attention families on awkward shapes, against NumPy."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from harness import relative_error
from solutions import tunings


@dataclass
class Case:
    solution: str  # the one that the quick test uses
    queries: int
    keys: int
    size: int = 64
    value_size: int = 0
    heads: int = 2
    kv_heads: int = 2
    batch: int = 1
    mask: str = ""  # "keys" or "all"
    bias: bool = False
    length: tuple[int, ...] = ()
    offset: tuple[int, ...] = ()
    window: int = 0
    page: int = 0  # keys and values are gathered from pages of so many
    scale: float = 0.125
    magnitude: int = 1  # of queries, and of keys that are not codes
    dtype: str = "f16"
    output: str = "f32"
    codes: str = ""  # which of k and v are given as E4M3
    wide: bool = False  # it is in f32, though k and v are given in `dtype`
    arch: str = ""


SPLIT, TILED, TMA = "attention_split ", "attention_tiled ", "attention_tma "
RING = "attention_ring "
DECODE = {"heads": 6, "batch": 3}
REVERSE = "fn reverse(x: [B, M, ...]) { return x[arange(B)[:, none], M - 1 - arange(M)] }"
CASES = {
    "encoder": Case(SPLIT + "splits=1", 19, 197, 32, batch=2, mask="keys", output="f16"),
    "two row tiles": Case(SPLIT + "tile_rows=32 splits=2", 41, 150, 24, 40, mask="all", bias=True),
    "decode": Case(SPLIT + "splits=8", 1, 700, **DECODE, length=(513, 0, 700)),
    "long decode": Case(SPLIT + "splits=1", 1, 900, 128, **DECODE, length=(1, 899, 300)),
    "wide decode": Case(SPLIT + "splits=4", 3, 300, 256, kv_heads=1, length=(140,), offset=(137,)),
    "prefill": Case(
        TILED + "warpgroups=1 warps=8", 70, 200, heads=4, batch=2, length=(190, 33),
        offset=(120, -9), dtype="bf16", output="bf16",
    ),
    "two panels": Case(TILED + "warpgroups=1", 65, 130, 72, 128, mask="keys", scale=-0.1),
    "odd sizes": Case(TILED + "tile_rows=128 warps=4", 130, 75, 8, 24, bias=True, output="f16"),
    "widest": Case(TILED + "tile_keys=32", 20, 70, 256, 248, mask="all", offset=(50,)),
    "split window": Case(SPLIT + "splits=2", 2, 700, **DECODE, length=(513, 2, 700),
                         offset=(511, 0, 698), window=150),
    "tiled window": Case(TILED + "warps=8 warpgroups=1", 200, 330, offset=(130,), window=70),
    "wide values": Case(TILED + "tile_keys=32", 20, 70, 576, 512, kv_heads=1, output="f16"),
    "turns": Case(
        TMA + "warpgroups=2 tile_keys=128", 100, 450, heads=4, batch=2, length=(390, 33),
        offset=(290, -9), dtype="bf16", output="bf16",
    ),
    "three groups": Case(TMA + "warpgroups=3", 200, 150, 40, 96, mask="keys", bias=True),
    "resident": Case(TMA + "blocks=132 warpgroups=1", 70, 90, 8, heads=68, kv_heads=68,
                     offset=(0,)),
    "wide copies": Case(TMA + "warpgroups=1", 3, 70, 576, 512, kv_heads=1, length=(41,)),
    "huge scores": Case(TMA + "tile_keys=64", 9, 70, 128, 8, scale=0.3, magnitude=8192),
    "pages": Case(TMA + "paired=1 tile_keys=64", 3, 320, 128, **DECODE, length=(300, 0, 41),
                  offset=(297, 0, 38), window=100, page=16),
    "f32 prefill": Case(TILED + "warps=4", 70, 100, 40, 72, heads=4, batch=2, length=(90, 33),
                        offset=(20, -9), bias=True, dtype="f32"),
    "f32 decode": Case(SPLIT + "splits=4", 1, 300, 128, **DECODE, length=(99, 0, 300), dtype="f32"),
    "codes decode": Case(SPLIT + "splits=2", 1, 320, **DECODE, length=(300, 0, 41), page=16,
                         codes="kv", dtype="bf16"),
    "codes pages": Case(TMA + "tile_keys=64", 3, 320, 128, 48, **DECODE, length=(300, 0, 41),
                        offset=(297, 0, 38), window=100, page=16, codes="kv"),
    "codes ring": Case(RING + "warps=2 warp_keys=16", 1, 320, 128, **DECODE,
                       length=(300, 0, 41), page=16, codes="kv", dtype="bf16"),
    "ring": Case(RING + "warps=4 splits=2", 3, 333, 96, 32, **DECODE, length=(333, 3, 41),
                 offset=(330, 0, 38), window=170, mask="all", bias=True, output="f16"),
}  # fmt: skip
SLOW_CASES = {
    "ring of pages": Case(RING + "warps=2 warp_keys=32", 4, 192, 32, 96, heads=8, length=(150,),
                        offset=(146,), window=70, page=48, codes="kv", mask="keys"),
    "ring sm_80": Case(RING, 5, 77, **DECODE, codes="kv", dtype="bf16", arch="sm_80"),
    "ring of huge queries": Case(RING, 3, 77, **DECODE, codes="kv", dtype="bf16", scale=2.0**-43,
                                 magnitude=2**40),
    "wide ring": Case(RING, 1, 96, 256, **DECODE, length=(96, 1, 17), page=32, dtype="bf16"),
    "codes turns": Case(TMA + "warpgroups=2 tile_keys=128", 100, 450, heads=4, batch=2,
                        length=(390, 33), offset=(290, -9), codes="kv", dtype="bf16"),
    "codes resident": Case(TMA + "blocks=132 warpgroups=1", 70, 90, 16, heads=68, kv_heads=68,
                           offset=(0,), codes="kv"),
    "codes tiled": Case(TILED + "warpgroups=1", 65, 330, 72, 128, length=(300,), codes="kv"),
    "codes sm_80": Case(TILED, 70, 192, length=(150,), page=8, codes="kv", dtype="bf16",
                        arch="sm_80"),
    "coded keys": Case(SPLIT, 2, 150, 24, 40, codes="k", arch="sm_80"),
    "coded values": Case(TILED, 20, 70, 576, 512, kv_heads=1, codes="v"),
    "codes padded": Case(TILED, 40, 70, 20, 12, codes="kv"),
    "codes in f32": Case(TILED, 40, 96, 40, length=(70,), page=16, codes="kv", dtype="f32"),
    "codes in f32 decode": Case(SPLIT, 1, 96, length=(70,), codes="kv", dtype="f32"),
    "widened": Case(TILED, 40, 70, 40, length=(61,), wide=True),
    "f32 widest": Case(TILED, 20, 70, 128, 120, mask="all", offset=(50,), dtype="f32"),
    "f32 odd sizes": Case(TILED + "warps=8", 130, 75, 5, 20, mask="keys", dtype="f32"),
    "f32 rows": Case(SPLIT + "warp_keys=8", 19, 50, 24, 72, mask="all", bias=True, dtype="f32"),
    "f32 pages": Case(SPLIT + "splits=1", 3, 320, **DECODE, length=(300, 0, 41),
                      offset=(297, 0, 38), window=100, page=16, dtype="f32"),
    "tf32": Case(TILED, 65, 130, mask="keys", dtype="tf32"),
    "tf32 decode": Case(SPLIT, 1, 300, **DECODE, length=(213, 0, 300), dtype="tf32"),
}  # fmt: skip
QUICK_AND_SLOW = [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)]
CASES |= SLOW_CASES
BOUNDS = {"f32": 1e-6, "tf32": 6e-4, "f16": 6e-4, "bf16": 5e-3}


def random_inputs(c):
    """But for f32, floats are multiples of 1/32, which both 16-bit types hold exactly."""
    rng, steps = np.random.default_rng(0), 2**30 if c.dtype == "f32" else 32

    def floats(*shape):
        return np.round(rng.standard_normal((c.batch, *shape)) * steps).astype(np.float32) / steps

    x = {
        "q": floats(c.queries, c.heads, c.size) * c.magnitude,
        "k": floats(c.keys, c.kv_heads, c.size) * (1 if c.codes else c.magnitude),
        "v": floats(c.keys, c.kv_heads, c.value_size or c.size),
    }
    x |= {name: x[name].astype(float8_e4m3fn).astype(np.float32) for name in c.codes}
    if c.mask:
        shape = (1, 1) if c.mask == "keys" else (c.heads, c.queries)
        x["mask"] = rng.random((c.batch, *shape, c.keys)) < 0.7
        x["mask"][1:, 0, 0] = x["mask"][0, 1:, -1] = False  # some rows see nothing
    if c.bias:
        x["bias"] = floats(c.heads, c.queries, c.keys)
        x["bias"][..., ::7] = -np.inf
        x["bias"][:, 0, 1] = np.finfo(np.float32).min  # swamps the scores, but hides nothing
    x |= {name: np.int32(v) for name, v in (("length", c.length), ("offset", c.offset)) if v}
    for sequence, length in enumerate(c.length):
        x["k"][sequence, length:] = x["v"][sequence, length:] = np.nan
    for sequence, offset in enumerate(c.offset if c.window else ()):
        passed = max(offset - c.window + 1, 0)
        x["k"][sequence, :passed] = x["v"][sequence, :passed] = np.nan
    return x


def reference(c, x):
    k, v = (np.nan_to_num(x[n]).astype(float).repeat(c.heads // c.kv_heads, 2) for n in "kv")
    scores = np.einsum("bqhd,bkhd->bhqk", x["q"], k) * c.scale + x.get("bias", 0)
    key, query = np.arange(c.keys), np.arange(c.queries)[:, None]
    length, offset = (np.reshape(x.get(n, c.keys), (-1, 1, 1, 1)) for n in ("length", "offset"))
    seen = x.get("mask", True) & (key < length) & (key <= offset + query)
    scores = np.where(
        seen & (key > offset + query - c.window if c.window else True), scores, -np.inf
    )
    weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    return np.einsum("bhqk,bkhd->bqhd", weights, v)


def source(c, x):
    """A 16-bit result is the input of a product, as it is in a model."""
    types = {"float32": "f32", "int32": "i32", "bool": "bool", "uint8": "u8", "float16": "f16"}
    inputs = ", ".join(f"{name}: {types[v.dtype.name]}{list(v.shape)}" for name, v in x.items())
    options = "".join(f", {name} = {name}" for name in x if name not in "qkv")
    options += f", window = {c.window}" if c.window else ""
    k, v = (f"e4m3_value({n})" if n in c.codes else f"widen({n})" if c.wide else n for n in "kv")
    if c.page:
        k, v = (n if c.codes else f"{c.dtype}({n})" for n in (k, v))
        k, v = (f"flatten(reverse(unflatten({n}, 1, [-1, {c.page}])), 1, 2)" for n in (k, v))
    result = f"attention(q, {k}, {v}, scale = {c.scale}{options})"
    if c.output != "f32":
        size = c.value_size or c.size
        result = f"affine({result}, f32(arange({size})[:, none] == arange({size})))"
    return f"{REVERSE}\nentry f({inputs}) -> (y) {{ return {result} }}"


def check(device, c, words, most):
    x = random_inputs(c)
    expected = reference(c, x)
    x |= {name: x[name].astype(float8_e4m3fn).view(np.uint8) for name in c.codes}
    x |= {name: x[name].astype(np.float16) for name in "kv" * c.wide}
    model, flags = source(c, x), ("--dtype", c.dtype, *(("--arch", c.arch) if c.arch else ()))
    for name in "kv" if c.page else "":
        pages = x[name].reshape(c.batch, -1, c.page, *x[name].shape[2:])
        x[name] = pages[:, ::-1].reshape(x[name].shape).copy()
    for solution, tuning in itertools.islice(tunings(device, model, *flags, words=words), most):
        y = device.run(model, x, *flags, "--tuning", tuning)["y"]
        assert relative_error(y, expected) < BOUNDS["f32" if c.wide else c.dtype], solution
        assert not y[~expected.any(-1)].any(), solution


@pytest.mark.parametrize("name", QUICK_AND_SLOW)
def test_a_solution(device, name):
    check(device, CASES[name], CASES[name].solution, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_solution(device, name):
    check(device, CASES[name], "", 12 if name in SLOW_CASES else None)


def test_check_allows_for_weights_of_codes_that_vanish_in_f16(device):
    """The first key has nearly all the weight, and a value of zero."""
    x = {"q": np.ones((1, 1, 1, 32), np.float32), "k": np.zeros((1, 64, 1, 32), np.uint8)}
    x["v"] = np.full_like(x["k"], 0x38)
    x["k"][0, 0], x["v"][0, 0] = 0x38, 0
    model = source(Case("", 1, 64, 32, codes="kv", scale=0.625), x)
    _, tuning = next(tunings(device, model, "--dtype=bf16", words=RING))
    device.check(model, "--dtype=bf16", "--tuning", tuning, inputs=x)


def test_a_servers_step_streams_its_cache_and_skips_absent_prompts(compiler):
    model = """dim N <= 256
    entry f(q: bf16[N, 32, 128], k: cache_dtype[1, 64, 8, 16, 128], position: i32[256],
            v: cache_dtype[1, 64, 8, 16, 128], lengths: i32[256], pages: i32[256, 16]) -> (y) {
        return packed_attention(q, k, v, 0, position, lengths, pages)
    }"""
    flags = ("--dtype=bf16", "--cache-dtype=fp8", "--target=cuda", "--arch=sm_90a", "--classes=1")
    lines = compiler.command("plan", model, *flags).stdout.splitlines()
    decoding, prompts = (line for line in lines if line.startswith("  attention_"))
    assert "attention_ring" in decoding and "live batches" in prompts

"""The CUDA products, convolutions, scans and sorts, on awkward sizes, against NumPy."""

import json

import numpy as np
import pytest

from solutions import tunings
from sweep import Sweep, add_conv, add_einsum, add_linear, rotations

ROUNDS = pytest.mark.parametrize(
    "rounds", [1, pytest.param(None, marks=pytest.mark.slow, id="all")]
)
ARCHS = pytest.mark.parametrize("arch", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.slow)])


@ROUNDS
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_90a", "f16"), ("sm_80", "bf16"), ("sm_90a", "f32")]
)
def test_products(device, arch, dtype, rounds):
    sweep = Sweep(np.random.default_rng(1))
    for m, n, k in [(19, 100, 100), (150, 136, 200), (33, 7, 1600), (70, 18, 8)]:
        add_linear(sweep, m, n, k)
    add_einsum(sweep, "bmk,bkn->bmn", (3, 27, 40), (3, 40, 27))
    sweep.verify(device, "--arch", arch, "--dtype", dtype, rounds=rounds)


@ROUNDS
def test_persistent_products(device, rounds):
    """Each has more tiles than there are processors."""
    sweep = Sweep(np.random.default_rng(7))
    add_linear(sweep, 8700, 160, 200)
    add_linear(sweep, 17100, 36, 24)
    add_einsum(sweep, "bmk,bnk->bmn", (70, 130, 16), (70, 72, 16))
    add_conv(sweep, (2, 3, 190, 186), 32, (7, 7), stride=2, padding=3)
    add_conv(sweep, (5, 40, 59, 60), 64, (2, 2), padding=1)
    x = sweep.integers(4400, 64)
    name = sweep.input(x)
    for width in [256, 128, 128]:  # siblings, which become segments of one kernel
        w, bias = sweep.integers(width, 64), sweep.integers(width)
        sweep.expected[f"affine({name}, {sweep.weight(w)}, {sweep.weight(bias)})"] = x @ w.T + bias
    sweep.verify(
        device, "--arch", "sm_90a", "--dtype", "f16", rounds=rounds, family="gemm_persistent"
    )


@ROUNDS
def test_results_that_leave_by_tma(device, rounds):
    """Ragged edges, batches, and siblings that each have a map of their own."""
    sweep = Sweep(np.random.default_rng(8))
    for m, widths in [(8700, [168]), (4400, [256, 128, 104])]:
        x = sweep.integers(m, 72)
        name = sweep.input(x)
        for width in widths:
            w = sweep.integers(width, 72)
            sweep.expected[f"f16(affine({name}, {sweep.weight(w)}))"] = x @ w.T
    a, b = sweep.integers(2, 70, 130, 16)
    text = f'f16(einsum("bmk,bnk->bmn", {sweep.input(a)}, {sweep.input(b[:, :72])}))'
    sweep.expected[text] = a @ b[:, :72].transpose(0, 2, 1)
    flags = ("--arch", "sm_90a", "--dtype", "f16")
    sweep.verify(device, *flags, rounds=rounds, family="gemm_persistent.* staged=[1-9]")


@ROUNDS
def test_products_keep_wide_types(device, rounds):
    sweep = Sweep(np.random.default_rng(2))
    for dtype in [np.float64, np.int32, np.int64]:
        add_einsum(sweep, "mk,nk->mn", (37, 50), (41, 50), dtype)
    a, b = sweep.rng.integers(-(2**62), 2**62, (2, 5, 6))
    sweep.expected[f'einsum("mk,nk->mn", {sweep.input(a)}, {sweep.input(b)})'] = a @ b.T
    sweep.verify(device, rounds=rounds)


@ROUNDS
@pytest.mark.parametrize(
    ("family", "rows", "form"),
    [
        ("gemm_mma", 70, "int8"),
        ("gemm_mma", 70, "int2:24"),
        ("gemm_persistent", 8500, "int4:32"),
        ("gemm_mma", 70, "fp8"),
        pytest.param("gemm_persistent", 8500, "fp8", marks=pytest.mark.slow),
    ],
)
def test_quantized_products(device, family, rows, form, rounds):
    depth = 392 if form == "fp8" else 400  # whole chunks of E4M3 would not be widened
    source = f"entry f(x: f32[{rows}, {depth}]) -> (y) {{ return linear(weights.a, x, 75) }}"
    flags = ("--arch", "sm_90a", "--dtype", "bf16", "--quantize", form)
    for forced, _ in rotations(device, source, *flags, rounds=rounds, family=family):
        assert f"bf16 {form[:4]}".replace("fp8", "e4m3") in device.check(source, *forced)


def test_quantized_results_that_leave_by_tma(device):
    """Such a kernel has several maps, but none for its weight."""
    source = "entry f(x: f16[8500, 64]) -> (y: f16[8500, 64]) { return linear(weights.a, x, 64) }"
    flags = ("--arch", "sm_90a", "--dtype", "f16", "--quantize", "int4:32")
    _, tuning = next(tunings(device, source, *flags, words="gemm_persistent staged=2"))
    assert "f16 int4" in device.check(source, *flags, "--tuning", tuning)


@ROUNDS
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_90a", "f16"), ("sm_80", "bf16"), pytest.param("sm_90a", "f32", marks=pytest.mark.slow)],
)
def test_convolutions(device, arch, dtype, rounds):
    sweep = Sweep(np.random.default_rng(3))
    add_conv(sweep, (2, 3, 21, 18), 24, (7, 7), stride=2, padding=3)
    add_conv(sweep, (3, 64, 7, 9), 72, (3, 3), padding=1)
    add_conv(sweep, (2, 72, 11, 8), 40, (3, 2), stride=2, padding=2, dilation=2)
    add_conv(sweep, (2, 128, 9, 9), 33, (1, 1), stride=2)
    add_conv(sweep, (2, 20, 50), 16, (5,), stride=3, padding=1)
    add_conv(sweep, (1, 8, 4, 5, 6), 16, (2, 3, 3), padding=1)
    add_conv(sweep, (2, 128, 6, 5), 128, (3, 3), padding=1, groups=8)
    add_conv(sweep, (1, 72, 5, 5), 48, (3, 3), stride=2, groups=3)
    add_conv(sweep, (2, 24, 6, 7), 24, (3, 3), stride=2, padding=1, groups=24)
    sweep.verify(device, "--arch", arch, "--dtype", dtype, rounds=rounds)


@ROUNDS
def test_windows_that_the_copy_engine_gathers(device, rounds):
    """Three axes, and dilations near the farthest that a tap can be."""
    sweep = Sweep(np.random.default_rng(9))
    add_conv(sweep, (2, 72, 5, 6, 7), 24, (3, 2, 3), stride=2, padding=1)
    add_conv(sweep, (1, 8, 17, 2, 16), 16, (3, 1, 3), padding=15, dilation=15, stride=4)
    add_conv(sweep, (2, 16, 150), 16, (3,), padding=127, dilation=127)
    flags = ("--arch", "sm_90a", "--dtype", "f16")
    listing = device.command("plan", sweep.source(), *flags, "--candidates").stdout
    kernels = [k for k in json.loads(listing)["kernels"] if k["problem"].startswith("conv")]
    assert ["gemm_wgmma" in str(k) for k in kernels] == [True] * 3
    sweep.verify(device, *flags, rounds=rounds, family="gemm_wgmma|gemm_persistent")


@ROUNDS
@ARCHS
def test_few_channels(device, arch, rounds):
    sweep = Sweep(np.random.default_rng(11))
    add_conv(sweep, (2, 24, 5, 11, 13), 21, (3, 2, 3), padding=1)
    add_conv(sweep, (2, 16, 23, 40), 72, (3, 3), stride=2, padding=2, dilation=2)
    add_conv(sweep, (350, 80, 9), 64, (3,), padding=1, groups=2)  # several tiles a block
    sweep.verify(device, "--arch", arch, "--dtype", "f16", rounds=rounds, family="conv_halo")


def transposed(x, w, stride, padding):
    """Each pixel adds its filter to the output."""
    taps, (height, width) = w.shape[2], (stride * (n - 1) + 1 for n in x.shape[2:])
    y = np.zeros((len(x), w.shape[1], height + taps - 1, width + taps - 1), x.dtype)
    for i, j in np.ndindex(taps, taps):
        terms = np.einsum("bcyx,co->boyx", x, w[..., i, j])
        y[..., i : i + height : stride, j : j + width : stride] += terms
    return y[..., padding:-padding, padding:-padding]


@ROUNDS
def test_transposed_convolutions_need_no_copy(device, rounds):
    sweep = Sweep(np.random.default_rng(12))
    x, w, bias = sweep.integers(3, 5, 7, 16), sweep.integers(16, 24, 4, 4), sweep.integers(24)
    y = transposed(np.moveaxis(x, -1, 1), w, 2, 1).transpose(0, 2, 3, 1) + bias
    rest, image = sweep.integers(*y.shape), f"channels_first({sweep.input(np.float16(x))})"
    product = f"conv_transpose({image}, {sweep.weight(w)}, {sweep.weight(bias)}, 2, 1)"
    sweep.expected[f"relu(channels_last({product}) + {sweep.input(rest)})"] = np.maximum(
        y + rest, 0
    )
    flags = ("--arch", "sm_90a", "--dtype", "f16")
    assert len(device.plan(sweep.source(), *flags)["kernels"]) == 1
    sweep.verify(device, *flags, rounds=rounds)


@ROUNDS
def test_narrow_groups(device, rounds):
    sweep = Sweep(np.random.default_rng(8))
    add_conv(sweep, (2, 72, 19, 21), 72, (7, 7), padding=3, groups=72)
    add_conv(sweep, (3, 24, 23, 10), 24, (3, 2), stride=2, padding=2, dilation=2, groups=6)
    add_conv(sweep, (600, 16, 20), 16, (4,), padding=3, groups=16)  # several tiles a block
    sweep.verify(device, "--arch", "sm_90a", "--dtype", "f16", rounds=rounds, family="conv_narrow")


@ROUNDS
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_90a", "f16"),
        pytest.param("sm_80", "f32", marks=pytest.mark.slow),
        pytest.param("sm_80", "bf16", marks=pytest.mark.slow),
    ],
)
def test_depthwise_convolutions(device, arch, dtype, rounds):
    sweep = Sweep(np.random.default_rng(10))
    for image, taps, stride, padding, dilation in [
        ((2, 152, 11, 13), (3, 3), 1, 1, 1),
        ((1, 20, 9, 23), (5, 4), 2, 5, 3),
        ((2, 16, 5, 6, 7), (3, 2, 3), 1, 1, 2),
        ((3, 7, 90), (67,), 3, 40, 1),
        ((2, 8, 410), (3,), 1, 0, 200),
    ]:
        add_conv(sweep, image, image[1], taps, stride, padding, dilation, groups=image[1])
    flags = ("--arch", arch, "--dtype", dtype)
    listing = device.command("plan", sweep.source(), *flags, "--candidates").stdout
    assert sum("conv_depthwise" in str(k) for k in json.loads(listing)["kernels"]) == 5
    sweep.verify(device, *flags, rounds=rounds, family="conv_depthwise")


@ROUNDS
@ARCHS
def test_scans(device, arch, rounds):
    sweep = Sweep(np.random.default_rng(4))
    for rows, length, dtype in [
        (70, 3, np.int32),
        (9, 256, np.float32),
        (3, 1001, np.int64),
        (1, 20011, np.int32),
    ]:
        x = sweep.integers(rows, length, dtype=dtype)
        sweep.expected[f"cumsum({sweep.input(x)})"] = x.cumsum(-1)
    x = sweep.rng.normal(size=(5, 77)).astype(np.float32)
    sweep.expected[f"cummin({sweep.input(x)})"] = np.minimum.accumulate(x, -1)
    sweep.verify(device, "--arch", arch, rounds=rounds)


def add_sort(sweep, x, keep=None):
    """Ascending, or the `keep` greatest. Both are stable, with NaN the greatest."""
    if keep is None:
        sweep.expected[f"argsort({sweep.input(x)})"] = np.argsort(x, kind="stable")
    else:
        order = x.shape[-1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
        sweep.expected[f"topk({sweep.input(x)}, {keep})[1]"] = order[:, :keep]


@ROUNDS
@ARCHS
def test_sorts(device, arch, rounds):
    sweep = Sweep(np.random.default_rng(5))
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1, 2])
    add_sort(sweep, sweep.rng.choice(special, (7, 100)).astype(np.float32))
    add_sort(sweep, sweep.rng.choice(special, (2, 1100)), 1100)
    add_sort(sweep, sweep.integers(37, 5, dtype=np.int64))
    add_sort(sweep, sweep.integers(3, 64), 8)
    add_sort(sweep, sweep.rng.integers(-999, 999, (1, 9001)).astype(np.int32))
    sweep.verify(device, "--arch", arch, rounds=rounds)


@ROUNDS
def test_top_k_of_long_rows(device, rounds):
    x = np.random.default_rng(6).normal(size=(3, 17000)).astype(np.float32)
    x[1] = 0
    x[2, ::128] += 10  # all in one pile, so the first bound lets too many through
    x[2, 1::128] += 10
    sweep = Sweep(np.random.default_rng(6))
    add_sort(sweep, x, 50)
    if rounds:
        assert "top_k" in str(device.plan(sweep.source())["kernels"])
    sweep.verify(device, rounds=rounds)

"""The CPU families against NumPy, at sizes that leave every tile and block a remainder."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import load_file

from harness import ROOT, execute, relative_error, save_tensors
from processors import needs, on_x86, processor_has


@dataclass
class Suite:
    """Many cases in one model, since a build costs more than a run."""

    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    inputs: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    cases: list = field(default_factory=list)

    def draw(self, *shape):
        """Values that f16 and bf16 hold exactly."""
        return (self.rng.integers(-128, 129, shape) / 64).astype(np.float32)

    def input(self, value):
        self.inputs[f"x{len(self.inputs)}"] = value
        return f"x{len(self.inputs) - 1}"

    def weight(self, value):
        self.weights[f"w{len(self.weights)}"] = value
        dtype = "" if value.dtype.kind == "f" else f", {type_name(value)}"
        return f"param(weights.w{len(self.weights) - 1}, {list(value.shape)}{dtype})"

    def expect(self, expression, value):
        self.cases.append((expression, value))

    @property
    def source(self):
        ports = (f"{name}: {type_name(x)}{list(x.shape)}" for name, x in self.inputs.items())
        names = (f"y{i}" for i in range(len(self.cases)))
        values = ", ".join(expression for expression, _ in self.cases)
        return f"entry f({', '.join(ports)}) -> ({', '.join(names)}) {{ return {values} }}"

    def verify(self, outputs, tolerance=2e-6):
        for i, (expression, value) in enumerate(self.cases):
            if value.dtype.kind == "f":
                assert relative_error(outputs[f"y{i}"], value) < tolerance, expression
            else:
                assert np.array_equal(outputs[f"y{i}"], value), expression


def type_name(x):
    return "bool" if x.dtype == bool else f"{x.dtype.kind}{8 * x.itemsize}"


def add_weight_products(s):
    for m, n, k in [(1, 150, 67), (3, 33, 200), (7, 70, 19), (155, 90, 2100)]:
        x, w, bias = s.draw(m, k), s.draw(n, k), s.draw(n)
        expression = f"relu(affine({s.input(x)}, {s.weight(w)}, {s.weight(bias)}))"
        s.expect(expression, np.maximum(x.astype(float) @ w.T + bias, 0))

    x, w, expert = s.draw(5, 24), s.draw(3, 20, 24), np.array([2, 0, 1, 2, 2])
    expression = f"routed({s.input(x)}, {s.weight(w)}, {s.input(expert)})"
    s.expect(expression, np.einsum("rk,rnk->rn", x, w[expert]))

    for channels, n, stride in [(3, 20, 2), (24, 20, 2), (32, 70, 1), (144, 40, 1)]:
        x, w = s.draw(2, 17, 14, channels), s.draw(n, 3, 3, channels)
        padded = np.pad(x.astype(float), [(0, 0), (1, 2), (0, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride]
        geometry = f"[{stride}, 1], [1, 1], [1, 0], [2, 1]"
        expression = f"convolve({s.input(x)}, {s.weight(w)}, {geometry})"
        s.expect(expression, np.einsum("bhwcij,oijc->bhwo", windows, w, optimize=True))

    for channels, n in [(4, 16), (32, 32)]:  # in each of two groups
        x, w = s.draw(1, 10, 9, 2 * channels), s.draw(2 * n, 3, 3, channels)
        padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]).reshape(1, 12, 11, 2, channels)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        y = np.einsum("bhwgcij,goijc->bhwgo", windows, w.reshape(2, n, 3, 3, channels))
        expression = f"convolve({s.input(x)}, {s.weight(w)}, [1, 1], [1, 1], [1, 1], [1, 1], 2)"
        s.expect(expression, y.reshape(1, 10, 9, 2 * n))


def add_convolution(s, shape, filters, dtype=np.float32, transposed=False, last=True, **how):
    """`shape` has the channels first, and with `last` the model's tensors have them last."""
    x, w = s.draw(*shape), s.draw(*filters)
    name = "conv_transpose" if transposed else "conv"
    convolve = getattr(torch.nn.functional, f"{name}{x.ndim - 2}d")
    y = convolve(torch.tensor(x).double(), torch.tensor(w).double(), **how).numpy()
    port = s.input((np.moveaxis(x, 1, -1) if last else x).astype(dtype))
    operand = f"moveaxis(f32({port}), -1, 1)" if last else port
    settings = "".join(f", {key} = {value}" for key, value in how.items())
    call = f"{name}({operand}, {s.weight(w)}{settings})"
    s.expect(f"moveaxis({call}, 1, -1)" if last else call, np.moveaxis(y, 1, -1) if last else y)


def add_convolutions(s):
    # Groups of half a panel, of one and a half, and deeper than a slice.
    add_convolution(s, (2, 40, 9, 11), (40, 8, 3, 3), groups=5, padding=1)
    add_convolution(s, (1, 48, 13, 12), (72, 16, 3, 3), groups=3, padding=1, stride=2)
    add_convolution(s, (1, 480, 50), (16, 240, 5), groups=2, padding=2)

    # Depthwise: with half a panel over, with channels first, and with windows to convert.
    add_convolution(s, (2, 40, 9, 11), (40, 1, 5, 5), groups=40, padding=4, dilation=2)
    add_convolution(s, (2, 48, 61), (48, 1, 15), last=False, groups=48, padding=7)
    add_convolution(s, (1, 32, 4, 5, 7), (32, 1, 3, 3, 3), np.float16, groups=32, padding=1)

    # Winograd's method for two taps.
    add_convolution(s, (2, 136, 18, 14), (40, 136, 2, 2), padding=1)
    add_convolution(s, (2, 32, 13, 9), (32, 9, 4, 4), transposed=True, stride=2, padding=1)


def add_stretched_rows(s):
    x = s.draw(2, 5, 23, 3)
    source, expected = f"moveaxis({s.input(x)}, 3, 1)", np.moveaxis(x, 3, 1)
    ordered = np.arange(4112) * 19 // 4112 + 2
    for places in ordered, ordered[::-1].copy(), s.rng.integers(0, 23, 48):
        s.expect(f"take({source}, {s.input(places)}, 3)", expected[..., places])

    x = s.draw(1, 3, 7, 20)
    y = torch.nn.functional.interpolate(torch.tensor(x).double(), (14, 80), mode="bilinear")
    s.expect(f'resize({s.input(x)}, [14, 80], mode = "bilinear")', y.numpy())


def add_other_products(s):
    for equation, left, right in [
        ("bmk,bnk->bmn", (3, 50, 401), (3, 70, 401)),
        ("km,kn->mn", (37, 41), (37, 66)),
        ("mk,k->m", (40, 100), (100,)),
    ]:
        a, b = s.draw(*left), s.draw(*right)
        expression = f'einsum("{equation}", {s.input(a)}, {s.input(b)})'
        s.expect(expression, np.einsum(equation, a, b.astype(float)))
    for dtype in (np.int16, np.int64, np.float64):
        a, b = (s.rng.integers(-30000, 30000, (rows, 35)).astype(dtype) for rows in (19, 70))
        s.expect(f"affine({s.input(a)}, {s.input(b)})", a @ b.T)


def add_quantized_products(s):
    for m, bits, group, k, has_zeros in [
        (1, 4, 32, 200, True),
        (1, 8, 300, 300, False),
        (2, 2, 64, 130, False),
        (4, 4, 192, 576, False),
        (1, 4, 20, 90, True),
        (9, 4, 32, 500, True),
        (9, 8, 48, 100, False),
        (9, 2, 16, 100, False),
    ]:
        n, groups = 70, -(-k // group)
        x, scales = s.draw(m, k), s.draw(n, groups)
        x[0, 0] = 64  # an outlier, which coarsens its neighbours' steps
        codes = s.rng.integers(0, 2**bits, (n, k), np.uint8)
        zeros = s.rng.integers(0, 2**bits, (n, groups)).astype(np.float32)
        zeros = zeros if has_zeros else np.full_like(zeros, 2 ** (bits - 1))
        w = (codes - zeros.repeat(group, 1)[:, :k]) * scales.repeat(group, 1)[:, :k]
        parts = f"{s.weight(codes)}, {s.weight(scales)}, {s.weight(zeros) if has_zeros else 'none'}"
        expression = f"affine({s.input(x)}, dequantize({parts}, {bits}, {group}))"
        s.expect(expression, x.astype(float) @ w.T)
    for m, group, k in [(2, 128, 200), (1, 6, 30), (9, 48, 100)]:
        x, scales = s.draw(m, k), s.draw(70, -(-k // group)) / 256
        codes = s.rng.choice(np.uint8([c for c in range(256) if c % 128 != 127]), (70, k))
        w = codes.view(float8_e4m3fn).astype(float) * scales.repeat(group, 1)[:, :k]
        weight = f"dequantize({s.weight(codes)}, {s.weight(scales)}, group = {group}, e4m3 = true)"
        s.expect(f"affine({s.input(x)}, {weight})", x @ w.T)


def attention(q, k, v, seen, bias):
    k, v = (x.astype(float).repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]) + bias
    weights = np.where(seen, np.exp(scores), 0)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, v)


def add_attention(s):
    for queries, size, value_size in [(70, 20, 13), (1, 44, 83)]:
        keys, key, query = 150, np.arange(150), np.arange(queries)[:, None]
        q, k, v = (
            s.draw(3, queries, 6, size),
            s.draw(3, keys, 2, size),
            s.draw(3, keys, 2, value_size),
        )
        operands = f"{s.input(q)}, {s.input(k)}, {s.input(v)}"

        key_mask = s.rng.random((3, keys)) < [[0.7], [0], [0.7]]
        key_mask[2, :100] = False
        expected = attention(q, k, v, key_mask[:, None, None], 0)
        s.expect(f"attention({operands}, key_mask = {s.input(key_mask)})", expected)

        length, offset = np.array([150, 0, 77]), np.array([80, 5, -3 if queries > 1 else 70])
        bias = s.draw(6, queries, keys)
        bias[:, :, 3] = -np.inf
        seen = (key < length[:, None, None, None]) & (key <= offset[:, None, None, None] + query)
        extras = f"bias = {s.input(bias)}, length = {s.input(length)}, offset = {s.input(offset)}"
        s.expect(f"attention({operands}, {extras})", attention(q, k, v, seen, bias))


def add_rows(s):
    for shape in [(5, 7), (9, 48), (2, 5003)]:
        x = s.draw(*shape)
        powers = np.exp(x.astype(float))
        s.expect(f"softmax({s.input(x)})", powers / powers.sum(-1, keepdims=True))
    x = np.full((1, 1 << 18), 0.1, np.float32)
    name = s.input(x)
    s.expect(f"sum({name}, -1)", x.astype(float).sum(-1))
    s.expect(f'scan({name}, "add")', x.astype(float).cumsum(-1))

    x = s.draw(3, 300)
    x[:, :5] = np.nan, 0.0, -0.0, -np.inf, np.inf
    ranks = np.nan_to_num(x, nan=11, posinf=10, neginf=-10)
    s.expect(f"sort_order({s.input(x)})", np.argsort(ranks, kind="stable"))
    expression = f"sort_order({s.input(x.astype(float))}, descending = true, k = 9)"
    s.expect(expression, np.argsort(-ranks, kind="stable")[:, :9])
    x = s.rng.integers(-128, 128, (2, 100), np.int8)
    expression = f"sort_order({s.input(x)}, descending = true)"
    s.expect(expression, np.argsort(-x.astype(int), kind="stable"))


PARTS = (add_weight_products, add_other_products, add_quantized_products, add_attention, add_rows)
IMAGE_PARTS = (add_convolutions, add_stretched_rows)
EACH_SUITE = pytest.mark.parametrize("parts", [PARTS, IMAGE_PARTS], ids=["general", "images"])


@functools.cache
def suite_of(*parts):
    s = Suite()
    for add in parts:
        add(s)
    return s


def use_cc(compiler, command, flags):
    compiler.env |= {"CC": command, "CFLAGS": f"-O1 {flags}"}


def build(compiler, s, *flags):
    return compiler.build(s.source, *flags, weights=s.weights)


def verify_at_any_thread_count(program, s, tolerance=2e-6):
    alone = program.run(s.inputs, "--threads", 1)
    s.verify(alone, tolerance)
    for threads in (2, 3, 7, 16, 32, 61):
        for name, value in program.run(s.inputs, "--threads", threads).items():
            assert value.tobytes() == alone[name].tobytes()


def test_every_family_is_right_and_the_same_at_any_thread_count(compiler):
    s = suite_of(*PARTS)
    program = build(compiler, s)
    families = {kernel["solutions"][0].split()[0] for kernel in program.plan["kernels"]}
    names = ("rows", "scan", "sort", "gemm", "winograd", "gemv", "dot", "attention", "decode")
    assert families == {f"cpu_{name}" for name in names}

    verify_at_any_thread_count(program, s)


def test_images_are_right_and_the_same_at_any_thread_count(compiler):
    s = suite_of(*IMAGE_PARTS)
    program = build(compiler, s)
    families = [kernel["solutions"][0].split()[0] for kernel in program.plan["kernels"]]
    assert families.count("cpu_winograd") == 2 and families.count("cpu_stretch") >= 3
    assert families.count("cpu_depthwise") >= 2  # AVX-512 has no half of a panel

    verify_at_any_thread_count(program, s)


def test_what_is_not_finite_stays_in_its_channel_and_its_windows(compiler):
    s = Suite()
    x, depthwise, square = s.draw(1, 32, 19, 19), s.draw(32, 1, 5, 5), s.draw(32, 32, 2, 2)
    x[0, 3, 4, 4], x[0, 20, 12, 9] = np.inf, np.nan
    for w, groups in (depthwise, 32), (square, 1):
        y = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), None, 1, 1, 1, groups)
        s.expect(f"conv({s.input(x)}, {s.weight(w)}, padding = 1, groups = {groups})", y.numpy())
    x = np.resize(np.float32([np.nan, -np.inf, -1, 0, 3, 6, 7, np.inf]), 64)
    s.expect(f"clamp({s.input(x)}, 0, 6)", np.clip(x, 0, 6))

    program = build(compiler, s)
    assert all(f"cpu_{name}" in str(program.plan["kernels"]) for name in ("depthwise", "winograd"))
    outputs = program.run(s.inputs)
    for i, (expression, value) in enumerate(s.cases):
        np.testing.assert_allclose(outputs[f"y{i}"], value, atol=1e-3, err_msg=expression)


@pytest.mark.skipif(not processor_has("avx2"), reason="needs AVX2")
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-6), ("bf16", 5e-3)])
@EACH_SUITE
def test_tiles_of_several_panels(compiler, parts, dtype, tolerance):
    """Only AVX-512 has them. Without its instructions, the same C runs on AVX2."""
    s = suite_of(*(part for part in parts if part is not add_rows))
    use_cc(compiler, "cc", "-mno-avx512f -Wno-psabi '-D__builtin_cpu_supports(feature)=1'")
    verify_at_any_thread_count(
        build(compiler, s, "--arch", "avx512", "--dtype", dtype), s, tolerance
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 6e-4), ("bf16", 5e-3)])
def test_narrow_storage(compiler, dtype, tolerance):
    s = suite_of(add_weight_products, add_quantized_products, add_attention)
    s.verify(build(compiler, s, "--dtype", dtype).run(s.inputs), tolerance)


def test_the_portable_path(compiler):
    s = suite_of(add_weight_products, add_quantized_products, add_attention)
    s.verify(build(compiler, s, "--arch", "portable").run(s.inputs, "--threads", 3))


def test_the_checker_allows_for_rounding_that_comes_from_neighbours(compiler):
    source = """entry f(x: f32[1, 32, 16, 16]) -> (y) {
        return conv2d(weights.c, x, 32, 3, padding = 1, bias = false)
    }"""
    x = Suite().draw(1, 32, 16, 16)
    x[..., 5:] = 0
    assert "cpu_winograd" in str(compiler.plan(source)["kernels"])
    compiler.check(source, inputs={"x": x})


@pytest.mark.slow
def test_the_checker_passes_the_image_families(compiler):
    s = suite_of(*IMAGE_PARTS)
    compiler.check(s.source, weights=s.weights, inputs=s.inputs)


def test_infinities_and_nans_reach_a_quantized_product(compiler):
    source = "entry f(x: f32[3, 64]) -> (y) { return linear(weights.w, x, 16, bits = 4) }"
    x = np.zeros((3, 64), np.float32)
    x[0, 5], x[1, 60] = np.nan, np.inf
    finite = np.isfinite(compiler.run(source, {"x": x})["y"])
    assert not finite[:2].any() and finite[2].all()


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("cc", ["gcc", pytest.param("clang", marks=needs("clang"))])
@pytest.mark.parametrize("arch", ["avx512", "avx2", "portable"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-6), ("f16", 6e-4), ("bf16", 5e-3)])
@EACH_SUITE
def test_each_processor_and_c_compiler(compiler, parts, cc, arch, dtype, tolerance):
    s = suite_of(*parts)
    use_cc(compiler, cc, "-Werror")
    program = build(compiler, s, "--arch", arch, "--dtype", dtype)
    if arch != "portable" and not processor_has(arch):
        pytest.skip(f"it compiles, but this processor has no {arch}")
    s.verify(program.run(s.inputs, "--threads", 3), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@EACH_SUITE
def test_under_sanitizers(compiler, parts, sanitizer):
    s = suite_of(*parts)
    use_cc(compiler, "cc", f"-fsanitize={sanitizer} -fno-sanitize-recover=all")
    s.verify(build(compiler, s, "--arch", "portable").run(s.inputs, "--threads", 5, "--repeat", 3))


@pytest.mark.slow
@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-6), ("f16", 6e-4)])
@EACH_SUITE
def test_arm(compiler, parts, dtype, tolerance):
    s = suite_of(*parts)
    use_cc(compiler, "aarch64-linux-gnu-gcc", "-Werror")
    program = build(compiler, s, "--arch", "neon", "--dtype", dtype)
    output = compiler.fresh("outputs.safetensors")
    flags = (*compiler.input_flags(s.inputs), "--output", output, "--threads", 3)
    execute("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program.executable, *flags)
    s.verify(load_file(output), tolerance)


@on_x86
@pytest.mark.parametrize(
    ("arch", "emulator"),
    [
        ("avx512", ()),
        pytest.param("avx2", ("qemu-x86_64", "-cpu", "Nehalem"), marks=needs("qemu-x86_64")),
    ],
)
def test_too_old_a_processor_is_named(compiler, arch, emulator):
    if not emulator and processor_has("avx512bw"):
        pytest.skip("this processor has AVX-512")
    program = compiler.build("entry f(x: f32[64]) -> (y) { return exp(x) }", "--arch", arch)
    flags = compiler.input_flags({"x": np.zeros(64, np.float32)})
    message = execute(*emulator, program.executable, *flags, status=1).stderr
    assert arch in message and "--arch" in message


def test_a_window_is_not_repeated_for_the_stages_of_a_norm(compiler):
    (entry,) = compiler.plan(ROOT / "tests/regressions/long_windows.ingot")["entries"]
    (fused,) = [command["fused"] for command in entry["commands"] if "conv" in command["fused"]]
    assert "reduce add" not in fused


@on_x86
def test_every_tap_of_a_depthwise_filter_is_a_vector_operation(compiler):
    source = """
    entry e(x: f32[1, 14, 14, 184]) -> (y) {
        y = conv2d(weights.filter, moveaxis(x, 3, 1), 184, 3, padding = 1, groups = 184)
        return moveaxis(y * clamp(y / 6 + 0.5, 0, 1), 1, 3)
    }"""
    program = compiler.build(source, "--random-weights", "--arch", "avx2")
    code = execute("objdump", "-d", program.executable).stdout
    assert len(re.findall(r"vfmadd\d+ps", code)) >= 9 and not re.search(r"vfmadd\d+ss", code)


@pytest.mark.parametrize(("inputs", "outputs"), [(4, 4), (6, 6), (1, 8), (2, 4)])
def test_narrow_groups_share_their_loads(compiler, inputs, outputs):
    """An infinity stays in its group."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 16 * inputs, 13, 12), np.float32)
    w = rng.standard_normal((16 * outputs, inputs, 3, 3), np.float32)
    x[0, 5, 0, 3] = np.inf
    source = f"""
    entry e(x: f32[1, 13, 12, {16 * inputs}]) -> (y) {{
        y = conv2d(weights.f, moveaxis(x, 3, 1), {len(w)}, 3, padding = 1, groups = 16)
        return moveaxis(y, 1, 3)
    }}"""
    weights = save_tensors({"f.weight": w}, compiler.fresh("filter.safetensors"))
    program = compiler.build(source, "--weights", weights)
    expected = torch.conv2d(torch.tensor(x), torch.tensor(w), padding=1, groups=16).movedim(1, 3)
    y = program.run({"x": np.moveaxis(x, 1, 3)})["y"]
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert "EACH_LANE_OF" in (program.folder / "model.cpu.c").read_text()


def test_a_choice_for_each_row_among_gathered_values(compiler):
    """GCC 12 can make a condition that all lanes share the mask of a gather, and get it wrong."""
    rng, types = np.random.default_rng(0), {"i32": "i4", "u32": "u4", "i64": "i8", "f64": "f8"}
    inputs = {f"x{name}": rng.integers(1, 99, (6, 50)).astype(t) for name, t in types.items()}
    keeps, at = np.arange(6)[:, None] % 3 > 0, rng.integers(0, 50, 64).astype("i4")
    forms = {
        "where(keeps, x[:, at], 0)": lambda x: np.where(keeps, x[:, at], 0),
        "where(keeps, 7, x[:, at] * 3)": lambda x: np.where(keeps, 7, x[:, at] * 3),
        "concat([x[:, at], x[:, flip(at, 0)]])": lambda x: np.vstack([x[:, at], x[:, at[::-1]]]),
        "where(keeps, x[:, arange(64) // 3], 0)": lambda x: keeps * x[:, np.arange(64) // 3],
    }
    cases = {
        text.replace("x[", f"{n}["): f(x) for n, x in inputs.items() for text, f in forms.items()
    }
    ports = "".join(f"x{name}: {name}[6, 50], " for name in types)
    names = ", ".join(f"y{i}" for i in range(len(cases)))
    source = f"""
    entry e({ports}keeps: bool[6, 1], at: i32[64]) -> ({names}) {{ return {", ".join(cases)} }}"""
    for flags in (), ("--no-fusion",):
        outputs = compiler.build(source, *flags).run(inputs | {"keeps": keeps, "at": at})
        for i, (text, expected) in enumerate(cases.items()):
            np.testing.assert_array_equal(outputs[f"y{i}"], expected, text)

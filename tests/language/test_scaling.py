"""The compiler's work and memory follow the model's size, whatever the model's shape."""

import json
import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from harness import INGOT, MODELS, execute, instructions_of

FOR_GPU = ("--arch", "sm_90a", "--dtype", "f16")
LAYERED = ["bert", "vit", "gpt2", "llama", "moe"]

counted = pytest.mark.skipif(not shutil.which("valgrind"), reason="needs Valgrind")


# A child's peak memory starts at its parent's, so the parent has to be small. It also ends a
# runaway after a minute of processor time.
METER = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)
"""


@dataclass
class Cost:
    command: tuple
    bytes: int
    plan: dict


def cost_of_planning(compiler, model, *flags):
    command = (INGOT, "plan", compiler.source(model), "--json", *flags)
    result = execute(sys.executable, "-S", "-c", METER, *command)
    return Cost(command, int(result.stderr.split()[-1]) << 10, json.loads(result.stdout))


def assert_in_proportion(small, large):
    """For ten times the size. A quadratic step would take a hundred times as much."""
    assert instructions_of(*large.command) < 12 * instructions_of(*small.command)
    assert large.bytes < 12 * small.bytes


def costs_of_layers(compiler, name, layers):
    sizes = ("-D", "EXPERTS=8") if name == "moe" else ()
    return (
        cost_of_planning(compiler, MODELS / f"{name}.ingot", *FOR_GPU, *sizes, "-D", f"LAYERS={n}")
        for n in (layers, 10 * layers)
    )


@pytest.mark.parametrize("layers", [3, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    [n if n in ("bert", "moe") else pytest.param(n, marks=pytest.mark.slow) for n in LAYERED],
)
@counted
def test_ten_times_the_layers(compiler, name, layers):
    small, large = costs_of_layers(compiler, name, layers)
    assert_in_proportion(small, large)
    assert len(large.plan["kernels"]) == len(small.plan["kernels"])


@pytest.mark.parametrize("layers", [12, pytest.param(120, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERED)
def test_memory_and_kernels_of_more_layers_than_can_be_counted(compiler, name, layers):
    small, large = costs_of_layers(compiler, name, layers)
    assert large.bytes < 12 * small.bytes
    assert len(large.plan["kernels"]) == len(small.plan["kernels"])


def looped(step, before="", result="x"):
    return f"""
    dim N = 1
    entry e(x: f32[64, 48], at: i64[64]) -> (y) {{
        {before}
        for k in 0..N {{ {step} }}
        return {result}
    }}"""


SHUFFLE = "w = reshape(transpose(w), [64, 48])"

# Each with a number of steps.
AWKWARD = {
    "maps": (looped("x = sin(x) + k"), 200),
    "softmaxes": (looped("x = softmax(x)"), 100),
    "rolled sums": (looped("x = x + roll(x, k + 1)"), 30),
    "pointer chasing": (looped("at = at[at]", result="at"), 30),
    "scatters": (looped("x[k % 64] = x[(k + 1) % 64] * 2"), 50),
    "siblings": (looped("s += affine(x, param(weights.w[k], [8, 48]))", "s = 0", "s"), 50),
    "views of a product": (
        looped(
            "x = reshape(transpose(reshape(x, [64, 6, 8]), 1, 2), [64, 48])",
            "x = x @ param(weights.w, [48, 48])",
        ),
        10,
    ),
    "views of a constant": (looped(SHUFFLE, "w = iota([64, 48], 1, f32)", "x * w"), 3000),
}


@pytest.mark.parametrize("name", AWKWARD)
@counted
def test_ten_times_the_steps(compiler, name):
    source, steps = AWKWARD[name]
    small, large = (
        cost_of_planning(compiler, source, *FOR_GPU, "-D", f"N={n}") for n in (steps, 10 * steps)
    )
    assert_in_proportion(small, large)
    for command in large.plan["entries"][0]["commands"]:
        assert len(command["reads"] + command["writes"]) < 500  # 4 KB of a kernel's parameters
        assert len(command["fused"]) < 600


@pytest.mark.parametrize(
    "step", ["l += [k]", "l = [k] + l", "l = [*l, k]", "l = [k, *l, l[-1]]", "l = pushed(l, k)"]
)
def test_a_list_grows_in_constant_time(compiler, step):
    """Copying it at each step would pass the limit on steps a hundred times over."""
    source = "fn pushed(l, k) { return l + [k] }" + looped(step, "l = [0]", "x * len(l)")
    assert cost_of_planning(compiler, source, "--target", "cpu", "-DN=100000").bytes < 200 << 20


def test_lists_that_grew_from_one_stay_apart(compiler):
    source = """
    entry e() -> (y) {
        l, seen = [0], []
        for k in 1..40 {
            a, b, c, d = l + [k], l + [-k], [100] + l, [*l[:1], *l, 7]
            seen += [*l, *a, *b, *c, *d, *(l + l)]
            l = [a, b, c][k % 3]
        }
        return i64(seen)
    }"""
    items, seen = [0], []
    for k in range(1, 40):
        grown = [[*items, k], [*items, -k], [100, *items], [items[0], *items, 7]]
        seen += [value for each in (items, *grown, items, items) for value in each]
        items = grown[k % 3]
    assert compiler.build(source).run({})["y"].tolist() == seen


# Each is a step in both languages, on y: f32[2, n, 3].
GROWING = {
    "last row": "concat([y, y[:, -1:] + 1], 1)",
    "at the front": "concat([y[:, :1] + 1, y], 1)",
    "at both ends": "concat([y[:, -1:] + 1, y, y[:, :2] - 1], 1)",
    "a window": "concat([y, y[:, -3:] + 1], 1)",
    "backwards": "concat([y, y[:, -1:-6:-2] + y[:, k // 2][:, None]], 1)",
    "through views": "concat([y, y[:, :1] + y[1][-1] - swapaxes(y, 0, 1)[k // 3, 0]], 1)",
    "listed rows": "concat([y, y[:, [-1, k, 0]] + 1], 1)",
    "never read": "concat([y, x[:, :1] * k], 1)",
}


def growing(name):
    return f"""
    entry e{list(GROWING).index(name)}(x: f32[2, 5, 3]) -> (y) {{
        y = x
        for k in 0..N {{ y = {GROWING[name].replace("None", "none")} }}
        return y
    }}"""


@pytest.mark.parametrize("name", GROWING)
def test_a_tensor_that_grows_is_copied_once(compiler, name):
    small, large = (
        cost_of_planning(compiler, f"dim N = {n}" + growing(name), "--target", "cpu")
        for n in (100, 1000)
    )

    sizes = {kernel["name"]: kernel["bytes"] for kernel in large.plan["kernels"]}
    moved = sum(sizes[command["kernel"]] for command in large.plan["entries"][0]["commands"])
    assert moved < 1000 * 1000  # a copy at each step would average 24,000 bytes or more
    assert large.bytes < 12 * small.bytes


def test_a_tensor_that_grows_has_numpys_values(compiler):
    x = np.random.default_rng(0).integers(-9, 9, (2, 5, 3)).astype(np.float32)
    program = compiler.build("dim N = 20" + "".join(map(growing, GROWING)))
    for index, step in enumerate(GROWING.values()):
        y = x
        for k in range(20):
            y = eval(
                step, {"concat": np.concatenate, "swapaxes": np.swapaxes, "x": x, "y": y, "k": k}
            )
        np.testing.assert_array_equal(program.run({"x": x}, "--entry", f"e{index}")["y"], y, step)


@counted
def test_ten_times_the_entries(compiler):
    entries = [f"entry e{k}(x: f32[4]) -> (y) {{ return sin(x) * {k} }}\n" for k in range(4000)]
    small, large, tenth, whole = (
        cost_of_planning(compiler, "".join(entries[:n]), *FOR_GPU) for n in (100, 1000, 400, 4000)
    )
    assert_in_proportion(small, large)
    assert whole.bytes < min(12 * tenth.bytes, 200 << 20)


@pytest.mark.parametrize(
    "result",
    [
        "x + sum(iota([2 ** 20, 2 ** 19], 0, f32))",
        "affine(x, param(weights.w, [2 ** 31, 8]))[:, ::2]",
    ],
)
def test_planning_does_not_hold_a_tensor(compiler, result):
    source = f"entry e(x: f32[8, 8]) -> (y) {{ return {result} }}"
    assert cost_of_planning(compiler, source, "--target", "cpu").bytes < 200 << 20


def test_a_butterfly_is_computed_in_steps(compiler):
    source = """
    entry hadamard(x: f32[1024]) -> (y) {
        for k in 0..10 {
            a, b = split(reshape(x, [-1, 2, 2 ** k]), 2, 1)
            x = flatten(concat([a + b, a - b], 1))
        }
        return x
    }"""
    matrix = np.ones((1, 1))
    for _ in range(10):
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    x = np.random.default_rng(0).integers(-9, 9, 1024).astype(np.float32)
    program = compiler.build(source)
    np.testing.assert_array_equal(program.run({"x": x})["y"], matrix @ x)
    assert (program.folder / "model.cpu.c").stat().st_size < 100_000

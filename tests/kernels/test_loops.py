"""Loops that stay loops, against NumPy: the language's form, its kernels, and its unrolling."""

import numpy as np
import pytest

from harness import relative_error
from solutions import tunings

RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * RNG.standard_normal(shape)).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def loop_kernels(plan):
    return [k for k in plan["kernels"] if k["problem"].startswith("loop")]


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert relative_error(found[name], np.asarray(value)) <= tolerance, name


# ---- Bodies of every kind. ----

VARIED = """
entry main(x: f32[12, 3, 40], ids: i64[12], n: i64)
    -> (h, normed, a, b, table, halved, steps, mixed) {
    w = param(weights.w, [40, 40])
    fn attend(t, h) {
        z = affine(h, w) + x[t]
        z = (z - mean(z, -1, true)) * rsqrt(var(z, -1, true) + 1e-5)
        return softmax(z, -1) + tanh(z), z
    }
    h, normed = loop(12, attend, [zeros([3, 40])])

    fn swap(t, a, b, table) {
        table[ids[t], 1:3] += f32(a)
        return b, a + b * ids[t], table
    }
    a, b, table = loop(minimum(int(n), 12), swap, [1, n, zeros([5, 4])])

    fn halve(t, v) { return v / 2, max(v) }
    fn large(v) { return max(v) > 0.01 }
    halved, steps = loop(30, halve, [abs(x[0])], going = large)

    fn mix(t, m) { return tanh(m @ x[t].T @ x[11 - t] / 40 + roll(m, 1, 0)) }
    return h, normed, a, b, table, halved, steps, loop(12, mix, [x[0]])
}
"""


def varied(x, ids, n, w):
    h, normed = np.zeros((3, 40)), []
    for row in x:
        z = h @ w.T + row
        z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)
        h = np.exp(z) / np.exp(z).sum(-1, keepdims=True) + np.tanh(z)
        normed.append(z)
    a, b, table = 1, n, np.zeros((5, 4))
    for at in ids[: max(n, 0)]:
        table[at, 1:3] += a
        a, b = b, a + b * at
    halved, steps = np.abs(x[0]), []
    while halved.max() > 0.01:
        steps.append(halved.max())
        halved = halved / 2
    mixed = x[0].astype(np.float64)
    for t in range(12):
        mixed = np.tanh(mixed @ x[t].T @ x[11 - t] / 40 + np.roll(mixed, 1, 0))
    names = ["h", "normed", "a", "b", "table", "halved", "steps", "mixed"]
    return dict(zip(names, (h, normed, a, b, table, halved, steps, mixed), strict=True))


def assert_varied(compiler, *flags):
    x, ids, w = normal(12, 3, 40, scale=0.5), RNG.integers(0, 5, 12), normal(40, 40, scale=0.1)
    program = compiler.build(VARIED, *flags, weights={"w": w})
    for n in (7, 0, -3, 50):
        found = program.run({"x": x, "ids": ids, "n": np.array(n)})
        assert_close(found, varied(x, ids, n, w), 1e-4)
    return program


def test_bodies_of_every_kind(target):
    assert len(loop_kernels(assert_varied(target).plan)) >= 3  # a short one may be unrolled


@pytest.mark.slow
def test_unrolled_loops_give_the_same(compiler):
    assert not loop_kernels(assert_varied(compiler, "--no-fusion").plan)


def test_check_follows_the_trips(hardware):
    report = hardware.check(VARIED, "--dtype", "f16", "--guard")
    assert "loop" in report


def test_a_loop_that_no_kernel_runs_is_unrolled_around_one_that_stays(compiler):
    source = """entry main(x: f32[3, 6], n: i64) -> (y, rows) {
        fn outer(i, v) {
            fn inner(j, u) { return u * 0.9 + cos(u + j + i) }
            v = cumsum(loop(50, inner, [v + x[i]]), 0) / 6
            return v, v[0]
        }
        return loop(minimum(int(n), 3), outer, [zeros([6])])
    }"""
    x, v, rows = normal(3, 6), np.zeros(6), []
    for i in range(2):
        v = v + x[i]
        for j in range(50):
            v = v * 0.9 + np.cos(v + j + i)
        v = v.cumsum() / 6
        rows.append(v[0])
    program = compiler.build(source)
    assert loop_kernels(program.plan)
    assert_close(program.run({"x": x, "n": np.array(2)}), {"y": v, "rows": rows}, 1e-4)


def test_constants_and_weights_are_looped_over_while_compiling(compiler):
    source = """
    fn fibonacci(t, a, b) { return b, a + b }
    SIZE = loop(6, fibonacci, [0, 1])[0]
    entry main(x: f32[SIZE]) -> (y, part) {
        w = param(weights.w, [SIZE])
        fn power(t, p) { return p * w }
        fn step(t, i, v) { return i + 2, v + x }
        fn early(i, v) { return i < 5 }
        i, v = loop(100, step, [0, x], early)
        return v * loop(3, power, [ones([SIZE])]), x[:i]
    }"""
    x, w = normal(8), normal(8)
    program = compiler.build(source, weights={"w": w})
    assert len(loop_kernels(program.plan)) == 1
    assert_close(program.run({"x": x}), {"y": 4 * x * w**3, "part": x[:6]})


# ---- Recurrent layers. ----

LSTM = """
import "std/onnx.ingot"
dim T = 5; dim B = 1; dim H = 32; dim I = 8
entry main(x: f32[T, B, I]) -> (y, h, c) {
    return LSTM(x, param(weights.w, [2, 4 * H, I]), param(weights.r, [2, 4 * H, H]),
                param(weights.b, [2, 8 * H]), direction = "bidirectional", outputs = 3)
}
"""


def lstm_weights(hidden):
    w, r = normal(2, 4 * hidden, 8, scale=0.3), normal(2, 4 * hidden, hidden, scale=hidden**-0.5)
    return {"w": w, "r": r, "b": normal(2, 8 * hidden, scale=0.1)}


def lstm(x, w, r, b):
    """As the ONNX standard defines it."""
    h, c = np.zeros((2, 2, x.shape[1], r.shape[2]))
    y = np.zeros((len(x), *h.shape))
    for d, times in enumerate([range(len(x)), reversed(range(len(x)))]):
        for t in times:
            gates = x[t] @ w[d].T + h[d] @ r[d].T + sum(np.split(b[d], 2))
            i, o, f, new = np.split(gates, 4, -1)
            c[d] = sigmoid(f) * c[d] + sigmoid(i) * np.tanh(new)
            y[t, d] = h[d] = sigmoid(o) * np.tanh(c[d])
    return {"y": y, "h": h, "c": c}


def defines(**dims):
    return [f"-D{name}={value}" for name, value in dims.items()]


TOLERANCES = {"f32": 1e-5, "f16": 2e-3, "bf16": 2e-2}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "hidden", "batch", "words"),
    [
        ("f16", 44, 13, "group=12 cluster=4"),  # a short team, two blocks of rows, ragged tiles
        ("f16", 128, 13, "group=12 cluster=4 parts=4"),
        pytest.param("f32", 96, 7, "group=6 cluster=2 parts=2", marks=SLOW),
        pytest.param("bf16", 96, 2, "group=2 cluster=4 parts=1", marks=SLOW),
        pytest.param("f32", 44, 7, "group=6 cluster=2", marks=SLOW),
        pytest.param("bf16", 100, 3, "group=1 cluster=1", marks=SLOW),
        pytest.param("f32", 136, 2, "group=2 cluster=1", marks=SLOW),  # too many tiles to hold
        pytest.param("f16", 512, 1, "cluster=16", marks=SLOW),  # all in registers
        pytest.param("f16", 512, 1, "cluster=8", marks=SLOW),  # half in shared memory
        pytest.param("f32", 512, 2, "group=2 cluster=8", marks=SLOW),  # and some streamed
    ],
)
def test_teams_and_places_of_weights(device, dtype, hidden, batch, words):
    flags = ["--dtype", dtype, *defines(T=400, H=hidden, B=batch), "--vary", "T", "--classes", 1]
    weights, x = lstm_weights(hidden), normal(6, batch, 8)
    source = device.source(LSTM)
    solution, tuning = next(tunings(device, source, *flags, words=f"loop {words}", weights=weights))
    program = device.build(source, *flags, "--tuning", tuning, weights=weights)
    assert loop_kernels(program.plan)[0]["solutions"] == [solution]
    assert_close(program.run({"x": x}), lstm(x, **weights), TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("shift", "parts"), [(64, 4), pytest.param(32, 1, marks=SLOW), pytest.param(1, 1, marks=SLOW)]
)
def test_a_cluster_divides_only_what_stays_within_its_blocks(device, shift, parts):
    """Two products of two rows each. Four blocks hold every fourth run of 16 elements."""
    source = device.source(f"""entry main(x: f32[400, 3, 2, 128], n: i64) -> (h) {{
        fn step(t, h) {{
            gate = sigmoid(affine(h, param(weights.a, [128, 128])) + x[t])
            swapped = reshape(reshape(gate, [3, 2, -1, 2, {shift}])[:, ::-1, :, ::-1], h.shape)
            return tanh(affine(gate * h, param(weights.b, [128, 128]))) + swapped
        }}
        return loop(minimum(int(n), 400), step, [x[0]])
    }}""")
    x, w = normal(400, 3, 2, 128), {name: normal(128, 128, scale=0.1) for name in "ab"}
    h = x[0].astype(np.float64)
    for row in x[:5]:
        gate = sigmoid(h @ w["a"].T + row)
        swapped = gate.reshape(3, 2, -1, 2, shift)[:, ::-1, :, ::-1].reshape(h.shape)
        h = np.tanh(gate * h @ w["b"].T) + swapped
    words = f"loop group=2 cluster=4 parts={parts}"
    _, tuning = next(tunings(device, source, "--dtype", "f16", words=words, weights=w))
    program = device.build(source, "--dtype", "f16", "--tuning", tuning, weights=w)
    assert_close(program.run({"x": x, "n": np.array(5)}), {"h": h}, TOLERANCES["f16"])


@pytest.mark.parametrize(
    ("dtype", "hidden", "batch"),
    [
        ("f32", 70, 7),
        pytest.param("f16", 256, 1, marks=SLOW),
        pytest.param("bf16", 33, 3, marks=SLOW),
    ],
)
def test_trips_and_batches_that_vary(hardware, dtype, hidden, batch):
    weights = lstm_weights(hidden)
    flags = [*defines(T=300, B=batch, H=hidden), "--vary", "T,B", "--classes", 1, "--guard"]
    program = hardware.build(LSTM, "--dtype", dtype, *flags, weights=weights)
    assert "up to 300 trips" in loop_kernels(program.plan)[0]["problem"]
    for shape in ((1, 1, 8), (300, batch, 8), (14, (batch + 1) // 2, 8)):
        x = normal(*shape)
        found = program.run({"x": x})
        assert_close(found, lstm(x, **weights), TOLERANCES[dtype])
    if hardware.name == "cpu":
        for name, value in program.run({"x": x}, "--threads", 3).items():
            np.testing.assert_array_equal(value, found[name])


@SLOW
def test_check_allows_for_cheap_functions(device):
    assert "loop" in device.check(LSTM, "--dtype", "f16", *defines(T=20, H=24, B=2))


@SLOW
def test_an_overflow_of_f16_in_a_trip_is_reported(device):
    source = """entry main(x: f32[1, 16]) -> (y) {
        fn step(t, h) { return affine(h, param(weights.w, [16, 16])) }
        return loop(50, step, [x])
    }"""
    program = device.build(source, "--dtype", "f16", weights={"w": 2 * np.eye(16, dtype="f")})
    assert "overflowed f16" in program.error({"x": np.ones((1, 16), "f")})


def test_locals_too_large_for_the_chip(device):
    source = """entry main(x: f32[40000]) -> (y) {
        fn step(t, v) { return roll(v, 7) * 0.5 + v }
        return loop(minimum(int(i64(x[0])), 100000), step, [x])
    }"""
    x = normal(40000)
    x[0] = 3
    program, y = device.build(source), x
    assert "on_chip=0" in loop_kernels(program.plan)[0]["solutions"][0]
    for _ in range(3):
        y = np.roll(y, 7) * 0.5 + y
    assert_close(program.run({"x": x}), {"y": y})


@pytest.mark.parametrize(
    "machine", [("cpu", "avx2", 512), ("cuda", "sm_90a", 512), ("cuda", "sm_80", 128)]
)
def test_a_plan_does_not_grow_with_the_trips(compiler, machine):
    target, arch, hidden = machine
    compiler.flags = ("--target", target, "--arch", arch)
    for dtype in ("f32", "f16"):
        plans = [
            compiler.plan(LSTM, "--dtype", dtype, *defines(T=t, H=hidden)) for t in (50, 50000)
        ]
        for plan in plans:
            assert len(plan["entries"][0]["commands"]) <= 7 and len(loop_kernels(plan)) == 1


def test_a_trip_that_fills_the_gpu_is_unrolled_into_shared_kernels(compiler):
    compiler.flags = ("--target", "cuda", "--arch", "sm_90a")
    for flags in ([], ["--vary", "T", "--classes", 1]):
        plan = compiler.plan(LSTM, "--dtype", "f16", *defines(T=100, H=2048, B=64), *flags)
        assert not loop_kernels(plan) and len(plan["kernels"]) < 45


def test_the_kernel_compiles_for_older_gpus(cuda):
    cuda.build(LSTM, "--dtype", "f16", *defines(T=100, H=128))


# ---- Faults and errors. ----


def test_a_fault_in_a_trip_that_is_made_holds_back_the_state(compiler):
    source = """
    state total: f32[4]
    entry add(ids: i64[6], n: i64) -> (before) {
        fn step(t, v) {
            require(ids[t] != 2, "two is not allowed")
            v[ids[t]] += 1
            return v
        }
        before = total
        total = loop(minimum(int(n), 6), step, [total])
        return before
    }"""
    program, state = compiler.build(source), compiler.fresh("state.safetensors")

    def call(ids, n):
        return {"ids": np.array(ids), "n": np.array(n)}

    program.run(call([0, 3, 3, 9, 2, -1], 3), "--save-state", state)
    assert "model.ingot:6:" in (message := program.error(call([0, 3, 3, 9, 2, 0], 4)))
    assert "out of range" in message
    assert "two is not allowed" in program.error(call([0, 2, 0, 0, 0, 0], 2))
    found = program.run(call([1] * 6, 0), "--load-state", state)
    np.testing.assert_array_equal(found["before"], [1, 0, 0, 2])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "fn f(t, v) { return v[1:] }\nreturn loop(9, f, [x])",
            "carries f32[4], but a trip leaves",
        ),
        ("fn f(t, v) { return v + x[0] }\nreturn loop(9, f, [0])", "a carried value"),
        ("fn f(t, v, u) { return v }\nreturn loop(9, f, [x, x])", "carries 2 values, but a trip"),
        ("fn f(t, v) { s = v; return v }\nreturn loop(9, f, [x])", "cannot be assigned within"),
        ("fn f(t) { return x[:t] }\nreturn loop(3, f)", "cannot change from trip to trip"),
        ("fn f(t, v) { return v }\nreturn loop(1 << 31, f, [x])", "at most 1073741824 trips"),
        ("fn f(t, v) { return v }\nreturn loop(i64(x[0]), f, [x])", "--bound"),
        ("fn f(t, v) { return cumsum(v, 0) }\nreturn loop(1 << 29, f, [x])", "with 'scan' in its"),
        ("t, v = begin_loop(9, [x])\nreturn x", "never ends"),
        ("return end_loop([x])[0]", "no loop has begun"),
        ("t, v = begin_loop(9, [x])\nu = end_loop([v * 2])[0]\nreturn v", "only within a loop"),
        ("t, v = begin_loop(9, [x], true)\nreturn end_loop([v])[0]", "must be bool"),
        ("t, v = begin_loop(9, [x])\nbegin_branch(t > 1)\nreturn end_loop([v])[0]", "must end"),
    ],
)
def test_mistakes_are_explained(compiler, body, message):
    error = compiler.error(f"state s: f32[4]\nentry main(x: f32[4]) -> (y) {{\n{body}\n}}")
    assert message in error and "model.ingot:" in error

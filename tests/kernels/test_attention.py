"""The variations of attention, on every target, against their definitions in NumPy."""

import numpy as np
import pytest

from harness import relative_error

B, T, S, H, KV, D, DV = 2, 21, 45, 4, 2, 16, 24
HEAD, QUERY, KEY = np.ogrid[:H, :T, :S]
LATE = QUERY + S - T  # the positions of causal queries
TYPES = {"float32": "f32", "int32": "i32", "bool": "bool"}


def floats(seed, *shape):
    """Multiples of 1/32, which both 16-bit types hold exactly."""
    return np.round(np.random.default_rng(seed).standard_normal(shape) * 32).astype("f") / 32


def attend(q, k, v, seen=True, score=lambda s: s, sinks=None):
    k, v = (np.nan_to_num(x).astype(float).repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = score(np.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5)
    weights = np.where(seen, np.exp(scores), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("bhqk,bkhd->bqhd", weights / np.where(total, total, 1), v)


def model(inputs, results, functions=""):
    ports = ", ".join(f"{n}: {TYPES[x.dtype.name]}{list(x.shape)}" for n, x in inputs.items())
    names = ", ".join(f"y{i}" for i in range(len(results)))
    return f"entry f({ports}) -> ({names}) {{\n{functions}\nreturn {', '.join(results)}\n}}"


def compare(target, inputs, cases, functions=""):
    """`cases` maps an expression to its value. On a GPU the kernels are those of f16."""
    half = target.name != "cpu"
    source, flags = model(inputs, cases, functions), ("--dtype", "f16" if half else "f32")
    outputs = target.run(source, inputs, *flags)
    for i, (text, expected) in enumerate(cases.items()):
        assert relative_error(outputs[f"y{i}"], expected) < (1e-3 if half else 1e-5), text
    return source, flags


def test_variations(target):
    q, k, v = floats(0, B, T, H, D), floats(1, B, S, KV, D), floats(2, B, S, KV, DV)
    sinks, table = floats(3, H) + 2, floats(4, H, 9)
    first, end = np.random.default_rng(5).integers(-3, S + 4, (2, B, T), np.int32)
    functions = """
        fn alibi(s, b, h, i, j) { return s + (j - i) * (h + 1) / 16 + b * j / 64 }
        fn relative(s, b, h, i, j) { return s + table[h, clamp(j - i, -4, 4) + 4] }
        fn thinned(s, b, h, i, j) { return where(j % 3 == 0 or s < -1, -inf, s * s / 4) }"""
    cases = {
        "attention(q, k, v, causal = true, window = 7, softcap = 1.5)": attend(
            q, k, v, (KEY <= LATE) & (KEY > LATE - 7), lambda s: 1.5 * np.tanh(s / 1.5)
        ),
        "attention(q, k, v, window = 5, sinks = sinks, score = relative)": attend(
            q, k, v, abs(KEY - QUERY) < 5,
            lambda s: s + table[HEAD, np.clip(KEY - QUERY, -4, 4) + 4], sinks,
        ),
        "attention(q, k, v, causal = true, score = alibi)": attend(
            q, k, v, KEY <= LATE,
            lambda s: s + (KEY - LATE) * (HEAD + 1) / 16 + np.c_[:B][..., None, None] * KEY / 64,
        ),
        "attention(q, k, v, first = first, end = end, score = thinned)": attend(
            q, k, v, (first[:, None, :, None] <= KEY) & (end[:, None, :, None] > KEY),
            lambda s: np.where((KEY % 3 == 0) | (s < -1), -np.inf, s * s / 4),
        ),
    }  # fmt: skip
    inputs = {"q": q, "k": k, "v": v, "sinks": sinks, "table": table, "first": first, "end": end}
    source, flags = compare(target, inputs, cases, functions)
    if target.name != "emulated":
        target.check(source, *flags, inputs=inputs)


def test_windows_and_caps_that_limit_nothing(compiler):
    q, k, v = floats(0, B, T, H, D), floats(1, B, S, KV, D), floats(2, B, S, KV, DV)
    options = ["window = 2 ** 31 - 1", "window = 2 ** 32 + 1", "softcap = inf"]
    cases = {f"attention(q, k, v, {option})": attend(q, k, v) for option in options}
    compare(compiler, {"q": q, "k": k, "v": v}, cases)


def test_a_score_function_has_to_return_a_score(compiler):
    source = model({"q": floats(0, T, H, D)}, ["attention(q, q, q, score = g)"], "fn g(*_) { }")
    assert "the score function returns nothing" in compiler.error(source)


def kinds(compiler, source, *flags):
    (entry,) = compiler.plan(source, *flags)["entries"]
    return [command["kernel"].split("_")[0] for command in entry["commands"]]


def test_variations_that_are_spelt_out(target):
    q, k, v, sinks = (
        floats(0, B, T, H, D),
        floats(1, B, S, H, D),
        floats(2, B, S, H, DV),
        floats(3, H),
    )
    steps = f"""
        s = einsum("bthd,bshd->bhts", q, k) / 4
        i, j, column = iota([{T}, 1], 0), iota({S}, 0), sinks[:, none, none]
        fn mixed(weights) {{ return einsum("bhts,bshd->bthd", weights, v) }}
        joined = concat([s * 1.5, broadcast_to(column, [{B}, {H}, {T}, 1])], -1)
        top = maximum(amax(-s, -1, true), column)
        raised = exp(-s - top)"""
    cases = {
        "mixed(softmax(where(abs(i - j) < 6, 2 * tanh(s / 2), -1e4)))": attend(
            q, k, v, abs(QUERY - KEY) < 6, lambda s: 2 * np.tanh(s / 2)
        ),
        "mixed(softmax(joined - amax(joined, -1, true))[..., :-1])": attend(
            q, k, v, score=lambda s: s * 1.5, sinks=sinks
        ),
        "mixed(raised / (sum(raised, -1, true) + exp(column - top)))": attend(
            q, k, v, score=lambda s: -s, sinks=sinks
        ),
    }
    source, flags = compare(target, {"q": q, "k": k, "v": v, "sinks": sinks}, cases, steps)
    found = kinds(target, source, *flags)
    assert found.count("attention") == len(cases) and "product" not in found


def test_an_epilogue_and_a_function_that_looks_at_other_scores(target):
    q, k, gate = floats(0, B, T, H, D), floats(1, B, S, KV, D), floats(2, B, T, H * D)
    inputs, gated = {"q": q, "k": k, "gate": gate}, "flatten(attention(q, k, k), 2) * sigmoid(gate)"
    cases = {
        gated: attend(q, k, k).reshape(gate.shape) / (1 + np.exp(-gate)),
        "attention(q, k, k, score = mirror)": attend(q, k, k, score=lambda s: s - s[..., ::-1] / 2),
    }
    _, flags = compare(target, inputs, cases, "fn mirror(s, *_at) { return s - flip(s, -1) / 2 }")
    assert kinds(target, model(inputs, [gated]), *flags)[-1] == "attention"


LONG = 512
BEHIND = np.subtract.outer(range(LONG), range(LONG))


def test_a_long_mask_gives_a_range_and_a_relative_bias_a_table(target):
    """Values far outside the compared queries' masks are NaN, so they must have been skipped."""
    q, k, table = floats(0, 1, LONG, 2, 8), floats(1, 1, LONG, 1, 8), floats(2, 2, 12)
    padded = np.arange(LONG) >= 3
    steps = f"""
        behind = iota([{LONG}, 1], 0) - iota({LONG}, 0)
        bucket = minimum(i32(log(f32(abs(behind) + 1)) * 3), 11)
        relative = tensor({table.tolist()})[:, bucket]
        near = behind >= 0 and behind < 40
        least = where(behind >= 0 and padded, 0.0, -3e38)"""
    relative = table[:, np.minimum(np.log(abs(BEHIND) + 1) * 3, 11).astype(int)]
    cases = {
        "attention(q, k, late, mask = near, bias = relative)[:, :128]": attend(
            q, k, k, (BEHIND >= 0) & (BEHIND < 40), lambda s: s + relative
        )[:, :128],
        "attention(q, k, early, bias = least)[:, 384:]": attend(q, k, k, (BEHIND >= 0) & padded)[
            :, 384:
        ],
        "attention(q, k, late, bias = (1 - f32(behind >= 0)) * -1e9)[:, :128]": attend(
            q, k, k, BEHIND >= 0
        )[:, :128],
        "attention(q, k, k, bias = where(behind > 0, 0.0, -3e38))[:, :1]": attend(0 * q, k, k)[
            :, :1
        ],
        "attention(q, k, late, mask = abs(behind + 2) <= 9)[:, :128]": attend(
            q, k, k, abs(BEHIND + 2) <= 9
        )[:, :128],
        "attention(q, k, late, bias = where(abs(behind) > 5, -inf, 0.0))[:, :128]": attend(
            q, k, k, abs(BEHIND) <= 5
        )[:, :128],
        "attention(q, k, k, mask = abs(behind) > 5)": attend(q, k, k, abs(BEHIND) > 5),
        "attention(q, k, k, bias = least)[:, :3]": attend(0 * q, k, k)[:, :3],
    }
    late, early = k.copy(), k.copy()
    late[:, 400:] = early[:, :3] = np.nan
    inputs = {"q": q, "k": k, "late": late, "early": early, "padded": padded}
    source, flags = compare(target, inputs, cases, steps)
    assert target.plan(source, *flags)["memory"]["weights"] < LONG * LONG


@pytest.mark.slow
def test_a_gpu_stores_a_bias_that_is_costly_for_each_score(target):
    q, table, pairs = floats(0, 1, 256, 4, 8), floats(1, 9, 4), floats(2, 4, 256, 9)
    ids = np.random.default_rng(3).integers(0, 9, (256, 256), np.int32)
    a, b = floats(4, 4, 256, 1), floats(5, 4, 1, 256)
    inputs = {"q": q, "table": table, "pairs": pairs, "ids": ids, "a": a, "b": b}
    picked = np.take_along_axis(pairs, ids[None], 2)
    for text, bias, is_stored in [
        ("permute(table[ids], [2, 0, 1])", table[ids].transpose(2, 0, 1), True),
        ("sin(a - b) * log1p(abs(a * b))", np.sin(a - b) * np.log1p(abs(a * b)), True),
        ("take_along_axis(pairs, clip(ids, 0, 8)[none], 2) / 3", picked / 3, False),
    ]:
        expected = attend(q, q, q, score=lambda s, bias=bias: s + bias)
        source, flags = compare(target, inputs, {f"attention(q, q, q, bias = {text})": expected})
        if target.name != "cpu":
            assert (target.plan(source, *flags)["memory"]["arena"] >= bias.size * 2) == is_stored


def test_long_variations_under_a_bound(target):
    tokens, half = 45, target.name != "cpu"
    q, table, seen = floats(0, 1, tokens, 2, 8), floats(1, 2, 9), floats(2, tokens, tokens) > -1
    source = f"""dim T <= {LONG}
        entry f(q: f32[1, T, 2, 8], seen: bool[T, T]) -> (searched, relative, local) {{
            behind = iota([T, 1], 0) - iota(T, 0)
            bias = tensor({table.tolist()})[:, clamp(behind, -4, 4) + 4]
            return attention(q, q, q, bias = where(seen, 0.0, -1e9)),
                   attention(q, q, q, mask = behind >= 0, bias = bias),
                   attention(q, q, q, window = 3, softcap = 1)
        }}"""
    y = target.run(source, {"q": q, "seen": seen}, "--guard", "--dtype", "f16" if half else "f32")
    behind = BEHIND[:tokens, :tokens]
    expected = {
        "searched": attend(q, q, q, seen),
        "relative": attend(q, q, q, behind >= 0, lambda s: s + table[:, behind.clip(-4, 4) + 4]),
        "local": attend(q, q, q, abs(behind) < 3, np.tanh),
    }
    for name, value in expected.items():
        assert relative_error(y[name], value) < (1e-3 if half else 1e-5), name


def test_packed_segments(target):
    lengths, tokens = np.int32([70, 0, 5, 1, 90]), 180
    q, k, v = floats(0, tokens, H, D), floats(1, tokens, KV, D), floats(2, tokens, KV, DV)
    used = lengths.sum()
    ids = np.searchsorted(lengths.cumsum(), np.arange(tokens), "right")
    place = np.arange(tokens) - np.r_[0, lengths.cumsum()][ids]
    together, back = (ids[:, None] == ids) & (ids < len(lengths)), place[:, None] - place
    x = q[None], k[None], v[None]
    cases = {
        "segment_attention(q, k, v, lengths)": attend(*x, together)[0],
        "segment_attention(q, k, v, lengths, causal = true, window = 9, score = tilt)": attend(
            *x, together & (back >= 0) & (back < 9), lambda s: s * (place / 64 + ids[:, None] / 4)
        )[0],
    }
    q[used:] = k[used:] = v[used:] = np.nan
    tilt = "fn tilt(s, b, h, i, j) { return s * (j / 64 + b / 4) }"
    compare(target, {"q": q, "k": k, "v": v, "lengths": lengths}, cases, tilt)


def paged(rows, table, page):
    """Rows of [sequence, position, kv head, size] in a pool of one layer that is otherwise NaN."""
    pool = np.full((1, table.size + 2, rows.shape[2], page, rows.shape[3]), np.nan, "f")
    pool[0, table] = rows.reshape(*table.shape, page, *rows.shape[2:]).swapaxes(2, 3)
    return pool


def test_pages(target):
    position, lengths = np.int32([37, 0, 9, 150]), np.int32([1, 70, 0, 3])
    table = np.random.default_rng(0).permutation(40).reshape(4, 10).astype(np.int32)
    k, v, q = floats(1, 4, 160, KV, D), floats(2, 4, 160, KV, DV), floats(3, 4, 70, H, D)
    key, token = np.arange(160), np.arange(70)
    back = (position[:, None] + token)[:, None, :, None] - key
    real = token < lengths[:, None]
    new = (key >= position[:, None]) & (key < (position + lengths)[:, None])
    full, windowed = attend(q, k, v, back >= 0), attend(q, k, v, (back >= 0) & (back < 20))

    def packed(x):
        return np.pad(x, [(0, 6), (0, 0), (0, 0)])

    inputs = {"q": q, "position": position, "lengths": lengths, "tokens": packed(q[real])}
    for name, x in (("k", k), ("v", v)):
        inputs[name] = packed(x[new])
        old = np.where((key < position[:, None])[..., None, None], x, np.nan)
        inputs[f"old_{name}"] = paged(old, table, 16)
    inputs["pages"] = np.where(key[::16] < (position + lengths)[:, None], table, np.int32(-7))
    written = """
        keys = packed_write(cast(old_k, dtype), 0, k, position, lengths, pages)
        values = packed_write(cast(old_v, dtype), 0, v, position, lengths, pages)
        real = (arange(70) < lengths[:, none])[..., none, none]"""
    cache = "keys, values, 0, position, lengths"
    cases = {
        f"packed_attention(tokens, {cache}, pages)": packed(full[real]),
        f"where(real, cache_attention(q, {cache}, window = 20, pages = pages), 0)": np.where(
            real[..., None, None], windowed, 0
        ),
    }
    compare(target, inputs, cases, written)

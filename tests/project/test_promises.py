"""What was written against the last release still works, and what it stored still opens.

Every file under `stored` comes from that release, by way of tests/release/record.py.
"""

import json
import re
import shutil
import sys
import tarfile

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

import ingot
from harness import MODELS, QUICK, ROOT, Compiler, Program, execute, relative_error
from onnx_suite import model_of, save
from release import record
from release.record import ARCHS, DECODERS, NEXT, PORTABLE, ROWS, TUNED, checkpoint

# The lines of the stored tuning files that no longer apply: a pattern for "FILE LINE", and why.
# Their users get the cost model's choice there, so a kernel belongs here only if it had to change.
RETIRED = {
    r"^llama sm_80 \w+ gemv .*=(2048|1280) stages=4 ": "more shared memory than an L4 has",
    r"^families \w+ \w+ map .*# map (1024|4)x64$": "these copies are now attention's epilogues",
    r"^families \w+ \w+ map .*# map 4x5000$": "scans and sorts now write their outputs themselves",
    r"^tally \w+ \w+ .*# (map 1x1|1x8x16 f16)$": "a bad index now holds back the writes after it",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(record.ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def compiler(tmp_path):
    return Compiler(tmp_path, env=dict(QUICK))


def tally_after(rows, seed=1):
    w = checkpoint(seed)
    return np.mean([np.maximum(w["dense.weight"] @ r["x"] + w["dense.bias"], 0) for r in rows], 0)


def python(script, *arguments, binding):
    env = {"PYTHONPATH": str(binding / "runtime/python")}
    return execute(sys.executable, script, *arguments, env=env).stdout


# Sources and state.


def test_a_source_carries_on_from_its_saved_state(compiler, stored):
    program = compiler.build(stored / "tally.ingot", weights=checkpoint(1))
    state = ("--load-state", stored / "tally.state")
    assert relative_error(program.run(ROWS[2], *state)["y"], tally_after(ROWS)) < 1e-6
    looked = program.run({}, "--entry", "look", *state)
    assert looked["seen"].tolist() == [0, 1, 1, 0] and looked["count"] == 2


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        *((name, "today") for name in DECODERS),
        *(pytest.param(name, "stored", marks=pytest.mark.slow) for name in DECODERS),
    ],
)
def test_a_decoder_carries_on_from_its_saved_state(compiler, stored, name, sources):
    source = (MODELS if sources == "today" else stored / "models") / f"{name}.ingot"
    flags = (*DECODERS[name].split(), "--entry", "decode", "--load-state", stored / f"{name}.state")
    logits = compiler.run(source, NEXT, *flags)["logits"]
    tolerance = 2e-2 if "bf16" in flags else 1e-5
    assert relative_error(logits, load_file(stored / f"{name}.next")["logits"]) < tolerance


def test_an_imported_source_runs(compiler, stored):
    inputs, weights = {"x": ROWS[0]["x"][None]}, stored / "imported.safetensors"
    y = compiler.run(stored / "imported.ingot", inputs, weights=weights)["y"]
    odds = np.exp(tally_after(ROWS[:1]))
    assert relative_error(y[0], odds / odds.sum()) < 1e-6


# Tuning files and expert profiles.


def choices(path):
    """Each line with its machine, key and solution."""
    for line in path.read_text().splitlines()[1:]:
        yield line, *line.split("  #")[0].split(" ", 2)


def test_the_tuners_own_file_is_used(compiler, stored):
    flags = ("--target", "cuda", "--arch", "sm_90a", "--dtype", "f16")
    flags += ("--candidates", "--tuning", stored / "tally.tuning")
    result = compiler.command("plan", stored / "tally.ingot", *flags)
    keys = {kernel["key"] for kernel in json.loads(result.stdout)["kernels"]}
    assert result.stderr == ""
    lost = [f"tally {c[0]}" for c in choices(stored / "tally.tuning") if c[2] not in keys]
    assert [line for line in lost if not any(re.search(r, line) for r in RETIRED)] == []


@pytest.mark.parametrize("name", TUNED)
def test_each_tuned_kernel_gets_its_solution(compiler, stored, name):
    path, chosen = stored / f"{name}.tuning", set()
    for arch in ARCHS:
        keys, planned = (
            record.tuned_plan(compiler, stored, name, arch, "--tuning", path, form)["kernels"]
            for form in ("--candidates", "--json")
        )
        solutions = {kernel["name"]: kernel["solutions"] for kernel in planned}
        chosen |= {(arch, k["key"], *solutions[k["name"]]) for k in keys}
    lost = [f"{name} {line}" for line, *choice in choices(path) if tuple(choice) not in chosen]
    assert [line for line in lost if not any(re.search(r, line) for r in RETIRED)] == []


def test_an_expert_profile_ranks_the_experts(compiler, stored):
    profile = stored / "experts.json"
    flags = (*DECODERS["moe"].split(), *record.EXPERT_BUDGET, "--expert-profile", profile)
    layers = compiler.plan(MODELS / "moe.ingot", *flags)["expert_layers"]
    uses = np.array(json.loads(profile.read_text())["uses"])
    resident = np.zeros(uses.shape, bool)
    for row, layer in zip(resident, layers, strict=True):
        row[layer["resident"]] = True
    assert uses[resident].min() >= uses[~resident].max() and uses[resident].min() > 0


# A build folder and its prepared weights.


def test_a_build_folder_lives_on(compiler, stored):
    folder = shutil.copytree(stored / "tally", compiler.fresh("tally"))
    execute("make", "CFLAGS=-O0", cwd=folder)
    old_weights = shutil.copy(folder / "tally.weights", compiler.fresh("old.weights"))
    source, new_weights = stored / "tally.ingot", compiler.fresh("new.weights")

    # Today's binding opens it, and today's compiler gives it other weights.
    compiler.command("weights", source, *PORTABLE, "-o", new_weights, weights=checkpoint(2))
    with ingot.load(folder) as model:
        assert relative_error(model.push(**ROWS[0]), tally_after(ROWS[:1])) < 1e-6
        assert model.get_state("count") == 1 and model.stats().calls == 1
        model.load_weights(new_weights)
        with model.clone() as clone:
            assert relative_error(clone.push(**ROWS[1]), tally_after(ROWS[1:2], 2)) < 1e-6

    # It can be built over, and the new program takes the old weights.
    compiler.command("build", source, *PORTABLE, "-o", folder, weights=checkpoint(2))
    program = Program(compiler, folder, "tally")
    assert relative_error(program.run(ROWS[0])["y"], tally_after(ROWS[:1], 2)) < 1e-6
    y = program.run(ROWS[0], "--weights", old_weights)["y"]
    assert relative_error(y, tally_after(ROWS[:1])) < 1e-6


# As the release's `plan --json` gives them: for portable C, and for sm_90a with f16.
FINGERPRINTS = {
    "bert": ["130165c5d6a0f6f0", "e3fb5e8258389bdb"],
    "vit": ["108909972f7c3ef4", "b1666b0b4e3aae0c"],
    "gpt2": ["2b89e3d81c1d0ac4", "23a50f910a4f27f3"],
    "llama": ["ab0e1fc38e5559ad", "100ee0859a561f7d"],
    "moe": ["74c349e53544fc7f", "ebda183728e62eae"],
    "dlrm": ["026439c19e3a991f", "8a31d4bf2831dcd9"],
    "gauc": ["f8f7956869a3c96f", "89f02007286b2a8f"],
    "digits": ["46d2f43ee1678c90", "41b1f2d4132703d9"],
    "resnet": ["83bd1621bdff6c04"],  # its f16 filters are now stored in units of their own
}


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_shipped_models_take_their_released_weights(compiler, name):
    source = MODELS / f"{name}.ingot"
    targets = (PORTABLE, ("--target", "cuda", "--arch", "sm_90a", "--dtype", "f16"))
    for flags, released in zip(targets, FINGERPRINTS[name], strict=False):
        assert compiler.plan(source, *flags, *record.few_layers(source))["fingerprint"] == released


@pytest.mark.parametrize(
    ("dtype", "released"), [("f32", "6af1a19ddec69f1d"), ("f16", "0ce52dc4d4a2917c")]
)
def test_depthwise_and_transposed_filters_take_their_released_weights(compiler, dtype, released):
    source = """entry f(x: f32[4, 24, 32, 32]) -> (y) {
        h = relu(convolution(weights.a, x, 36, 1))
        h = relu(convolution(weights.b, h, 36, 5, padding = 2, groups = 36))
        h = relu(transposed_convolution(weights.c, h, 16, 4, stride = 2, padding = 1))
        return convolution(weights.d, h, 24, 3)
    }"""
    plan = compiler.plan(source, "--target", "cuda", "--arch", "sm_90a", "--dtype", dtype)
    assert plan["fingerprint"] == released


STEM = "convolution(weights.a, x, 64, 7, stride = 2, padding = 3)"
LONG = "convolution(weights.a, x, 256, 31, padding = 15, groups = 256)"
NORMED = "layer_norm(weights.n, channels_last(convolution(weights.a, x, 96, 7, groups = 96)))"
HOPPER = ("--target", "cuda", "--arch", "sm_90a", "--dtype", "f16")


@pytest.mark.parametrize(
    ("shape", "body", "flags", "released"),
    [
        ([8, 3, 224, 224], STEM, HOPPER, "c644225f61d528e2"),
        ([8, 256, 1000], LONG, PORTABLE, "2c1084515ea1bd4a"),
        ([2, 96, 28, 28], NORMED, PORTABLE, "90b8b63b68e45a86"),
    ],
    ids=["stem", "long", "normed"],
)
def test_choices_of_fusion_keep_the_released_weights(compiler, shape, body, flags, released):
    source = f"entry f(x: f32{shape}) -> (y) {{ return {body} }}"
    assert compiler.plan(source, *flags)["fingerprint"] == released


INT8 = {
    "QDQ": """d = DequantizeLinear(q, s, z) v = DequantizeLinear <axis = 0> (w, scales, zeros)
        c = Conv <pads = [1, 1, 1, 1]> (d, v) r = QuantizeLinear(c, s, z)""",
    "QOperator": "r = QLinearConv <pads = [1, 1, 1, 1]> (q, s, z, w, scales, zeros, s, z)",
}


def int8_model(compiler, form, seed=0):
    rng = np.random.default_rng(seed)
    constants = {
        "s": np.float32(0.05),
        "z": np.uint8(120),
        "w": rng.integers(-63, 64, (24, 8, 3, 3), np.int8),
        "scales": rng.uniform(5e-4, 1e-3, 24).astype(np.float32),
        "zeros": np.zeros(24, np.int8),
    }
    nodes = f"q = QuantizeLinear(x, s, z) {INT8[form]} y = DequantizeLinear(r, s, z)"
    x = {"x": np.zeros((1, 8, 6, 6), np.float32)}
    return save(compiler, model_of(nodes, x, {"y": x["x"]}, constants, 21))


@pytest.mark.parametrize(
    ("form", "released"),
    [
        ("QDQ", ["e1c1843eff80a134", "dc0e8ace998757d3"]),
        ("QOperator", ["f0716bc3dc804e3e", "0f4413b78be28271"]),
    ],
)
def test_int8_models_take_their_released_weights_in_the_old_layout(compiler, form, released):
    path, targets = int8_model(compiler, form), (PORTABLE, ("--target", "cuda", "--arch", "sm_90a"))
    plans = [compiler.plan(path, *flags, "--old-layout") for flags in targets]
    assert [plan["fingerprint"] for plan in plans] == released


def test_odd_channels_take_their_released_weights_in_the_old_layout(compiler):
    source = """entry f(x: f32[4, 16, 32, 32]) -> (y) {
        return convolution(weights.b, relu(convolution(weights.a, x, 45, 3)), 16, 3)
    }"""
    assert compiler.plan(source, *HOPPER, "--old-layout")["fingerprint"] == "0b04eb1433327e9d"


def test_casts_that_saturate_keep_the_released_weights(compiler):
    source = """entry f(x: f32[8, 64]) -> (y, z) {
        codes = u8(clamp(linear(weights.a, x, 64), 0, 255))
        return linear(weights.b, f32(codes), 16), codes + 1
    }"""
    assert compiler.plan(source, *PORTABLE)["fingerprint"] == "bde6fd8be1f3cf89"


def test_weights_for_the_folder_of_an_int8_model_suit_its_program(compiler):
    """The flag stands in for the release, whose plan it gives."""
    first, second = (int8_model(compiler, "QOperator", seed) for seed in (0, 1))
    x = {"x": np.random.default_rng(2).standard_normal((1, 8, 6, 6), np.float32)}
    (expected,) = onnxruntime.InferenceSession(second).run(None, x)
    for flags in (["--old-layout"], []):
        folder = compiler.fresh("build")
        compiler("build", first, *PORTABLE, *flags, "--name", "net", "-o", folder)
        compiler("weights", second, *PORTABLE, "--name", "net", "-o", folder / "net.weights")
        assert relative_error(Program(compiler, folder, "net").run(x)["y"], expected) < 1e-3


def test_a_batch_of_bert_takes_its_released_weights(compiler, stored):
    old, new = (
        compiler.plan(f / "bert.ingot", "-DLAYERS=1", "-DB=32") for f in (stored / "models", MODELS)
    )
    assert old["fingerprint"] == new["fingerprint"]


# The examples, the API and the binding.


def test_the_digit_examples(compiler, stored):
    examples, models = stored / "runtime/examples", stored / "models"
    folder = compiler.build(
        models / "digits.ingot", "-DB=1", weights=models / "digits.safetensors"
    ).folder
    for binding in (ROOT, stored):
        assert python(examples / "digits.py", folder, binding=binding).startswith("7, with")

    # With the old header, this is a program that was compiled then and meets a new library.
    for headers in (folder, stored):
        read = compiler.fresh("read")
        library = (folder / "libdigits.so", f"-Wl,-rpath,{folder}")
        execute(
            "cc", "-Wall", "-Werror", "-I", headers, examples / "digits.c", *library, "-o", read
        )
        assert execute(read).stdout.startswith("7, with")

    def names(header):
        return set(re.findall(r"\b(?:ingot|digits)_\w+", header.read_text(), re.IGNORECASE))

    assert names(stored / "digits.h") <= names(folder / "digits.h")


def test_the_generating_example(compiler, stored):
    import tokenizers

    vocabulary = {f"w{i}": i for i in range(50)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(path := compiler.fresh("tokenizer.json")))
    folder = compiler.build(MODELS / "gpt2.ingot", *DECODERS["gpt2"].split()).folder
    script, best = (
        stored / "runtime/examples/generate.py",
        load_file(stored / "gpt2.next")["logits"],
    )
    text = python(script, folder, path, "w3 w1 w4 w9", "--tokens", 20, binding=ROOT).split()
    assert len(text) == 24 and text[4] == f"w{best.argmax()}"


def test_the_classifying_example(compiler, stored, tmp_path):
    from PIL import Image

    program = compiler.build(
        "entry classify(x: f32[1, 3, 4, 4]) -> (logits) { return mean(x, [2, 3]) }"
    )
    Image.new("RGB", (4, 4), "blue").save(picture := tmp_path / "blue.png")
    (tmp_path / "config.json").write_text('{"id2label": {"0": "R", "1": "G", "2": "B"}}')
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0, "image_std": 1}')
    script = stored / "runtime/examples/classify.py"
    printed = python(script, program.folder, tmp_path, picture, binding=ROOT)
    assert printed.split()[1:3] == ["57.6%", "B"]  # e / (e + 2)


# Names: flags, library functions, shipped entries and the plan's fields.


def test_every_flag_remains(compiler, stored):
    def flags(text):
        return set(re.findall(r"^  (-\S+)", text, re.MULTILINE))

    for path in (stored / "help").iterdir():
        assert flags(path.read_text()) <= flags(compiler(path.name, "--help").stdout)


def parameters(root):
    """Each library function's parameters, with "=" after those that have a default."""
    found = {}
    for path in (root / "lang/std").rglob("*.ingot"):
        text = re.sub(r'"[^"\n]*"|#.*', "0", path.read_text())
        for start in re.finditer(r"^(?:builtin )?fn (\w+)\(", text, re.MULTILINE):
            rest, nested = text[start.end() :][:2000], 1
            while nested:
                rest, nested = re.subn(r"\([^()]*\)|\[[^\[\]]*\]", "", rest)
            items = rest.partition(")")[0].split(",")
            found[start[1]] = [re.match(r"\s*(\*?\w*)", i)[1] + "=" * ("=" in i) for i in items]
    return found


def test_every_call_of_the_library_still_binds(stored):
    """The public functions are those of the manual, and the operators that `import` writes."""
    documented = set(re.findall(r"`(\w+)", (stored / "docs/library.md").read_text()))
    now, broken = parameters(ROOT), {}
    for name, before in parameters(stored).items():
        if name in documented or re.match(r"(ms_|ml_)?[A-Z]", name):
            after = now.get(name, [])
            kept = all(b in (a, a.rstrip("=")) for b, a in zip(before, after, strict=False))
            added = all(a.endswith("=") or a.startswith("*") for a in after[len(before) :])
            if not (len(after) >= len(before) and kept and added):
                broken[name] = before, after
    assert len(now) > 400 and broken == {}


def fields(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(fields(v, f"{path}.{key}") for key, v in value.items()))
    if isinstance(value, list):
        return {path}.union(*(fields(item, path + "[]") for item in value))
    return {f"{path}: {'text' if isinstance(value, str) else 'number'}"}


def ports(plan):
    return {
        (entry["name"], kind): [
            (b["name"], b["dtype"], b["shape"]) for b in entry["buffers"] if b["kind"] == kind
        ]
        for entry in plan["entries"]
        for kind in ("input", "output")
    }


def test_shipped_models_keep_their_entries_and_plans_their_fields(compiler, stored):
    before, after = set(), set()
    for path in sorted((stored / "plans").iterdir()):
        old = json.loads(path.read_text())
        for folder in (stored / "models", MODELS):
            source = folder / f"{path.stem}.ingot"
            new = compiler.plan(source, *record.EXPERT_BUDGET[:4], *record.few_layers(source))
            assert ports(old).items() <= ports(new).items() and new["format"] == old["format"]
        before, after = before | fields(old), after | fields(new)
    assert before - after == set()


def test_a_released_variation_of_todays_base_keeps_its_sizes(compiler, stored, tmp_path):
    for source in (stored / "models/moe.ingot", MODELS / "llama.ingot"):
        shutil.copy(source, tmp_path)
    mixed, old = (
        compiler.plan(f / "moe.ingot", "-DLAYERS=1") for f in (tmp_path, stored / "models")
    )
    assert mixed["memory"]["weights"] == old["memory"]["weights"]

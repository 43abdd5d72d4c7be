"""Other GPUs, drivers and toolkits than the ones that the project is measured on."""

import json
import platform
import re
import sys
from pathlib import Path

import pytest

from harness import ROOT, Compiler, Program, execute, toolkit_root

OLDEST_NVRTC = Path(sys.prefix) / "oldest-nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
FAMILIES = re.findall(r"&(\w+)_family", (ROOT / "compiler/target/cuda/families.h").read_text())

TINY = "entry tiny() -> (y) { return param(weights.t, [4]) + counts }\nstate counts: f32[4]\n"

# Every family has a solution for one of these, and some want all the shared memory there is.
SOURCE = f"""{TINY}
entry rows(x: f32[512, 768]) -> (y) {{ return masked_fill(softmax(x), x < 0, nan) - inf }}
entry vector(x: f16[1, 2048]) -> (y) {{ return linear(weights.a, x, 2048) }}
entry long(x: f16[8, 4096]) -> (y) {{ return linear(weights.b, rms_norm(weights.n, x), 512) }}
entry coded(x: f16[1, 512]) -> (y) {{ return x @ quantize(param(weights.c, [512, 512]), 4, 128).T }}
entry dozens(x: f16[32, 512]) -> (y) {{
    return x @ quantize(param(weights.c, [512, 512]), 4, 128).T
}}
entry deep(x: f16[64, 4096]) -> (y) {{ return linear(weights.d, x, 256) }}
entry tall(x: f16[4096, 512]) -> (y) {{ return gelu(linear(weights.e, x, 1024)) }}
entry whole(x: i32[256, 256]) -> (y) {{ return x @ x }}
entry narrow(x: f16[8, 256, 28, 28]) -> (y) {{
    return conv(x, param(weights.f, [256, 8, 3, 3]), padding = 1, groups = 32)
}}
entry each(x: f16[8, 20, 28, 28]) -> (y) {{
    return conv(x, param(weights.g, [20, 1, 5, 5]), padding = 2, groups = 20)
}}
entry few(x: f16[8, 16, 28, 28]) -> (y) {{ return conv(x, param(weights.h, [16, 16, 3, 3])) }}
entry exact(x: f32[512, 512]) -> (y) {{ return linear(weights.i, f32(x), 256) }}
entry wide(x: f16[2, 1024, 4, 256]) -> (y) {{ return attention(x, x, x, causal = true) }}
entry step(q: f16[1, 1, 4, 64], k: f16[1, 1024, 4, 64]) -> (y) {{ return attention(q, k, k) }}
entry cached(q: f16[1, 1, 4, 64], k: u8[1, 256, 4, 64]) -> (y) {{
    return attention(q, e4m3_value(k), e4m3_value(k))
}}
entry turned(x: f32[2048, 2048]) -> (y) {{ return x.T }}
entry across(x: f32[8192, 1024]) -> (y) {{ return sum(x, 0) }}
entry looped(x: f32[300, 2, 256]) -> (h, rows) {{
    fn step(t, h) {{ return tanh(linear(weights.g, h, 256) + x[t]), softmax(h) }}
    return loop(300, step, [x[0]])
}}
entry running(x: f32[4, 50000]) -> (y) {{ return cumsum(x) }}
entry ordered(x: f32[4, 50000]) -> (y) {{ return argsort(x) }}
entry best(x: f32[2, 50000]) -> (values, places) {{ return topk(x, 8) }}
entry routes(x: f32[2000, 64]) -> (values, places) {{ return topk(x, 2) }}
entry chain(x: f16[1, 256]) -> (y) {{
    return linear(weights.k, relu(linear(weights.j, x, 512)), 1024)
}}
"""


def traits(solution, detailed):
    """What picks code in a template: the family, and whether a parameter is 0, 1 or more."""
    family, *parameters = solution.split()
    pairs = [(name, min(int(value), 2)) for name, value in (p.split("=") for p in parameters)]
    chosen = [pair for pair in pairs if detailed or pair in (("split", 2), ("splits", 2))]
    return {(family,), *((family, *pair) for pair in chosen)}


def covering_builds(compiler, arch, detailed):
    """Builds, free of warnings, that between them have every trait of any solution."""
    flags = ("--arch", arch, "--dtype", "f16")
    kernels = json.loads(compiler.command("plan", SOURCE, "--candidates", *flags).stdout)["kernels"]
    options = {
        k["key"]: {c["solution"]: traits(c["solution"], detailed) for c in k["candidates"]}
        for k in kernels
    }
    missing = set().union(*(t for solutions in options.values() for t in solutions.values()))
    assert arch != "sm_90a" or {trait[0] for trait in missing} == set(FAMILIES)
    chosen = {}
    while missing:
        for key, solutions in options.items():
            gains = {solution: len(t & missing) for solution, t in solutions.items()}
            if key not in chosen or any(gains.values()):  # an unchanged kernel is in the cache
                chosen[key] = max(gains, key=gains.get)
                missing -= solutions[chosen[key]]
        lines = "".join(f"{arch} {key} {solution}\n" for key, solution in chosen.items())
        (tuning := compiler.fresh("model.tuning")).write_text(f"ingot-tuning 1\n{lines}")
        folder = compiler.fresh("build")
        assert not compiler.command(
            "build", SOURCE, *flags, "--tuning", tuning, "-o", folder
        ).stderr
        yield Program(compiler, folder, "model")


@pytest.fixture
def oldest(tmp_path):
    if not OLDEST_NVRTC.exists():
        pytest.skip(
            "needs " + (".ci/setup's NVRTC" if platform.machine() == "x86_64" else "x86-64")
        )
    return Compiler(tmp_path, "cuda", ("--target", "cuda"), {"INGOT_NVRTC": str(OLDEST_NVRTC)})


@pytest.fixture
def hollow(tmp_path):
    """Its programs have launch sizes, but no code."""
    execute("cc", "-shared", "-fPIC", ROOT / "tests/compare/nvrtc.c", "-o", tmp_path / "nvrtc.so")
    env = {"INGOT_NVRTC": str(tmp_path / "nvrtc.so"), "CFLAGS": "-O0"}
    return Compiler(tmp_path, "cuda", ("--target", "cuda"), env)


@pytest.fixture
def start(idle_driver):
    """Loads every kernel of a program on a machine of this kind, and gives its complaint."""

    def start(program, card, driver=13000):
        machine = {"FAKE_CUDA_CAPABILITY": str(card), "FAKE_CUDA_VERSION": str(driver)}
        result = execute(program.executable, env=idle_driver | machine, status=None)
        assert result.returncode == bool(result.stderr), result.stderr
        return result.stderr

    return start


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# Toolkits.


@pytest.mark.parametrize(
    ("arch", "detailed"),
    [("sm_90a", False), *(slow(arch, True) for arch in ("sm_90a", "sm_90", "sm_80"))],
)
def test_the_oldest_nvrtc_builds_every_family(oldest, arch, detailed):
    for program in covering_builds(oldest, arch, detailed):
        assert all(".version 8.0" in path.read_text() for path in program.folder.rglob("*.ptx"))


def test_the_oldest_nvrtc_widens_e4m3_for_sm_89(oldest):
    """It knows that GPU, but not yet its conversions."""
    flags = ("--arch", "sm_89", "--dtype", "f16", "--entries", "cached")
    assert any("e4m3" in k["problem"] for k in oldest.build(SOURCE, *flags).plan["kernels"])


def test_an_architecture_that_nvrtc_lacks_is_explained(oldest):
    flags = ("--arch", "sm_120", "-o", oldest.fresh("build"))
    message = oldest.command("build", TINY, *flags, status=1).stderr
    assert "sm_120 needs NVRTC 12.8 or later, and this is 12.0" in message


# Later GPUs.


@pytest.mark.parametrize(
    ("arch", "cards"), [(80, (80, 86, 89, 90, 120)), (90, (100, 120)), slow(100, (120,))]
)
def test_code_fits_the_shared_memory_of_every_later_gpu(hollow, start, arch, cards):
    for program in covering_builds(hollow, f"sm_{arch}", detailed=False):
        assert [start(program, card) for card in cards] == [""] * len(cards)
        sizes = re.findall(r"\.shared_bytes = (\d+)", (program.folder / "model.c").read_text())
        assert 48 << 10 < max(map(int, sizes)) <= 99 << 10


def assert_no_driver_calls_on_sm_120(program):
    """ptxas does here what the driver would do with the PTX."""
    for ptx in program.folder.rglob("*.ptx"):
        cubin = ptx.with_suffix(".cubin")
        if ".sm_120." not in ptx.name:
            execute(toolkit_root() / "bin/ptxas", "-O1", "-arch=sm_120", ptx, "-o", cubin)
        assert b"__cuda_syscall" not in cubin.read_bytes(), ptx.name


@pytest.mark.parametrize("arch", ["sm_120", "sm_90"])
def test_bulk_copies_do_not_call_the_driver(cuda, arch):
    source = "entry f(x: f16[1, 2048]) -> (y) { return linear(weights.w, x, 2048) }"
    program = cuda.build(source, "--arch", arch, "--dtype", "f16")
    assert "cp.async.bulk" in next(program.folder.rglob("*.ptx")).read_text()
    assert_no_driver_calls_on_sm_120(program)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_120", "sm_100", "sm_90", "sm_80"])
def test_no_family_calls_the_driver(cuda, arch):
    for program in covering_builds(cuda, arch, detailed=True):
        assert_no_driver_calls_on_sm_120(program)


def test_later_gpus_fall_back_on_the_ptx(oldest, start):
    program = oldest.build(TINY, "--arch", "sm_80")
    assert [start(program, card, 12030) for card in (80, 89, 90, 120)] == [""] * 4


# Machines that are too old.


def test_an_old_gpu_is_told_what_to_do(hollow, start, idle_driver):
    message = start(hollow.build(TINY, "--arch", "sm_80"), 75)
    assert "is an sm_75, and Ingot needs sm_80" in message and "--target cpu" in message

    hollow.env |= idle_driver | {"FAKE_CUDA_CAPABILITY": "75"}
    result = hollow("plan", hollow.source(TINY), "--json")
    assert json.loads(result.stdout)["target"] == "cpu" and "GPU is an sm_75" in result.stderr
    assert hollow("plan", hollow.source(TINY), "--target", "cpu").stderr == ""


def test_an_old_driver_is_foreseen_while_building(hollow, idle_driver):
    for version, warned in ((12080, True), (13000, False)):
        hollow.env |= idle_driver | {"FAKE_CUDA_VERSION": str(version)}
        said = hollow.command("build", TINY, "-o", hollow.fresh("build")).stderr
        assert ("driver supports only 12.8" in said and "580" in said) if warned else not said


@pytest.mark.parametrize(("arch", "card"), [("sm_90a", 90), ("sm_80", 86), ("sm_80", 120)])
def test_an_old_driver_is_told_what_to_do(cuda, start, arch, card):
    program = cuda.build(TINY, "--arch", arch)
    if ".version 8" in next(program.folder.rglob("*.ptx")).read_text():
        pytest.skip("needs the CUDA toolkit, version 13")
    message = start(program, card, 12080)
    assert "supports CUDA 12.8" in message and "580" in message and "INGOT_NVRTC" in message
    assert start(program, card, 13090) == ""

"""Fixtures, each a `harness.Compiler`, and the last line of a run's report.

compiler   builds for the CPU
cuda       builds for sm_90a and sm_80 but runs nothing; skipped without the toolkit
emulated   runs CUDA kernels on the CPU
gpu        runs them on the GPU; skipped without one
target     compiler, emulated and gpu in turn
device     emulated and gpu in turn
hardware   compiler and gpu in turn
"""

import os
from pathlib import Path

import pytest

from harness import OUT, QUICK, ROOT, Compiler, execute, gpu_capability
from selection import Selection

ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)

os.environ.setdefault("INGOT_CACHE", str(OUT / "test-cache"))
os.environ |= {"HYDRA_IFACE": "lo", "UCX_TLS": "self,posix"}  # keeps MPICH off the network


@pytest.fixture(autouse=True)
def unoptimised_c(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """The C optimiser takes most of a small build's time, and is left to the tests of generated
    code, the slow ones and those on a GPU."""
    marked = any(request.node.get_closest_marker(mark) for mark in ("slow", "gpu"))
    if not marked and request.path.parent.name not in ("kernels", "runtime"):
        monkeypatch.setenv("CC", QUICK["CC"])


@pytest.fixture
def compiler(tmp_path: Path) -> Compiler:
    return Compiler(tmp_path)


@pytest.fixture
def cuda(tmp_path: Path) -> Compiler:
    return Compiler(tmp_path, "cuda", ("--target", "cuda", "--arch", "sm_90a,sm_80"))


@pytest.fixture
def gpu(tmp_path: Path) -> Compiler:
    return Compiler(tmp_path, "gpu", ("--target", "cuda"))


@pytest.fixture(scope="session")
def emulator_environment() -> dict[str, str]:
    """One library stands in for both the driver and NVRTC."""
    OUT.mkdir(exist_ok=True)
    execute("flock", OUT, "make", "-s", "-f", "tests/emulator/Makefile", cwd=ROOT)
    folder = ROOT / "out/emulator"
    return {"LD_LIBRARY_PATH": str(folder), "INGOT_NVRTC": str(folder / "libnvrtc.so.13")}


@pytest.fixture(scope="session")
def idle_driver(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    """The environment for the fake driver, with kernels that do nothing."""
    folder = tmp_path_factory.mktemp("driver")
    sources = (ROOT / "tests/fake_driver").glob("*.c")
    flags = ("-std=c11", "-D_GNU_SOURCE", "-pthread", "-I", ROOT, "-shared", "-fPIC")
    execute("cc", *flags, *sources, "-o", folder / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture
def emulated(tmp_path: Path, emulator_environment: dict[str, str]) -> Compiler:
    """Its C only launches kernels, and is not worth optimising."""
    flags = ("--target", "cuda", "--arch", "sm_90a")
    return Compiler(tmp_path, "emulated", flags, emulator_environment | QUICK)


def compiler_for(request: pytest.FixtureRequest) -> Compiler:
    chosen: Compiler = request.getfixturevalue(
        "compiler" if request.param == "cpu" else request.param
    )
    return chosen


@pytest.fixture(params=["cpu", "emulated", ON_GPU])
def target(request: pytest.FixtureRequest) -> Compiler:
    return compiler_for(request)


@pytest.fixture(params=["emulated", ON_GPU])
def device(request: pytest.FixtureRequest) -> Compiler:
    return compiler_for(request)


@pytest.fixture(params=["cpu", ON_GPU])
def hardware(request: pytest.FixtureRequest) -> Compiler:
    return compiler_for(request)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--slow-share", type=int, default=0, metavar="N", help="also run N of them")
    parser.addoption("--share-seed", metavar="TEXT", help="picks the N; by default the commit")
    parser.addoption("--few-skips", action="store_true", help="fail for a missing tool or module")
    parser.addoption("--require-gpu", action="store_true", help="fail at once without a GPU")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--require-gpu") and not gpu_capability():
        raise pytest.UsageError("these tests need an NVIDIA GPU, and this machine has none")
    config.pluginmanager.register(Selection(config))


def pytest_unconfigure(config: pytest.Config) -> None:
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(config, "workerinput"):
        return

    def count(*outcomes: str) -> int:
        return sum(len(reporter.stats.get(outcome, ())) for outcome in outcomes)

    reporter.write_line(
        f"{count('passed', 'xpassed')} passed, {count('failed', 'error')} failed, "
        f"{count('skipped', 'xfailed')} skipped"
    )

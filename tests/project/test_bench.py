"""The benchmark itself, at tiny sizes."""

import json
import sys

import pytest

from bench.workloads import WORKLOADS
from bench.zoo import ENDINGS, ZOO
from harness import ROOT, execute


def bench(tmp_path, *flags, status=0):
    command = [sys.executable, "-m", "bench", "--miniature", "--output", tmp_path, *flags]
    printed = execute(*command, cwd=ROOT / "tests", status=status).stdout
    return printed, json.loads((tmp_path / "results.json").read_text())["results"]


def test_outputs_are_compared_then_timed_and_drawn(tmp_path):
    printed, [result] = bench(tmp_path, "gemm-4096", "--target=cpu", "--peers=eager")
    assert (
        result["error"]["ingot"] < 1e-4 or result["error"]["ingot"] < 2 * result["error"]["eager"]
    )
    assert f"{result['us']['eager'] / result['us']['ingot']:.2f}" in printed
    assert "gemm-4096" in (tmp_path / "chart.svg").read_text()


def test_a_wrong_output_is_not_timed(tmp_path):
    flags = ("llama1b-b1", "--target=cpu", "--peers=eager", "--flags=--quantize int2")
    printed, [result] = bench(tmp_path, *flags, status=1)
    assert "FAILED in ingot: its error is" in printed
    assert list(result["us"]) == ["eager"]


@pytest.mark.slow
def test_every_workload_agrees_with_its_peer(tmp_path):
    _, results = bench(tmp_path, "--peers=eager")
    assert all(result["us"]["ingot"] > 0 for result in results)


@pytest.mark.slow
def test_the_workloads_in_fp8(tmp_path):
    names = [name for name, workload in WORKLOADS.items() if workload.fp8]
    _, results = bench(tmp_path, *names, "--peers=eager", "--jobs=1")
    assert [result["name"] for result in results if result["us"]["ingot"] > 0] == names


@pytest.mark.slow
def test_the_serving_engine_is_timed_beside_transformers():
    command = [sys.executable, "-m", "bench", "serve-1b", "--miniature", "--target=cpu"]
    lines = execute(*command, "--flags=--classes 1", cwd=ROOT / "tests").stdout.splitlines()
    rates = [line.split("|")[2].replace(",", "") for line in lines if " request" in line]
    assert len(rates) == 7 and min(map(float, rates)) > 0 and "generate_batch" in "".join(lines)


@pytest.mark.slow
def test_the_first_call_through_torch_compile_is_timed():
    command = [sys.executable, "-m", "bench", "torch-compile", "--miniature", "--peers=eager"]
    side, *figures = execute(*command, cwd=ROOT / "tests").stdout.splitlines()[-1].split("|")[1:-1]
    *times, error = (float(figure.replace(",", "")) for figure in figures)
    assert side.strip() == "ingot" and len(times) == 3 and min(times) > 0 and error < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_zoo_agrees_with_its_peers(tmp_path, ending):
    _, results = bench(tmp_path, "zoo" + ending, "--peers=eager")
    timed = [result["name"] for result in results if result["us"]["ingot"] > 0]
    assert timed == [name + ending for name in ZOO]


@pytest.mark.slow
def test_generated_operators_are_compared_and_timed():
    command = [sys.executable, "-m", "bench.cliffs", "softmax", "--elements", 60000]
    lines = execute(*command, cwd=ROOT / "tests").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["softmax", "row-softmax", "column-softmax"]
    assert all(float(line.split()[-1]) > 0 for line in lines[1:4])

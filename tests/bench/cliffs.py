"""Finds cliffs: times generated operators, and ranks their kernels by distance from the floor.

Each output is compared with PyTorch's in f32 first. A kernel's floor is the time to move its own
bytes at the machine's nominal rate, so a needless kernel shows only in its operator's total.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.operators import Case, generate
from harness import Compiler, Program, gpu_capability, relative_error

TOLERANCE = {"f16": 3e-3, "f32": 1e-4}
WORTH_RANKING_US, CLIFF = 20, 3
SIDE_BY_SIDE = 8  # each may hold a few gigabytes


def peer_us(case: Case, x: Any) -> float:
    """Eager PyTorch, on a GPU replayed as a graph."""
    run: Callable[[], object] = partial(case.peer, x)
    samples = []
    if x.is_cuda:
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(10):
            run()
        torch.get_device_module(x.device).synchronize()
        samples.append((time.perf_counter() - start) * 1e5)
    return statistics.median(samples)


def prepare(case: Case, compiler: Compiler) -> tuple[Program, list[object], float]:
    """All that is not timed, so that cases can do it side by side. Gives the program, the flags
    that name its input, and its error."""
    program, x = compiler.build(case.source()), case.input(compiler.name)
    flags = compiler.input_flags({"x": x.cpu().numpy()})
    y = program.run({}, *flags)["y"]
    return program, flags, relative_error(y, case.peer(x.float()).cpu().numpy())


def measure(case: Case, program: Program, flags: list[object], error: float) -> dict[str, Any]:
    if not error <= TOLERANCE[case.dtype]:
        return {"name": case.name, "error": error}
    trace = program(*flags, "--profile", "--json").stdout
    kernels = [{"us": event["dur"], **event["args"]} for event in json.loads(trace)["traceEvents"]]
    peer = peer_us(case, case.input(program.compiler.name))
    return {"name": case.name, "error": error, "kernels": kernels, "peer_us": peer}


def report(results: list[dict[str, Any]]) -> None:
    ranked = []
    print(f"{'operator':44} {'µs':>9} {'PyTorch':>9} {'speed-up':>9}")
    for result in results:
        if "kernels" not in result:
            print(f"{result['name']:44} FAILED: its error is {result['error']:.1e}")
            continue
        us, peer = sum(k["us"] for k in result["kernels"]), result["peer_us"]
        print(f"{result['name']:44} {us:9.1f} {peer:9.1f} {peer / max(us, 0.1):9.2f}")
        ranked += [
            (k["us"] / k["floor_us"], k["us"], k["problem"], result["name"])
            for k in result["kernels"]
            if k["us"] >= WORTH_RANKING_US and k["floor_us"]
        ]
    cliffs = sorted((row for row in ranked if row[0] > CLIFF), reverse=True)
    print(f"\n{len(cliffs)} of the {len(ranked)} kernels of {WORTH_RANKING_US} µs or more", end=" ")
    print(f"take over {CLIFF} times their floor")
    for ratio, us, problem, name in cliffs:
        print(f"{ratio:7.1f} x {us:9.1f} µs  {problem}, in {name}")


def main() -> int:
    parser = argparse.ArgumentParser("bench.cliffs", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the operators whose names hold one of these")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each draws other cases")
    parser.add_argument("--elements", type=int, default=1 << 25, help="of an input, roughly")
    options = parser.parse_args()

    device = "cuda" if gpu_capability() else "cpu"
    cases = [case for seed in options.seeds for case in generate(seed, options.elements)]
    cases = [case for case in cases if any(word in case.name for word in options.words or [""])]
    with (
        tempfile.TemporaryDirectory(prefix="ingot-cliffs-") as folder,
        ThreadPoolExecutor(SIDE_BY_SIDE) as pool,
    ):
        compiler = Compiler(Path(folder), device, ("--target", device))
        prepared = list(pool.map(partial(prepare, compiler=compiler), cases))
        results = [measure(case, *parts) for case, parts in zip(cases, prepared, strict=True)]
    report(results)
    return 0 if all("kernels" in result for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

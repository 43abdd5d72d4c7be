"""Times Ingot beside its peers, on the same weights and inputs, after comparing their outputs.

Workloads are prepared side by side, from empty caches, and timed one at a time. Times are medians,
for calls made back to back on inputs that are already on the device. Every peer but "eager" is
replayed as a CUDA graph; for a plain product, "graph" is cuBLAS.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

from bench import first_call, serving
from bench.report import PEERS, draw_chart, table
from bench.sizes import SWEEPS, measure
from bench.worker import Result, work
from bench.workloads import WORKLOADS
from bench.zoo import ENDINGS, ZOO
from harness import OUT, execute


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench", description=__doc__)
    add = parser.add_argument
    zoos = {"zoo" + ending: [name + ending for name in ZOO] for ending in ENDINGS}
    names = [*WORKLOADS, *SWEEPS, *serving.LOADS, first_call.NAME, *zoos]
    add("names", nargs="*", metavar="WORKLOAD", help=", ".join(names))
    add("--peers", help=f"some of {','.join(PEERS)} (default: all but the last)")
    add("--quick", action="store_true", help="Ingot alone, on random weights, without PyTorch")
    add("--tune", type=int, metavar="SECONDS", help="also time a build tuned for this long")
    add("--profile", action="store_true", help="also print the time of each of Ingot's kernels")
    add("--flags", type=shlex.split, default=[], help="more for Ingot: --flags='--arch sm_80'")
    add("--target", choices=("cuda", "cpu"), help="default: cuda where there is a GPU")
    add("--miniature", action="store_true", help="tiny sizes, to test the benchmark itself")
    add("--timeout", type=float, help="seconds that one of Ingot's builds or runs may take")
    add("--jobs", type=int, help="workloads prepared at once (default: one for each core)")
    add("--output", type=Path, default=OUT / "bench", help="where results and the chart go")
    options = parser.parse_args()

    options.target = options.target or ("cuda" if Path("/dev/nvidiactl").exists() else "cpu")
    on_gpu = options.target == "cuda"
    usual = "eager,graph,inductor" if on_gpu else "eager,inductor"
    options.peers = [] if options.quick else (options.peers or usual).split(",")
    options.timeout = options.timeout or ((20 if options.quick else 90) if on_gpu else 600)
    options.jobs = options.jobs or len(os.sched_getaffinity(0))
    if not options.names:
        defaults = [name for name, workload in WORKLOADS.items() if workload.default]
        on_cpu = ["minilm-b1", "bert-b1", "resnet50-b1"]
        options.names = defaults if on_gpu or options.miniature else on_cpu
    groups = [zoos.get(name, [name]) for name in options.names]
    options.names = list(dict.fromkeys(name for group in groups for name in group))
    options.sweeps = [name for name in options.names if name in SWEEPS]
    options.loads = [name for name in options.names if name in serving.LOADS]
    options.first_call = first_call.NAME in options.names
    apart = {*SWEEPS, *serving.LOADS, first_call.NAME}
    options.names = [name for name in options.names if name not in apart]
    for unknown in {*options.names} - {*WORKLOADS} | {*options.peers} - {*PEERS}:
        parser.error(f"there is no workload or peer '{unknown}'")
    return options


def machine_name(target: str) -> str:
    if target == "cuda" and shutil.which("nvidia-smi"):
        query = execute("nvidia-smi", "--query-gpu=name", "--format=csv,noheader", status=None)
        return query.stdout.partition("\n")[0]
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"


def start_floor(options: argparse.Namespace, folder: Path) -> subprocess.Popen[bytes] | None:
    needed = any(WORKLOADS[name].weight_bytes_read() for name in options.names)
    if not needed or options.target != "cuda":
        return None
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    source = Path(__file__).parent / "floor.cu"
    return subprocess.Popen([nvcc, "-arch=native", source, "-o", folder / "floor"])


def exchange(name: str, pipe: Connection, prompt: bool) -> Result | None:
    """A worker's next message. One that died gives a result that says so."""
    try:
        if prompt:
            pipe.send(None)
        result: Result | None = pipe.recv()
    except (EOFError, OSError):
        print(f"{name} FAILED: its process died", flush=True)
        return Result(name, failures=["its process died"])
    return result


def run_together(names: list[str], options: argparse.Namespace, folder: Path) -> list[Result]:
    pipes, processes, results = {}, [], []
    for name in names:
        pipes[name], theirs = multiprocessing.Pipe()
        arguments = (name, options, folder / name, theirs)
        processes.append(multiprocessing.get_context("fork").Process(target=work, args=arguments))
        processes[-1].start()
        theirs.close()
    if floor := start_floor(options, folder):
        floor.wait()
    for name in names:
        exchange(name, pipes[name], prompt=False)
    for name, process in zip(names, processes, strict=True):
        result = exchange(name, pipes[name], prompt=True) or Result(name)
        times = ", ".join(f"{who} {us:.1f} µs" for who, us in result.us.items())
        print(f"{name}: {times}", *result.reports, sep="\n", flush=True)
        results.append(result)
        process.join()  # its leaving must not disturb the next
    for name in names:
        shutil.rmtree(folder / name, ignore_errors=True)
    return results


def main() -> int:
    options, results = parse_options(), []
    with tempfile.TemporaryDirectory(prefix="ingot-bench-") as folder:
        for first in range(0, len(options.names), options.jobs):
            results += run_together(
                options.names[first : first + options.jobs], options, Path(folder)
            )

    for name in options.sweeps:
        with tempfile.TemporaryDirectory(prefix="ingot-bench-") as folder:
            print(
                measure(name, Path(folder), ["--target", options.target, *options.flags]),
                flush=True,
            )
    for name in options.loads:
        with tempfile.TemporaryDirectory(prefix="ingot-bench-") as folder:
            print(serving.measure(name, Path(folder), options), flush=True)
    if options.first_call:
        with tempfile.TemporaryDirectory(prefix="ingot-bench-") as folder:
            print(first_call.measure(Path(folder), options), flush=True)
    if not results:
        return 0

    machine = machine_name(options.target)
    print(f"\n{machine}\n\n{table(results)}", flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    record = {"format": 1, "machine": machine, "results": [asdict(result) for result in results]}
    (options.output / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    if draw_chart(results, machine, options.output / "chart.svg"):
        print(f"\nThe chart is {options.output / 'chart.svg'}")
    return 1 if any(result.failures for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())

"""`torch.compile` of transformers' BERT-base, with Ingot's backend and with Inductor.

Each side has a process of its own and empty caches, and has the machine to itself.
"""

from __future__ import annotations

import copy
import json
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import INGOT, ROOT, execute, relative_error

NAME = "torch-compile"
CACHES = ("INGOT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
TOKENS, BATCHES = 128, 15
MINIATURE = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 64, "vocab_size": 200}


def compiled(model: Any, side: str, flags: list[str]) -> Any:
    import torch

    if side == "inductor":
        return torch.compile(model, mode="reduce-overhead")
    sys.path.append(str(ROOT / "runtime/python"))
    from ingot._backend import backend

    return torch.compile(model, backend=backend, options={"flags": flags})


def median_us(call: Callable[[], object], wait: Callable[[], None], calls: int) -> float:
    """Of a call, where so many are made before each wait."""
    samples = []
    for _ in range(BATCHES):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples) * 1e6


def run_side(side: str, target: str, miniature: bool, flags: list[str]) -> dict[str, float]:
    import warnings

    import torch
    from transformers import BertConfig, BertModel

    warnings.filterwarnings("error", "Ingot leaves")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    on_gpu, config = target == "cuda", BertConfig(**(MINIATURE if miniature else {}))
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    with torch.device(target):
        model = BertModel(config).to(torch.float16 if on_gpu else torch.float32).eval()
        inputs = torch.randint(config.vocab_size, (1, TOKENS)), torch.ones(1, TOKENS).long()
    exact = copy.deepcopy(model).double()(*inputs)[0].cpu().numpy()

    def error(module: Any) -> float:
        return relative_error(module(*inputs)[0].cpu().numpy(), exact)

    figures, start = {"eager error": error(model)}, time.perf_counter()
    fast = compiled(model, side, flags)
    fast(*inputs)
    wait()
    figures["first"] = time.perf_counter() - start
    figures["queued"] = median_us(lambda: fast(*inputs), wait, 100 if on_gpu else 1)
    figures["waited"] = median_us(lambda: fast(*inputs), wait, 1)
    return figures | {"error": error(fast)}


def measure(folder: Path, options: Namespace) -> str:
    lines = [
        f"| {NAME} | Back to back, µs | With a wait after each | First call, s | Error |",
        "|---|---|---|---|---|",
    ]
    for side in ["ingot", *(["inductor"] if "inductor" in options.peers else [])]:
        settings = {"INGOT": str(INGOT), **{name: str(folder / side / name) for name in CACHES}}
        request = json.dumps([side, options.target, options.miniature, options.flags])
        child = execute(sys.executable, "-m", __name__, request, env=settings, cwd=ROOT / "tests")
        f = json.loads(child.stdout.splitlines()[-1])
        if not f["error"] <= max(2 * f["eager error"], 1e-4):
            sys.exit(f"{NAME} FAILED in {side}: its error is {f['error']:.2g}")
        times = f"{f['queued']:,.0f} | {f['waited']:,.0f} | {f['first']:.1f}"
        lines.append(f"| {side} | {times} | {f['error']:.1e} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(json.dumps(run_side(*json.loads(sys.argv[1]))))

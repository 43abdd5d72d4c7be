"""make fuzz: runs each target in turn. Corpora and findings stay in out/fuzz."""

from __future__ import annotations

import argparse
import os
import re
import resource
import subprocess
import sys

from fuzz.seeds import TARGETS
from harness import ROOT

FOLDER = ROOT / "out/fuzz"

# A refusal leaves a target by longjmp where the program would exit, so leaks mean nothing.
ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0", "INGOT_THREADS": "1"}


def processor_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def fuzz(target: str, seconds: int) -> bool:
    """Whether it found nothing."""
    fuzzer, seeds = TARGETS[target]
    corpus = FOLDER / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "timeout": 300,
        "artifact_prefix": f"{FOLDER}/{target}-",
        "close_fd_mask": 1,
        "print_final_stats": 1,
    }
    start = processor_seconds()
    result = subprocess.run(
        [FOLDER / fuzzer, corpus, *(f"-{name}={value}" for name, value in flags.items())],
        env={**os.environ, **ENVIRONMENT, "INGOT_FUZZ": target},
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="backslashreplace",
    )
    if result.returncode:
        print(re.split(r"^#\d+\t.*\n", result.stderr, flags=re.M)[-1][-6000:])
    runs = re.search(r"number_of_executed_units: (\d+)", result.stderr)
    print(
        f"{target}: {'a finding' if result.returncode else 'nothing found'} in "
        f"{runs[1] if runs else 0} samples and {processor_seconds() - start:.0f} s of one core",
        flush=True,
    )
    return not result.returncode


def main() -> int:
    parser = argparse.ArgumentParser("fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target '{min(unknown)}'")
    make = ["make", "-s", f"-j{os.cpu_count()}", "-f", "tests/fuzz/Makefile"]
    subprocess.run(make, cwd=ROOT, check=True)
    clean = [fuzz(target, options.seconds) for target in options.targets or TARGETS]
    return int(not all(clean))


sys.exit(main())

"""Makes the compiler use particular solutions, through tuning files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from harness import Compiler, Model, Tensors


def tunings(
    compiler: Compiler, model: Model, *flags: object, words: str, weights: Tensors | None = None
) -> Iterator[tuple[str, Path]]:
    """Each solution whose text has all of `words`, cheapest first, and a file that chooses it.

    The first word names a family. It is an error if there is no such solution.
    """
    listing = compiler.command("plan", model, "--candidates", *flags, weights=weights).stdout
    found = [
        (kernel, candidate["solution"])
        for kernel in json.loads(listing)["kernels"]
        for candidate in kernel["candidates"]
        if set(words.split()) <= set(candidate["solution"].split())
    ]
    assert found, f"no solution has '{words}':\n{listing}"
    for kernel, solution in found:
        path = compiler.fresh("model.tuning")
        path.write_text(f"ingot-tuning 1\n{kernel['machine']} {kernel['key']} {solution}\n")
        yield solution, path

"""The compiler that the wheel holds, and the `ingot` command that starts it."""

import contextlib
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from ._library import Error


class CompileError(Error):
    """The compiler refused a model. The message is the compiler's own."""


def _bundled() -> Path:
    return Path(__file__).with_name("bin") / "ingot"


def _environment() -> dict[str, str]:
    """Unless the user chose an NVRTC, one that pip installed beside this package is used."""
    chosen = any(os.environ.get(name) for name in ("INGOT_NVRTC", "CUDA_HOME", "CUDA_PATH"))
    for folder in [] if chosen else sys.path:
        if found := sorted(Path(folder).glob("nvidia/*/lib/libnvrtc.so.[0-9][0-9]")):
            return {**os.environ, "INGOT_NVRTC": str(max(found, key=lambda path: path.name))}
    return dict(os.environ)


@contextlib.contextmanager
def running(*words: object) -> Iterator[None]:
    """Starts $INGOT, or else the wheel's compiler, or else the one on the PATH.

    The block runs beside it, and waits for it at the end.
    """
    path = os.environ.get("INGOT") or (_bundled() if _bundled().exists() else shutil.which("ingot"))
    if not path:
        raise CompileError("there is no compiler: install the wheel, or set INGOT")
    command = [path, *map(str, words)]
    with Popen(command, stdout=DEVNULL, stderr=PIPE, errors="replace", env=_environment()) as child:
        yield
        try:
            said = child.communicate()[1].strip()
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise CompileError(said or f"the compiler ended with status {child.returncode}")
    if "warning: " in said:
        warnings.warn(said, stacklevel=2)


def run(*words: object) -> None:
    with running(*words):
        pass


def main() -> None:
    os.execve(_bundled(), ["ingot", *sys.argv[1:]], _environment())

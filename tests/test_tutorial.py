"""The tutorial, run as it is written."""

import os
import re
import sys
from pathlib import Path

from numpy.testing import assert_allclose

from harness import INGOT, ROOT, execute


def test_the_c_program_agrees_with_pytorch(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    for name, text in re.findall(r"```\w+ title=(\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    path = {"PATH": f"{INGOT.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = "".join(
        execute("sh", "-e", script, env=path, cwd=tmp_path).stdout
        for script in ("build.sh", "link.sh")
    )
    ours, theirs = (re.search(f"^{who}: (.*)", printed, re.M)[1] for who in ("ingot", "pytorch"))
    assert_allclose([*map(float, ours.split())], [*map(float, theirs.split())], atol=2e-6)

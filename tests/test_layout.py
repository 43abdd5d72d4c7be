"""The sources include only what the table of folders in docs/architecture.md allows."""

import re

from harness import ROOT

# A folder may also use whatever these use.
USES = {
    "base": [],
    "formats": ["base"],
    "graph": ["base"],
    "lang": ["graph", "formats"],
    "onnx": ["lang"],
    "target": ["graph"],
    "passes": ["target"],
    "plan": ["target"],
    "weights": ["plan", "formats"],
    "codegen": ["plan"],
    "driver": ["onnx", "passes", "weights", "codegen"],
    "cli": ["driver"],
    "runtime": [],
}

# The runtime's headers that state what the compiler writes or loads, and who reads each.
AGREEMENTS = {
    "runtime/weights_format.h": {"weights", "driver"},
    "runtime/program.h": {"codegen"},
    "runtime/inspect.h": {"driver"},
}

PRIVATE = {
    "graph/build_common.h",
    "graph/evaluate_common.h",
    "onnx/translator.h",
    "passes/common.h",
    "passes/fusion.h",
    "plan/puzzle.h",
    "plan/steps.h",
    "weights/pull.h",
    "codegen/host_print.h",
    "codegen/report_facts.h",
}

FOLDERS = [*(ROOT / "compiler").iterdir(), ROOT / "lang", ROOT / "codegen", ROOT / "runtime"]


def reach(folder):
    return {folder}.union(*map(reach, USES[folder]))


def may_include(folder, header):
    if folder == "runtime":  # it is copied into each build, and must stand alone there
        return "/" not in header and (ROOT / "runtime" / header).exists()
    if header in AGREEMENTS:
        return folder in AGREEMENTS[header]
    return header.split("/")[0] in ({folder} if header in PRIVATE else reach(folder))


def test_includes_follow_the_layout():
    includes = [
        (path, header)
        for folder in FOLDERS
        for path in folder.glob("*.[chly]")
        for header in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
    ]
    assert {path.parent.name for path, _ in includes} == set(USES)
    assert {header for _, header in includes} >= PRIVATE | set(AGREEMENTS)
    assert [pair for pair in includes if not may_include(pair[0].parent.name, pair[1])] == []

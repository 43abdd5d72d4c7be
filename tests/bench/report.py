"""Results as a table and as a chart."""

from __future__ import annotations

from pathlib import Path

from bench.worker import Result

PEERS = ("eager", "graph", "inductor", "autotune")
PEER_LABELS = {"eager": "eager", "graph": "graph replay", "inductor": "Inductor"}


def best_peer(result: Result) -> str | None:
    return min(
        (name for name in PEERS if name in result.us), key=result.us.__getitem__, default=None
    )


def speedup(result: Result, name: str) -> float | None:
    peer = best_peer(result)
    return result.us[peer] / result.us[name] if peer and name in result.us else None


def cells(result: Result) -> dict[str, str]:
    row = {"workload": result.name}
    row |= {f"{name} µs": f"{us:.1f}" for name, us in result.us.items()}
    row |= {f"{name} build s": f"{s:.1f}" for name, s in result.compile_s.items()}
    row |= {f"{name} error": f"{error:.1e}" for name, error in result.error.items()}
    for name in ("ingot", "tuned"):
        if ratio := speedup(result, name):
            row[f"{name} speed-up"] = f"{ratio:.2f}"
        if "floor" in result.us and name in result.us:
            row[f"{name} of floor"] = f"{result.us['floor'] / result.us[name]:.0%}"
    return row


COLUMNS = [
    "workload",
    *(f"{name} µs" for name in ("ingot", "tuned", *PEERS, "floor")),
    *(f"{name} {what}" for what in ("speed-up", "of floor") for name in ("ingot", "tuned")),
    *("ingot build s", "inductor build s", "ingot error", "eager error"),
]


def table(results: list[Result]) -> str:
    """In Markdown, with only the columns that hold something."""
    rows = [cells(result) for result in results]
    columns = [column for column in COLUMNS if any(column in row for row in rows)]
    widths = [max(len(column), *(len(row.get(column, "")) for row in rows)) for column in columns]
    lines = [columns, ["-" * width for width in widths]]
    lines += [[row.get(column, "") for column in columns] for row in rows]
    return "\n".join(
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |"
        for line in lines
    )


def draw_chart(results: list[Result], machine: str, path: Path) -> bool:
    """A bar for each workload's speed over its best peer. False if there is none to draw."""
    bars = [(r, ratio, best_peer(r) or "") for r in results if (ratio := speedup(r, "ingot"))]
    if not bars:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "ingot", "font.size": 10})
    figure = Figure(figsize=(8, 1.1 + 0.34 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh([r.name for r, _, _ in bars], [x for _, x, _ in bars], 0.65, color="#b9770e")
    labels = [
        f"{x:.2f}\N{MULTIPLICATION SIGN}   {r.us['ingot']:,.0f} µs; "
        f"{PEER_LABELS.get(peer, peer)} {r.us[peer]:,.0f} µs"
        for r, x, peer in bars
    ]
    axes.bar_label(drawn, labels, padding=5, fontsize=9, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="#444444", linewidth=1, linestyle="--", zorder=2)
    axes.set_xlim(0, 1.7 * max(1.0, *(x for _, x, _ in bars)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Ingot's speed over the best PyTorch peer, untuned\n{machine}", loc="left")
    figure.savefig(path, metadata={"Date": None})
    return True

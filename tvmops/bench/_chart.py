"""A chart of a benchmark's results."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from tvmops.bench._report import US

_MARKERS = "osD^v"


def draw(results: dict[str, Any], path: Path) -> None:
    """For each row, how many times as long each peer takes."""
    suites = results["suites"]
    heights = [len(suite["rows"]) + 4 for suite in suites.values()]
    figure = Figure(figsize=(8, 0.8 + 0.22 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, suite) in zip(panels, suites.items(), strict=True):
        rows = [row for row in suite["rows"] if US in row["ms"]]
        peers = [peer for peer, role in suite["roles"].items() if role in ("peer", "stand-in")]
        for i, peer in enumerate(peers):
            timed = {y: row["ms"] for y, row in enumerate(rows) if peer in row["ms"]}
            ratios = [ms[peer] / ms[US] for ms in timed.values()]
            panel.plot(ratios, list(timed), _MARKERS[i % len(_MARKERS)], label=peer, markersize=5)
        panel.axvline(1, color="black", label=US)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
        panel.set_yticks(range(len(rows)), [row["label"] for row in rows], fontsize=8)
        panel.set_ylim(len(rows) - 0.5, -0.5)
        panel.grid(alpha=0.3)
        panel.set_title(name, loc="left", fontsize=10)
        panel.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    machine = results["machine"]
    device = machine.get("gpu") or f"{machine['cpu']}, {machine['threads']} threads"
    figure.suptitle(f"Time taken, relative to tvmops\n{device}", fontsize=11)
    figure.savefig(path, dpi=110)

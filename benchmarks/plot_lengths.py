"""Plot step time against length, beside dense attention, from the benchmark's JSON lines.

python -m jax_msa bench lengths million --json results.jsonl
python benchmarks/plot_lengths.py results.jsonl --output step_time.png
"""

import argparse
import collections
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jax_msa.cli.shapes import length_text

Rows = list[dict[str, Any]]


def read_steps(paths: list[Path]) -> Rows:
    """The rows that time the plain step, shortest first."""
    lines = [line for path in paths for line in path.read_text().splitlines() if line.strip()]
    rows = [row for row in map(json.loads, lines) if row["variant"] in ("", "donated")]
    rows = [row for row in rows if row.get("batch", 1) == 1]  # Older rows have no batch.
    steps = sorted((row for row in rows if "ms" in row), key=lambda row: row["length"])
    if not steps:
        raise ValueError("no row times the plain step; run `python -m jax_msa bench lengths`")
    if len(setups := {f"{row['device']} ({row['build']})" for row in steps}) > 1:
        raise ValueError(f"the rows come from several setups: {', '.join(sorted(setups))}")
    return steps


def draw(rows: Rows) -> Figure:
    """A panel for each shape that has a curve. Where a case was run twice, the later row counts."""
    points = collections.Counter(shape for shape, _ in {(r["shape"], r["length"]) for r in rows})
    shapes = sorted([shape for shape in points if points[shape] > 1] or points)
    figure = Figure(figsize=(5.5 * len(shapes), 4.2), layout="constrained")
    figure.suptitle(f"One attention operation, forward and backward, on {rows[0]['device']}")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for shape, panel in zip(shapes, panels, strict=True):
        for key, label, style in [("dense_ms", "cuDNN, dense", "s--k"), ("ms", "jax_msa", "o-C0")]:
            times = {
                row["length"]: row[key] for row in rows if row["shape"] == shape and key in row
            }
            if times:
                panel.loglog(list(times), list(times.values()), style, label=label)
        lengths = sorted({row["length"] for row in rows if row["shape"] == shape})
        panel.set_xticks(lengths, [length_text(tokens) for tokens in lengths])
        panel.set_xticks([], minor=True)
        panel.set(title=shape, xlabel="tokens")
        panel.grid(alpha=0.3)
        panel.legend()
    panels[0].set_ylabel("milliseconds")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path, help="files written by --json")
    parser.add_argument("--output", type=Path, default="step_time.png")
    arguments = parser.parse_args()
    try:
        draw(read_steps(arguments.results)).savefig(arguments.output, dpi=120)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

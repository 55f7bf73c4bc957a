"""Print the docs' tables of figures from the benchmark's JSON lines.

    python -m jax_msa bench all --json new.jsonl
    python benchmarks/update_docs.py new.jsonl

Adds the new rows to benchmarks/figures.jsonl, where a case's latest row counts, and rewrites each
table of README.md and docs/*.md that follows a line such as

    <!-- figures: ms dense_ms speedup | m3-8K headline m3-128K@mma_sync -->

Before the bar come the columns, or `stages` for a profile, or `machine` for a sentence that names
it. After the bar come cases and groups; those that were never timed are left out. A case may
name a build (`@mma_sync`, `@mma_sync-99KiB`, `@xla`) or a peer (`@vllm`).
"""

import argparse
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jax_msa.cli import cases

Row = dict[str, Any]
Figures = dict[str, Row]  # by case, with any "@build" or "@peer"

ROOT = Path(__file__).resolve().parent.parent
_TABLE = re.compile(
    r"^(<!-- figures: ([^|\n]*?)(?:\|(.*))? -->\n)"
    r"(?:\n(?:(?:\|.*|The figures are from .*)\n)+)?",  # what was printed before
    re.MULTILINE,
)
_UNUSED = ("times_ms", "xla_kernels_ms", "launches")


def number(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def microseconds(ms: float) -> str:
    return number(1000 * ms)


COLUMNS: dict[str, tuple[str, str, Callable[[Any], str]]] = {  # heading, key of the row, format
    "selections": ("selections", "selections", str),
    "ms": ("ms", "ms", number),
    "dense_ms": ("dense cuDNN, ms", "dense_ms", number),
    "us": ("µs", "ms", microseconds),
    "dense_us": ("dense cuDNN, µs", "dense_ms", microseconds),
    "peer_ms": ("peer, ms", "peer_ms", number),
    "peer_us": ("peer, µs", "peer_ms", microseconds),
    "speedup": ("speed-up", "speedup", number),
    "tflops": ("useful TFLOP/s", "tflops", number),
    "workspace_gib": ("workspace, GiB", "workspace_gib", number),
    "baseline": ("compared with", "baseline", "`{}`".format),
    "relative_time": ("relative time", "relative_time", number),
    "recall": ("recall of the exact blocks", "recall", "{:.1%}".format),
}


def read_figures(paths: Iterable[Path]) -> Figures:
    """Each case's latest row that has a time. All must come from one kind of device."""
    figures = {}
    for path in paths:
        for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
            try:
                if line.strip() and "ms" in (row := json.loads(line)):
                    figures[_name(row)] = _stored(row)
            except (ValueError, KeyError, TypeError) as error:
                where = f"{path}, line {line_number}"
                raise ValueError(f"{where} is not a row of the benchmark: {error!r}") from None
    if len(devices := {row["device"] for row in figures.values()}) != 1:
        raise ValueError(f"the timed rows must come from one device, not {sorted(devices)}")
    return figures


def _name(row: Row) -> str:
    if "peer" in row:
        return f"{row['case']}@{row['peer']}"
    _, *options = row["build"].replace(" ", "").split(",")  # as in "sm_90a, mma_sync, 99 KiB"
    if unusual := [option for option in options if option != "wgmma"]:
        return f"{row['case']}@{'-'.join(unusual)}"
    is_unusual = row["build"] == "jnp" and "xla" not in row["variant"]
    return f"{row['case']}@xla" if is_unusual else row["case"]


def _stored(row: Row) -> Row:
    kept = {key: value for key, value in row.items() if key not in _UNUSED}
    return kept | {"selections": cases.VARIANTS[row["variant"]].selections}  # 0.1.0 wrote none.


def rewrite(page: str, figures: Figures) -> str:
    """A page's text, with each marked table printed again."""

    def replace(match: re.Match[str]) -> str:
        return f"{match[1]}\n{render(match[2].split(), (match[3] or '').split(), figures)}\n"

    return _TABLE.sub(replace, page)


def render(columns: list[str], names: list[str], figures: Figures) -> str:
    if columns == ["machine"]:
        (device,) = {row["device"] for row in figures.values()}
        versions = " and ".join(sorted({row["versions"]["jax"] for row in figures.values()}))
        return f"The figures are from the {device}, with jax {versions}."
    rows: Figures = {}
    for name in names:
        group, at, build = name.partition("@")
        members = (case.name + at + build for case in cases.parse([group], with_recorded=True))
        rows |= {f"`{member}`": figures[member] for member in members if member in figures}
    if columns == ["stages"]:
        profiles = {name: row["stages_ms"] for name, row in rows.items() if "stages_ms" in row}
        stages = dict.fromkeys(stage for profile in profiles.values() for stage in profile)
        body = [
            [f"`{stage}`", *(number(p[stage]) if stage in p else "" for p in profiles.values())]
            for stage in sorted(stages, key=lambda stage: stage == "xla")
        ]
        return _markdown(["stage", *profiles], body)
    if unknown := set(columns) - set(COLUMNS):
        raise ValueError(f"{sorted(unknown)} are not among the columns {', '.join(COLUMNS)}")
    chosen = [COLUMNS[column] for column in columns]
    body = [
        [name, *(text(row[key]) if key in row else "" for _, key, text in chosen)]
        for name, row in rows.items()
    ]
    return _markdown(["case", *(heading for heading, _, _ in chosen)], body)


def _markdown(headings: list[str], body: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in (headings, *body))
    return "\n".join([first, "|" + "---|" * len(headings), *others])


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def update(root: Path, results: list[Path], replace: bool = False) -> None:
    """Writes nothing unless every table can be printed."""
    source = root / "benchmarks" / "figures.jsonl"
    figures = read_figures(results if replace else [source, *results])
    texts = {page: rewrite(page.read_text("utf-8"), figures) for page in pages(root)}
    texts[source] = "".join(json.dumps(row) + "\n" for row in figures.values())
    for path, text in texts.items():
        path.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="*", type=Path, help="files written by bench --json")
    parser.add_argument("--replace", action="store_true", help="drop all the earlier rows")
    arguments = parser.parse_args()
    try:
        update(ROOT, arguments.results, arguments.replace)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

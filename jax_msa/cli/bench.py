"""Time training steps beside cuDNN's dense causal attention.

Inputs are normal random bfloat16 in a batch of one. A time is the median wall-clock time of
synchronised calls after a warm one. Stages come from a profile of one more call.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_msa.cli import cases, machine, measure
from jax_msa.cli.cases import Case
from jax_msa.cli.compile import fill_cache
from jax_msa.cli.programs import SHAPES, Program, length
from jax_msa.cuda import support

Row = dict[str, Any]

_COLUMNS = {  # key: heading, format
    "ms": ("ms", ".2f"),
    "dense_ms": ("cuDNN ms", ".2f"),
    "speedup": ("speed-up", ".2f"),
    "tflops": ("TFLOP/s", ".1f"),
    "workspace_gib": ("workspace GiB", ".2f"),
    "total_gib": ("total GiB", ".2f"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "\n".join(
        [
            f"A case is <shape>-<length>[-<variant>]. Shapes: {', '.join(SHAPES)}. Variants:",
            *(
                f"  {name or '(none)':15}{each.description}"
                for name, each in cases.VARIANTS.items()
            ),
            "Groups:",
            *(f"  {name:15}{members}" for name, members in cases.GROUPS.items()),
        ]
    )
    add = parser.add_argument
    add("cases", nargs="*", default=["headline"], help="cases and groups (default: headline)")
    add("--json", metavar="FILE", help="append a JSON line a case; - prints them, and no table")
    add("--repeats", type=int, default=3, metavar="N", help="timed calls, at least (default: 3)")
    add(
        "--dense-limit",
        type=length,
        default="128K",
        metavar="LENGTH",
        help="time cuDNN up to this length; 0 leaves it out (default: 128K)",
    )
    add("--no-stages", action="store_true", help="do not profile")
    add("--implementation", choices=["cuda", "xla"], help="default: the kernels, if they can run")
    add("--compile-only", action="store_true", help="fill the kernel cache, and time nothing")


def run(arguments: argparse.Namespace) -> int:
    selected = cases.parse(arguments.cases)
    if arguments.repeats < 1:
        raise ValueError(f"--repeats is {arguments.repeats}, and must be at least 1")
    if arguments.compile_only:
        selections = [case._replace(variant="select") for case in selected]  # make given indices
        fill_cache(case.program("cuda") for case in dict.fromkeys(selected + selections))
        return 0
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.97")  # a million tokens need it all

    benchmark = Benchmark(arguments)
    with contextlib.ExitStack() as stack:
        table, lines = sys.stdout, None
        if arguments.json == "-":
            table, lines = stack.enter_context(open(os.devnull, "w")), sys.stdout
        elif arguments.json:
            lines = stack.enter_context(open(arguments.json, "a"))
        print(benchmark.heading(), file=table, flush=True)
        for case in selected:
            row, runner = benchmark.time(case)
            print(_table_row(row), file=table, flush=True)  # before a profiler can fail
            if runner and benchmark.profiles:
                with _recording_failure(row, "profiler"):
                    row |= measure.stages(measure.profile(runner.prepare()))
            del runner  # frees its inputs
            for note in _notes(row):
                print(f"    {note}", file=table, flush=True)
            if lines:
                print(json.dumps(row), file=lines, flush=True)
    return int(any("case" in row["failures"] for row in benchmark.rows.values()))


class Benchmark:
    """One run's settings and results."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        obstacle, has_gpu = machine.gpu_obstacle(), support.nvidia_gpu() is not None
        if obstacle and arguments.implementation == "cuda":
            raise ValueError(f"the kernels cannot run: {obstacle}")
        self.implementation = arguments.implementation or ("xla" if obstacle else "cuda")
        self.build = machine.kernel_build() if self.implementation == "cuda" else "jnp"
        self.device = jax.local_devices()[0].device_kind
        self.repeats = arguments.repeats
        self.dense_limit = arguments.dense_limit if has_gpu else 0
        self.profiles = has_gpu and not arguments.no_stages
        self.rows: dict[Case, Row] = {}
        self._dense_ms: dict[tuple[str, int], float] = {}

    def heading(self) -> str:
        headings = "".join(f"{heading:>{_width(heading)}}" for heading, _ in _COLUMNS.values())
        return (
            f"{self.device}, jax {jax.__version__}, {self.implementation} ({self.build})\n"
            f"{'case':26}{headings}"
        )

    def time(self, case: Case) -> tuple[Row, measure.Runner | None]:
        """The case's row and, unless it failed, the means to run it again."""
        program = case.program(self.implementation)
        row: Row = {"case": case.name, **case._asdict(), "failures": {}}
        row |= {"implementation": self.implementation, "build": self.build, "device": self.device}
        row |= {"versions": machine.versions()}
        self.rows[case] = row

        comparable = program.operation != "select_blocks" and "segment_ids" not in program.given
        if comparable and case.length <= self.dense_limit:
            with _recording_failure(row, "cuDNN"):
                row["dense_ms"] = self._time_dense(case)
        with _recording_failure(row, "case"):
            row |= measure.memory_gib(program)
            runner = measure.Runner(program, cases.given_arrays(case, self.implementation))
            row["times_ms"] = measure.milliseconds(runner.prepare, self.repeats)
            row["ms"] = statistics.median(row["times_ms"])
            row["tflops"] = cases.useful_flops(program) / row["ms"] / 1e9
            if "dense_ms" in row:
                row["speedup"] = row["dense_ms"] / row["ms"]
            if case.baseline in self.rows and "ms" in (baseline := self.rows[case.baseline]):
                row |= {"baseline": baseline["case"], "relative_time": row["ms"] / baseline["ms"]}
            if program.operation == "select_blocks" and program.selection_dtype:
                found = runner.prepare()()[1]["block_indices"]
                row["recall"] = recall(found, cases.random_selection(case, self.implementation))
            return row, runner
        return row, None

    def _time_dense(self, case: Case) -> float:
        key = case.shape, case.length
        if key not in self._dense_ms:
            program = Program("dense_attention", SHAPES[case.shape], case.length, "cudnn")
            times = measure.milliseconds(measure.Runner(program, {}).prepare, self.repeats)
            self._dense_ms[key] = statistics.median(times)
        return self._dense_ms[key]


def recall(found: Any, exact: Any) -> float:
    """The share of the exact selection's blocks that `found` has too, both `[1, T, Hi, K]`.

    The query's own block, which is the last and always taken, does not count. Long sequences are
    sampled.
    """
    stride = found.shape[1] // 2**14 | 1
    found, exact = np.asarray(found)[0, ::stride], np.asarray(exact)[0, ::stride]
    chosen = (exact >= 0) & (exact < exact.max(axis=-1, keepdims=True))
    shared = (exact[..., None] == found[..., None, :]).any(axis=-1)
    return float(shared[chosen].mean()) if chosen.any() else 1.0


@contextlib.contextmanager
def _recording_failure(row: Row, part: str) -> Iterator[None]:
    """One part's failure, for want of memory say, costs none of the other figures."""
    try:
        yield
    except Exception as error:
        row["failures"][part] = f"{type(error).__name__}: {error}"


def _width(heading: str) -> int:
    return max(len(heading) + 2, 10)


def _table_row(row: Row) -> str:
    cells = (
        f"{format(row[key], style) if key in row else '-':>{_width(heading)}}"
        for key, (heading, style) in _COLUMNS.items()
    )
    return f"{row['case']:26}{''.join(cells)}"


def _notes(row: Row) -> Iterator[str]:
    if "baseline" in row:
        yield f"{row['relative_time']:.2f} times the time of {row['baseline']}"
    if "recall" in row:
        yield f"recall of the exact selection: {row['recall']:.1%}"
    if "stages_ms" in row:
        yield "ms by stage: " + ", ".join(
            f"{name} {ms:.2f}" for name, ms in row["stages_ms"].items()
        )
    for part, failure in row["failures"].items():
        yield f"{part} failed: {failure}"

"""Time training and decoding steps beside cuDNN's dense attention.

Inputs are normal random bfloat16. A time is the median wall-clock time of synchronised calls after
a warm one. Stages come from a profile of one more call. Decoding runs a scan of dependent steps,
and its figures are for one step.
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

from jax_msa.cli import cases, inputs, machine, measure
from jax_msa.cli.cases import Case
from jax_msa.cli.compile import fill_cache
from jax_msa.cli.inputs import Arrays
from jax_msa.cli.programs import Program, compile_side_by_side
from jax_msa.cli.shapes import SHAPES, length
from jax_msa.cuda import support

Row = dict[str, Any]

_HEADINGS = {
    "ms": "ms",
    "dense_ms": "cuDNN ms",
    "speedup": "speed-up",
    "tflops": "TFLOP/s",
    "workspace_gib": "workspace GiB",
    "total_gib": "total GiB",
}
_CASE_WIDTH = 34
_DENSE_SECONDS = 1  # a dense call that takes this long is timed once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "\n".join(
        [
            "A case is <shape>-[<rows>x]<length>[-<variant>][-<selections>], as in",
            "m3-128K-gradient-drifting or m3-16x128K-decode.",
            f"Shapes: {', '.join(SHAPES)}. Variants:",
            *(
                f"  {name or '(none)':15}{each.description}"
                for name, each in cases.PLAIN_VARIANTS.items()
            ),
            "Selections, which are random otherwise:",
            *(f"  {name:15}{description}" for name, description in cases.SELECTIONS.items()),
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
        help="time cuDNN up to this many queries a row; 0 leaves it out (default: 128K)",
    )
    add(
        "--recorded",
        metavar="FILE.npz",
        help="selections from a model: integers named blocks, [tokens, index heads, 16]. Without "
        "it, groups leave out their recorded cases",
    )
    profile = parser.add_mutually_exclusive_group().add_argument
    profile("--no-stages", action="store_true", help="do not profile")
    profile("--kernels", action="store_true", help="print each kernel's time and launches")
    add("--implementation", choices=["cuda", "xla"], help="default: the kernels, if they can run")
    add("--compile-only", action="store_true", help="fill the kernel cache, and time nothing")


def run(arguments: argparse.Namespace) -> int:
    selected = cases.parse(arguments.cases, with_recorded=arguments.recorded is not None)
    if arguments.repeats < 1:
        raise ValueError(f"--repeats is {arguments.repeats}, and must be at least 1")
    if arguments.compile_only:
        programs = dict.fromkeys(each for case in selected for each in case.programs("cuda"))
        fill_cache(program for program in programs if program.implementation == "cuda")
        return 0
    recording = None if arguments.recorded is None else inputs.read_recording(arguments.recorded)
    for case in selected:
        cases.check_recording(case, recording)
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.98")  # a million tokens need it all

    benchmark = Benchmark(arguments, recording)
    with contextlib.ExitStack() as stack:
        table, lines = sys.stdout, None
        if arguments.json == "-":
            table, lines = stack.enter_context(open(os.devnull, "w")), sys.stdout
        elif arguments.json:
            lines = stack.enter_context(open(arguments.json, "a"))
        print(benchmark.heading(), file=table, flush=True)
        compile_side_by_side(program for case in selected for program in benchmark.programs(case))
        for case in selected:
            row, runner = benchmark.time(case)
            print(_table_row(row), file=table, flush=True)  # before a profiler can fail
            if runner and benchmark.profiles:
                with _recording_failure(row, "profiler"):
                    row |= measure.stages(measure.profile(runner.prepare()), row["steps"])
            del runner  # frees its inputs
            for note in _notes(row, arguments.kernels):
                print(f"    {note}", file=table, flush=True)
            if lines:
                print(json.dumps(row), file=lines, flush=True)
    return int(any("case" in row["failures"] for row in benchmark.rows.values()))


class Benchmark:
    """One run's settings and results."""

    def __init__(self, arguments: argparse.Namespace, recording: np.ndarray | None) -> None:
        obstacle, has_gpu = machine.gpu_obstacle(), support.nvidia_gpu() is not None
        if obstacle and arguments.implementation == "cuda":
            raise ValueError(f"the kernels cannot run: {obstacle}")
        self.implementation = arguments.implementation or ("xla" if obstacle else "cuda")
        self.build = machine.kernel_build() if self.implementation == "cuda" else "jnp"
        self.device = jax.local_devices()[0].device_kind
        self.repeats, self.recording = arguments.repeats, recording
        self.dense_limit = arguments.dense_limit if has_gpu else 0
        self.profiles = has_gpu and not arguments.no_stages
        self.rows: dict[Case, Row] = {}
        self._dense_ms: dict[Program, float] = {}

    def heading(self) -> str:
        headings = "".join(f"{heading:>{_width(heading)}}" for heading in _HEADINGS.values())
        return (
            f"{self.device}, jax {jax.__version__}, {self.implementation} ({self.build})\n"
            f"{'case':{_CASE_WIDTH}}{headings}"
        )

    def programs(self, case: Case) -> list[Program]:
        """All that `time` runs for the case."""
        dense = self._dense_program(case)
        return case.programs(self.implementation) + ([dense] if dense else [])

    def time(self, case: Case) -> tuple[Row, measure.Runner | None]:
        """The case's row and, unless it failed, the means to run it again."""
        program = case.program(self.implementation)
        row: Row = {"case": case.name, **case._asdict(), "failures": {}}
        row |= {"selections": case.selections, "steps": program.steps}
        build = self.build if program.implementation == "cuda" else "jnp"
        row |= {"implementation": program.implementation, "build": build, "device": self.device}
        row |= {"versions": machine.versions()}
        self.rows[case] = row

        if dense := self._dense_program(case):
            with _recording_failure(row, "cuDNN"):
                row["dense_ms"] = self._time_dense(dense, case)
        with _recording_failure(row, "case"):
            row |= measure.memory_gib(program)
            runner = measure.Runner(program, self._given(case), case.selections == "drifting")
            times = measure.milliseconds(runner.prepare, self.repeats)
            row["times_ms"] = [ms / program.steps for ms in times]
            row["ms"] = statistics.median(row["times_ms"])
            row["tflops"] = cases.useful_flops(program) / row["ms"] / 1e9
            if "dense_ms" in row:
                row["speedup"] = row["dense_ms"] / row["ms"]
            if case.baseline in self.rows and "ms" in (baseline := self.rows[case.baseline]):
                row |= {"baseline": baseline["case"], "relative_time": row["ms"] / baseline["ms"]}
            if program.operation == "select_blocks" and program.selection_dtype:
                found = runner.prepare()()[1]["block_indices"]
                row["recall"] = recall(found, cases.exact_selection(case, self.implementation))
            return row, runner
        return row, None

    def _given(self, case: Case) -> Arrays:
        return cases.given_arrays(case, self.implementation, self.recording)

    def _dense_program(self, case: Case) -> Program | None:
        program = case.program(self.implementation)
        return program.dense() if (program.queries or case.length) <= self.dense_limit else None

    def _time_dense(self, dense: Program, case: Case) -> float:
        """Cases with the same dense program share one timing of it."""
        if dense not in self._dense_ms:
            runner = measure.Runner(dense, self._given(case) if dense.given else {})
            times = measure.milliseconds(runner.prepare, self.repeats, _DENSE_SECONDS)
            self._dense_ms[dense] = statistics.median(times) / dense.steps
        return self._dense_ms[dense]


def recall(found: Any, exact: Any) -> float:
    """The fraction of the exact selection's blocks that `found` has too, both `[B, T, Hi, K]`.

    The query's own block, which is the last and always taken, does not count. Only the first row
    is read, and a long one is sampled.
    """
    stride = found.shape[1] // 2**14 | 1
    found, exact = np.asarray(found)[0, ::stride], np.asarray(exact)[0, ::stride]
    chosen = (exact >= 0) & (exact < exact.max(axis=-1, keepdims=True))
    shared = (exact[..., None] == found[..., None, :]).any(axis=-1)
    return float(shared[chosen].mean()) if chosen.any() else 1.0


@contextlib.contextmanager
def _recording_failure(row: Row, part: str) -> Iterator[None]:
    """Notes an error, such as running out of memory, in the row, and lets the run go on."""
    try:
        yield
    except Exception as error:
        row["failures"][part] = f"{type(error).__name__}: {error}"


def _width(heading: str) -> int:
    return max(len(heading) + 2, 10)


def _number(value: float) -> str:
    """Two decimals, or four where microseconds matter."""
    return f"{value:.{2 if value >= 1 else 4}f}"


def _table_row(row: Row) -> str:
    cells = (
        f"{_number(row[key]) if key in row else '-':>{_width(heading)}}"
        for key, heading in _HEADINGS.items()
    )
    return f"{row['case']:{_CASE_WIDTH}}{''.join(cells)}"


def _notes(row: Row, each_kernel: bool) -> Iterator[str]:
    if "baseline" in row:
        yield f"{row['relative_time']:.2f} times the time of {row['baseline']}"
    if "recall" in row:
        yield f"recall of the exact selection: {row['recall']:.1%}"
    if "stages_ms" in row and each_kernel:
        yield f"{'ms':>10}{'launches':>10}  kernel"
        for key, prefix in [("stages_ms", ""), ("xla_kernels_ms", "xla: ")]:
            for name, ms in sorted(row[key].items(), key=lambda item: -item[1]):
                yield f"{_number(ms):>10}{row['launches'][name]:>10.4g}  {prefix}{name[:70]}"
    elif "stages_ms" in row:
        stages = (f"{name} {_number(ms)}" for name, ms in row["stages_ms"].items())
        yield f"ms by stage: {', '.join(stages)}"
    for part, failure in row["failures"].items():
        yield f"{part} failed: {failure}"

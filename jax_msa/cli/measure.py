"""Times a compiled program by the wall clock, and its kernels by the profiler."""

import collections
import math
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jax_msa.cli.inputs import Arrays
from jax_msa.cli.programs import Program, compiled

_LEAST_SECONDS = 0.2
_XLA_KERNELS = 20
_STAGE = re.compile(r"(?<!jax_)msa_([a-z_]*[a-z])")


class Runner:
    """Makes a program's inputs ahead of each call, so that only the call is timed."""

    def __init__(self, program: Program, given: Arrays, drifting: bool = False) -> None:
        self._program, self._given, self._drifting = program, given, drifting
        self.inputs: tuple[Arrays, ...] = ()

    def prepare(self) -> Callable[[], Any]:
        """A call that waits for its results. It may be made once."""
        if self._program.donate or not self.inputs:
            self.inputs = ()  # frees the old before the new are made
            self.inputs = jax.block_until_ready(self._program.random_inputs(self._drifting))
        run = compiled(self._program)
        return lambda: jax.block_until_ready(run(*self.inputs, self._given))


def milliseconds(
    prepare: Callable[[], Callable[[], Any]], repeats: int, most_seconds: float = math.inf
) -> list[float]:
    """The times of `repeats` calls after a warm one.

    Short calls are repeated more often, and no call starts once they add up to `most_seconds`.
    """
    prepare()()
    seconds: list[float] = []
    while (len(seconds) < repeats or sum(seconds) < _LEAST_SECONDS) and sum(seconds) < most_seconds:
        call = prepare()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return [1e3 * each for each in seconds]


def memory_gib(program: Program) -> dict[str, float]:
    """What the compiled program needs beyond its arguments and results, and in all."""
    memory: Any = compiled(program).memory_analysis()
    arrays = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return {
        "workspace_gib": memory.temp_size_in_bytes / 2**30,
        "total_gib": (memory.temp_size_in_bytes + arrays) / 2**30,
    }


def profile(call: Callable[[], Any]) -> jax.profiler.ProfileData:
    """A trace of one call."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            call()
        (path,) = Path(folder).rglob("*.xplane.pb")
        return jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())


def stages(trace: jax.profiler.ProfileData, steps: int = 1) -> dict[str, dict[str, float]]:
    """A step's GPU time by stage and for XLA's largest kernels, and the launches of each.

    A kernel with `msa_<stage>` in its name belongs to that stage, and any other to "xla".
    """
    by_stage: dict[str, float] = collections.defaultdict(float)
    by_xla_kernel: dict[str, float] = collections.defaultdict(float)
    launches: collections.Counter[str] = collections.Counter()
    lines = [line for plane in trace.planes if "/device:GPU" in plane.name for line in plane.lines]
    # Other lines summarise the streams' events, and would count them twice.
    for event in (event for line in lines if "Stream" in line.name for event in line.events):
        match, ms = _STAGE.search(event.name), event.duration_ns / 1e6 / steps
        stage = match[1] if match else "xla"
        by_stage[stage] += ms
        launches[stage] += 1
        if not match:
            by_xla_kernel[event.name[:120]] += ms
            launches[event.name[:120]] += 1
    if not by_stage:
        raise RuntimeError("the trace holds no GPU kernels; is CUPTI installed and permitted?")
    largest = dict(sorted(by_xla_kernel.items(), key=lambda item: -item[1])[:_XLA_KERNELS])
    return {
        "stages_ms": dict(by_stage),
        "xla_kernels_ms": largest,
        "launches": {name: launches[name] / steps for name in (*by_stage, *largest)},
    }

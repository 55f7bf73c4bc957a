"""Describe this installation, and compare the kernels with the jnp implementation on this GPU.

With JAX_MSA_MATRIX=tcgen05 it also compares selection with the default build's.
Exits with 1 on a mismatch. Paste the output into a bug report.
"""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_msa.cli import inputs, machine
from jax_msa.cli.compile import fill_cache
from jax_msa.cli.inputs import Arrays
from jax_msa.cli.programs import (
    Program,
    SimulatedShards,
    SlicedOperands,
    compile_side_by_side,
    compiled,
)
from jax_msa.cli.shapes import Shape, add_shape_options, chosen_shape
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache, ffi

_DECODED_TOKENS = 4
_ROUNDINGS = 4  # how far a row may be off, in units of its dtype's precision
_NEIGHBOURS = 8  # this many consecutive tokens of a document have rows of about one size


class Comparison(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "MISMATCH"
        return f"{self.name:15}error {self.error:.1e}, limit {self.limit:.1e}  {verdict}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_options(parser)
    parser.add_argument("--compile-only", action="store_true", help="only fill the kernel cache")


def run(arguments: argparse.Namespace) -> int:
    shape = chosen_shape(arguments)
    if arguments.compile_only:
        fill_cache(programs(shape, "cuda"))
        if support.target().tcgen05:
            fill_cache(_selections(shape))
            with _default_build():
                fill_cache(_selections(shape))
        return 0
    for name, value in _facts():
        print(f"{name:16}{value}", flush=True)
    if machine.gpu_obstacle():
        print("The kernels do not run here, so there is nothing to compare.")
        return 0
    if ffi.launcher_obstacle:
        raise ValueError(ffi.launcher_obstacle)
    status = report(programs(shape, "cuda"))
    return status | report_builds(_selections(shape)) if support.target().tcgen05 else status


def programs(shape: Shape, implementation: str) -> list[Program]:
    """Each operation on packed documents, the first of which has more blocks than are selected.

    Then a step that XLA rewrites, a step of decoding at the end of that first document, and a ring.
    """
    packed = shape, sum(_document_lengths(shape)), implementation, ("segment_ids",)
    decoding: Any = {"given": ("segment_ids", "query_offset"), "queries": _DECODED_TOKENS}
    select, sparse = Program("select_blocks", *packed), Program("sparse_attention", *packed)
    return [
        select,
        sparse,
        Program("warmup_attention", *packed),
        SlicedOperands("sparse_attention", *packed),
        dataclasses.replace(select, **decoding),
        dataclasses.replace(sparse, **decoding, forward_only=True, unused=("index_loss",)),
        SimulatedShards(**vars(sparse), shards=2, shards_per_step=1, layout="contiguous"),
    ]


def report(programs: list[Program]) -> int:
    """Prints each comparison, and returns the exit status."""
    passed = True
    compile_side_by_side(programs)
    print(f"\n{programs[0].shape}, {programs[0].length} tokens")
    for program in programs:
        for each in compare(program):
            print(f"{_label(program):28}{each}", flush=True)
            passed &= each.passed
    print("All results agree." if passed else "The kernels DISAGREE with the jnp implementation.")
    return int(not passed)


def report_builds(selections: list[Program]) -> int:
    """Compares the blocks that this build selects with the default build's, as `report` does."""
    passed = True
    for program in selections:
        arguments = _inputs(program)
        found = program.trace().lower().compile()(*arguments)[1]["block_indices"]
        with _default_build():
            expected = program.trace().lower().compile()(*arguments)[1]["block_indices"]
        dtype = program.selection_dtype or program.shape.dtype
        comparison = Comparison(dtype, float(np.mean(found != expected)), 0)
        print(f"{'beside the default build':28}{comparison}", flush=True)
        passed &= comparison.passed
    print("Both builds select alike." if passed else "The builds select DIFFERENT blocks.")
    return int(not passed)


def _selections(shape: Shape) -> list[Program]:
    exact = programs(shape, "cuda")[0]
    return [exact, dataclasses.replace(exact, selection_dtype="float8_e4m3fn")]


@contextlib.contextmanager
def _default_build() -> Iterator[None]:
    """For a process that has chosen another. A program takes its build when it is traced."""
    chosen = os.environ.pop("JAX_MSA_MATRIX")
    try:
        yield
    finally:
        os.environ["JAX_MSA_MATRIX"] = chosen


def _inputs(program: Program) -> tuple[Arrays, Arrays, Arrays]:
    operands, cotangents = program.random_inputs()
    # Whole numbers give exact scores, so all implementations must select the very same blocks.
    operands |= {name: jnp.round(x) for name, x in operands.items() if name.startswith("index")}
    lengths = _document_lengths(program.shape)
    given = {"segment_ids": inputs.segment_ids(lengths)}
    if program.queries:
        given["query_offset"] = np.array([lengths[0] - program.queries], np.int32)
    return operands, cotangents, given


def compare(program: Program) -> Iterator[Comparison]:
    """Judges each result and gradient against the jnp implementation in float32."""
    operands, cotangents, given = _inputs(program)
    lengths = _document_lengths(program.shape)
    positions = np.concatenate([np.arange(length) for length in lengths])
    if program.queries:
        positions = positions[lengths[0] - program.queries : lengths[0]]
    found = _by_name(*compiled(program)(operands, cotangents, given))

    exact_shape = program.shape._replace(dtype="float32")
    reference = dataclasses.replace(program, shape=exact_shape, implementation="xla")
    widened = jax.tree.map(lambda array: array.astype(jnp.float32), (operands, cotangents))
    with jax.default_matmul_precision("highest"):
        # Autotuning its many products would take minutes, for a program that runs once.
        run = reference.trace().lower().compile({"xla_gpu_autotune_level": 0})
    expected = _by_name(*run(*widened, given))

    limit = _ROUNDINGS * float(jnp.finfo(program.shape.dtype).eps)
    for name, values in expected.items():
        if name == "block_indices":
            yield Comparison(name, float(np.mean(found[name] != values)), 0)
        else:
            yield Comparison(name, _worst_row_error(found[name], values, positions), limit)


def _label(program: Program) -> str:
    if isinstance(program, SlicedOperands):
        return f"{program.operation}, sliced"
    if isinstance(program, SimulatedShards):
        return f"{program.operation}, ring"
    return f"{program.operation}, decoding" if program.queries else program.operation


def _document_lengths(shape: Shape) -> list[int]:
    """None ends at a block's end, and two shards divide their sum."""
    return [(shape.top_k_blocks + 6) * shape.block_size + 37, 1, 2 * shape.block_size - 4]


def _by_name(gradients: Arrays, results: Arrays) -> dict[str, np.ndarray]:
    arrays = results | {f"d {name}": gradient for name, gradient in gradients.items()}
    return {name: np.asarray(array).astype(np.float32) for name, array in arrays.items()}


def _worst_row_error(found: np.ndarray, expected: np.ndarray, positions: np.ndarray) -> float:
    """The largest error of one head of one token, relative to its own size plus the usual size.

    The usual size is that of all rows or, if larger, of rows at nearby `positions` in a document.
    A document's first tokens sum large terms, whose rounding errors remain where the terms cancel.
    """
    rows = len(positions), -1, expected.shape[-1] if expected.ndim == 4 else 1
    errors = np.linalg.norm((found - expected).reshape(rows), axis=-1)
    sizes = np.linalg.norm(expected.reshape(rows), axis=-1)
    squares = np.mean(sizes**2, axis=1)
    _, runs = np.unique(positions // _NEIGHBOURS, return_inverse=True)
    nearby = np.bincount(runs, squares) / np.bincount(runs)
    usual = np.sqrt(np.maximum(nearby[runs, None], squares.mean()))
    return float(np.max(errors / (sizes + usual)))


def _facts() -> Iterator[tuple[str, object]]:
    yield from machine.versions().items()
    yield "launcher", ffi.launcher_obstacle or ffi.LAUNCHER
    yield "kernel cache", cache.directory()
    device = jax.local_devices()[0]
    yield "device", f"{device.device_kind}, {jax.local_device_count()} in this process"
    yield "platform", " ".join(device.client.platform_version.split())
    if obstacle := machine.gpu_obstacle():
        yield "implementation", f"xla, because {obstacle}"
    else:
        capability = f"the GPU has compute capability {device.compute_capability}"
        yield "implementation", f"cuda ({machine.kernel_build()}), because {capability}"

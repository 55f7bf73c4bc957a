"""Fill the kernel cache ahead of time. Needs CuTeDSL, but no GPU.

Compiles for this machine's GPU or, where there is none, for JAX_MSA_ARCH (sm_90a, for example).
The kernels serve every length, batch size and packing, in training and decoding, with or
without the index loss and context parallelism. JAX_MSA_CACHE_DIR moves the cache.
"""

import argparse
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator

from jax_msa.cli import machine
from jax_msa.cli.programs import RESULTS, Program, SimulatedShards
from jax_msa.cli.shapes import add_shape_options, chosen_shape
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache

OPERATIONS = ("sparse_attention", "warmup_attention", "block_sparse_attention", "select_blocks")
_FILTERED_LENGTH = 2**20  # So long a selection takes the 8-bit filter.
_LONG_BLOCKS = 65  # With this many blocks for each one selected, dQ is written as partials.
_FEW_QUERIES = [2**power for power in range(9)]  # Selection's tile shrinks to fit these.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_options(parser)
    add = parser.add_argument
    add("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS, help="default: all")
    add("--deterministic", action="store_true", help="for deterministic=True")
    add("--selection-dtype", choices=["float8_e4m3fn"], help="for FP8 selection")


def run(arguments: argparse.Namespace) -> int:
    fill_cache(program for name in arguments.operations for program in _programs(name, arguments))
    return 0


def _programs(operation: str, arguments: argparse.Namespace) -> Iterator[Program]:
    """Between them, these launch every kernel that the operation has for the chosen shape."""
    shape = chosen_shape(arguments)
    selected_keys = max(shape.top_k_blocks * shape.block_size, _FEW_QUERIES[-1])
    step = Program(
        operation,
        shape,
        _LONG_BLOCKS * selected_keys,
        "cuda",
        given=("block_indices",) if operation == "block_sparse_attention" else (),
        deterministic=arguments.deterministic,
        selection_dtype=arguments.selection_dtype,
    )
    steps = step, dataclasses.replace(step, length=2 * selected_keys)
    ring = SimulatedShards(**vars(step), shards=2, shards_per_step=1)
    yield from (*steps, ring)
    if len(RESULTS[operation]) > 1:
        for each, name in itertools.product(steps, RESULTS[operation]):
            yield dataclasses.replace(each, unused=(name,))
        yield from (dataclasses.replace(each, unread=("index_loss",)) for each in (step, ring))
    yield dataclasses.replace(step, queries=1, forward_only=True)
    if step.selects:
        yield dataclasses.replace(step, operation="select_blocks", length=_FILTERED_LENGTH)
        for queries in _FEW_QUERIES:
            yield dataclasses.replace(step, operation="select_blocks", queries=queries)


def fill_cache(programs: Iterable[Program]) -> None:
    """Compiles the kernels that the programs launch. A cache that cannot hold them is an error."""
    if obstacle := support.machine_obstacle():
        raise ValueError(f"there is nothing to compile for: {obstacle}")
    with warnings.catch_warnings(action="error", category=cache.CacheWarning):
        for program in programs:
            program.trace().lower(lowering_platforms=("cuda",))
    print(f"The kernels ({machine.kernel_build()}) are in {cache.directory()}")

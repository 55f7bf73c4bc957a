"""Fill the kernel cache ahead of time. Needs CuTeDSL, but no GPU.

Compiles for this machine's GPU or, where there is none, for JAX_MSA_ARCH (sm_90a, sm_100a or
sm_103a). The kernels serve every length, batch size and packing, forward and backward, with or
without the index loss. JAX_MSA_CACHE_DIR moves the cache.
"""

import argparse
import warnings
from collections.abc import Iterable

from jax_msa.cli import machine
from jax_msa.cli.programs import RESULTS, Program
from jax_msa.cli.shape_options import add_shape_options, chosen_shape
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache

OPERATIONS = ("sparse_attention", "warmup_attention", "block_sparse_attention", "select_blocks")
_LENGTH = 32_768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_options(parser)
    add = parser.add_argument
    add("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS, help="default: all")
    add("--deterministic", action="store_true", help="for deterministic=True")
    add("--selection-dtype", choices=["float8_e4m3fn"], help="for FP8 selection")


def run(arguments: argparse.Namespace) -> int:
    fill_cache(
        Program(
            operation,
            chosen_shape(arguments),
            _LENGTH,
            "cuda",
            given=("block_indices",) if operation == "block_sparse_attention" else (),
            unused=unused,
            deterministic=arguments.deterministic,
            selection_dtype=arguments.selection_dtype,
        )
        for operation in arguments.operations
        for unused in [(), *[(name,) for name in RESULTS[operation] if len(RESULTS[operation]) > 1]]
    )
    return 0


def fill_cache(programs: Iterable[Program]) -> None:
    """Compiles the kernels that the programs launch. A cache that cannot hold them is an error."""
    if obstacle := support.machine_obstacle():
        raise ValueError(f"there is nothing to compile for: {obstacle}")
    with warnings.catch_warnings(action="error", category=cache.CacheWarning):
        for program in programs:
            program.trace().lower(lowering_platforms=("cuda",))
    print(f"The kernels ({machine.kernel_build()}) are in {cache.directory()}")

"""Choosing between the kernels and jnp, and calling the chosen one's primitives."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
from jax import lax

from jax_msa import cuda, xla
from jax_msa.core.operands import Operands
from jax_msa.core.options import Implementation, Options
from jax_msa.core.wrapper import Call, Results, Wrapper
from jax_msa.cuda import support
from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Primitives

IMPLEMENTATIONS: dict[str, Primitives] = {"cuda": cuda, "xla": xla}


@dataclasses.dataclass(frozen=True)
class Backend(Wrapper):
    """`Primitives` that run the kernels, jnp, or (for None) whichever suits the platform."""

    implementation: Implementation
    target: support.Target | None = None  # Part of `jit`'s cache key: each build is traced anew.

    def call(self, name: str, call: Call[Results], arrays: tuple[Any, ...]) -> Results:
        def run(implementation: str) -> Results:
            with jax.named_scope(f"jax_msa.{name}"):
                return varying_like(call(IMPLEMENTATIONS[implementation], *arrays), arrays)

        if self.implementation is not None:
            return run(self.implementation)
        return lax.platform_dependent(cuda=lambda: run("cuda"), default=lambda: run("xla"))


def choose_backend(operands: Operands, options: Options) -> Backend:
    """The kernels where they are wanted and can serve, else jnp. Never silent on a GPU."""
    if options.implementation == "xla":
        return Backend("xla")
    obstacle = support.machine_obstacle() or _problem_obstacle(operands, options)
    if obstacle is None:
        return Backend(options.implementation, support.target())
    if options.implementation == "cuda":
        raise ValueError(f"implementation='cuda' cannot serve: {obstacle}. Use 'xla' or None.")
    if support.nvidia_gpu() is not None:
        warn_once(obstacle)
    return Backend("xla")


@functools.cache
def warn_once(obstacle: str) -> None:
    """Warn of the slower implementation, once for each reason."""
    warnings.warn(
        f"jax_msa is using its slower jnp implementation: {obstacle}. "
        "Pass implementation='xla' to choose it without this warning.",
        stacklevel=5,
    )


def _problem_obstacle(operands: Operands, options: Options) -> str | None:
    for name, scale in (("scale", options.scale), ("index_scale", options.index_scale)):
        if scale is not None and scale <= 0:
            return f"{name} is {scale}, and the kernels need a positive one"
    query, index_query, given = operands.query, operands.index_query, operands.block_indices
    if query is not None and (value_size := operands.value.shape[3]) != query.shape[3]:
        return f"value has head size {value_size}, and the kernels need query's {query.shape[3]}"
    queries = {"query": query, "index_query": index_query}
    group = 1
    if query is not None:
        followed = next(each for each in (index_query, given, operands.key) if each is not None)
        group = query.shape[2] // followed.shape[2]
    selected = options.top_k_blocks if given is None else given.shape[3]
    return support.problem_obstacle(
        dtype=operands.leading[0].dtype,
        head_sizes={name: array.shape[3] for name, array in queries.items() if array is not None},
        block_size=options.block_size,
        group=group,
        selected=0 if options.warmup else selected,
    )

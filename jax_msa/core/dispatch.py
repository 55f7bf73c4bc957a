"""Choosing between the kernels and jnp. No other file in `core` knows either of them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_msa import cuda, xla
from jax_msa.core.context_parallel.exchange import Exchanging, Strategy
from jax_msa.core.context_parallel.ring import Ring
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.operands import Operands
from jax_msa.core.options import Implementation, Options
from jax_msa.core.transformations import Transformable, transformable
from jax_msa.core.wrapper import Bound, Wrapper
from jax_msa.cuda import accumulation, support
from jax_msa.manual_axes import mesh_of, varying_like
from jax_msa.primitives import Accumulator, Primitives

IMPLEMENTATIONS: dict[str, Primitives] = {"cuda": cuda, "xla": xla}


@dataclasses.dataclass(frozen=True)
class Backend(Wrapper):
    """`Primitives` that run the kernels, jnp, or (for None) whichever suits the platform."""

    implementation: Implementation
    target: support.Target | None = None  # Part of `jit`'s cache key: each build is traced anew.

    def call(self, name: str, primitive: Bound, arrays: tuple[Any, ...]) -> Any:
        def run(implementation: str) -> Any:
            return _scoped(name, primitive(IMPLEMENTATIONS[implementation]))(*arrays)

        if self.implementation is not None:
            return run(self.implementation)
        return lax.platform_dependent(cuda=lambda: run("cuda"), default=lambda: run("xla"))

    def primitives(self, operands: Operands, strategy: Strategy | None) -> Primitives:
        """This backend under `vmap` and on meshes, over the keys of all of `strategy`'s shards."""
        parts = operands.head_parts
        if strategy is None:
            return Transformable(self, self, parts)
        shards = strategy.shards

        def exchanging(backend: Backend) -> Exchanging:
            local = Transformable(backend, backend, parts) if shards.manual else backend
            return Exchanging(local, strategy)

        on_shard: Primitives = exchanging(self)
        if self.implementation != "xla" and _can_accumulate(strategy, operands):
            kernels = exchanging(dataclasses.replace(self, implementation="cuda"))
            on_shard = _with_ring_kernels(kernels, parts)
            if self.implementation is None:
                on_shard = _ByPlatform(on_shard, exchanging(Backend("xla")), shards)
        return on_shard if shards.manual else Transformable(on_shard, self, parts, shards.axes)

    def index_key_for_loss(self, operands: Operands) -> jax.Array | None:
        """The loss's kernels take no FP8 keys. A program that uses no loss drops the cast."""
        if operands.index_key is None or self.implementation == "xla":
            return operands.index_key
        return operands.index_key.astype(operands.query.dtype)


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


def _scoped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, named for profiles, with results that vary over a mesh as its arrays do."""

    def call(*arrays: Any) -> Any:
        with jax.named_scope(f"jax_msa.{name}"):
            return varying_like(function(*arrays), arrays)

    return call


def _can_accumulate(strategy: Strategy, operands: Operands) -> bool:
    """Not if a `shard_map` leaves over axes that may split heads which share one row of blocks.

    The kernels' lists follow the heads of the blocks, and so could not be split alike.
    """
    mesh, blocks = mesh_of(operands), operands.block_indices
    has_free_axes = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes + mesh.explicit_axes)
    is_shared = blocks is not None and blocks.shape[2] < operands.head_parts
    may_split = strategy.shards.manual and has_free_axes and is_shared
    return isinstance(strategy, Ring) and not may_split


def _with_ring_kernels(exchanging: Exchanging, head_parts: int) -> Exchanging:
    """Adds the kernels' accumulators, which are mapped and sharded as its primitives are."""

    def wrap(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        scoped, manual = _scoped(name, function), exchanging.strategy.shards.manual
        return transformable(scoped, scoped, head_parts) if manual else scoped

    def accumulator(name: str, static: dict[str, Any]) -> Accumulator:
        bare = accumulation.ACCUMULATORS[name](**static)
        return _Methods(*(wrap(name, each) for each in (bare.start, bare.visit, bare.finish)))

    merge = wrap("top_blocks", accumulation.merge_candidates)
    return dataclasses.replace(exchanging, merge_candidates=merge, accumulator=accumulator)


@dataclasses.dataclass(frozen=True)
class _Methods:
    """An `Accumulator` made of three functions."""

    start: Callable[..., Any]
    visit: Callable[..., Any]
    finish: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _ByPlatform(Wrapper):
    """Chooses the implementation for a whole ring, since the two carry different things round."""

    on_cuda: Primitives
    elsewhere: Primitives
    shards: Shards

    def call(self, name: str, primitive: Bound, arrays: tuple[Any, ...]) -> Any:
        def run(primitives: Primitives) -> Callable[[], Any]:
            return lambda: varying_like(primitive(primitives)(*arrays), arrays)

        return self.shards.with_axes_bound(
            lambda: lax.platform_dependent(cuda=run(self.on_cuda), default=run(self.elsewhere))
        )

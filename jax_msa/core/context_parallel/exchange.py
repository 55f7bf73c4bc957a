"""Context parallelism, as `Primitives` whose keys are split over the shards of a mesh axis.

Queries stay where they are, and their `Visibility` is relative to the whole sequence. Only a
shard's own keys outlive a primitive, so the backward pass fetches the others again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.core.context_parallel import merging
from jax_msa.core.context_parallel.positions import (
    AxisSizes,
    gather_sequence,
    run_starts,
    scatter_sequence,
    shard_count,
    with_axes,
)
from jax_msa.manual_axes import varying_like
from jax_msa.parallel import ContextParallel
from jax_msa.primitives import (
    Candidates,
    Gradients,
    LossCotangent,
    LossTerms,
    OutputCotangent,
    Primitives,
    Visibility,
)

Partial = TypeVar("Partial")

# From a run of keys (any tree of `[B, S, ...]`) and the visibility relative to it, to the queries'
# partial result and the run's gradients, if it has any.
Compute = Callable[[Any, Visibility], tuple[Partial, Any]]


@dataclasses.dataclass(frozen=True)
class Exchanging:
    """`local`, run over the keys of every shard. See `Primitives` for the methods."""

    local: Primitives
    parallel: ContextParallel
    axis_sizes: AxisSizes

    def top_blocks(
        self, index_query: jax.Array, index_key: jax.Array, visibility: Visibility, **static: Any
    ) -> Candidates:
        def compute(index_key: jax.Array, visibility: Visibility) -> tuple[Candidates, None]:
            return self.local.top_blocks(index_query, index_key, visibility, **static), None

        return self._over_all_keys(compute, merging.candidates, index_key, visibility)[0]

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> tuple[jax.Array, jax.Array]:
        def compute(keys: Any, visibility: Visibility) -> tuple[merging.Attention, None]:
            key, value = keys
            return self.local.attend(query, key, value, blocks, visibility, **static), None

        return self._over_all_keys(compute, merging.attention, (key, value), visibility)[0]

    def index_lse(
        self,
        index_query: jax.Array,
        index_key: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> jax.Array:
        def compute(index_key: jax.Array, visibility: Visibility) -> tuple[jax.Array, None]:
            return self.local.index_lse(index_query, index_key, blocks, visibility, **static), None

        return self._over_all_keys(compute, jnp.logaddexp, index_key, visibility)[0]

    def loss_terms(
        self,
        query: jax.Array,
        key: jax.Array,
        lse: jax.Array,
        index_query: jax.Array,
        index_key: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> LossTerms:
        def compute(keys: Any, visibility: Visibility) -> tuple[LossTerms, None]:
            key, index_key = keys
            arrays = query, key, lse, index_query, index_key, blocks, visibility
            return self.local.loss_terms(*arrays, **static), None

        return self._over_all_keys(compute, merging.loss_terms, (key, index_key), visibility)[0]

    def gradients(
        self,
        query: jax.Array,
        key: jax.Array,
        lse: jax.Array,
        output: OutputCotangent | None,
        loss: LossCotangent | None,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> Gradients:
        def compute(keys: Any, visibility: Visibility) -> tuple[Any, Any]:
            key, value, index_key = keys
            d = self.local.gradients(
                query,
                key,
                lse,
                output and output._replace(value=value),
                loss and loss._replace(index_key=index_key),
                blocks,
                visibility,
                **static,
            )
            return (d.query, d.index_query), (d.key, d.value, d.index_key)

        keys = key, output and output.value, loss and loss.index_key
        # Else XLA would reuse the forward's gathered keys, and so keep them for every layer.
        keys, _ = lax.optimization_barrier((keys, (output and output.delta, loss and loss.d_loss)))
        (d_query, d_index_query), (d_key, d_value, d_index_key) = with_axes(
            self.axis_sizes, lambda: self._over_all_keys(compute, merging.sums, keys, visibility)
        )
        return Gradients(d_query, d_key, d_value, d_index_query, d_index_key)

    def _over_all_keys(
        self,
        compute: Compute[Partial],
        merge: Callable[[Partial, Partial], Partial],
        keys: Any,
        visibility: Visibility,
    ) -> tuple[Partial, Any]:
        """The queries' result over the whole sequence, and the gradients of this shard's keys."""
        if self.parallel.strategy == "ring":
            return _ring(self.parallel, self.axis_sizes, compute, merge, keys, visibility)
        whole = jax.tree.map(functools.partial(gather_sequence, parallel=self.parallel), keys)
        result, gradients = compute(whole, visibility)
        scatter = functools.partial(scatter_sequence, parallel=self.parallel)
        return result, jax.tree.map(scatter, gradients)


def _ring(
    parallel: ContextParallel,
    axis_sizes: AxisSizes,
    compute: Compute[Partial],
    merge: Callable[[Partial, Partial], Partial],
    keys: Any,
    visibility: Visibility,
) -> tuple[Partial, Any]:
    """Pass the keys round the shards, with their gradients one step behind.

    Each step sends only what it was handed, never what it computes, so the transfers can run
    beside the computation. `ppermute` counts shards in the mesh's order, which need not be the
    sequence's, so the keys travel with their owner's number.
    """
    shards = shard_count(parallel)
    length = jax.tree.leaves(keys)[0].shape[1]

    def pass_on(tree: Any) -> Any:
        pairs = [(shard, (shard + 1) % shards) for shard in range(shards)]
        return lax.ppermute(tree, tuple(name for name, _ in axis_sizes), pairs)

    def visit(keys: Any, owner: jax.Array) -> list[tuple[Partial, Any]]:
        starts = run_starts(parallel, owner, length)
        size = length // len(starts)
        return [
            compute(
                jax.tree.map(lambda array, n=n: array[:, n * size : (n + 1) * size], keys),
                Visibility(visibility.start - start, visibility.position - start),
            )
            for n, start in enumerate(starts)
        ]

    def join(runs: list[tuple[Partial, Any]], *earlier: Partial) -> tuple[Partial, Any]:
        results, gradients = zip(*runs, strict=True)
        return (
            functools.reduce(merge, (*earlier, *map(merging.widen, results))),
            jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *gradients),
        )

    def advance(_: jax.Array, carry: tuple[Any, Partial, Any]) -> tuple[Any, Partial, Any]:
        held, result, owed = carry
        following, arriving = pass_on(held), pass_on(owed)
        result, gradients = join(visit(*held), result)
        return following, result, merging.sums(arriving, gradients)

    held = keys, lax.axis_index(parallel.axis_name)
    following = pass_on(held)
    own = visit(*held)
    carry = varying_like((following, *join(own)), keys, visibility)
    _, result, owed = lax.fori_loop(jnp.int32(1), jnp.int32(shards), advance, carry)
    narrow = jax.tree.map(lambda wide, like: wide.astype(like.dtype), result, own[0][0])
    return narrow, pass_on(owed)

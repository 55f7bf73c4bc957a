"""Merging the results of a primitive over two different runs of keys."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_msa.core.blocks import LONGEST_COMPARED_ROW, repeats, repeats_in_sorted
from jax_msa.primitives import Candidates, LossTerms

OutputAndLse = tuple[jax.Array, jax.Array]


def widen(tree: Any) -> Any:
    """16-bit floats as float32, so that a long chain of merges rounds only once."""
    return jax.tree.map(lambda a: a.astype(jnp.float32) if a.dtype.itemsize < 4 else a, tree)


def sums(first: Any, second: Any) -> Any:
    """Gradients add up."""
    return jax.tree.map(jnp.add, first, second)


def attention(first: OutputAndLse, second: OutputAndLse) -> OutputAndLse:
    """The mean of the outputs, each weighted by its part of the softmax's denominator."""
    lse = jnp.logaddexp(first[1], second[1])
    finite = jnp.where(lse == -jnp.inf, 0, lse)
    one, other = (out * jnp.exp(part - finite)[..., None] for out, part in (first, second))
    return one + other, lse


def loss_terms(first: LossTerms, second: LossTerms) -> LossTerms:
    """The terms are sums over keys, one of them in log space."""
    return LossTerms(
        first.cross + second.cross, first.mass + second.mass, jnp.logaddexp(first.lse, second.lse)
    )


def candidates(first: Candidates, second: Candidates) -> Candidates:
    """The best of both lists. A block that straddles the runs keeps the better of its scores."""
    count = first.blocks.shape[-1]
    scores, blocks = (jnp.concatenate(pair, axis=-1) for pair in zip(first, second, strict=True))
    if 2 * count > LONGEST_COMPARED_ROW:
        return _best_by_sorting(scores, blocks, count)
    same = blocks[..., None] == blocks[..., None, :]
    scores = jnp.where(same, scores[..., None, :], -jnp.inf).max(axis=-1)
    scores = jnp.where(repeats(blocks), -jnp.inf, scores)
    lower = blocks[..., None, :] < blocks[..., None]
    ahead = (scores[..., None, :] > scores[..., None]) | (
        (scores[..., None, :] == scores[..., None]) & lower
    )
    rank = jnp.where(scores == -jnp.inf, count, ahead.sum(axis=-1, dtype=jnp.int32))
    placed = rank[..., None, :] == jnp.arange(count)[:, None]
    return Candidates(
        jnp.where(placed, scores[..., None, :], -jnp.inf).max(axis=-1),
        jnp.where(placed, blocks[..., None, :], -1).max(axis=-1),
    )


def _best_by_sorting(scores: jax.Array, blocks: jax.Array, count: int) -> Candidates:
    blocks, costs = jax.lax.sort((blocks, -scores), num_keys=2)
    repeated = repeats_in_sorted(blocks)
    costs, blocks = jnp.where(repeated, jnp.inf, costs), jnp.where(repeated, -1, blocks)
    costs, blocks = jax.lax.sort((costs, blocks), num_keys=2)
    return Candidates(-costs[..., :count], blocks[..., :count])

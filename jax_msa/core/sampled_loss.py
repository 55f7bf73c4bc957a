"""The index loss at a few tokens: a cheap figure to log from a step that only differentiates it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_msa.core import autodiff
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.primitives import Visibility


class SampledLoss(NamedTuple):
    """The index loss at the tokens that `loss_samples` picked. It has no gradient.

    Attributes:
      loss: `[B, T]` float32: the exact loss at the sampled tokens, and 0 elsewhere.
      sampled: `[B, T]` bool: which tokens those are.
    """

    loss: jax.Array
    sampled: jax.Array

    def mean(self, where: ArrayLike | None = None) -> jax.Array:
        """The mean over the sampled tokens that the mask `where` keeps, or 0 if it keeps none."""
        kept = self.sampled
        if where is not None:
            kept &= jnp.broadcast_to(jnp.asarray(where, bool), kept.shape)
        return jnp.where(kept, self.loss, 0).sum() / jnp.maximum(kept.sum(dtype=jnp.float32), 1)


def sample_loss(
    static: autodiff.Static,
    inputs: autodiff.Inputs,
    lse: jax.Array,
    blocks: jax.Array | None,
    visibility: Visibility,
    samples: int,
    shards: Shards | None,
) -> SampledLoss:
    """The loss at `samples` tokens of each row, rounded up so that all runs have as many."""
    all_runs = 1 if shards is None else shards.count * shards.runs
    length = inputs.query.shape[1]
    run_length = length if shards is None else shards.run_length(length)
    runs = length // run_length
    tokens = _spread(min(-(-samples // all_runs), run_length), run_length)

    def pick(array: jax.Array) -> jax.Array:
        by_run = array.reshape(array.shape[0], runs, run_length, *array.shape[2:])
        return lax.collapse(jnp.take(by_run, tokens, axis=2, mode="clip"), 1, 3)

    # The transpose of `pick` returns values to their tokens, with zeros between.
    _, put_back = jax.vjp(pick, visibility.position.astype(jnp.float32))
    inputs, lse = lax.stop_gradient((inputs, lse))
    per_query: Any = inputs.query, inputs.index_query, lse, blocks, visibility
    query, index_query, lse, blocks, visibility = jax.tree.map(pick, per_query)
    inputs = inputs._replace(query=query, index_query=index_query)
    divergence, _ = autodiff.divergence(static, inputs, lse, blocks, visibility)
    (loss,) = put_back(divergence.mean(axis=2))
    (marks,) = put_back(jnp.ones_like(visibility.position, jnp.float32))
    return SampledLoss(loss, marks > 0)


def _spread(count: int, length: int) -> np.ndarray:
    """One token from each of `count` equal stretches of `length` tokens."""
    bounds = np.arange(count + 1) * length // count
    # Multiples of the golden ratio cover a stretch evenly, and never fall into step with blocks.
    fractions = np.arange(1, count + 1) * (5**0.5 - 1) / 2 % 1
    return (bounds[:-1] + fractions * np.diff(bounds)).astype(np.int32)

"""The range of blocks that a query may select by score, and a running list of the best of them."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.primitives import Candidates, Visibility
from jax_msa.xla.rows import take

LEAST_SCORE = float(jnp.finfo(jnp.float32).min)


def candidate_range(
    visibility: Visibility, key_count: int, block_size: int, init_blocks: int, local_blocks: int
) -> tuple[jax.Array, jax.Array]:
    """Each query's first and last block that is not forced and has a key at hand, `[B, T]`."""
    start, position = visibility
    first = jnp.maximum(-start // block_size, init_blocks)
    last = jnp.minimum(
        (position - start) // block_size - local_blocks, (key_count - 1 - start) // block_size
    )
    return first, last


def block_maxima(products: jax.Array) -> jax.Array:
    """The float32 scores of blocks whose products lie along the last axis. NaN is ignored."""
    scores = jnp.where(products > LEAST_SCORE, products, LEAST_SCORE).max(axis=-1)
    scores = scores.astype(jnp.float32)
    return jnp.where(scores == 0, 0, scores)  # `lax.top_k` would rank -0 below +0


def no_candidates(shape: tuple[int, ...]) -> Candidates:
    return Candidates(jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32))


def keep_best(best: Candidates, later: Candidates) -> Candidates:
    """Of equal scores `lax.top_k` takes the earlier: the lower block, or the unused slot."""
    scores, blocks = (jnp.concatenate(pair, axis=-1) for pair in zip(best, later, strict=True))
    scores, indices = lax.top_k(scores, best.scores.shape[-1])
    return Candidates(scores, take(blocks, indices))

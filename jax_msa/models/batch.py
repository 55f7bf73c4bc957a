"""A batch of training text, and the weight of each of its tokens in the two losses."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_msa.layers.cache import sharded_as
from jax_msa.models.sharding import reshard

IGNORED = -100  # the target of a token that has no language loss, as in PyTorch


class Batch(NamedTuple):
    """Packed documents. Every field is `[B, T]`, but rows may share a mask of `[1, T]` or `[T]`.

    Attributes:
        targets: The token after each token, or -100 to leave it out of the language loss.
        segment_ids: A document is a run of equal ids. By default each row is one.
        mask: Booleans or float weights for the language loss alone. Leave out prompts, padding,
            and a target that begins another document. By default all tokens count alike.
        index_mask: The same for the index loss. Leave out padding, but keep the prompts.
    """

    tokens: Any
    targets: Any
    segment_ids: Any = None
    mask: Any = None
    index_mask: Any = None

    @property
    def weights(self) -> jax.Array:
        """Each token's weight in the language loss, `[B, T]` float32."""
        is_ignored = reshard(jnp.asarray(self.targets).astype(jnp.int32), jax.P()) == IGNORED
        return jnp.where(is_ignored, 0, _weights("mask", self.mask, is_ignored.shape))

    @property
    def index_weights(self) -> jax.Array:
        """Each token's weight in the index loss, `[B, T]` float32."""
        return _weights("index_mask", self.index_mask, jnp.shape(self.tokens))

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values`, `[B, T]`, weighted as the language loss is."""
        return _weighted_mean(values, self.weights)

    def index_mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values`, `[B, T]`, weighted as the index loss is."""
        return _weighted_mean(values, self.index_weights)


def weighted_sum(values: jax.Array, weights: jax.Array) -> jax.Array:
    """A value of weight 0 may be anything, NaN included."""
    counts = sharded_as(weights != 0, values)
    return (jnp.where(counts, values, 0) * sharded_as(weights, values)).sum()


def divisor(total_weight: jax.Array) -> jax.Array:
    """What makes a weighted sum a mean. The mean of nothing is 0."""
    return jnp.where(total_weight == 0, 1, total_weight)


def check_mask_shape(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found not in (shape, (1, *shape[1:]), shape[1:]):
        raise ValueError(f"{name} must be {list(shape)}, or one row for all, but got {list(found)}")


def check_known(source: str, tokens: np.ndarray, vocabulary: int) -> None:
    """Refuses a token outside the vocabulary. `source` begins the message, as "the text has"."""
    if (unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise ValueError(f"{source} token {unknown[0]}, and the model has {vocabulary}")


def is_known(tokens: jax.Array, vocabulary: int) -> jax.Array:
    tokens = tokens.astype(jnp.int32)
    return (tokens >= 0) & (tokens < vocabulary)


@functools.partial(jax.jit, static_argnames="vocabulary")
def sees_unknown(tokens: Any, segment_ids: Any, vocabulary: int) -> jax.Array:
    """`[B, T]`: true from each token outside the vocabulary to the end of its document."""
    tokens, ids = jax.tree.map(lambda each: reshard(each, jax.P()), (tokens, segment_ids))
    positions = jnp.arange(tokens.shape[1])

    def latest(is_so: jax.Array) -> jax.Array:
        return jax.lax.cummax(jnp.where(is_so, positions, -1), axis=1)

    start = 0 if ids is None else jnp.maximum(latest(ids != jnp.roll(ids, 1, axis=1)), 0)
    return latest(~is_known(tokens, vocabulary)) >= start


def _weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    return weighted_sum(jnp.asarray(values), weights) / divisor(weights.sum())


def _weights(name: str, mask: Any, shape: tuple[int, ...]) -> jax.Array:
    if mask is None:
        return jnp.ones(shape, jnp.float32)
    weights = jnp.asarray(mask, jnp.float32)
    check_mask_shape(name, weights.shape, shape)
    return jnp.broadcast_to(reshard(weights, jax.P()), shape)

"""A batch of training text, and the weight of each of its tokens in the two losses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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
        is_ignored = jnp.asarray(self.targets, jnp.int32) == IGNORED
        return jnp.where(is_ignored, 0, _weights("mask", self.mask, is_ignored.shape))

    @property
    def index_weights(self) -> jax.Array:
        """Each token's weight in the index loss, `[B, T]` float32."""
        return _weights("index_mask", self.index_mask, jnp.shape(self.tokens))

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values`, `[B, T]`, weighted as the language loss is."""
        return weighted_mean(values, self.weights)


def weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """A value of weight 0 may be anything, and the mean of no values is 0."""
    return (jnp.where(weights == 0, 0, values) * weights).sum() / total(weights)


def total(weights: jax.Array) -> jax.Array:
    """What a weighted sum is divided by."""
    return jnp.where(weights.any(), weights.sum(), 1)


def _weights(name: str, mask: Any, shape: tuple[int, ...]) -> jax.Array:
    if mask is None:
        return jnp.ones(shape, jnp.float32)
    weights = jnp.asarray(mask, jnp.float32)
    if weights.shape not in (shape, (1, *shape[1:]), shape[1:]):
        raise ValueError(
            f"{name} must be {list(shape)}, or one row for all, but got {list(weights.shape)}"
        )
    return jnp.broadcast_to(weights, shape)

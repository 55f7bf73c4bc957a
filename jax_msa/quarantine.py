"""Keeping NaN and infinity inside their own document.

A product over a tile of keys gives those of other documents a weight of zero, which stops any
finite number but not NaN. Scores are masked one by one, and so are safe. NaN therefore travels in
the scores alone, and the operands that are multiplied by weights are made finite.
"""

import jax
import jax.numpy as jnp


def finite(array: jax.Array) -> jax.Array:
    """`array` with zeros for NaN and infinity."""
    return jnp.where(jnp.isfinite(array), array, 0)


def spoil(key: jax.Array, *others: jax.Array) -> jax.Array:
    """`key`, with NaN throughout each head of a token where it or one of `others` is not finite.

    Exactly the queries that attend to such a key then have NaN for their LSE and their results.
    """
    is_finite = jnp.isfinite(key).all(axis=-1, keepdims=True)
    for other in others:
        is_finite &= jnp.isfinite(other).all(axis=-1, keepdims=True)
    return jnp.where(is_finite, key, jnp.nan)


def quarantine(key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Finite values, and keys that carry the NaN in their place."""
    return spoil(key, value), finite(value)

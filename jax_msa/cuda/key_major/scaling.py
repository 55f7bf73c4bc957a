"""Powers of two that fit gradients into float16, and into the integers of deterministic sums.

They follow from bounds that no value can pass, so nothing overflows. Arrays are `[B]` float32.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_msa.cuda import support


def largest(array: jax.Array) -> jax.Array:
    """The greatest magnitude in each batch row."""
    return jnp.abs(array).max(tuple(range(1, array.ndim))).astype(jnp.float32)


def row_norms(array: jax.Array) -> jax.Array:
    """The Euclidean norms along the last axis."""
    return jnp.sqrt(jnp.square(array.astype(jnp.float32)).sum(-1))


def seen(array: jax.Array, key_limit: jax.Array) -> jax.Array:
    """Keys or values, with zeros past the last query."""
    visible = jnp.arange(array.shape[1]) < key_limit[:, None]
    return jnp.where(visible[..., None, None], array, 0)


def _fit(bound: jax.Array, bits: int) -> jax.Array:
    """The greatest power of two, from 2^-120 to 2^120, that keeps `bound` under `2 ** bits`."""
    exponent = jnp.clip(bits - jnp.frexp(bound)[1], -120, 120).astype(jnp.int32)
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def probability_scale(dtype: DTypeLike) -> int:
    """A factor for probabilities, which over many keys would be subnormal in float16.

    The kernels get it as a smaller LSE. A group's sum of probabilities must still fit.
    """
    return 2**15 // support.MAX_GROUP if dtype == jnp.float16 else 1


def dscore_scale(score_bound: jax.Array, key: jax.Array, key_limit: jax.Array) -> jax.Array:
    """A factor for score gradients that keeps them, and their products with keys, in float16.

    `score_bound` bounds the sum of a row's magnitudes.
    """
    return _fit(score_bound * jnp.maximum(largest(seen(key, key_limit)), 1), 15)


@dataclass(frozen=True)
class KeySum:
    """The array into which thread blocks add the gradient of keys or of values.

    The kernel multiplies by `accumulator_scale` as it adds. Given a `bound` on the sums it adds
    64-bit integers, which give the same total in any order, and otherwise float32.
    """

    shape: tuple[int, ...]
    factor: jax.Array
    """From the kernel's sums to the gradient."""
    bound: jax.Array | None

    @property
    def accumulator_scale(self) -> jax.Array:
        return self.factor if self.bound is None else _fit(self.bound, 61)

    def zeros(self, count: int) -> jax.Array:
        """`count` such arrays, stacked on axis 1."""
        batch, *axes, size = self.shape
        if self.bound is None:
            return jnp.zeros((batch, count, *axes, size), jnp.float32)
        return jnp.zeros((batch, count, *axes, 2 * size), jnp.int32)

    def gradient(self, sums: jax.Array) -> jax.Array:
        if self.bound is None:
            return sums
        # Each run of eight channels holds the even ones first, each as a low and a high word.
        words = sums.reshape(*self.shape[:-1], -1, 2, 4, 2).swapaxes(-3, -2).reshape(*self.shape, 2)
        low, high = words[..., 0], words[..., 1]
        total = (high + (low < 0)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
        # Integers cannot hold what a NaN or infinite input should give.
        factor = jnp.where(jnp.isfinite(self.bound), self.factor, jnp.nan)
        return total / self.accumulator_scale[:, None, None, None] * factor[:, None, None, None]

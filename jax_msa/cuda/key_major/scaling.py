"""Powers of two that fit gradients into float16, and into the integers of deterministic sums.

They follow from bounds that no value can pass, so nothing overflows. Each document has its own, so
that a large one costs its neighbours no precision.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_msa.cuda import support
from jax_msa.primitives import Visibility


@dataclass(frozen=True)
class Documents:
    """The document of each query, `[B, T]`, and of each key at hand, `[B, S]`.

    A document is numbered by its first key, so a *table* with an entry for each is `[B, count]`.
    A query that sees no key, and a key that no query sees, have the number `count`.
    """

    of_queries: jax.Array
    of_keys: jax.Array
    count: int

    @classmethod
    def of(cls, visibility: Visibility, length: int, places: jax.Array | None = None) -> Self:
        """`visibility` counts in `length` keys. The keys at hand are those at `places`, or all."""
        first = jnp.maximum(visibility.start, 0)
        of_queries = jnp.where(first <= visibility.position, jnp.minimum(first, length), length)
        ends = _greatest(of_queries, visibility.position + 1, length)
        numbers = jnp.arange(length, dtype=jnp.int32)
        latest = lax.cummax(jnp.where(ends > 0, numbers, 0), axis=1)
        of_keys = jnp.where(numbers < _look_up(ends, latest, 0), latest, length)
        if places is not None:
            of_keys = _look_up(of_keys, places, length)
        return cls(of_queries, of_keys, length)

    def largest_of_queries(self, array: jax.Array) -> jax.Array:
        """The table of the greatest magnitudes in `array`, `[B, T, ...]`, or NaN if it has any."""
        return _largest(self.of_queries, array, self.count)

    def largest_of_keys(self, array: jax.Array) -> jax.Array:
        return _largest(self.of_keys, array, self.count)

    def for_queries(self, table: jax.Array) -> jax.Array:
        """Each query's entry of the table, or 1."""
        return _look_up(table, self.of_queries, 1)

    def for_keys(self, table: jax.Array) -> jax.Array:
        return _look_up(table, self.of_keys, 1)


def _largest(numbers: jax.Array, array: jax.Array, count: int) -> jax.Array:
    # As integers, magnitudes keep their order, NaN comes last, and the GPU has an atomic maximum.
    bits = lax.bitcast_convert_type(array.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF
    greatest = _greatest(numbers, bits.max(tuple(range(2, array.ndim))), count)
    return lax.bitcast_convert_type(greatest, jnp.float32)


def _greatest(numbers: jax.Array, values: jax.Array, count: int) -> jax.Array:
    zeros = jnp.zeros(count, jnp.int32)
    return jax.vmap(lambda at, values: zeros.at[at].max(values, mode="drop"))(numbers, values)


def _look_up(table: jax.Array, numbers: jax.Array, otherwise: int) -> jax.Array:
    return jnp.take_along_axis(table, numbers, axis=1, mode="fill", fill_value=otherwise)


def row_norms(array: jax.Array) -> jax.Array:
    """The Euclidean norms along the last axis."""
    return jnp.sqrt(jnp.square(array.astype(jnp.float32)).sum(-1))


def fit(bound: jax.Array, bits: int) -> jax.Array:
    """The greatest power of two, from 2^-120 to 2^120, that keeps `bound` under `2 ** bits`."""
    exponent = jnp.clip(bits - jnp.frexp(bound)[1], -120, 120).astype(jnp.int32)
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def probability_scale(dtype: DTypeLike) -> int:
    """A factor for probabilities, which over many keys would be subnormal in float16.

    The kernels get it as a smaller LSE. A group's sum of probabilities must still fit.
    """
    return 2**15 // support.MAX_GROUP if dtype == jnp.float16 else 1


def dscore_scale(score_bound: jax.Array, largest_key: jax.Array) -> jax.Array:
    """A factor for score gradients that keeps them, and their products with keys, in float16.

    `score_bound` bounds the sum of a row's magnitudes.
    """
    return fit(score_bound * jnp.maximum(largest_key, 1), 15)


@dataclass(frozen=True)
class KeySum:
    """The array into which thread blocks add the gradient of keys or of values.

    The kernel multiplies by `accumulator_scale` as it adds. Given a `bound` on the sums it adds
    64-bit integers, which give the same total in any order, and otherwise float32. Both `factor`
    and `bound` are `[B, S]`.
    """

    shape: tuple[int, ...]
    factor: jax.Array
    """From the kernel's sums to the gradient."""
    bound: jax.Array | None

    @property
    def accumulator_scale(self) -> jax.Array:
        return self.factor if self.bound is None else fit(self.bound, 61)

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
        return total / self.accumulator_scale[..., None, None] * factor[..., None, None]

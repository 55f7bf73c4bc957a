"""Adding dQ in the L2 cache, in scaled float16, in place of writing partials and reading them back.

Float16 has three more bits than bfloat16, so the roundings of `SUMMED_SLOTS` additions err no more
than bfloat16 partials do. It lacks their range, so each row is scaled by a bound on its dQ. An
addition then loses to underflow at most 2^-39 of that bound.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support
from jax_msa.cuda.key_major import scaling
from jax_msa.cuda.key_major.branch import Branch
from jax_msa.cuda.runtime.kernel import Argument
from jax_msa.kernels import abi

SPREAD_BUDGET = 2.0**33
"""The limit on `keys' spread * values' spread * keys that a query reads`; see `_sizes`.

The error from underflow grows with that product. Up to this limit it is less than rounding's.
"""
_INFINITY_BITS = 0x7F80  # of bfloat16; a head of zeros gets these, so that it is never the least


def can_add(query: jax.Array) -> bool:
    """Whether a branch with these queries has a kernel that adds."""
    target = support.target()
    return (
        (target.instruction, target.shared_bytes) == ("wgmma", 1024 * support.LARGE_SHARED_KIB)
        and query.dtype == jnp.bfloat16
        and query.shape[3] <= 128
    )


def row_factors(
    keys_read: int,
    key: jax.Array,
    weight: jax.Array,
    value: jax.Array | None = None,
    d_out: jax.Array | None = None,
) -> jax.Array:
    """For each row the power of two that fits its dQ into float16; all zero if that is unsafe.

    The magnitudes of a row's dS sum to at most `weight`, plus its largest product `d_out @ value`.
    """
    largest_key, spread = _sizes(key)
    bound = jnp.abs(weight)
    if value is not None and d_out is not None:
        largest_value, value_spread = _sizes(value)
        bound += jnp.abs(d_out.astype(jnp.float32)).sum(3) * largest_value
        spread *= value_spread
    bound = jnp.minimum(bound * largest_key, jnp.finfo(jnp.float32).max)
    return jnp.where(spread <= SPREAD_BUDGET / keys_read, scaling.fit(bound, 15), 0)


def _sizes(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A batch row's greatest magnitude, and its spread: that over its least usual magnitude.

    Each head of each token has a usual magnitude: the geometric mean of its nonzero channels,
    which a few outlying ones hardly move.
    """
    # A magnitude's bits, as an integer, keep its order and are nearly linear in its logarithm.
    bits = lax.bitcast_convert_type(jnp.abs(array).astype(jnp.bfloat16), jnp.int16)
    total, count = bits.sum(3, dtype=jnp.int32), (bits != 0).sum(3, dtype=jnp.int32)
    usual = jnp.where(count > 0, total / count, _INFINITY_BITS)
    # The maximum of `-usual` gives its minimum, so one kernel finds both extremes.
    extremes = jnp.stack([bits.max(3), -usual.astype(jnp.int16)]).max((2, 3), keepdims=True)
    largest, least = lax.bitcast_convert_type(jnp.abs(extremes), jnp.bfloat16).astype(jnp.float32)
    return largest, largest / least


@dataclass(frozen=True)
class QuerySums:
    """A round's sums follow the gradients of keys in one array, since a launch updates only one."""

    branch: Branch
    factors: jax.Array
    key_shape: tuple[int, ...]

    @property
    def _first_row(self) -> int:
        return math.prod(self.key_shape[:-1])

    @property
    def _planes(self) -> int:
        return -(-self.branch.plan.blocks_per_query // abi.SUMMED_SLOTS)

    @property
    def _rows(self) -> int:
        """A row of float32 holds two of float16."""
        plan, heads = self.branch.plan, self.branch.parts * self.branch.group
        return plan.round_spans * self._planes * plan.span_length * heads // 2

    def zeros(self) -> jax.Array:
        return jnp.zeros((self._first_row + self._rows, self.branch.head_size), jnp.float32)

    def for_new_round(self, sums: jax.Array) -> jax.Array:
        if self.branch.plan.rounds == 1:
            return sums
        zeros = jnp.zeros_like(sums, shape=(self._rows, self.branch.head_size))
        return lax.dynamic_update_slice_in_dim(sums, zeros, self._first_row, 0)

    def of_keys(self, sums: jax.Array) -> jax.Array:
        return sums[: self._first_row].reshape(self.key_shape)

    def arguments(self) -> dict[str, Argument]:
        return abi.QuerySumsArguments(self.factors, self._first_row, self._planes)._asdict()

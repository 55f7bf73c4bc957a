"""Checks on the arrays that the layers are called with."""

import jax
import jax.numpy as jnp


def check_input(x: jax.Array, in_features: int | None) -> None:
    if not hasattr(x, "ndim"):
        raise TypeError(f"x must be an array, but got a {type(x).__name__}")
    if x.ndim != 3 or in_features not in (None, x.shape[-1]):
        features = in_features or "features"
        raise ValueError(f"x must be [batch, tokens, {features}], but got {list(x.shape)}")


def checked_positions(positions: jax.Array, x: jax.Array) -> jax.Array:
    """`positions` as `[B, T]` or `[1, T]` integers."""
    batch, length, _ = x.shape
    if isinstance(positions, str):
        raise TypeError(f"positions must be integers, but got {positions!r}; pass mode by keyword")
    positions = jnp.asarray(positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, but got {positions.dtype}")
    if positions.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(
            f"positions must be [{batch}, {length}] or [{length}], but got {list(positions.shape)}"
        )
    return jnp.atleast_2d(positions)

"""Rotary position embedding."""

import jax
import jax.numpy as jnp
import numpy as np

_STEPS_PER_TURN = 2**32


def rotate(x: jax.Array, positions: jax.Array, channels: int, theta: float) -> jax.Array:
    """Turn the first `channels` of `x`, `[B, T, H, D]`, by integer `positions`, `[B, T]`.

    Channel `i` pairs with channel `i + channels / 2`. The result is float32 or wider.
    """
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if channels == 0:
        return x
    angles = _angles(positions, channels, theta, x.dtype)[:, :, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, rest = jnp.split(x, (channels // 2, channels), axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def frequencies(channels: int, theta: float) -> np.ndarray:
    """The radians by which each pair of channels turns from one token to the next."""
    return theta ** (-np.arange(0, channels, 2) / channels)


def _angles(positions: jax.Array, channels: int, theta: float, dtype: np.dtype) -> jax.Array:
    # A float32 product is off by a twentieth of a radian at a million tokens. In fixed point, whole
    # turns overflow away, and the angle between two tokens depends on their distance alone.
    steps = np.round(frequencies(channels, theta) / (2 * np.pi) * _STEPS_PER_TURN).astype(np.int32)
    phases = positions.astype(jnp.int32)[..., None] * steps
    return phases.astype(dtype) * (2 * np.pi / _STEPS_PER_TURN)

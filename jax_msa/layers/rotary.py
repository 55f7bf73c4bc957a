"""Rotary position embedding (RoPE)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_msa.layers import rope_scaling

_STEPS_PER_TURN = 2**32


def rotate(
    x: jax.Array,
    positions: jax.Array,
    channels: int,
    theta: float,
    scaling: rope_scaling.ScalingDict | None = None,
    given_frequencies: Sequence[float] | None = None,
) -> jax.Array:
    """Turn the first `channels` of `x`, `[B, T, H, D]`, by integer `positions`, `[B, T]`.

    Channel `i` pairs with channel `i + channels / 2`. The result is float32 or wider.
    """
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if channels == 0:
        return x
    pairs = channels // 2
    if given_frequencies is None:
        radians, gain = rope_scaling.apply(scaling, frequencies(channels, theta), theta)
    else:  # An index head of another width takes an even sample of them.
        sample = np.arange(pairs) * len(given_frequencies) // pairs
        radians, gain = np.asarray(given_frequencies)[sample], 1.0
    angles = _angles(positions, radians, x.dtype)[:, :, None]
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    first, second, rest = jnp.split(x, (pairs, channels), axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def frequencies(channels: int, theta: float) -> np.ndarray:
    """The radians by which each pair of channels turns from one token to the next, unscaled."""
    return theta ** (-np.arange(0, channels, 2) / channels)


def _angles(positions: jax.Array, radians: np.ndarray, dtype: np.dtype) -> jax.Array:
    # A float32 product is off by a twentieth of a radian at a million tokens. So angles are counted
    # in int32 steps of 2**-32 turns, where whole turns overflow away exactly. What remains of each
    # frequency is under half a step, and small enough to multiply in floating point.
    steps = radians / (2 * np.pi) % 1 * _STEPS_PER_TURN
    whole_steps = np.round(steps)
    positions = positions.astype(jnp.int32)[..., None]
    phases = (positions * whole_steps.astype(np.int64).astype(np.int32)).astype(dtype)
    phases += positions.astype(dtype) * (steps - whole_steps).astype(dtype)
    return phases * (2 * np.pi / _STEPS_PER_TURN)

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
    weights: jax.Array | None = None,
) -> jax.Array:
    """Turn the first `channels` of `x`, `[B, T, H, D]`, by integer `positions`, `[B, T]`.

    Channel `i` pairs with channel `i + channels / 2`. The result is float32 or wider.
    `weights`, `[H or 1, D]`, multiply `x` first.
    """
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    weights = jnp.ones((1, x.shape[3]), x.dtype) if weights is None else weights.astype(x.dtype)
    if channels == 0:
        return x * weights
    pairs = channels // 2
    if given_frequencies is None:
        radians, gain = rope_scaling.apply(scaling, frequencies(channels, theta), theta)
    else:  # An index head of another width takes an even sample of them.
        sample = np.arange(pairs) * len(given_frequencies) // pairs
        radians, gain = np.asarray(given_frequencies)[sample], 1.0

    # With no concatenation, and with the two terms weighted apart, XLA fuses the gradient into
    # two passes that write no float32 array. The runs of `channels` after the first turn by 0.
    size, runs = x.shape[3], -(-x.shape[3] // channels)

    def in_halves(array: jax.Array) -> jax.Array:
        array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, runs * channels - size)])
        return array.reshape(*array.shape[:-1], runs, 2, pairs)

    is_first = np.arange(runs)[:, None, None] == 0
    angles = _angles(positions[:, :, None, None, None], radians * is_first, x.dtype)
    halves, weights = in_halves(x), in_halves(weights) * np.where(is_first, gain, 1).astype(x.dtype)
    swapped = jnp.flip(weights, -2) * np.array([[-1], [1]], x.dtype)
    turned = halves * weights * jnp.cos(angles) + jnp.flip(halves, -2) * swapped * jnp.sin(angles)
    return turned.reshape(*x.shape[:3], -1)[..., :size]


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

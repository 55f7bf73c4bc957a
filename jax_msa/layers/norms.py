"""RMS norms, in an order of operations that XLA fuses well."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx


class NormParameters(NamedTuple):
    """Stands for an RMS norm of heads, which is then applied together with their rotation."""

    scale: jax.Array
    epsilon: float


def unwrapped(norm: Any) -> Any:
    """The `NormParameters` of a plain `nnx.RMSNorm`. Any other module is returned, to be called."""
    if type(norm) is not nnx.RMSNorm or norm.scale is None:
        return norm
    is_plain = norm.reduction_axes == norm.feature_axes == -1 and norm.axis_name is None
    return NormParameters(norm.scale[...], norm.epsilon) if is_plain else norm


def inverse_rms(x: jax.Array, epsilon: float, axes: tuple[int, ...] = (-1,)) -> jax.Array:
    return jax.lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon)


class RMSNorm(nnx.RMSNorm):
    """Applies its scale last. On a GPU XLA then makes one kernel of it, and of Flax's order two."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        assert self.scale is not None
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        scale = self.scale[...].astype(wide.dtype).reshape(*[1] * (x.ndim - 1), -1)
        return (wide * inverse_rms(wide, self.epsilon) * scale).astype(self.dtype)

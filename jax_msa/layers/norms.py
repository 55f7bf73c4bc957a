"""RMS norms, in an order of operations that XLA fuses well."""

import jax
import jax.numpy as jnp
from flax import nnx


def inverse_rms(x: jax.Array, epsilon: float, axes: tuple[int, ...] = (-1,)) -> jax.Array:
    return jax.lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon)


class RMSNorm(nnx.RMSNorm):
    """Applies its scale last. On a GPU XLA then makes one kernel of it, and of Flax's order two."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        assert self.scale is not None
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        scale = self.scale[...].astype(wide.dtype).reshape(*[1] * (x.ndim - 1), -1)
        return (wide * inverse_rms(wide, self.epsilon) * scale).astype(self.dtype)

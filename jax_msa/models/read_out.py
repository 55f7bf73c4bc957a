"""From the last layer's output, `[B, T, features]`, to logits and the language loss."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_msa.manual_axes import varying_like
from jax_msa.models import chunks
from jax_msa.models.batch import IGNORED, is_known
from jax_msa.models.sharding import Parts


class ReadOut:
    """The final norm and the head, which may be the embedding."""

    def __init__(self, parts: Parts, is_tied: bool) -> None:
        self.norm, head = parts.get("norm"), parts.get("embedding" if is_tied else "head")
        kernel = head.embedding[...].T if is_tied else head.kernel[...]
        self.kernel = kernel.astype(head.dtype)  # [features, vocabulary]

    def logits(self, x: jax.Array) -> jax.Array:
        return (self.norm(x) @ self.kernel).astype(jnp.float32)

    def score(self, x: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's cross-entropy, and whether its target is the likeliest token."""
        vocabulary = self.kernel.shape[1]

        def of_chunk(x: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = self.logits(x)
            # A mask fuses with its neighbours, where a gather's gradient would be a scatter.
            of_target = (logits * (jnp.arange(vocabulary) == targets[..., None])).sum(axis=-1)
            return jax.nn.logsumexp(logits, axis=-1) - of_target, logits.argmax(axis=-1) == targets

        targets = targets.astype(jnp.int32)
        losses, is_likeliest = chunks.map_chunks(of_chunk, vocabulary, x, targets)
        otherwise = jnp.where(targets == IGNORED, 0, jnp.nan)
        return jnp.where(is_known(targets, vocabulary), losses, otherwise), is_likeliest

    def weighted_loss(self, x: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        """The weighted sum of the cross-entropies. Only a target of weight 0 may be unknown."""
        operands = self.norm(x), self.kernel, targets.astype(jnp.int32), weights
        return _weighted_loss(*varying_like(operands, operands))


@jax.custom_vjp
def _weighted_loss(
    x: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    return _loss_and_gradients(x, kernel, targets, weights)[0]


def _loss_and_gradients(
    x: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """With the weights known, a chunk's logits give the gradients too, and are computed once."""
    vocabulary = kernel.shape[1]

    def of_chunk(d_kernel: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        x, targets, weights = chunk
        logits = (x @ kernel).astype(jnp.float32)
        lse = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        losses = lse - jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")
        is_target = jnp.arange(vocabulary) == targets[..., None]
        d_logits = ((jnp.exp(logits - lse) - is_target) * weights[..., None]).astype(x.dtype)
        d_kernel += jnp.einsum("btv,btf->vf", d_logits, x, preferred_element_type=d_kernel.dtype)
        return d_kernel, ((losses[..., 0] * weights).sum(), d_logits @ kernel.T)

    zeros = jnp.zeros_like(kernel.T, jnp.promote_types(kernel.dtype, jnp.float32))
    d_kernel, (sums, d_x) = jax.lax.scan(
        of_chunk, zeros, chunks.cut(vocabulary, x, targets, weights)
    )
    return sums.sum(), (chunks.join(d_x, x.shape[1]), d_kernel.T.astype(kernel.dtype))


def _scaled(gradients: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[Any, ...]:
    return *((each * cotangent).astype(each.dtype) for each in gradients), None, None


_weighted_loss.defvjp(_loss_and_gradients, _scaled)

"""The primitives in jnp: any shape, float dtype and platform, in memory linear in length."""

from jax_msa.xla.attention import attend, gradients, index_lse, loss_terms
from jax_msa.xla.selection import top_blocks

__all__ = ["attend", "gradients", "index_lse", "loss_terms", "top_blocks"]

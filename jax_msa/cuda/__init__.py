"""The primitives as CUDA kernels. Only compiling a missing kernel imports CuTeDSL."""

from jax_msa.cuda.attention import attend
from jax_msa.cuda.gradients import gradients
from jax_msa.cuda.index_loss import index_lse, loss_terms
from jax_msa.cuda.selection import top_blocks

__all__ = ["attend", "gradients", "index_lse", "loss_terms", "top_blocks"]

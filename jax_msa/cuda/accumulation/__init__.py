"""The kernels' `Accumulator` for each primitive that takes blocks, and the merge of selections."""

from jax_msa.cuda.accumulation.attention import Attention
from jax_msa.cuda.accumulation.candidates import merge_candidates
from jax_msa.cuda.accumulation.gradients import Gradients
from jax_msa.cuda.accumulation.index_loss import IndexLse, LossTerms

__all__ = ["Attention", "Gradients", "IndexLse", "LossTerms", "merge_candidates"]

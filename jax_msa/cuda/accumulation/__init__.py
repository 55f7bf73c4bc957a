"""The kernels' `Accumulator` for each primitive that takes blocks, and the merge of selections."""

from collections.abc import Callable

from jax_msa.cuda.accumulation.attention import Attention
from jax_msa.cuda.accumulation.candidates import merge_candidates
from jax_msa.cuda.accumulation.gradients import Gradients
from jax_msa.cuda.accumulation.index_loss import IndexLse, LossTerms
from jax_msa.primitives import Accumulator

__all__ = ["ACCUMULATORS", "merge_candidates"]

ACCUMULATORS: dict[str, Callable[..., Accumulator]] = {
    "attend": Attention,
    "index_lse": IndexLse,
    "loss_terms": LossTerms,
    "gradients": Gradients,
}
"""By the primitive's name. Each takes that primitive's static arguments."""

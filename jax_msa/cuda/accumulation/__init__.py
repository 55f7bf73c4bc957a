"""The kernels' `Accumulator` for each primitive that takes blocks, and the merge of selections."""

from collections.abc import Callable

from jax_msa.cuda.accumulation.attention import AttentionAccumulator
from jax_msa.cuda.accumulation.candidates import merge_candidates
from jax_msa.cuda.accumulation.gradients import GradientsAccumulator
from jax_msa.cuda.accumulation.index_loss import IndexLseAccumulator, LossTermsAccumulator
from jax_msa.primitives import Accumulator

__all__ = ["ACCUMULATORS", "merge_candidates"]

ACCUMULATORS: dict[str, Callable[..., Accumulator]] = {
    "attend": AttentionAccumulator,
    "index_lse": IndexLseAccumulator,
    "loss_terms": LossTermsAccumulator,
    "gradients": GradientsAccumulator,
}
"""By the primitive's name. Each takes that primitive's static arguments."""

"""Everything between the public functions and the primitives, written once for both kinds."""

from jax_msa.core.call import attend, select
from jax_msa.core.operands import Operands, Result
from jax_msa.core.options import Options
from jax_msa.core.placement import token_positions
from jax_msa.core.sampled_loss import SampledLoss

__all__ = ["Operands", "Options", "Result", "SampledLoss", "attend", "select", "token_positions"]

"""The Flax layer: its options, its computation, its cache and the import of checkpoints."""

from jax_msa.layers.module import SparseAttention
from jax_msa.layers.options import is_index_parameter

__all__ = ["SparseAttention", "is_index_parameter"]

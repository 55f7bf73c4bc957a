"""The Flax layers: their options, their computation, their cache and the import of checkpoints."""

from jax_msa.layers.cache import StackedCache
from jax_msa.layers.module import Indexer, SparseAttention
from jax_msa.layers.parameters import is_index_parameter

__all__ = ["Indexer", "SparseAttention", "StackedCache", "is_index_parameter"]

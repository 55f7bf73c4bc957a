"""MiniMax Sparse Attention for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_msa.attention import (
    block_sparse_attention,
    select_blocks,
    sparse_attention,
    warmup_attention,
)
from jax_msa.core.remat import save_context, save_selection
from jax_msa.core.sampled_loss import SampledLoss
from jax_msa.parallel import ContextParallel, unzigzag, zigzag
from jax_msa.recall import Recall, measure_recall

if TYPE_CHECKING:
    from jax_msa.layers import Indexer, SparseAttention, StackedCache, is_index_parameter

__version__ = "0.3.0"

__all__ = [
    "ContextParallel",
    "Indexer",
    "Recall",
    "SampledLoss",
    "SparseAttention",
    "StackedCache",
    "block_sparse_attention",
    "is_index_parameter",
    "measure_recall",
    "save_context",
    "save_selection",
    "select_blocks",
    "sparse_attention",
    "unzigzag",
    "warmup_attention",
    "zigzag",
]


def __getattr__(name: str) -> Any:
    """Import Flax only for those who use the layers, whose names alone are not yet defined."""
    if name in __all__:
        try:
            layers = importlib.import_module("jax_msa.layers")
        except AttributeError as error:  # Python would take it for the want of `name`, and drop it.
            raise ImportError(f"{name} needs a Flax that fits this JAX: {error}") from error
        return getattr(layers, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

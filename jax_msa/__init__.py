"""MiniMax Sparse Attention for JAX."""

from typing import TYPE_CHECKING, Any

from jax_msa import attention
from jax_msa.attention import (
    block_sparse_attention,
    select_blocks,
    sparse_attention,
    warmup_attention,
)
from jax_msa.core.remat import save_context, save_selection
from jax_msa.parallel import ContextParallel, unzigzag, zigzag
from jax_msa.recall import Recall, measure_recall

if TYPE_CHECKING:
    from jax_msa.attention import SparseAttention, is_index_parameter

__all__ = [
    "ContextParallel",
    "Recall",
    "SparseAttention",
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
    """The names that `jax_msa.attention` imports on first use."""
    if name in attention.__all__:
        return getattr(attention, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The types that a caller's type checker sees. mypy checks this file, and nothing runs it."""

from typing import assert_type

from jax import Array

import jax_msa
from jax_msa import SampledLoss, StackedCache, linen

Pair = tuple[Array, Array]


def functions(x: Array) -> None:
    assert_type(jax_msa.sparse_attention(x, x, x, x, x, top_k_blocks=4), Pair)
    assert_type(jax_msa.sparse_attention(x, x, x, x, x, loss_samples=4)[2], SampledLoss)
    assert_type(jax_msa.warmup_attention(x, x, x, x, x, scale=1.0), Pair)
    assert_type(jax_msa.warmup_attention(x, x, x, x, x, loss_samples=4)[2], SampledLoss)
    assert_type(jax_msa.block_sparse_attention(x, x, x, x, block_size=64), Array)
    assert_type(jax_msa.block_sparse_attention(x, x, x, x, return_residual=True), Pair)


def layers(
    layer: jax_msa.SparseAttention, twin: linen.SparseAttention, x: Array, cache: StackedCache
) -> None:
    assert_type(layer(x, mode="warmup", decode=False), Pair)
    assert_type(layer(x, return_block_indices=True)[2], Array | None)
    assert_type(layer(x, loss_samples=4)[2], SampledLoss)
    assert_type(layer(x, cache=cache, layer_idx=0)[2], StackedCache)
    assert_type(twin(x), Pair)

"""MiniMax Sparse Attention: the public functions, and the Flax layer.

In shapes, `B` is the batch, `T` the queries and `S` the keys; `Hq`, `Hkv`, `Hi` and `Hik` count the
heads of queries, keys and values, index queries and index keys; `D` and `Di` are head sizes.
"""

import importlib
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_msa.checks import check_flag
from jax_msa.core import Operands, Options, Result, SampledLoss, attend, select
from jax_msa.core.options import BLOCK_SIZE, TOP_K_BLOCKS, Implementation
from jax_msa.parallel import ContextParallel

if TYPE_CHECKING:
    from jax_msa.layers import SparseAttention, is_index_parameter

__all__ = [
    "SparseAttention",
    "block_sparse_attention",
    "is_index_parameter",
    "select_blocks",
    "sparse_attention",
    "warmup_attention",
]


class _Keywords(TypedDict, total=False):
    """For the overloads: the keywords that all three kinds of attention take."""

    scale: float | None
    segment_ids: ArrayLike | None
    query_offset: ArrayLike | None
    sinks: ArrayLike | None
    context_parallel: ContextParallel | None
    deterministic: bool
    implementation: Implementation


class _WarmupKeywords(_Keywords, total=False):
    index_scale: float | None


class _SparseKeywords(_WarmupKeywords, total=False):
    top_k_blocks: int
    block_size: int
    local_blocks: int
    init_blocks: int
    block_indices: ArrayLike | None
    selection_dtype: DTypeLike | None


@overload
def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    index_query: ArrayLike,
    index_key: ArrayLike,
    *,
    loss_samples: None = None,
    **keywords: Unpack[_SparseKeywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    index_query: ArrayLike,
    index_key: ArrayLike,
    *,
    loss_samples: int,
    **keywords: Unpack[_SparseKeywords],
) -> tuple[jax.Array, jax.Array, SampledLoss]: ...


def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    index_query: ArrayLike,
    index_key: ArrayLike,
    *,
    top_k_blocks: int = TOP_K_BLOCKS,
    block_size: int = BLOCK_SIZE,
    local_blocks: int = 1,
    init_blocks: int = 0,
    scale: float | None = None,
    index_scale: float | None = None,
    segment_ids: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    block_indices: ArrayLike | None = None,
    selection_dtype: DTypeLike | None = None,
    context_parallel: ContextParallel | None = None,
    deterministic: bool = False,
    implementation: Implementation = None,
    loss_samples: int | None = None,
) -> tuple[jax.Array, jax.Array] | tuple[jax.Array, jax.Array, SampledLoss]:
    """Causal attention over the blocks of keys that the index branch selects for each query.

    Args:
      query: `[B, T, Hq, D]`. The five operands share one floating-point dtype.
      key: `[B, S, Hkv, D]`, where `Hkv` divides `Hq`.
      value: `[B, S, Hkv, D]`.
      index_query: `[B, T, Hi, Di]`, where `Hi` divides `Hq`, and one of `Hi` and `Hkv` divides the
        other. Query head `h` follows index head `h // (Hq / Hi)`.
      index_key: `[B, S, Hik, Di]`, where `Hik` divides `Hi`.
      top_k_blocks: how many blocks each query reads, the forced ones included.
      block_size: keys in a block. Blocks are counted from the start of their document.
      local_blocks: the query's own block and the `local_blocks - 1` before it are always read.
      init_blocks: the document's first `init_blocks` are always read.
      scale: multiplies the attention logits; `D ** -0.5` by default.
      index_scale: multiplies the index scores in the loss; `Di ** -0.5` by default.
      segment_ids: `[B, S]` integers. Each run of equal ids is a document, which sees only itself.
      query_offset: the key position of the first query, a scalar or `[B]`; `S - T` by default.
        Keys and values after the last query may hold anything.
      sinks: `[Hq]`, one more logit in each head's softmax denominator.
      block_indices: `[B, T, Hi, K]` integers that replace the selection. Order does not matter,
        a repeat counts once, and a negative, future or out-of-range id is ignored.
      selection_dtype: `jnp.float8_e4m3fn` rounds the index operands to that type, saturating at
        448, to select faster. The loss still uses them unrounded.
      context_parallel: how the sequence is split over a mesh. Without it, the tokens that the call
        is given are taken for the whole sequence, in its true order.
      deterministic: make the gradients bitwise repeatable. The results always are.
      implementation: `"cuda"` for the kernels, `"xla"` for jnp, or None for the kernels wherever
        they can serve.
      loss_samples: also return the loss's exact value at about this many tokens of each row, as a
        `SampledLoss`. That is cheap, and a step that logs it need not compute the whole value.

    Returns:
      The output, `[B, T, Hq, D]` in the query's dtype, which sends gradient to `query`, `key`,
      `value` and `sinks`; and the index loss, `[B, T]` float32, which sends gradient to
      `index_query` and `index_key`. The loss is the KL divergence from the attention probabilities,
      averaged over each group of heads, to the softmax of the index scores over the same keys,
      averaged over index heads. A compiled program that does not use it does not pay for it, and
      one that only differentiates it skips the pass that computes its value. With `loss_samples`,
      a `SampledLoss` comes third.
    """
    operands = Operands(
        query, key, value, index_query, index_key, block_indices, segment_ids, query_offset, sinks
    )
    options = Options(
        top_k_blocks=top_k_blocks,
        block_size=block_size,
        local_blocks=local_blocks,
        init_blocks=init_blocks,
        scale=scale,
        index_scale=index_scale,
        selection_dtype=selection_dtype,
        context_parallel=context_parallel,
        deterministic=deterministic,
        implementation=implementation,
        loss_samples=loss_samples,
    )
    return _with_loss(attend(operands, options))


@overload
def warmup_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    index_query: ArrayLike,
    index_key: ArrayLike,
    *,
    loss_samples: None = None,
    **keywords: Unpack[_WarmupKeywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def warmup_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    index_query: ArrayLike,
    index_key: ArrayLike,
    *,
    loss_samples: int,
    **keywords: Unpack[_WarmupKeywords],
) -> tuple[jax.Array, jax.Array, SampledLoss]: ...


def warmup_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    index_query: ArrayLike,
    index_key: ArrayLike,
    *,
    scale: float | None = None,
    index_scale: float | None = None,
    segment_ids: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    context_parallel: ContextParallel | None = None,
    deterministic: bool = False,
    implementation: Implementation = None,
    loss_samples: int | None = None,
) -> tuple[jax.Array, jax.Array] | tuple[jax.Array, jax.Array, SampledLoss]:
    """Dense causal attention with the index loss over all visible keys, to train a new index.

    The arguments are those of `sparse_attention`.

    Returns:
      The output, `[B, T, Hq, D]` in the query's dtype, and the index loss, `[B, T]` float32.
      With `loss_samples`, a `SampledLoss` comes third.
    """
    operands = Operands(
        query, key, value, index_query, index_key, None, segment_ids, query_offset, sinks
    )
    options = Options(
        scale=scale,
        index_scale=index_scale,
        context_parallel=context_parallel,
        deterministic=deterministic,
        implementation=implementation,
        loss_samples=loss_samples,
        warmup=True,
    )
    return _with_loss(attend(operands, options))


def select_blocks(
    index_query: ArrayLike,
    index_key: ArrayLike,
    *,
    top_k_blocks: int = TOP_K_BLOCKS,
    block_size: int = BLOCK_SIZE,
    local_blocks: int = 1,
    init_blocks: int = 0,
    segment_ids: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    selection_dtype: DTypeLike | None = None,
    context_parallel: ContextParallel | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The blocks that `sparse_attention` would read, given the same arguments.

    A block's score is the largest product of the index query with its index keys. The forced
    blocks come first and the best scores fill the rest; of equal scores the lower block wins.

    Returns:
      `[B, T, Hi, top_k_blocks]` int32: ascending, document-relative, padded at the end with -1.
    """
    operands = Operands(
        index_query=index_query,
        index_key=index_key,
        segment_ids=segment_ids,
        query_offset=query_offset,
    )
    options = Options(
        top_k_blocks=top_k_blocks,
        block_size=block_size,
        local_blocks=local_blocks,
        init_blocks=init_blocks,
        selection_dtype=selection_dtype,
        context_parallel=context_parallel,
        implementation=implementation,
    )
    return select(operands, options)


@overload
def block_sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    *,
    block_size: int = ...,
    return_residual: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def block_sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    *,
    block_size: int = ...,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def block_sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    *,
    block_size: int = ...,
    return_residual: bool,
    **keywords: Unpack[_Keywords],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


def block_sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    *,
    block_size: int = BLOCK_SIZE,
    scale: float | None = None,
    segment_ids: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    context_parallel: ContextParallel | None = None,
    deterministic: bool = False,
    implementation: Implementation = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Causal attention over the given blocks, `[B, T, Hi, K]`, with no index branch.

    The other arguments are those of `sparse_attention`.

    Returns:
      The output, `[B, T, Hq, D]` in the query's dtype. With `return_residual`, also the natural log
      of the softmax's denominator, sinks included, `[B, T, Hq]` float32 and differentiable. A row
      left with no key has output 0 and, without sinks, -inf there.
    """
    check_flag("return_residual", return_residual)
    operands = Operands(
        query, key, value, None, None, block_indices, segment_ids, query_offset, sinks
    )
    options = Options(
        block_size=block_size,
        scale=scale,
        context_parallel=context_parallel,
        deterministic=deterministic,
        implementation=implementation,
    )
    result = attend(operands, options, with_loss=False)
    return (result.out, result.lse) if return_residual else result.out


def _with_loss(
    result: Result,
) -> tuple[jax.Array, jax.Array] | tuple[jax.Array, jax.Array, SampledLoss]:
    if result.sampled_loss is None:
        return result.out, result.index_loss
    return result.out, result.index_loss, result.sampled_loss


def __getattr__(name: str) -> Any:
    """Import Flax only for those who use the layer."""
    if name in ("SparseAttention", "is_index_parameter"):
        return getattr(importlib.import_module("jax_msa.layers"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

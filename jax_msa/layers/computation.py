"""What the layer computes, for NNX and Linen alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_msa import core
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sampled_loss import SampledLoss
from jax_msa.layers import decoding
from jax_msa.layers.cache import StackedCache
from jax_msa.layers.inputs import checked_positions
from jax_msa.layers.options import LayerOptions, Mode, check_mode, operation_options, selection
from jax_msa.layers.parameters import INDEX_PARTS
from jax_msa.layers.projections import Heads, Parts, project, rotary_positions
from jax_msa.parallel import ContextParallel
from jax_msa.recall import Recall, measure_recall, oracle_blocks


class Attended(NamedTuple):
    out: jax.Array  # [B, T, out_features]
    index_loss: jax.Array  # [B, T]
    block_indices: jax.Array | None
    sampled_loss: SampledLoss | None
    cache: StackedCache | None

    def results(self, *, with_block_indices: bool, with_cache: bool) -> tuple[Any, ...]:
        """What the layer returns."""
        wanted = True, True, with_block_indices, self.sampled_loss is not None, with_cache
        return tuple(each for each, is_wanted in zip(self, wanted, strict=True) if is_wanted)


def attend(
    options: LayerOptions,
    parts: Parts,
    x: jax.Array,
    *,
    sinks: jax.Array | None,
    positions: jax.Array | None,
    segment_ids: jax.Array | None,
    mode: Mode | None,
    block_indices: jax.Array | None,
    loss_samples: int | None,
    context_parallel: ContextParallel | None,
    lengths: jax.Array | None,
    own_cache: StackedCache | None,
    stacked_cache: StackedCache | None,
    layer_idx: ArrayLike | None,
) -> Attended:
    """Project `x`, extend the cache if there is one, attend, and project the result."""
    mode = options.mode if mode is None else mode
    _check_mode(options, mode, block_indices is not None)
    settings = operation_options(
        options,
        warmup=mode != "sparse",
        context_parallel=context_parallel,
        loss_samples=loss_samples,
    )
    with_loss = options.index_branch and mode != "dense"
    cache = own_cache if stacked_cache is None else stacked_cache
    if stacked_cache is None and layer_idx is not None:
        raise ValueError("layer_idx names a layer of a stacked cache; pass that as cache")
    if cache is None and lengths is not None:
        raise ValueError("lengths is for decoding; otherwise mark padding with segment_ids")
    if cache is not None and context_parallel is not None:
        raise ValueError("decoding takes no context_parallel; shard the batch or the heads")
    if cache is not None and loss_samples is not None:
        raise ValueError("loss_samples is for training; decoding returns the whole index loss")
    if 0 in x.shape[:2]:
        empty = _without_tokens(options, parts, x, mode, block_indices, cache)
        return empty._replace(sampled_loss=_no_samples(empty.index_loss, loss_samples))

    if cache is None:
        positions = rotary_positions(x, positions, segment_ids, context_parallel)
        heads = project(options, parts, x, positions)
        operands = _operands(heads, with_loss, block_indices, sinks)
        operands = operands._replace(segment_ids=segment_ids)
        out, _, index_loss, blocks, sampled = core.attend(operands, settings, with_loss=with_loss)
    else:
        placement = decoding.place(options, cache, layer_idx, x, lengths, segment_ids)
        positions = placement.positions if positions is None else checked_positions(positions, x)
        heads = project(options, parts, x, positions)
        # A stacked cache keeps the sharding that it was made with, as a scan's carry must.
        if stacked_cache is None:
            cache = decoding.follow_keys(cache, heads)
        cache = decoding.extend(cache, placement, heads)
        heads |= _cached_heads(options, cache, heads["query"].dtype)
        out, _, index_loss, blocks, sampled = core.attend(
            _operands(heads, with_loss, block_indices, sinks),
            settings,
            with_loss=with_loss,
            visibility=placement.visibility,
        )

    out = _gated(options, parts, x, out.reshape(*x.shape[:2], -1))
    if not with_loss:
        index_loss = jnp.zeros_like(out[..., 0], jnp.float32)
        sampled = _no_samples(index_loss, loss_samples)
    if cache is not None:
        out, index_loss = (decoding.mask_unstored(each, placement) for each in (out, index_loss))
    y = parts["out"](out)
    y = y if options.dtype is None else y.astype(out.dtype)
    return Attended(y, index_loss, blocks, sampled, cache)


def recall(
    options: LayerOptions,
    parts: Parts,
    x: jax.Array,
    positions: jax.Array | None,
    segment_ids: jax.Array | None,
    samples: int,
) -> Recall:
    """`measure_recall` of the layer's own projections of `x`."""
    if not options.index_branch:
        raise ValueError("recall needs an index branch, but the layer has index_branch=False")
    heads = project(options, parts, x, rotary_positions(x, positions, segment_ids))
    operands = (heads[name] for name in ("query", "key", "index_query", "index_key"))
    return measure_recall(*operands, segment_ids=segment_ids, samples=samples, **selection(options))


def oracle(options: LayerOptions, parts: Parts, x: jax.Array) -> jax.Array:
    """`oracle_blocks` of the layer's own projections of `x`."""
    heads = project(options, parts, x, rotary_positions(x, None, None))
    selecting = operation_options(options)
    return oracle_blocks(heads["query"], heads["key"], options.num_index_heads, selecting)


def _check_mode(options: LayerOptions, mode: Mode, blocks_given: bool) -> None:
    check_mode(mode)
    if mode != "sparse" and blocks_given:
        raise ValueError(f"block_indices needs mode='sparse', but got mode={mode!r}")
    if not options.index_branch and not blocks_given and mode == "sparse":
        raise ValueError(
            "a layer with index_branch=False selects no blocks; pass another layer's "
            "block_indices, or mode='dense'"
        )


def _operands(
    heads: Heads, with_loss: bool, block_indices: jax.Array | None, sinks: jax.Array | None
) -> core.Operands:
    used = {name: head for name, head in heads.items() if with_loss or name not in INDEX_PARTS}
    return core.Operands(**used, block_indices=block_indices, sinks=sinks)


def _cached_heads(options: LayerOptions, cache: StackedCache, dtype: jnp.dtype) -> Heads:
    """The cache's arrays in the computation's `dtype`. Selection reads FP8 index keys as stored."""

    def is_read_as_stored(name: str, array: jax.Array) -> bool:
        selects_in_fp8 = name == "index_key" and options.selection_dtype is not None
        return selects_in_fp8 and array.dtype == jnp.float8_e4m3fn

    return {
        name: array if is_read_as_stored(name, array) else array.astype(dtype)
        for name, array in cache.heads.items()
    }


@usual_promotion()
def _gated(options: LayerOptions, parts: Parts, x: jax.Array, out: jax.Array) -> jax.Array:
    if not options.output_gate:
        return out
    return (out * jax.nn.sigmoid(parts["gate"](x))).astype(out.dtype)


def _no_samples(zero_loss: jax.Array, loss_samples: int | None) -> SampledLoss | None:
    """What `loss_samples` returns from a call that has no loss to sample."""
    return None if loss_samples is None else SampledLoss(zero_loss, zero_loss.astype(bool))


def _without_tokens(
    options: LayerOptions,
    parts: Parts,
    x: jax.Array,
    mode: Mode,
    block_indices: jax.Array | None,
    cache: StackedCache | None,
) -> Attended:
    """The empty results for an empty `x`."""
    y = parts["out"](parts["query"](x))  # The query has the shape of the attention's result.
    if mode == "sparse" and block_indices is None:
        shape = *x.shape[:2], options.num_index_heads, options.top_k_blocks
        block_indices = jnp.zeros(shape, jnp.int32)
    y = y if options.dtype is None else y.astype(options.dtype)
    return Attended(y, jnp.zeros(x.shape[:2], jnp.float32), block_indices, None, cache)

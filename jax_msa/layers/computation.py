"""What the layer computes between its input and its output projection, for NNX and Linen alike."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from jax_msa import core
from jax_msa.core.promotion import usual_promotion
from jax_msa.layers import cache as caches
from jax_msa.layers.options import (
    INDEX_PARTS,
    LayerOptions,
    head_shapes,
    operation_options,
    selection,
)
from jax_msa.layers.rotary import rotate
from jax_msa.parallel import ContextParallel
from jax_msa.recall import Recall, measure_recall

Mode = Literal["sparse", "warmup", "dense"]
Parts = Mapping[str, Callable[[jax.Array], jax.Array]]  # the projections and norms, by name
Heads = dict[str, jax.Array]  # the query, key, value, index query and index key, by name


class Attended(NamedTuple):
    out: jax.Array  # [B, T, Hq * D]
    index_loss: jax.Array  # [B, T]
    block_indices: jax.Array | None
    cache: caches.Cache | None


def check_input(x: jax.Array, in_features: int | None) -> None:
    if not hasattr(x, "ndim"):
        raise TypeError(f"x must be an array, but got a {type(x).__name__}")
    if x.ndim != 3 or in_features not in (None, x.shape[-1]):
        features = in_features or "features"
        raise ValueError(f"x must be [batch, tokens, {features}], but got {list(x.shape)}")


def attend(
    options: LayerOptions,
    parts: Parts,
    x: jax.Array,
    *,
    sinks: jax.Array | None,
    cache: caches.Cache | None,
    positions: jax.Array | None,
    segment_ids: jax.Array | None,
    mode: Mode,
    block_indices: jax.Array | None,
    context_parallel: ContextParallel | None,
    lengths: jax.Array | None,
) -> Attended:
    """Project `x`, extend the cache if there is one, and attend."""
    _check_mode(options, mode, block_indices is not None)
    settings = operation_options(
        options, warmup=mode != "sparse", context_parallel=context_parallel
    )
    batch, length, _ = x.shape
    if cache is None:
        if lengths is not None:
            raise ValueError("lengths is for decoding; otherwise mark padding with segment_ids")
        counts, query_offset = core.token_positions(x, segment_ids, context_parallel), None
    else:
        if segment_ids is not None or context_parallel is not None:
            raise ValueError(
                "decoding takes neither segment_ids nor context_parallel: give each document a "
                "batch row, padded on the right, and pass lengths"
            )
        counts = caches.next_slots(cache, batch, length)
        query_offset = counts[:, 0]

    heads = _project(options, parts, x, counts if positions is None else _checked(positions, x))
    if cache is not None:
        cache = caches.extend(cache, heads, lengths)
        heads |= caches.read(cache, heads["query"].dtype)
    with_loss = options.index_branch and mode != "dense"
    if not with_loss:
        heads = {name: head for name, head in heads.items() if name not in INDEX_PARTS}

    result = core.attend(
        core.Operands(
            **heads,
            block_indices=block_indices,
            segment_ids=segment_ids,
            query_offset=query_offset,
            sinks=sinks,
        ),
        settings,
        with_loss=with_loss,
    )
    out = result.out.reshape(batch, length, -1)
    index_loss = result.index_loss if with_loss else jnp.zeros_like(out[..., 0], jnp.float32)
    if cache is not None:
        out = jnp.where(counts[..., None] < heads["key"].shape[1], out, jnp.nan)
    return Attended(out, index_loss, result.block_indices, cache)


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
    counts = core.token_positions(x, segment_ids)
    heads = _project(options, parts, x, counts if positions is None else _checked(positions, x))
    operands = (heads[name] for name in ("query", "key", "index_query", "index_key"))
    return measure_recall(*operands, segment_ids=segment_ids, samples=samples, **selection(options))


def _check_mode(options: LayerOptions, mode: Mode, blocks_given: bool) -> None:
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {get_args(Mode)}, but got {mode!r}")
    if mode != "sparse" and blocks_given:
        raise ValueError(f"block_indices needs mode='sparse', but got mode={mode!r}")
    if not options.index_branch and not blocks_given and mode == "sparse":
        raise ValueError(
            "a layer with index_branch=False selects no blocks; pass another layer's "
            "block_indices, or mode='dense'"
        )


def _checked(positions: jax.Array, x: jax.Array) -> jax.Array:
    batch, length, _ = x.shape
    if isinstance(positions, str):
        raise TypeError(f"positions must be integers, but got {positions!r}; pass mode by keyword")
    positions = jnp.asarray(positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, but got {positions.dtype}")
    if positions.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(
            f"positions must be [{batch}, {length}] or [{length}], but got {list(positions.shape)}"
        )
    return jnp.atleast_2d(positions)


@usual_promotion()
def _project(options: LayerOptions, parts: Parts, x: jax.Array, positions: jax.Array) -> Heads:
    heads = {}
    for name, shape in head_shapes(options).items():
        # The index loss must not reshape the rest of the model: training diverges if it does.
        is_index = name in INDEX_PARTS
        flat = parts[name](jax.lax.stop_gradient(x) if is_index else x)
        head = flat.reshape(*x.shape[:2], *shape)
        if name != "value":
            if norm := parts.get(f"{name}_norm"):
                head = norm(head.astype(jnp.promote_types(head.dtype, jnp.float32)))
            channels = options.index_rotary_dim if is_index else options.rotary_dim
            head = rotate(head, positions, channels, options.rope_theta)
        heads[name] = head.astype(flat.dtype)
    return heads

"""A whole call, from unchecked arguments to results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_msa.core import autodiff
from jax_msa.core.blocks import accept_blocks, ascending, choose_blocks, padded
from jax_msa.core.context_parallel.accumulators import Accumulators, ByPlatform
from jax_msa.core.context_parallel.exchange import Exchanging, Strategy
from jax_msa.core.context_parallel.gathering import GatherKeys, GatherQueries
from jax_msa.core.context_parallel.ring import Ring
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.dispatch import Backend, choose_backend
from jax_msa.core.documents import visibility_of, whole_length
from jax_msa.core.operands import INDEX, MAIN, Operands, Result, check
from jax_msa.core.options import Options
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.remat import CONTEXT, SELECTION
from jax_msa.core.sampled_loss import sample_loss
from jax_msa.core.sharding.explicit_mesh import align, sharded_like
from jax_msa.core.sharding.split import Axes, head_parts, mesh_of
from jax_msa.core.transformations import Transformable
from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Primitives, Visibility

UNSORTED_QUERIES = 16
"""Sorted rows help many queries find the blocks that they share. Decoding skips the sort."""


def attend(
    operands: Operands,
    options: Options,
    *,
    with_loss: bool = True,
    visibility: Visibility | None = None,
) -> Result:
    """Attention over the given blocks, the selected ones, or in warm-up all visible keys.

    A caller that knows the `visibility`, as a decoding cache does, may pass it in place of segment
    ids and an offset.
    """
    required: tuple[str, ...] = MAIN + INDEX if with_loss else MAIN
    if options.warmup:
        operands = operands._replace(block_indices=None)
    elif not with_loss:
        required += ("block_indices",)
    operands = check(operands, required, options.selection_dtype)
    return _run(operands, visibility, options, choose_backend(operands, options))


def select(operands: Operands, options: Options) -> jax.Array:
    """The selection alone."""
    operands = check(operands, INDEX, options.selection_dtype)
    return _run(operands, None, options, choose_backend(operands, options)).block_indices


@functools.partial(jax.jit, static_argnums=(2, 3))
@usual_promotion()
def _run(
    operands: Operands, visibility: Visibility | None, options: Options, backend: Backend
) -> Result:
    shards = Shards.of(options.context_parallel, operands)
    given, operands = operands, align(operands, _axes_to_split(shards))
    if visibility is None:
        visibility = visibility_of(operands, shards)
    visibility = Visibility(*(sharded_like(each, operands.leading[0]) for each in visibility))
    operands, visibility = varying_like((operands, visibility), operands, visibility)
    primitives = _primitives(backend, operands, _strategy(shards, operands, options))

    blocks = block_indices = None
    if not options.warmup:
        key_count = whole_length(operands.leading[1], shards)
        blocks, block_indices = _blocks(primitives, operands, visibility, options, key_count)
    if operands.query is None:
        return Result(block_indices=block_indices)

    inputs = autodiff.Inputs(*operands[:5])
    if inputs.index_key is not None and backend.implementation != "xla":
        # The loss's kernels take no FP8 keys. A program that does not use the loss drops the cast.
        inputs = inputs._replace(index_key=inputs.index_key.astype(inputs.query.dtype))
    settings = autodiff.Settings(
        primitives,
        options.block_size,
        _scale(options.scale, inputs.query),
        _scale(options.index_scale, inputs.index_query),
        options.deterministic,
    )
    out, lse, divergence = autodiff.attention(settings, inputs, blocks, visibility)
    loss = sampled_loss = None
    if divergence is not None:
        loss = sharded_like(divergence.mean(axis=2), given.query)
    if divergence is not None and options.loss_samples is not None:
        on_samples = _primitives(backend, operands, GatherQueries(shards) if shards else None)
        settings = settings._replace(primitives=on_samples)
        sampled_loss = sample_loss(
            settings, inputs, lse, blocks, visibility, options.loss_samples, shards
        )
        sampled_loss = jax.tree.map(lambda each: sharded_like(each, given.query), sampled_loss)
    if operands.sinks is not None:
        out, lse = _add_sinks(out, lse, operands.sinks)
    out, lse = sharded_like(out, given.query), sharded_like(lse, given.query)
    return Result(out, lse, loss, block_indices, sampled_loss)


def _axes_to_split(shards: Shards | None) -> Axes:
    """The mesh axes over which this call, and not its caller, cuts the sequence into shards."""
    return () if shards is None or shards.manual else shards.axes


def _strategy(shards: Shards | None, operands: Operands, options: Options) -> Strategy | None:
    if shards is None:
        return None
    if shards.parallel.strategy == "ring":
        return Ring.of(shards, operands, options.block_size)
    return GatherKeys(shards)


def _primitives(backend: Backend, operands: Operands, strategy: Strategy | None) -> Primitives:
    """The backend under `vmap` and on meshes. Keys are exchanged where `strategy`'s axes bind."""
    parts = head_parts(operands)
    if strategy is None:
        return Transformable(backend, backend, parts)
    shards = strategy.shards
    accumulates = isinstance(strategy, Ring) and not _may_split_a_selection(shards, operands)

    def exchanging(backend: Backend) -> Primitives:
        local = Transformable(backend, backend, parts) if shards.manual else backend
        on_kernels = accumulates and backend.implementation == "cuda"
        return Exchanging(local, strategy, Accumulators(local) if on_kernels else None)

    if accumulates and backend.implementation is None:
        on_cuda = exchanging(dataclasses.replace(backend, implementation="cuda"))
        on_shard: Primitives = ByPlatform(on_cuda, exchanging(Backend("xla")), shards)
    else:
        on_shard = exchanging(backend)
    return on_shard if shards.manual else Transformable(on_shard, backend, parts, shards.axes)


def _may_split_a_selection(shards: Shards, operands: Operands) -> bool:
    """Whether a `shard_map` leaves over axes that may split heads which share one row of blocks.

    An accumulator's lists follow the heads of the blocks, and so could not be split alike.
    """
    mesh, blocks = mesh_of(operands), operands.block_indices
    has_free_axes = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes + mesh.explicit_axes)
    is_shared = blocks is not None and blocks.shape[2] < head_parts(operands)
    return shards.manual and has_free_axes and is_shared


def _blocks(
    primitives: Primitives,
    operands: Operands,
    visibility: Visibility,
    options: Options,
    key_count: int,
) -> tuple[jax.Array, jax.Array]:
    """The blocks to attend to, and the same in rows as long as the caller asked for.

    The first are no more than the keys can fill, so that a huge `top_k_blocks` costs nothing.
    """
    existing = -(-key_count // options.block_size)
    if operands.block_indices is not None:
        count = operands.block_indices.shape[-1]
        blocks = accept_blocks(operands.block_indices, visibility, options.block_size)
        blocks = blocks[..., :existing]
    else:
        count = options.top_k_blocks
        if count > existing:  # Every visible block is selected, so none needs a score.
            options = dataclasses.replace(
                options, top_k_blocks=existing, local_blocks=existing, init_blocks=0
            )
        index_query, index_key = operands.index_query, operands.index_key
        blocks = choose_blocks(primitives, index_query, index_key, visibility, options)
        if blocks.shape[1] <= UNSORTED_QUERIES:
            blocks = _named_selection(blocks)
            return blocks, padded(ascending(blocks), count)
        blocks = ascending(blocks)
    blocks = _named_selection(blocks)
    return blocks, padded(blocks, count)


def _named_selection(blocks: jax.Array) -> jax.Array:
    return checkpoint_name(checkpoint_name(blocks, SELECTION), CONTEXT)


def _scale(given: float | None, query: jax.Array | None) -> float:
    if given is not None:
        return given
    return 1.0 if query is None else float(query.shape[-1] ** -0.5)


@functools.partial(jax.checkpoint, prevent_cse=False)  # saves no float32 copy of the output
def _add_sinks(out: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One more logit in each head's denominator."""
    sinks = sinks.astype(jnp.float32)
    empty = lse == -jnp.inf
    lse = jnp.where(empty, 0, lse)
    kept = jax.nn.sigmoid(lse - sinks)[..., None]
    scaled = out.astype(jnp.float64 if out.dtype == jnp.float64 else jnp.float32) * kept
    return scaled.astype(out.dtype), jnp.where(empty, sinks, jnp.logaddexp(lse, sinks))

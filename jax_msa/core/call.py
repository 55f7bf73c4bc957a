"""A whole call, from unchecked arguments to results."""

import functools

import jax
import jax.numpy as jnp

from jax_msa.core import autodiff
from jax_msa.core.blocks import blocks_to_attend
from jax_msa.core.context_parallel.exchange import Strategy
from jax_msa.core.context_parallel.gathering import GatherKeys, GatherQueries
from jax_msa.core.context_parallel.ring import Ring
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.dispatch import Backend, choose_backend
from jax_msa.core.operands import INDEX, MAIN, Operands, Result, check
from jax_msa.core.options import Options
from jax_msa.core.placement import as_given, place
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sampled_loss import sample_loss
from jax_msa.primitives import Visibility


def attend(
    operands: Operands,
    options: Options,
    *,
    with_loss: bool = True,
    visibility: Visibility | None = None,
    shards: Shards | None = None,
) -> Result:
    """Attention over the given blocks, the selected ones, or in warm-up all visible keys.

    A caller that knows the `visibility`, as a decoding cache does, may pass it in place of segment
    ids and an offset. A simulation may pass `shards` in place of those that the mesh gives.
    """
    required: tuple[str, ...] = MAIN + INDEX if with_loss else MAIN
    if options.warmup:
        operands = operands._replace(block_indices=None)
    elif not with_loss:
        required += ("block_indices",)
    operands = check(operands, required, options.selection_dtype)
    return _run(operands, visibility, options, choose_backend(operands, options), shards)


def select(operands: Operands, options: Options) -> jax.Array:
    """The selection alone."""
    operands = check(operands, INDEX, options.selection_dtype)
    return _run(operands, None, options, choose_backend(operands, options), None).block_indices


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
@usual_promotion()
def _run(
    given: Operands,
    visibility: Visibility | None,
    options: Options,
    backend: Backend,
    shards: Shards | None,
) -> Result:
    shards = shards or Shards.of(options.context_parallel, given)
    from_cache = visibility is not None
    operands, visibility, key_count = place(given, visibility, shards)
    primitives = backend.primitives(operands, _strategy(shards, operands, options))

    blocks = block_indices = None
    if not options.warmup:
        blocks, block_indices = blocks_to_attend(
            primitives, operands, visibility, options, key_count
        )
    if operands.query is None:
        return Result(block_indices=block_indices)

    inputs = autodiff.Inputs._make((*operands[:4], backend.index_key_for_loss(operands)))
    static = autodiff.Static(
        primitives,
        options.block_size,
        _scale(options.scale, inputs.query),
        _scale(options.index_scale, inputs.index_query),
        options.deterministic,
        packed=from_cache or operands.segment_ids is not None,
        from_cache=from_cache,
    )
    out, lse, divergence = autodiff.attention(static, inputs, blocks, visibility)
    loss = None if divergence is None else divergence.mean(axis=2)
    sampled = None
    if loss is not None and options.loss_samples is not None:
        on_samples = backend.primitives(operands, GatherQueries(shards) if shards else None)
        static = static._replace(primitives=on_samples)
        sampled = sample_loss(static, inputs, lse, blocks, visibility, options.loss_samples, shards)
    if operands.sinks is not None:
        out, lse = _add_sinks(out, lse, operands.sinks)
    return as_given(Result(out, lse, loss, block_indices, sampled), given.query)


def _strategy(shards: Shards | None, operands: Operands, options: Options) -> Strategy | None:
    if shards is None:
        return None
    if shards.parallel.strategy == "ring":
        return Ring.of(shards, operands, options.block_size)
    return GatherKeys(shards)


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

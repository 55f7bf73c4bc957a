"""A whole call, from unchecked arguments to results."""

import dataclasses
import functools
from typing import cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_msa.core import autodiff
from jax_msa.core.blocks import accept_blocks, choose_blocks
from jax_msa.core.context_parallel.exchange import Exchanging
from jax_msa.core.context_parallel.positions import axis_sizes
from jax_msa.core.dispatch import Backend, choose_backend
from jax_msa.core.documents import visibility_of
from jax_msa.core.operands import INDEX, MAIN, Operands, Result, check
from jax_msa.core.options import Options
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.remat import CONTEXT, SELECTION
from jax_msa.core.sharding.explicit_mesh import align, sharded_like
from jax_msa.core.sharding.split import head_parts
from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Primitives


def attend(operands: Operands, options: Options, *, with_loss: bool = True) -> Result:
    """Attention over the given blocks, the selected ones, or in warm-up all visible keys."""
    required: tuple[str, ...] = MAIN + INDEX if with_loss else MAIN
    if options.warmup:
        operands = operands._replace(block_indices=None)
    elif not with_loss:
        required += ("block_indices",)
    operands = check(operands, required)
    return _run(operands, options, choose_backend(operands, options))


def select(operands: Operands, options: Options) -> jax.Array:
    """The selection alone."""
    operands = check(operands, INDEX)
    return _run(operands, options, choose_backend(operands, options)).block_indices


@functools.partial(jax.jit, static_argnums=(1, 2))
@usual_promotion()
def _run(operands: Operands, options: Options, backend: Backend) -> Result:
    given, operands = operands, align(operands)
    primitives = cast(Primitives, dataclasses.replace(backend, head_parts=head_parts(operands)))
    if (parallel := options.context_parallel) is not None:
        primitives = Exchanging(primitives, parallel, axis_sizes(parallel))
    visibility = visibility_of(operands, parallel)
    operands = varying_like(operands, visibility)
    inputs = autodiff.Inputs(*operands[:5])

    blocks = None
    if operands.block_indices is not None:
        blocks = accept_blocks(operands.block_indices, visibility, options.block_size)
    elif not options.warmup:
        index_query, index_key = operands.index_query, operands.index_key
        blocks = choose_blocks(primitives, index_query, index_key, visibility, options)
    if blocks is not None:
        blocks = checkpoint_name(checkpoint_name(blocks, SELECTION), CONTEXT)
    if operands.query is None:
        return Result(block_indices=blocks)

    settings = autodiff.Settings(
        primitives,
        options.block_size,
        _scale(options.scale, inputs.query),
        _scale(options.index_scale, inputs.index_query),
        options.deterministic,
    )
    out, lse, divergence = autodiff.attention(settings, inputs, blocks, visibility)
    if operands.sinks is not None:
        out, lse = _add_sinks(out, lse, operands.sinks)
    loss = None if divergence is None else divergence.mean(axis=2)
    return Result(sharded_like(out, given.query), sharded_like(lse, given.query), loss, blocks)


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
    scaled = out.astype(jnp.result_type(out.dtype, kept.dtype)) * kept
    return scaled.astype(out.dtype), jnp.where(empty, sinks, jnp.logaddexp(lse, sinks))

"""The one `custom_vjp`: attention and the index loss over blocks that are already chosen.

It works with symbolic zeros, so a result that the program does not use costs nothing: its forward
primitive is dead code, and the backward is not asked for its branch. The backward does not need the
loss's value, so that is dead code too in a step that only differentiates it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_msa.core.forwarding import mapped_together, prefer_by_product
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.remat import CONTEXT
from jax_msa.primitives import FEW_QUERIES, LossCotangent, OutputCotangent, Primitives, Visibility
from jax_msa.quarantine import finite, quarantine, spoil


class Static(NamedTuple):
    """What the `custom_vjp` does not trace."""

    primitives: Primitives
    block_size: int
    scale: float
    index_scale: float
    deterministic: bool
    packed: bool  # Whether a row may hold several documents.
    from_cache: bool  # A decoding cache's values are finite already, but its keys may hold NaN.


class Inputs(NamedTuple):
    """The differentiable operands. Without the index branch there is no loss."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    index_query: jax.Array | None
    index_key: jax.Array | None


class Outputs(NamedTuple):
    """The results, before sinks."""

    out: jax.Array  # [B, T, Hq, D]
    lse: jax.Array  # [B, T, Hq]
    divergence: jax.Array | None  # [B, T, Hi]


class Residuals(NamedTuple):
    """What the forward pass saves for the backward pass.

    `out` serves the main branch's gradients, and `index_lse` the index branch's. If a branch is not
    differentiated, its field holds a placeholder of another rank. It cannot be None: JAX traces
    `_forward` for each choice of differentiated operands, but keeps only the latest residuals' tree
    and `vmap` axes, so those must be the same for every choice.
    """

    inputs: Inputs
    blocks: jax.Array | None
    visibility: Visibility
    lse: jax.Array
    out: jax.Array
    index_lse: jax.Array

    @property
    def has_out(self) -> bool:
        return self.out.ndim == 4

    @property
    def has_index_lse(self) -> bool:
        return self.index_lse.ndim == 3


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attention(
    static: Static, inputs: Inputs, blocks: jax.Array | None, visibility: Visibility
) -> Outputs:
    """Attention over `blocks`, or over all visible keys if that is None."""
    if not static.from_cache and (blocks is None or blocks.shape[1] > FEW_QUERIES):
        inputs = _quarantined(static, inputs)
    return _evaluate(static, inputs, blocks, visibility, with_index_lse=False)[0]


def divergence(
    static: Static,
    inputs: Inputs,
    lse: jax.Array,
    blocks: jax.Array | None,
    visibility: Visibility,
) -> tuple[jax.Array, jax.Array]:
    """Each index head's KL divergence and LSE, `[B, T, Hi]`: values alone, with no gradient."""
    assert inputs.index_query is not None
    assert inputs.index_key is not None
    cross, mass, index_lse = static.primitives.loss_terms(
        inputs.query,
        inputs.key,
        lse,
        inputs.index_query,
        inputs.index_key,
        blocks,
        visibility,
        block_size=static.block_size,
        scale=static.scale,
        index_scale=static.index_scale,
    )
    return jnp.where(index_lse == -jnp.inf, 0, cross + mass * index_lse + (1 - mass)), index_lse


def _quarantined(static: Static, inputs: Inputs) -> Inputs:
    if not static.packed:
        return inputs
    key, value = quarantine(inputs.key, inputs.value)
    return inputs._replace(key=key, value=value, index_key=jax.tree.map(spoil, inputs.index_key))


def _evaluate(
    static: Static,
    inputs: Inputs,
    blocks: jax.Array | None,
    visibility: Visibility,
    with_index_lse: bool,
) -> tuple[Outputs, jax.Array | None]:
    """The results and, if wanted, the index scores' LSE, which the loss's gradient needs."""
    query, key, value, index_query, index_key = inputs
    out, lse = static.primitives.attend(
        query, key, value, blocks, visibility, block_size=static.block_size, scale=static.scale
    )
    if index_query is not None and index_key is not None:
        out, lse, *_ = mapped_together(out, lse, index_query, index_key)
    out, lse = checkpoint_name(out, CONTEXT), checkpoint_name(lse, CONTEXT)
    if index_query is None or index_key is None:
        return Outputs(out, lse, None), None
    loss, index_lse = divergence(static, inputs, lse, blocks, visibility)
    if not with_index_lse:
        return Outputs(out, lse, checkpoint_name(loss, CONTEXT)), None
    alone = static.primitives.index_lse(
        index_query,
        index_key,
        blocks,
        visibility,
        block_size=static.block_size,
        index_scale=static.index_scale,
    )
    # The loss's own LSE would keep the teacher's pass alive in a step that does not read the loss.
    # In one that does, it saves a pass, and has XLA finish the loss before the gradients, which
    # may then overwrite donated operands.
    loss, index_lse = prefer_by_product(loss, index_lse, alone)
    return Outputs(out, lse, checkpoint_name(loss, CONTEXT)), checkpoint_name(index_lse, CONTEXT)


@usual_promotion()
def _forward(static: Static, *primals: Any) -> tuple[Outputs, Residuals]:
    inputs, blocks, visibility = custom_vjp_primal_tree_values(primals)
    perturbed = [primal is not None and primal.perturbed for primal in primals[0]]
    outputs, index_lse = _evaluate(
        static, _quarantined(static, inputs), blocks, visibility, any(perturbed[3:])
    )
    # The placeholders are arrays that are saved anyway, so they take no memory.
    out = outputs.out if any(perturbed[:3]) else outputs.lse
    index_lse = outputs.out if index_lse is None else index_lse
    return outputs, Residuals(inputs, blocks, visibility, outputs.lse, out, index_lse)


@usual_promotion()
def _backward(static: Static, saved: Residuals, cotangents: Any) -> tuple[Any, None, None]:
    d_out, d_lse, d_divergence = (
        None if isinstance(cotangent, SymbolicZero) else cotangent for cotangent in cotangents
    )
    if static.packed:  # The saved LSEs bring any NaN in these to their own document.
        query, key, value, index_query, index_key = saved.inputs
        key, value, index_key = jax.tree.map(finite, (key, value, index_key))
        saved = saved._replace(inputs=Inputs(query, key, value, index_query, index_key))
    output = _output_cotangent(saved, d_out, d_lse)
    loss = _loss_cotangent(saved, d_divergence)
    if output is None and loss is None:
        return None, None, None
    gradients = static.primitives.gradients(
        saved.inputs.query,
        saved.inputs.key,
        saved.lse,
        output,
        loss,
        saved.blocks,
        saved.visibility,
        block_size=static.block_size,
        scale=static.scale,
        index_scale=static.index_scale,
        deterministic=static.deterministic,
    )
    narrowed = (
        None if gradient is None or operand is None else gradient.astype(operand.dtype)
        for gradient, operand in zip(gradients, saved.inputs, strict=True)
    )
    return Inputs._make(narrowed), None, None


def _output_cotangent(
    saved: Residuals, d_out: jax.Array | None, d_lse: jax.Array | None
) -> OutputCotangent | None:
    if not saved.has_out or (d_out is None and d_lse is None):
        return None
    if d_out is None:
        d_out, delta = jnp.zeros_like(saved.out), jnp.zeros_like(saved.lse)
    else:
        delta = jnp.sum(saved.out.astype(jnp.float32) * d_out.astype(jnp.float32), axis=-1)
    if d_lse is not None:
        # Whatever the caller made of an empty row's -inf must not reach the keys.
        delta -= jnp.where(saved.lse == -jnp.inf, 0, d_lse)
    return OutputCotangent(saved.inputs.value, d_out, delta)


def _loss_cotangent(saved: Residuals, d_divergence: jax.Array | None) -> LossCotangent | None:
    if not saved.has_index_lse or d_divergence is None:
        return None
    *_, index_query, index_key = saved.inputs
    assert index_query is not None
    assert index_key is not None
    return LossCotangent(index_query, index_key, saved.index_lse, d_divergence)


attention.defvjp(_forward, _backward, symbolic_zeros=True)

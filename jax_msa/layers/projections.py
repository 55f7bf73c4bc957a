"""From a layer's input to the operands of attention: projections, norms and rotation."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_msa import core
from jax_msa.core.promotion import usual_promotion
from jax_msa.layers.inputs import checked_positions
from jax_msa.layers.norms import NormParameters, inverse_rms
from jax_msa.layers.options import IndexerOptions, LayerOptions
from jax_msa.layers.parameters import INDEX_PARTS, head_shapes, norm_sizes
from jax_msa.layers.rotary import rotate
from jax_msa.parallel import ContextParallel

Parts = Mapping[str, Any]  # the projections and norms, by name; a norm may be `NormParameters`
Heads = dict[str, jax.Array]  # the query, key, value, index query and index key, by name


def rotary_positions(
    x: jax.Array,
    positions: jax.Array | None,
    segment_ids: jax.Array | None,
    context_parallel: ContextParallel | None = None,
) -> jax.Array:
    """The given positions, or else each token's count within its document."""
    counts = core.token_positions(x, segment_ids, context_parallel)  # also checks its arguments
    return counts if positions is None else checked_positions(positions, x)


@usual_promotion()
def project(options: IndexerOptions, parts: Parts, x: jax.Array, positions: jax.Array) -> Heads:
    """The operands that `options` call for, each `[B, T, heads, channels]`, in one dtype."""
    shapes, norms = head_shapes(options), norm_sizes(options)
    # The index loss must not reshape the rest of the model: training diverges if it does.
    flat = {
        name: parts[name](jax.lax.stop_gradient(x) if name in INDEX_PARTS else x) for name in shapes
    }
    dtype = _common_dtype(options, x, flat)

    def finish(name: str) -> jax.Array:
        head = flat[name].reshape(*x.shape[:2], *shapes[name])
        if name == "value":
            return head
        channels = options.index_rotary_dim
        if name not in INDEX_PARTS and isinstance(options, LayerOptions):
            channels = options.rotary_dim
        rope = options.rope_theta, options.rope_scaling, options.rope_frequencies
        if (size := norms.get(f"{name}_norm")) is None:
            return rotate(head, positions, channels, *rope)
        norm, head = parts[f"{name}_norm"], head.astype(jnp.promote_types(head.dtype, jnp.float32))
        is_per_head = size == head.shape[3]
        if not isinstance(norm, NormParameters):
            normed = norm(head if is_per_head else jax.lax.collapse(head, 2))
            return rotate(normed.reshape(head.shape), positions, channels, *rope)
        factor = inverse_rms(head, norm.epsilon, (3,) if is_per_head else (2, 3))
        weights = norm.scale.reshape(-1, head.shape[3])
        return factor * rotate(head, positions, channels, *rope, weights)

    return {name: finish(name).astype(dtype) for name in shapes}


def _common_dtype(options: IndexerOptions, x: jax.Array, projected: Heads) -> jnp.dtype:
    """The layer's dtype. An adapter round a projection, such as `nnx.LoRA`, may return another."""
    if options.dtype is not None:
        return jax.dtypes.canonicalize_dtype(options.dtype)
    dtypes = {array.dtype for array in projected.values()}
    return dtypes.pop() if len(dtypes) == 1 else jnp.result_type(x.dtype, options.param_dtype)

"""An optimiser for the decoder."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jax_msa.layers import is_index_parameter
from jax_msa.models.decoder import Decoder
from jax_msa.models.lora import has_lora

_B1, _B2 = 0.9, 0.95


def make_optimizer(
    model: Decoder, rate: float, steps: int, *, index_only: bool = False, weight_decay: float = 0.0
) -> "nnx.Optimizer[Decoder]":
    """AdamW, with a rate that rises for a tenth of the `steps` and then falls to a tenth.

    It computes in float32 whatever the parameters' dtype. After `add_lora` it trains only the
    adapters and the index branches.

    Args:
        index_only: Train the index branches, and freeze the rest of the model. Their matrices then
            take Muon's steps, each `rate` times the matrix's own size, and the rate falls to 0.
        weight_decay: For matrices. Norms and biases do not decay.
    """
    if not (0 <= rate < math.inf and 0 <= weight_decay < math.inf):
        raise ValueError(
            f"rate and weight_decay must be finite and at least 0, not {rate} and {weight_decay}"
        )
    if not steps >= 1:
        raise ValueError(f"steps must be at least 1, but got {steps}")
    rise = max(steps // 10, 1)
    final = 0 if index_only else rate / 10
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, rise, steps + 1, final)
    steps_of = [_muon_for_matrices() if index_only else optax.scale_by_adam(b2=_B2)]
    if weight_decay:
        steps_of.append(optax.add_decayed_weights(weight_decay, _are_matrices))
    adam = optax.chain(*steps_of, optax.scale_by_learning_rate(schedule))
    adam = optax.chain(optax.clip_by_global_norm(1.0), adam)

    def labels(parameters: Any) -> Any:
        return jax.tree.map_with_path(is_index_parameter, parameters)

    # Clipped together, the index branch's gradients would scale those of the rest of the model.
    apart = optax.partition({True: adam, False: adam}, labels)
    trained: Any = nnx.Param
    if index_only:
        trained = is_index_parameter
    elif has_lora(model):
        trained = nnx.Any(nnx.LoRAParam, is_index_parameter)
    is_narrow = any(map(_is_narrow, jax.tree.leaves(nnx.state(model, trained))))
    return nnx.Optimizer(model, _in_float32(apart) if is_narrow else apart, wrt=trained)


def _muon_for_matrices() -> optax.GradientTransformation:
    """Adam's direction and state, but for stacked matrices the momentum made orthogonal.

    A few channels of a layer's input are far larger than the rest, and under Adam the others learn
    slowly. An orthogonal step moves as far along every direction.
    """
    adam = optax.scale_by_adam(_B1, _B2)

    def direction(own: jax.Array, gradient: jax.Array, mean: jax.Array, now: jax.Array) -> Any:
        if own.ndim < 3:
            return own
        step = _orthogonalized(_B1 * mean + (1 - _B1) * gradient)
        norm = jnp.linalg.norm(now, axis=(1, 2), keepdims=True)
        return step * norm / math.sqrt(min(now.shape[1:]))

    def update(gradients: Any, state: Any, parameters: Any) -> tuple[Any, Any]:
        updates, state = adam.update(gradients, state)
        return jax.tree.map(direction, updates, gradients, state.mu, parameters), state

    return optax.GradientTransformation(adam.init, update)


def _orthogonalized(matrices: jax.Array) -> jax.Array:
    """`[layers, m, n]` with singular values near 1, by Muon's five Newton-Schulz steps."""

    def iterate(x: jax.Array) -> jax.Array:
        x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-20
        for _ in range(5):
            square = x.mT @ x
            x = 3.4445 * x + x @ (2.0315 * square @ square - 4.775 * square)
        return x

    if explicit := jax.sharding.get_abstract_mesh().explicit_axes:
        sharding = jax.typeof(matrices).sharding
        return jax.sharding.auto_axes(iterate, axes=explicit, out_sharding=sharding)(matrices)
    return iterate(matrices)


def _is_narrow(parameter: jax.Array) -> bool:
    return parameter.dtype.itemsize < 4


def _are_matrices(parameters: Any) -> Any:
    def is_matrix(path: Any, array: jax.Array) -> bool:
        return array.ndim == (3 if path[0].key == "blocks" else 2)  # Layers are stacked.

    return jax.tree.map_with_path(is_matrix, parameters)


class _Float32State(NamedTuple):
    inner: Any
    remainders: Any  # what rounding took from each 16-bit parameter; None for a wider one


def _in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """`inner` on float32 numbers. Updates too small for a 16-bit parameter add up beside it."""

    def widened(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)

    def init(parameters: Any) -> _Float32State:
        remainders = [
            jnp.zeros_like(each, jnp.float32) if _is_narrow(each) else None
            for each in jax.tree.leaves(parameters)
        ]
        return _Float32State(inner.init(widened(parameters)), remainders)

    def update(gradients: Any, state: _Float32State, parameters: Any) -> tuple[Any, _Float32State]:
        updates, inner_state = inner.update(widened(gradients), state.inner, widened(parameters))
        updates, structure = jax.tree.flatten(updates)
        pairs = map(_rounded_update, jax.tree.leaves(parameters), updates, state.remainders)
        updates, remainders = zip(*pairs, strict=True)
        return jax.tree.unflatten(structure, updates), _Float32State(inner_state, list(remainders))

    return optax.GradientTransformation(init, update)


def _rounded_update(
    parameter: jax.Array, update: jax.Array, remainder: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """The part of `update + remainder` that the parameter's dtype can take, and the rest."""
    if remainder is None:
        return update, None
    bits = jnp.finfo(parameter.dtype)
    start, wanted = parameter.astype(jnp.float32), update + remainder
    # XLA may drop a cast to 16 bits and back, but not this.
    taken = jax.lax.reduce_precision(start + wanted, bits.nexp, bits.nmant) - start
    return taken, wanted - taken

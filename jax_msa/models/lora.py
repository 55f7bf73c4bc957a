"""Low-rank adaptation (LoRA) of the decoder's stacked layers."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_msa.checks import check_size
from jax_msa.layers import is_index_parameter
from jax_msa.models.decoder import Decoder
from jax_msa.models.sharding import constrain, parameter_spec


class Adapter(nnx.Module):
    """A stacked `nnx.Linear`, plus `scale * x @ lora_a @ lora_b`. The names are `nnx.LoRA`'s."""

    def __init__(self, base_module: nnx.Linear, rank: int, scale: float, key: jax.Array) -> None:
        layers, inputs, self.out_features = base_module.kernel.shape
        self.base_module, self.scale = base_module, scale
        bound = inputs**-0.5
        a = jax.random.uniform(key, (layers, inputs, rank), jnp.float32, -bound, bound)
        b = jnp.zeros((layers, rank, self.out_features), jnp.float32)
        self.lora_a, self.lora_b = (
            nnx.LoRAParam(constrain(each, parameter_spec(each.shape))) for each in (a, b)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.base_module(x)
        a, b = (each.astype(y.dtype) for each in (self.lora_a[...], self.scale * self.lora_b[...]))
        return y + x.astype(y.dtype) @ a @ b


def add_lora(model: Decoder, rank: int, *, alpha: float | None = None, seed: int = 0) -> None:
    """Give every projection of the attention and the feed-forward network an adapter, in place.

    The index branch must follow the attention that the adapters change. So its own parameters
    become `nnx.LoRAParam`s too, and any trainer of those trains it in full.

    Args:
        rank: Of each adapter.
        alpha: An adapter's output is scaled by `alpha / rank`, which is 1 by default.
        seed: Draws the adapters, which start with no effect.
    """
    check_size("rank", rank)
    if alpha is not None and not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive and finite, but got {alpha}")
    if has_lora(model):
        raise ValueError("the model has adapters already; merge_lora gives one without them")
    scale, rngs = 1.0 if alpha is None else alpha / rank, nnx.Rngs(seed)
    for owner, name, part in _parts(model):
        if isinstance(part, nnx.Linear) and not is_index_parameter([name]):
            setattr(owner, name, Adapter(part, rank, scale, rngs.params()))
    _retype_index(model, nnx.LoRAParam)


def merge_lora(model: Decoder) -> Decoder:
    """A model with the adapters added into its kernels. It shares all other arrays with `model`."""
    if not has_lora(model):
        return model
    merged = nnx.clone(model)
    for owner, name, part in _parts(merged):
        if isinstance(part, Adapter | nnx.LoRA):
            base: Any = part.base_module
            b = getattr(part, "scale", 1) * part.lora_b[...]
            base.kernel.set_value(_plus_product(base.kernel[...], part.lora_a[...], b))
            setattr(owner, name, base)
    _retype_index(merged, nnx.Param)
    return merged


def has_lora(model: Decoder) -> bool:
    return bool(jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))


def _parts(model: Decoder) -> Iterator[tuple[nnx.Module, str, Any]]:
    """The attributes of the block and its attention, each with its owner and its name."""
    for owner in (model.blocks, model.blocks.attention):
        for name, part in sorted(vars(owner).items()):
            yield owner, name, part


def _retype_index(model: Decoder, kind: type[nnx.Param[Any]]) -> None:
    for _, name, part in _parts(model):
        if is_index_parameter([name]):
            field = "kernel" if isinstance(part, nnx.Linear) else "scale"
            setattr(part, field, kind(getattr(part, field)[...]))


@jax.jit
def _plus_product(kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`kernel + a @ b`, of which each device computes only its own shard."""
    _, rows, columns = spec = parameter_spec(kernel.shape)
    a, b = constrain(a, jax.P(None, rows, None)), constrain(b, jax.P(None, None, columns))
    product = jnp.matmul(a, b, precision="highest")
    return constrain((kernel + product).astype(kernel.dtype), spec)

"""Rules that let JAX map, shard and differentiate a program that calls a primitive."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.core.sharding.auto_mesh import on_auto_mesh
from jax_msa.core.sharding.explicit_mesh import on_explicit_mesh
from jax_msa.manual_axes import varying_like


def batched(function: Callable[..., Any], head_unit: int, axes: int = 1) -> Callable[..., Any]:
    """A primitive of arrays with `axes` batch axes, which meshes may split and `vmap` adds to.

    The axes are merged into one only on each device, since a merged axis could not be sharded.
    """

    def folded(*arrays: Any) -> Any:
        batch = jax.tree.leaves(arrays)[0].shape[:axes]
        if not math.prod(batch):  # `vmap` over an empty axis
            rows = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(1, *a.shape[axes:])), arrays)
            types = jax.eval_shape(function, *rows)
            empty = jax.tree.map(lambda a: jnp.zeros((*batch, *a.shape[1:]), a.dtype), types)
            return varying_like(empty, arrays)
        results = function(*jax.tree.map(lambda array: lax.collapse(array, 0, axes), arrays))
        return jax.tree.map(lambda array: array.reshape(*batch, *array.shape[1:]), results)

    # The `vmap` rule is outermost: jax 0.10 gathers the mapped axis of a `shard_map` that it maps.
    sharded = on_explicit_mesh(on_auto_mesh(folded, axes, head_unit), axes)
    mappable = jax.custom_batching.custom_vmap(sharded)

    @mappable.def_vmap
    def rule(size: int, mapped: list[Any], *arrays: Any) -> tuple[Any, Any]:
        def spread(array: jax.Array, is_mapped: bool) -> jax.Array:
            return array if is_mapped else lax.broadcast(array, (size,))

        wider = batched(function, head_unit, axes + 1)
        results = wider(*jax.tree.map(spread, list(arrays), mapped))
        return results, jax.tree.map(lambda _: True, results)

    return mappable


def without_derivatives(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only a derivative of the `custom_vjp`'s own rules can reach a primitive."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            "jax_msa's attention has first derivatives in reverse mode (jax.grad, jax.vjp) only; "
            "second derivatives are not supported."
        )

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded

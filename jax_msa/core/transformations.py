"""Rules that let JAX map, shard and differentiate a program that calls a primitive."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sharding.auto_mesh import on_auto_mesh
from jax_msa.core.sharding.explicit_mesh import on_explicit_mesh
from jax_msa.core.sharding.split import Partitionable
from jax_msa.core.wrapper import Bound, Wrapper
from jax_msa.manual_axes import Axes, varying_like
from jax_msa.primitives import Primitives


@dataclasses.dataclass(frozen=True)
class Transformable(Wrapper):
    """Primitives that work under `vmap` and on meshes. See `Partitionable` for the fields."""

    on_shard: Primitives
    unsplit: Primitives
    head_parts: int  # The most shards into which an auto mesh may split the heads.
    sequence: Axes = ()

    def call(self, name: str, primitive: Bound, arrays: tuple[Any, ...]) -> Any:
        on_shard, unsplit = primitive(self.on_shard), primitive(self.unsplit)
        return transformable(on_shard, unsplit, self.head_parts, self.sequence)(*arrays)


def transformable(
    on_shard: Callable[..., Any], unsplit: Callable[..., Any], head_parts: int, sequence: Axes = ()
) -> Callable[..., Any]:
    """The same for one function, whose first array is `[B, T, heads, ...]`."""

    def call(*arrays: Any) -> Any:
        primitive = Partitionable(
            usual_promotion()(on_shard),
            usual_promotion()(unsplit),
            batch_axes=1,
            head_unit=jax.tree.leaves(arrays)[0].shape[2] // head_parts,
            sequence=sequence,
        )
        return _without_derivatives(_mappable(primitive))(*arrays)

    return call


def _mappable(primitive: Partitionable) -> Callable[..., Any]:
    """The primitive on any mesh, with a `vmap` rule that gives it one more batch axis."""
    axes = primitive.batch_axes
    merged = primitive._replace(
        on_shard=_with_merged_batch(primitive.on_shard, axes),
        unsplit=_with_merged_batch(primitive.unsplit, axes),
    )
    sharded = on_explicit_mesh(merged._replace(on_shard=on_auto_mesh(merged)))
    # The `vmap` rule is outermost: jax 0.10 gathers the mapped axis of a `shard_map` that it maps.
    mappable = jax.custom_batching.custom_vmap(sharded)

    @mappable.def_vmap
    def rule(size: int, mapped: list[Any], *arrays: Any) -> tuple[Any, Any]:
        def spread(array: jax.Array, is_mapped: bool) -> jax.Array:
            return array if is_mapped else lax.broadcast(array, (size,))

        wider = _mappable(primitive._replace(batch_axes=axes + 1))
        results = wider(*jax.tree.map(spread, list(arrays), mapped))
        return results, jax.tree.map(lambda _: True, results)

    return mappable


def _with_merged_batch(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """Merges the batch axes into one. That is done on each device, as it could not be sharded."""

    def call(*arrays: Any) -> Any:
        batch = jax.tree.leaves(arrays)[0].shape[:axes]
        if 0 in batch:  # `vmap` over an empty axis
            rows = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(1, *a.shape[axes:])), arrays)
            types = jax.eval_shape(function, *rows)
            empty = jax.tree.map(lambda a: jnp.zeros((*batch, *a.shape[1:]), a.dtype), types)
            return varying_like(empty, arrays)
        results = function(*jax.tree.map(lambda array: lax.collapse(array, 0, axes), arrays))
        return jax.tree.map(lambda array: array.reshape(*batch, *array.shape[1:]), results)

    return call


def _without_derivatives(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only a derivative of the `custom_vjp`'s own rules can reach a primitive."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            "jax_msa's attention has first derivatives in reverse mode (jax.grad, jax.vjp) only; "
            "second derivatives are not supported."
        )

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded

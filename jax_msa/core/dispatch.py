"""Choosing an implementation, and making its primitives fit JAX's transformations."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax import lax

from jax_msa import cuda, xla
from jax_msa.core.operands import Operands
from jax_msa.core.options import Implementation, Options
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sharding.auto_mesh import on_auto_mesh
from jax_msa.core.sharding.explicit_mesh import on_explicit_mesh
from jax_msa.cuda import support
from jax_msa.manual_axes import varying_like


@dataclasses.dataclass(frozen=True)
class Backend:
    """`Primitives` that run the kernels, jnp, or (for None) whichever suits the platform."""

    implementation: Implementation
    target: tuple[str, str] | None = None  # here so that `jit` traces again for another build
    head_parts: int = 1  # how finely an auto mesh may split the heads

    def _call(self, name: str, *arrays: Any, **static: Any) -> Any:
        def bind(module: Any) -> Callable[..., Any]:
            def primitive(*arrays: Any) -> Any:
                with jax.named_scope(f"jax_msa.{name}"), usual_promotion():
                    return varying_like(getattr(module, name)(*arrays, **static), arrays)

            return primitive

        functions: dict[Implementation, Callable[..., Any]] = {
            "xla": bind(xla),
            "cuda": bind(cuda),
            None: functools.partial(lax.platform_dependent, cuda=bind(cuda), default=bind(xla)),
        }
        head_unit = arrays[0].shape[2] // self.head_parts  # holds for a share of the heads too
        function = _batched(functions[self.implementation], head_unit)
        return _without_derivatives(function)(*arrays)

    top_blocks = functools.partialmethod(_call, "top_blocks")
    attend = functools.partialmethod(_call, "attend")
    loss_terms = functools.partialmethod(_call, "loss_terms")
    gradients = functools.partialmethod(_call, "gradients")


def choose_backend(operands: Operands, options: Options) -> Backend:
    """The kernels where they are wanted and can serve, else jnp. Never silent on a GPU."""
    if options.implementation == "xla":
        return Backend("xla")
    obstacle = support.machine_obstacle() or _problem_obstacle(operands, options)
    if obstacle is None:
        return Backend(options.implementation, support.target())
    if options.implementation == "cuda":
        raise ValueError(f"implementation='cuda' cannot serve: {obstacle}. Use 'xla' or None.")
    if support.nvidia_gpu() is not None:
        warn_once(obstacle)
    return Backend("xla")


@functools.cache
def warn_once(obstacle: str) -> None:
    """Warn of the slower implementation, once for each reason."""
    warnings.warn(
        f"jax_msa is using its slower jnp implementation: {obstacle}. "
        "Pass implementation='xla' to choose it without this warning.",
        stacklevel=5,
    )


def _problem_obstacle(operands: Operands, options: Options) -> str | None:
    for name, scale in (("scale", options.scale), ("index_scale", options.index_scale)):
        if scale is not None and scale <= 0:
            return f"{name} is {scale}, and the kernels need a positive one"
    query, index_query, given = operands.query, operands.index_query, operands.block_indices
    queries = {"query": query, "index_query": index_query}
    group = 1
    if query is not None:
        followed = next(each for each in (index_query, given, operands.key) if each is not None)
        group = query.shape[2] // followed.shape[2]
    selected = options.top_k_blocks if given is None else given.shape[3]
    return support.problem_obstacle(
        dtype=operands.leading[0].dtype,
        head_sizes={name: array.shape[3] for name, array in queries.items() if array is not None},
        block_size=options.block_size,
        group=group,
        selected=0 if options.warmup else selected,
    )


def _batched(function: Callable[..., Any], head_unit: int, axes: int = 1) -> Callable[..., Any]:
    """A primitive of arrays with `axes` batch axes, which meshes may split and `vmap` adds to.

    They become one only in a device's share. Earlier, that would cut across the shards.
    """

    def folded(*arrays: Any) -> Any:
        batch = jax.tree.leaves(arrays)[0].shape[:axes]
        results = function(*jax.tree.map(lambda array: lax.collapse(array, 0, axes), arrays))
        return jax.tree.map(lambda array: array.reshape(*batch, *array.shape[1:]), results)

    mappable = jax.custom_batching.custom_vmap(on_auto_mesh(folded, axes, head_unit))

    @mappable.def_vmap
    def rule(size: int, mapped: list[Any], *arrays: Any) -> tuple[Any, Any]:
        def spread(array: jax.Array, is_mapped: bool) -> jax.Array:
            return array if is_mapped else lax.broadcast(array, (size,))

        wider = _batched(function, head_unit, axes + 1)
        results = wider(*jax.tree.map(spread, list(arrays), mapped))
        return results, jax.tree.map(lambda _: True, results)

    return on_explicit_mesh(mappable, axes)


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

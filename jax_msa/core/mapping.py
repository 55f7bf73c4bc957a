"""Keeps the results of the `custom_vjp` mapped alike under `vmap`.

JAX sums an unmapped result's cotangent over the mapped axis. The backward pass serves all results
in one call, so it would hand that sum to every element, and count it once for each.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def mapped_together(*arrays: jax.Array) -> Sequence[jax.Array]:
    """The same arrays. A `vmap` that maps any of them maps all, along their first axis."""
    results: Sequence[jax.Array] = _together.bind(*arrays)
    return results


def forwarding_primitive(name: str, function: Any) -> Primitive:
    """A primitive that computes nothing: its results are the operands that `function` picks.

    Under `vmap` its results are all mapped, unless no operand is.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(function)
    primitive.def_abstract_eval(function)
    mlir.register_lowering(primitive, lambda _, *arrays: function(*arrays))

    def rule(axis: Any, arrays: Any, mapped_axes: Any) -> tuple[Any, list[int | None]]:
        is_mapped = any(each is not None for each in mapped_axes)
        if is_mapped:
            arrays = [
                batching.bdim_at_front(array, each, axis.size, axis.explicit_mesh_axis)
                for array, each in zip(arrays, mapped_axes, strict=True)
            ]
        results = primitive.bind(*arrays)
        return results, [0 if is_mapped else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = rule
    return primitive


_together = forwarding_primitive("mapped_together", lambda *arrays: list(arrays))

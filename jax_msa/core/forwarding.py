"""Two primitives that only pass arrays on, and exist for their rules in JAX's interpreters.

No other file writes to JAX's tables of rules, which may change with its version.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core.primitives import copy_p
from jax.interpreters import batching, mlir, partial_eval


def mapped_together(*arrays: jax.Array) -> Sequence[jax.Array]:
    """The same arrays. A `vmap` that maps any of them maps all, along their first axis.

    The `custom_vjp`'s results need it. JAX sums an unmapped result's cotangent over the mapped
    axis, and the one backward call would hand that sum to every element, and count it for each.
    """
    results: Sequence[jax.Array] = _together.bind(*arrays)
    return results


def prefer_by_product(
    product: jax.Array, by_product: jax.Array, alone: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`product`, and `by_product` if the program reads `product`, or else its equal `alone`.

    So a value comes from a costly pass if the program runs that anyway, and else from a cheap one.
    Which holds is known only once JAX removes dead code. It removes none from the body of a
    `while_loop`, where the costly pass therefore stays.
    """
    product, chosen = _choice.bind(product, by_product, alone)
    return product, chosen


def _choose(product: Any, by_product: Any, alone: Any) -> list[Any]:
    """What runs if both results are read. XLA then drops the pass that gives `alone`."""
    return [product, by_product]


def _remove_dead_code(read: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Which operands are needed, and the equation that remains."""
    eqn: JaxprEqn = rest[-1]  # jax 0.12 passes the operands' liveness before it.
    product_is_read, chosen_is_read = read
    if product_is_read and chosen_is_read:
        # `alone` stays for now, since a later pass may find that `product` is dead after all.
        return [True] * 3, eqn
    needed = [product_is_read, False, chosen_is_read]
    if not any(read):
        return needed, None
    source, target = eqn.invars[needed.index(True)], eqn.outvars[list(read).index(True)]
    return needed, eqn.replace(primitive=copy_p, invars=[source], outvars=[target])


def _forwarding_primitive(name: str, function: Any) -> Primitive:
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


_together = _forwarding_primitive("mapped_together", lambda *arrays: list(arrays))
_choice = _forwarding_primitive("prefer_by_product", _choose)
partial_eval.dce_rules[_choice] = _remove_dead_code

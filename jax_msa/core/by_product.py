"""Takes a value from a costly pass if the program runs that pass anyway, and else from a cheap one.

Whether it does is known only once JAX removes dead code, so this is a primitive with a rule for
that. JAX removes none from the body of a `while_loop`, where the costly pass therefore stays.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import copy_p
from jax.interpreters import partial_eval

from jax_msa.core.mapping import forwarding_primitive


def prefer_by_product(
    product: jax.Array, by_product: jax.Array, alone: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`product`, and `by_product` if the program reads `product`, or else its equal `alone`."""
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


_choice = forwarding_primitive("prefer_by_product", _choose)
partial_eval.dce_rules[_choice] = _remove_dead_code

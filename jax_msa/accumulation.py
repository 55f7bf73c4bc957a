"""How a ring has the kernels compute a primitive over keys that arrive a part at a time.

A *visit* is one step of the ring. Calling a primitive anew for each would pass over all the queries
every time. An `Accumulator` sorts the selected blocks by visit once, and then keeps running totals,
of which a visit touches only the rows that have a block in it.
"""

import dataclasses
from typing import Any, Protocol

import jax

from jax_msa.primitives import Visibility


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """When each of the sequence's equal runs of keys is at hand, and where among those keys.

    A block belongs to the run in which it begins. If it can reach past that run's end, the keys
    that follow in the sequence follow the run there too. Every key has been written.
    """

    visit: jax.Array  # [B, runs] int32
    origin: jax.Array  # [B, runs] int32: the place of the run's first key
    visits: int = dataclasses.field(metadata={"static": True})
    run_length: int = dataclasses.field(metadata={"static": True})

    @property
    def keys(self) -> int:
        """Of the whole sequence."""
        return self.visit.shape[1] * self.run_length


class Accumulator(Protocol):
    """One primitive, with its static arguments bound.

    `operands` are the primitive's arrays before `blocks`, with one visit's keys. `lists` and
    `totals` are trees of `[B, _, heads, ...]`, so that they are mapped and sharded like the query.
    """

    def start(
        self, operands: Any, blocks: jax.Array, visibility: Visibility, route: Route, /
    ) -> tuple[Any, Any]:
        """The `lists`, and empty `totals`. `visibility` is relative to the whole sequence."""

    def visit(
        self, operands: Any, visibility: Visibility, lists: Any, totals: Any, number: jax.Array, /
    ) -> tuple[Any, Any]:
        """New totals, and the visiting keys' gradients or None. `number` is `[B]`, all equal."""

    def finish(self, operands: Any, totals: Any, /) -> Any:
        """The queries' result over the whole sequence."""

"""The backward pass round a ring."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_msa.cuda import tuning
from jax_msa.cuda.accumulation.work_list import RingWork
from jax_msa.cuda.gradients import (
    BackwardOperands,
    QueryGradients,
    RowScalars,
    differentiated,
    gradients_over,
    halves,
    window_size,
)
from jax_msa.cuda.key_major.scaling import Documents
from jax_msa.primitives import Route, Visibility

Lists = tuple[RingWork, RowScalars, Route]


@dataclasses.dataclass(frozen=True)
class GradientsAccumulator:
    """Totals are the gradients of the query and the index query, in float32."""

    block_size: int
    scale: float
    index_scale: float
    deterministic: bool

    def start(
        self, operands: BackwardOperands, blocks: jax.Array, visibility: Visibility, route: Route
    ) -> tuple[Lists, QueryGradients]:
        query, key, *_ = operands
        if (window := window_size(operands, self.block_size)) < self.block_size:
            blocks = halves(blocks)
        edges = RingWork.of_blocks(
            query, key, blocks, visibility, route, window, tuning.BACKWARD_EDGES
        )
        totals = jax.tree.map(
            lambda array: jnp.zeros(array.shape, jnp.float32), differentiated(operands)
        )
        batch, _, heads, _ = blocks.shape
        route = jax.tree.map(  # Every list has an axis of heads.
            lambda each: jnp.broadcast_to(each[:, None, None], (batch, 1, heads, each.shape[1])),
            route,
        )
        return (edges, RowScalars.of(operands, heads), route), totals

    def visit(
        self,
        operands: BackwardOperands,
        visibility: Visibility,
        lists: Lists,
        totals: QueryGradients,
        number: jax.Array,
    ) -> tuple[QueryGradients, tuple[jax.Array | None, ...]]:
        (query, key, *_), (ring_work, rows, route) = operands, lists
        edges = ring_work.visit(query, key, number)
        route = jax.tree.map(lambda each: each[:, 0, 0], route)
        documents = Documents.of(visibility, route.keys, _places(route, number, key.shape[1]))
        static = self.scale, self.index_scale, self.deterministic
        d = gradients_over(edges, operands, rows, documents, totals, *static)
        return (d.query, d.index_query), (d.key, d.value, d.index_key)

    def finish(self, operands: BackwardOperands, totals: QueryGradients) -> QueryGradients:
        rounded: QueryGradients = jax.tree.map(
            lambda total, query: total.astype(query.dtype),
            totals,
            differentiated(operands),
        )
        return rounded


def _places(route: Route, number: jax.Array, keys: int) -> jax.Array:
    """The place in the whole sequence of each of the `keys` that visit `number` brings."""
    runs = route.visit.shape[1]
    stride = keys * route.visits // runs  # a run and its halo
    slot, offset = jnp.divmod(jnp.arange(keys, dtype=jnp.int32), stride)
    origins = jnp.arange(0, keys, stride, dtype=jnp.int32)[:, None]
    is_here = (route.visit == number[:, None])[:, None] & (route.origin[:, None] == origins)
    return is_here.argmax(axis=2).astype(jnp.int32)[:, slot] * route.run_length + offset

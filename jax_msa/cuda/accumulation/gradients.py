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
from jax_msa.primitives import Route, Visibility

Lists = tuple[RingWork, RowScalars]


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
        return (edges, RowScalars.of(operands)), totals

    def visit(
        self,
        operands: BackwardOperands,
        visibility: Visibility,
        lists: Lists,
        totals: QueryGradients,
        number: jax.Array,
    ) -> tuple[QueryGradients, tuple[jax.Array | None, ...]]:
        (query, key, *_), (ring_work, rows) = operands, lists
        edges = ring_work.visit(query, key, number)
        d = gradients_over(
            edges, operands, rows, totals, self.scale, self.index_scale, self.deterministic
        )
        return (d.query, d.index_query), (d.key, d.value, d.index_key)

    def finish(self, operands: BackwardOperands, totals: QueryGradients) -> QueryGradients:
        rounded: QueryGradients = jax.tree.map(
            lambda total, query: total.astype(query.dtype),
            totals,
            differentiated(operands),
        )
        return rounded

"""The forward pass of the index loss round a ring."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_msa.cuda import index_loss, tuning
from jax_msa.cuda.accumulation.work_list import RingWork
from jax_msa.cuda.key_major.branch import LOG2_E, Branch, scaled_lse
from jax_msa.cuda.key_major.work_list import Round
from jax_msa.primitives import LossTerms, Route, Visibility

_Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class IndexLseAccumulator:
    """Totals are `[B, T, Hi]` float32, in base 2."""

    block_size: int
    index_scale: float

    def start(
        self, operands: _Arrays, blocks: jax.Array, visibility: Visibility, route: Route
    ) -> tuple[RingWork, jax.Array]:
        index_query, index_key = operands
        edges = RingWork.of_blocks(
            index_query,
            index_key,
            blocks,
            visibility,
            route,
            self.block_size,
            tuning.BACKWARD_EDGES,
        )
        return edges, jnp.full(blocks.shape[:3], -jnp.inf, jnp.float32)

    def visit(
        self,
        operands: _Arrays,
        visibility: Visibility,
        lists: RingWork,
        totals: jax.Array,
        number: jax.Array,
    ) -> tuple[jax.Array, None]:
        index_query, index_key = operands
        edges = lists.visit(index_query, index_key, number)
        index = Branch(edges.plan, index_query, index_key)

        def run(work: Round, totals: jax.Array) -> jax.Array:
            lse = index_loss.edge_lse(index, work, self.index_scale)
            return index.accumulate_terms(work, totals, lse, width=1, sums=0)

        return edges.fold(run, totals, operands, lists), None

    def finish(self, operands: _Arrays, totals: jax.Array) -> jax.Array:
        return totals / LOG2_E


@dataclasses.dataclass(frozen=True)
class LossTermsAccumulator:
    """Totals are `[B, T, Hi, 4]` float32, as `student` writes them for an edge."""

    block_size: int
    scale: float
    index_scale: float

    def start(
        self, operands: _Arrays, blocks: jax.Array, visibility: Visibility, route: Route
    ) -> tuple[tuple[RingWork, jax.Array], jax.Array]:
        query, key, lse, *_ = operands
        edges = RingWork.of_blocks(
            query, key, blocks, visibility, route, self.block_size, tuning.FORWARD_EDGES
        )
        # Not a literal array, which `custom_partitioning` would refuse as a constant.
        empty = jnp.zeros(4, jnp.float32).at[2].set(-jnp.inf)
        return (edges, scaled_lse(lse, query)), jnp.broadcast_to(empty, (*blocks.shape[:3], 4))

    def visit(
        self,
        operands: _Arrays,
        visibility: Visibility,
        lists: tuple[RingWork, jax.Array],
        totals: jax.Array,
        number: jax.Array,
    ) -> tuple[jax.Array, None]:
        (query, key, _, index_query, index_key), (ring_work, lse) = operands, lists
        edges = ring_work.visit(query, key, number)
        main, index = Branch(edges.plan, query, key), Branch(edges.plan, index_query, index_key)

        def run(work: Round, totals: jax.Array) -> jax.Array:
            terms = index_loss.edge_terms(main, index, work, lse, self.scale, self.index_scale)
            return index.accumulate_terms(work, totals, terms, width=4, sums=2)

        return edges.fold(run, totals, operands, lists), None

    def finish(self, operands: _Arrays, totals: jax.Array) -> LossTerms:
        cross, mass, lse, _ = jnp.unstack(totals, axis=3)
        return index_loss.unscaled_terms(operands[0], cross, mass, lse / LOG2_E)

"""One work list for a whole ring, in which each visit's edges are consecutive."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support, tuning
from jax_msa.cuda.accumulation.buckets import RingBuckets, locate, sort_into_buckets
from jax_msa.cuda.key_major import work_list
from jax_msa.cuda.key_major.plan import Plan, check_count, pad
from jax_msa.cuda.key_major.sorting import count_below, stable_order
from jax_msa.cuda.key_major.work_list import CELL, Round, Rounds
from jax_msa.kernels import abi
from jax_msa.primitives import Route, Visibility


class RingList(NamedTuple):
    """Each array is `[spans, ...]`, or between visits as `by_head` gives it."""

    sorted_ranges: jax.Array
    """In order of visit and then of window. A range counts among the keys of its visit."""
    sorted_edges: jax.Array
    cta_ranges: jax.Array
    """`[spans, visits, 2, span_ctas + 1]`: for the main branch, and for the index branch."""
    buckets: RingBuckets


def by_head(tree: Any, plan: Plan) -> Any:
    """Lists that are in order of batch row and index head, as `[B, 1, Hi, lists, ...]`."""
    leading = plan.batch, 1, plan.index_heads, -1
    return jax.tree.map(lambda array: array.reshape(*leading, *array.shape[1:]), tree)


def flattened(tree: Any) -> Any:
    """The inverse of `by_head`."""
    return jax.tree.map(lambda array: lax.collapse(array, 0, 4), tree)


def ring_plan(
    query: jax.Array,
    key: jax.Array,
    blocks_shape: tuple[int, ...],
    block_size: int,
    window_edges: int,
    visits: int,
) -> Plan:
    """A visit has a part of each span's edges, so its spans are longer than one call's would be."""
    *_, index_heads, selected = blocks_shape
    return Plan.make(query, key.shape[1], index_heads, selected, block_size, window_edges * visits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RingWork:
    """A `RingList` between visits, with what each needs to make its `Plan` again."""

    lists: RingList
    selected: int = dataclasses.field(metadata={"static": True})
    block_size: int = dataclasses.field(metadata={"static": True})
    window_edges: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of_blocks(
        cls,
        query: jax.Array,
        key: jax.Array,
        blocks: jax.Array,
        visibility: Visibility,
        route: Route,
        block_size: int,
        window_edges: int,
    ) -> "RingWork":
        plan = ring_plan(query, key, blocks.shape, block_size, window_edges, route.visits)
        whole = dataclasses.replace(plan, keys=route.keys)
        ranges = work_list.selected_ranges(whole, blocks, visibility)
        return cls.of_ranges(query, plan, ranges, route, window_edges)

    @classmethod
    def of_ranges(
        cls, query: jax.Array, plan: Plan, ranges: jax.Array, route: Route, window_edges: int
    ) -> "RingWork":
        """From packed ranges of the whole sequence's keys, `[spans, slots, span_length]`."""
        windows = work_list.window_count(plan)
        check_count(query, plan.spans * (route.visits + 1) * windows, "windows, over all spans")
        lists = by_head(_sort(plan, ranges[: plan.spans], route), plan)
        return cls(lists, plan.blocks_per_query, plan.block_size, window_edges)

    def visit(self, query: jax.Array, key: jax.Array, number: jax.Array) -> "Visit":
        _, _, index_heads, _, visits, *_ = self.lists.cta_ranges.shape
        sizes = (index_heads, self.selected), self.block_size, self.window_edges, visits
        return Visit(ring_plan(query, key, *sizes), flattened(self.lists), number[0])


class Visit(Rounds):
    """The edges of one visit: bounds within the ring's list, which is never copied."""

    def __init__(self, plan: Plan, lists: RingList, number: jax.Array):
        super().__init__(plan, jnp.full(plan.batch, plan.keys, jnp.int32))
        self._lists, self._spans = lists, work_list.span_records(plan, self.key_limit)
        spans, visits = len(self._spans), lists.cta_ranges.shape[1]
        cuts = lax.dynamic_index_in_dim(lists.cta_ranges, number, 1, keepdims=False)
        cuts = pad(cuts, 0, spans, 0)
        # With a part of the edges, fewer thread blocks will do: each takes `stride` ranges.
        # A visit has about 1 / `visits` of them, so a wider stride would make a block's work grow.
        # The index branch's blocks are brief, so there one wave of them is enough.
        stride = plan.span_ctas * plan.round_spans // (tuning.WAVES * support.multiprocessors())
        self._cta_ranges = (
            _coarser(cuts[:, 0], min(stride, visits)),
            _coarser(cuts[:, 1], tuning.WAVES * stride),
        )
        buckets = lists.buckets.of_visit(number)
        self._buckets = buckets._replace(bounds=pad(buckets.bounds, 0, spans, 0))

    def round(self, index: jax.Array) -> Round:
        ranges, edges = self._lists.sorted_ranges, self._lists.sorted_edges
        # Only `combine` reads the unsorted ranges, and the buckets take its place.
        lists = ranges, ranges, edges
        return Round(self.plan, index, self._spans, *self._cta_ranges, *lists, self._buckets)


def _sort(plan: Plan, ranges: jax.Array, route: Route) -> RingList:
    first, used = abi.range_first(ranges), ranges >= 0
    visit, shift = locate(route, first, used)
    ranges = jnp.where(used, abi.pack_range(first + shift, abi.range_length(ranges)), abi.NO_RANGE)

    buckets, first_edges = sort_into_buckets(visit.swapaxes(1, 2), route.visits)
    token, slot = jnp.divmod(buckets.items, plan.blocks_per_query)
    buckets = buckets._replace(items=slot * plan.span_length + token)

    windows = work_list.window_count(plan)
    order = (visit * windows + work_list.window_numbers(plan, ranges)).reshape(plan.spans, -1)
    edges = stable_order(order, (route.visits + 1) * windows)
    ranges = jnp.take_along_axis(ranges.reshape(order.shape), edges, 1, mode="promise_in_bounds")
    cuts = [_balance(plan, ranges, first_edges, each) for each in (plan.step_edges, abi.ROWS)]
    return RingList(ranges, edges, jnp.stack(cuts, axis=2), buckets)


def _balance(plan: Plan, ranges: jax.Array, first_edges: jax.Array, step_edges: int) -> jax.Array:
    """Where to cut each visit's edges into ranges that take equally long, `[spans, visits, _]`."""
    total = work_list.running_costs(plan, ranges, step_edges)
    before = jnp.pad(total, [(0, 0), (1, 0)])
    before = jnp.take_along_axis(before, first_edges // CELL, 1, mode="promise_in_bounds")
    fractions = jnp.arange(1, plan.span_ctas, dtype=jnp.float32) / plan.span_ctas
    marks = before[:, :-1, None] + jnp.diff(before)[..., None] * fractions
    cells = count_below(total, marks.reshape(plan.spans, -1)).reshape(marks.shape)
    begin, end = first_edges[:, :-1, None], first_edges[:, 1:, None]
    return jnp.concatenate([begin, jnp.clip(CELL * cells, begin, end), end], axis=2)


def _coarser(cuts: jax.Array, stride: int) -> jax.Array:
    """Every `stride`th cut, and the last."""
    return jnp.concatenate([cuts[:, : -1 : max(stride, 1)], cuts[:, -1:]], axis=1)

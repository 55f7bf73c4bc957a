"""Inverts a selection: from the blocks of each query to the queries of each window of keys.

An edge is stored as its packed range of keys, and a span's edges are sorted by the window of keys
that serves them. `kernels.abi` declares the formats, and `plan` the sizes.

Without blocks, a token's `slot`th edge is what it sees of the `slot`th aligned window. Those edges
are in order as they stand, and are listed a round at a time, since there are quadratically many.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_msa.cuda import tuning
from jax_msa.cuda.key_major.plan import Plan, pad
from jax_msa.cuda.key_major.sorting import count_below, stable_order
from jax_msa.cuda.runtime.kernel import Argument
from jax_msa.kernels import abi
from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Visibility

Carry = TypeVar("Carry")

CELL = 16
"""Thread blocks' ranges are cut between cells of this many edges."""


@dataclass(frozen=True)
class Round:
    """One round's view of the work list. Its lists may hold other rounds' spans too."""

    plan: Plan
    index: jax.Array
    spans: jax.Array
    cta_ranges: jax.Array
    index_cta_ranges: jax.Array
    ranges: jax.Array
    sorted_ranges: jax.Array
    sorted_edges: jax.Array
    buckets: abi.Buckets[jax.Array] | None = None
    """In a visit of a ring, which has only some of the lists' edges: those, by token."""
    places: jax.Array | None = None
    """In a list that `CachedOrder` made: each edge's place in the original."""

    def arguments(self, heads: int, key_heads: int) -> dict[str, Argument]:
        """The kernels' parameters, for `heads` groups of rows a token."""
        fields = abi.WorkListArguments(
            spans=self.spans,
            cta_ranges=self.cta_ranges,
            round=self.index,
            ranges=self.ranges,
            sorted_ranges=self.sorted_ranges,
            sorted_edges=self.sorted_edges,
            span_length=self.plan.span_length,
            capacity=self.plan.capacity,
            heads=heads,
            heads_per_key=heads // key_heads,
        )
        return {abi.WORK_PREFIX + name: value for name, value in fields._asdict().items()}

    def for_index_branch(self) -> "Round":
        """The round as the index branch's kernels divide it. See `Plan.index_ctas`."""
        return replace(self, cta_ranges=self.index_cta_ranges)

    def used(self) -> jax.Array:
        """Which of the round's edges have keys, `[round_spans, slots, span_length]`."""
        assert self.buckets is None, "a ring's visit has no ranges in the tokens' order"
        count = self.plan.round_spans  # The start is clamped, to 0 if only this round is listed.
        return lax.dynamic_slice_in_dim(self.ranges, self.index * count, count) >= 0


class Rounds(abc.ABC):
    """Edges that the kernels take a round at a time."""

    def __init__(self, plan: Plan, key_limit: jax.Array):
        self.plan, self.key_limit = plan, key_limit  # As `seen_keys` gives it.

    @abc.abstractmethod
    def round(self, index: jax.Array) -> Round: ...

    def fold(self, body: Callable[[Round, Carry], Carry], initial: Carry, *inputs: object) -> Carry:
        """Runs `body` on each round. `inputs` are what it reads, for `shard_map`'s types."""
        initial = varying_like(initial, inputs, self.key_limit)
        if self.plan.rounds == 1:
            return body(self.round(jnp.int32(0)), initial)
        bounds = jnp.int32(0), jnp.int32(self.plan.rounds)
        final: Carry = lax.fori_loop(*bounds, lambda i, carry: body(self.round(i), carry), initial)
        return final


class WorkList(Rounds):
    """The edges of all queries: those in `ranges`, or every visible window if that is None."""

    def __init__(self, plan: Plan, ranges: jax.Array | None, visibility: Visibility):
        super().__init__(plan, seen_keys(visibility, plan.keys))
        self.is_sorted = ranges is not None
        if ranges is None:
            self._lists = None
            self._start, self._last = _bounds_by_span(plan, visibility)
            first_slot = jnp.clip(self._start.min(1), 0, plan.keys) // plan.block_size
            end_slot = jnp.maximum(self._last.max(1) // plan.block_size + 1, first_slot)
            self._spans = span_records(plan, self.key_limit, (first_slot, end_slot))
            begin, end = (slot[:, None] * plan.span_length for slot in (first_slot, end_slot))
            cells = -((begin - end) // (plan.span_ctas * CELL))
            cuts = jnp.minimum(begin + cells * CELL * _count(plan.span_ctas + 1), end)
            index_cuts = cuts
        else:
            self._lists = ranges, *self._sort(ranges)
            self._spans = span_records(plan, self.key_limit)
            # The branches differ in the edges that a step takes. One pass for both saves launches.
            balance = jax.vmap(partial(_balance, plan, self._lists[1], plan.span_ctas))
            # The pair is built from scalars, since `custom_partitioning` refuses a constant array.
            cuts, index_cuts = balance(jnp.where(_count(2) == 0, plan.step_edges, abi.ROWS))
        self._cta_ranges = cuts, index_cuts[:, :: plan.span_ctas // plan.index_ctas]

    def round(self, index: jax.Array) -> Round:
        plan = self.plan
        if self._lists is not None:
            return Round(plan, index, self._spans, *self._cta_ranges, *self._lists)
        start, last = (
            lax.dynamic_slice_in_dim(array, index * plan.round_spans, plan.round_spans)[:, None]
            for array in (self._start, self._last)
        )
        ranges = _ranges(
            plan, _count(plan.blocks_per_query)[:, None] * plan.block_size, start, last
        )
        edges = jnp.broadcast_to(_count(plan.capacity), (plan.round_spans, plan.capacity))
        return Round(plan, index, self._spans, *self._cta_ranges, ranges, ranges, edges)

    def _sort(self, ranges: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each span's ranges and edges in order of window, those without keys last."""
        ranges = ranges.reshape(len(ranges), -1)
        edges = stable_order(window_numbers(self.plan, ranges), window_count(self.plan))
        return jnp.take_along_axis(ranges, edges, 1, mode="promise_in_bounds"), edges


class CachedOrder(Rounds):
    """A sorted list in order of *run*, a power of two of consecutive tokens, and then of window.

    Thread blocks start in order, so those at work together keep to the rows of about one run.
    """

    def __init__(self, original: WorkList, run_length: int):
        super().__init__(plan := original.plan, original.key_limit)
        self._original, runs = original, plan.span_length // run_length
        lists = original.round(jnp.int32(0))
        run = (lists.sorted_edges & (plan.span_length - 1)) >> (run_length.bit_length() - 1)
        self._places = stable_order(jnp.where(lists.sorted_ranges >= 0, run, runs), runs + 1)
        self._ranges, self._edges = (
            jnp.take_along_axis(each, self._places, 1, mode="promise_in_bounds")
            for each in (lists.sorted_ranges, lists.sorted_edges)
        )
        self._cta_ranges = _balance(plan, self._ranges, runs * plan.span_ctas, plan.step_edges)

    def round(self, index: jax.Array) -> Round:
        return replace(
            self._original.round(index),
            cta_ranges=self._cta_ranges,
            sorted_ranges=self._ranges,
            sorted_edges=self._edges,
            places=self._places,
        )


def _balance(plan: Plan, ranges: jax.Array, ctas: int, step_edges: ArrayLike) -> jax.Array:
    """Where to cut each span's sorted edges into `ctas` ranges that take equally long."""
    total = running_costs(plan, ranges, step_edges)
    begins = CELL * count_below(total, total[:, -1:] * (_count(ctas) / ctas))
    end = (ranges >= 0).sum(1, dtype=jnp.int32)[:, None]
    return jnp.concatenate([jnp.minimum(begins, end), end], axis=1)


def window_count(plan: Plan) -> int:
    """How many values `window_numbers` can take.

    Blocks are disjoint, so of those that start in an aligned window only one reaches past it. Each
    aligned window thus stands for two windows at most, however many documents there are. Nothing
    reaches past the last one, which leaves a number for the edges that have no keys.
    """
    return 2 * -(-plan.keys // plan.block_size)


def window_numbers(plan: Plan, ranges: jax.Array) -> jax.Array:
    """The window that serves each range. Those with no keys get the greatest number."""
    size, first, length = plan.block_size, abi.range_first(ranges), abi.range_length(ranges)
    window = 2 * _aligned_window(plan, ranges) + ((first & (size - 1)) + length > size)
    return jnp.where(ranges >= 0, window, window_count(plan) - 1)


def _aligned_window(plan: Plan, ranges: jax.Array) -> jax.Array:
    """By a shift: for a division, XLA writes arrays of signs to memory."""
    return abi.range_first(ranges) >> (plan.block_size.bit_length() - 1)


def running_costs(plan: Plan, sorted_ranges: jax.Array, step_edges: ArrayLike) -> jax.Array:
    """The estimated cost of each span's edges, up to the end of each cell."""
    size = plan.block_size
    ranges = pad(sorted_ranges, 1, -(-plan.capacity // CELL) * CELL, -1)
    window = _aligned_window(plan, ranges)
    opens_window = window != jnp.pad(window[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    cost = 1 + tuning.MASK_COST * (abi.range_length(ranges) < size)
    cost = jnp.where(ranges >= 0, cost + tuning.WINDOW_STEPS * step_edges * opens_window, 0)
    cells = cost.reshape(len(ranges), -1, CELL).sum(2, dtype=jnp.float32)
    return jnp.cumsum(cells, axis=1, dtype=jnp.float32)


def selected_ranges(plan: Plan, blocks: jax.Array, visibility: Visibility) -> jax.Array:
    """Each selected block's packed range, `[spans, slots, span_length]`."""
    start, position = (each[..., None, None] for each in visibility)
    ranges = _ranges(
        plan, start + blocks * plan.block_size, start, jnp.minimum(position, plan.keys - 1)
    )
    return plan.by_span(jnp.where(blocks >= 0, ranges, abi.NO_RANGE), abi.NO_RANGE)


def span_records(
    plan: Plan, key_limit: jax.Array, dense_slots: tuple[jax.Array, jax.Array] | None = None
) -> jax.Array:
    """Each span's `SpanRecord`. A dense list gives each span's first slot and end slot."""
    span = _count(plan.padded_spans)
    batch, head, chunk = jnp.unravel_index(span, (plan.batch, plan.index_heads, plan.chunks))
    token = chunk * plan.span_length
    first_slot, end_slot = dense_slots or (jnp.int32(0), jnp.int32(plan.blocks_per_query))
    fields = abi.SpanRecord(
        first_slot=first_slot,
        end_slot=end_slot,
        list_row=span if dense_slots is None else span % plan.round_spans,
        key_limit=key_limit[batch],
        batch=batch,
        index_head=head,
        first_token=batch * plan.queries + token,
        tokens=jnp.where(span < plan.spans, jnp.minimum(plan.queries - token, plan.span_length), 0),
    )
    return jnp.stack(jnp.broadcast_arrays(*fields), axis=1).astype(jnp.int32)


def _bounds_by_span(plan: Plan, visibility: Visibility) -> tuple[jax.Array, jax.Array]:
    """Each token's first and last key, `[spans, span_length]`."""
    shape = (plan.batch, plan.queries, plan.index_heads)
    start, position = (jnp.broadcast_to(array[..., None], shape) for array in visibility)
    return plan.by_span(start, plan.keys), plan.by_span(jnp.minimum(position, plan.keys - 1), -1)


def _ranges(plan: Plan, first: jax.Array, start: jax.Array, last: jax.Array) -> jax.Array:
    """What tokens that see from `start` to `last` see of the blocks that begin at `first`."""
    low = jnp.maximum(first, jnp.maximum(start, 0))
    high = jnp.minimum(first + (plan.block_size - 1), last)
    return jnp.where(low <= high, abi.pack_range(low, high - low + 1), abi.NO_RANGE)


def seen_keys(visibility: Visibility, keys: int) -> jax.Array:
    """For each batch row, the end of the keys that any query sees. NaN may lie past it."""
    # Without the barrier XLA spends seconds folding the maximum of an iota.
    return jnp.minimum(lax.optimization_barrier(visibility.position).max(1) + 1, keys)


def _count(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)

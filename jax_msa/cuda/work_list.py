"""Turns each query's blocks into each window of keys' queries.

An *edge* is one query token, one index head and one block. It is stored as its *range* of keys,
`first << 7 | (length - 1)`, or -1 if it has none. A *span* is a run of tokens of one batch row and
one index head; its edge `slot * span_length + token` is the token's `slot`th block. A span's edges
are sorted by the window of keys that serves them. The kernels take spans a *round* at a time, which
bounds their scratch memory.

Without blocks, a token's `slot`th edge is what it sees of the `slot`th aligned window. Those edges
are in order as they stand, and are listed a round at a time, since there are quadratically many.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support
from jax_msa.cuda.kernel import Argument
from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Visibility

Carry = TypeVar("Carry")

CACHED_QUERY_BYTES = 16 << 20
"""A span's queries should stay in the L2 cache, since each is read once for each of its edges."""
EDGES_PER_WINDOW = 64
"""But a span must bring enough edges to a window to pay for its loads and its gradients."""
ROUND_BYTES = 1 << 30
"""The slots of a round, unless one span needs more."""
MAX_SPAN_BYTES = 2 << 30
LEAST_BOX_ROWS = 4
STEPS_PER_THREAD_BLOCK = 4
"""The least work that is worth a thread block."""


@dataclass(frozen=True)
class Plan:
    """The static shape of a work list."""

    batch: int
    queries: int
    keys: int
    index_heads: int
    block_size: int
    slots: int
    """Edges of a token and index head."""
    span_length: int
    round_spans: int

    @classmethod
    def make(
        cls, query: jax.Array, keys: int, index_heads: int, selected: int | None, block_size: int
    ) -> "Plan":
        batch, queries, heads, head_size = query.shape
        windows = -(-keys // block_size)
        slots = windows if selected is None else selected
        edge_bytes = heads // index_heads * head_size * 2
        wanted = max(CACHED_QUERY_BYTES // edge_bytes, EDGES_PER_WINDOW * windows // slots)
        limit = ROUND_BYTES if selected is None else MAX_SPAN_BYTES
        length = max(1, min(wanted, limit // (slots * edge_bytes), 2 * queries - 1))
        length = 1 << (length.bit_length() - 1)
        spans = batch * index_heads * -(-queries // length)
        rounds = -(-spans // max(1, ROUND_BYTES // (length * slots * edge_bytes)))
        plan = cls(batch, queries, keys, index_heads, block_size, slots, length, -(-spans // rounds))
        check_rows(query, keys)
        if selected is not None:
            _check_count(query, spans * plan.capacity, "selected blocks")
            _check_count(query, spans * windows, "windows of keys, over all spans")
        return plan

    @property
    def capacity(self) -> int:
        return self.slots * self.span_length

    @property
    def chunks(self) -> int:
        """Spans of one batch row and index head."""
        return -(-self.queries // self.span_length)

    @property
    def spans(self) -> int:
        return self.batch * self.index_heads * self.chunks

    @property
    def rounds(self) -> int:
        return -(-self.spans // self.round_spans)

    def grid(self, group: int, parts: int) -> tuple[int, int, int]:
        """Thread blocks for each span; the round's spans; the KV heads of an index head."""
        worthwhile = -(-self.capacity * group // (64 * STEPS_PER_THREAD_BLOCK))
        return min(support.multiprocessors(), worthwhile), self.round_spans, parts

    def by_span(self, array: jax.Array, fill: int) -> jax.Array:
        """`[B, T, Hi, ...]` as `[spans, ..., span_length]`, padded to whole rounds."""
        array = _pad(array, 1, self.chunks * self.span_length, fill)
        array = array.reshape(self.batch, self.chunks, self.span_length, *array.shape[2:])
        array = jnp.moveaxis(array, (3, 2), (1, -1))
        array = array.reshape(self.spans, *array.shape[3:])
        return _pad(array, 0, self.rounds * self.round_spans, fill)

    def by_token(self, array: jax.Array) -> jax.Array:
        """`[rounds, round_spans, span_length]` as `[B, T, Hi]`."""
        array = array.reshape(-1, self.span_length)[: self.spans]
        return array.reshape(self.batch, self.index_heads, -1).swapaxes(1, 2)[:, : self.queries]


@dataclass(frozen=True)
class Round:
    """One round's view of the work list. Its lists may hold other rounds' spans too."""

    plan: Plan
    index: jax.Array
    spans: jax.Array
    ranges: jax.Array
    sorted_ranges: jax.Array
    sorted_edges: jax.Array

    def arguments(self, heads: int, key_heads: int) -> dict[str, Argument]:
        """The fields of `jax_msa.kernels.span.WorkList`, for `heads` groups of rows a token."""
        fields: dict[str, Argument] = {
            "spans": self.spans,
            "round": self.index,
            "ranges": self.ranges,
            "sorted_ranges": self.sorted_ranges,
            "sorted_edges": self.sorted_edges,
            "span_length": self.plan.span_length,
            "capacity": self.plan.capacity,
            "heads": heads,
            "heads_per_key": heads // key_heads,
        }
        return {f"work.{name}": value for name, value in fields.items()}

    def used(self) -> jax.Array:
        """Which of the round's edges have keys, `[round_spans, slots, span_length]`."""
        count = self.plan.round_spans  # The start is clamped, to 0 if only this round is listed.
        return lax.dynamic_slice_in_dim(self.ranges, self.index * count, count) >= 0


class WorkList:
    """The edges of all queries."""

    def __init__(self, plan: Plan, blocks: jax.Array | None, visibility: Visibility):
        self.plan = plan
        self._visibility = visibility
        shape = (plan.batch, plan.queries, plan.index_heads)
        start, position = (jnp.broadcast_to(array[..., None], shape) for array in visibility)
        self._start = plan.by_span(start, plan.keys)
        self._last = plan.by_span(jnp.minimum(position, plan.keys - 1), -1)
        count = len(self._start)
        if blocks is None:
            self._lists = None
            first_slot = jnp.clip(self._start.min(1), 0, plan.keys) // plan.block_size
            end_slot = jnp.maximum(self._last.max(1) // plan.block_size + 1, first_slot)
            self._spans = self._describe(
                first_slot * plan.span_length,
                end_slot * plan.span_length,
                jnp.arange(count) % plan.round_spans,
                first_slot,
                end_slot,
            )
        else:
            blocks = plan.by_span(blocks, -1)
            first = self._start[:, None] + blocks * plan.block_size
            ranges = jnp.where(blocks >= 0, self._ranges(first, self._start, self._last), -1)
            self._lists = ranges, *self._sort(ranges)
            edges = jnp.sum(ranges >= 0, (1, 2), dtype=jnp.int32)
            self._spans = self._describe(0, edges, jnp.arange(count), 0, plan.slots)

    def fold(self, body: Callable[[Round, Carry], Carry], initial: Carry, *inputs: object) -> Carry:
        """Runs `body` on each round. `inputs` are what it reads, for `shard_map`'s types."""
        initial = varying_like(initial, inputs, self._spans)
        if self.plan.rounds == 1:
            return body(self.round(jnp.int32(0)), initial)
        bounds = jnp.int32(0), jnp.int32(self.plan.rounds)
        final: Carry = lax.fori_loop(*bounds, lambda i, carry: body(self.round(i), carry), initial)
        return final

    def round(self, index: jax.Array) -> Round:
        plan = self.plan
        if self._lists is not None:
            return Round(plan, index, self._spans, *self._lists)
        start, last = (
            lax.dynamic_slice_in_dim(array, index * plan.round_spans, plan.round_spans)
            for array in (self._start, self._last)
        )
        ranges = self._ranges(_count(plan.slots)[:, None] * plan.block_size, start, last)
        edges = jnp.broadcast_to(_count(plan.capacity), (plan.round_spans, plan.capacity))
        return Round(plan, index, self._spans, ranges, ranges, edges)

    def _ranges(self, first: jax.Array, start: jax.Array, last: jax.Array) -> jax.Array:
        """What tokens that see from `start` to `last` see of the blocks that begin at `first`."""
        low = jnp.maximum(first, jnp.maximum(start, 0)[:, None])
        high = jnp.minimum(first + (self.plan.block_size - 1), last[:, None])
        return jnp.where(low <= high, (low << 7) + (high - low), -1)

    def _sort(self, ranges: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each span's ranges and edges in order of window, those without keys last.

        Blocks are disjoint, so of those that start in an aligned window only one reaches past it.
        Each aligned window thus stands for two windows at most, however many documents there are.
        """
        size = self.plan.block_size
        ranges = ranges.reshape(len(ranges), -1)
        first, extra = ranges >> 7, ranges & 127
        windows = 2 * -(-self.plan.keys // size)
        window = jnp.where(ranges >= 0, 2 * (first // size) + (first % size + extra >= size), windows)
        span = lax.broadcasted_iota(jnp.uint32, ranges.shape, 0)
        edge = lax.broadcasted_iota(jnp.int32, ranges.shape, 1)
        # One flat, stable sort of unsigned keys is what XLA hands to its radix sort.
        order = span * jnp.uint32(windows + 1) + window.astype(jnp.uint32)
        edges = lax.sort_key_val(order.ravel(), edge.ravel(), is_stable=True)[1].reshape(ranges.shape)
        return jnp.take_along_axis(ranges, edges, 1, mode="promise_in_bounds"), edges

    def _describe(
        self,
        begin: jax.Array | int,
        end: jax.Array,
        listed: jax.Array,
        first_slot: jax.Array | int,
        end_slot: jax.Array | int,
    ) -> jax.Array:
        """The record of each span that `jax_msa.kernels.span.Span` reads."""
        plan, span = self.plan, _count(len(end))
        batch, head, chunk = jnp.unravel_index(span, (plan.batch, plan.index_heads, plan.chunks))
        token = chunk * plan.span_length
        tokens = jnp.where(span < plan.spans, jnp.minimum(plan.queries - token, plan.span_length), 0)
        limit = seen_keys(self._visibility, plan.keys)[batch]
        fields = [begin, end, listed, limit, batch, head, batch * plan.queries + token, tokens]
        fields += [first_slot, end_slot, 0, 0]
        return jnp.stack(jnp.broadcast_arrays(*fields), axis=1).astype(jnp.int32)


def check_rows(query: jax.Array, keys: int) -> None:
    batch, queries, heads, _ = query.shape
    _check_count(query, batch * max(queries, keys) * heads, "rows of queries or keys")


def _check_count(query: jax.Array, count: int, what: str) -> None:
    if count >= 2**31:
        raise ValueError(
            f"query has shape {query.shape}, which makes {count:,} {what}; the kernels count to "
            "2^31 in one call. Split the batch, the heads or the sequence."
        )


def seen_keys(visibility: Visibility, keys: int) -> jax.Array:
    """For each batch row, the end of the keys that any query sees. NaN may lie past it."""
    # Without the barrier XLA spends seconds folding the maximum of an iota.
    return jnp.minimum(lax.optimization_barrier(visibility.position).max(1) + 1, keys)


def _count(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _pad(array: jax.Array, axis: int, size: int, fill: int) -> jax.Array:
    widths = [(0, size - extent if i == axis else 0) for i, extent in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=fill)

"""The static shape of a work list: how edges are divided into spans, rounds and thread blocks.

An *edge* is one query token, one index head and one block. A *span* is a run of tokens of one batch
row and one index head; its edge `slot * span_length + token` is the token's `slot`th block. The
kernels take spans a *round* at a time, which bounds their scratch memory, and each thread block
takes one range of a span's edges.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support, tuning
from jax_msa.kernels.abi import ROWS

MOST_ROUND_SPANS = 65535
"""CUDA's limit for a grid's second axis."""


@dataclass(frozen=True)
class Plan:
    batch: int
    queries: int
    keys: int
    index_heads: int
    block_size: int
    blocks_per_query: int
    """Edges of a token and index head."""
    span_length: int
    """A power of two. It is at least 2, so that a row is odd in every slot or in none."""
    step_edges: int
    span_bytes: int
    """The size of a span's partial results."""

    @classmethod
    def make(
        cls,
        query: jax.Array,
        keys: int,
        index_heads: int,
        selected: int | None,
        block_size: int,
        window_edges: int,
        wanted: int | None = None,
    ) -> "Plan":
        """Spans outgrow the cache if they must, to bring `window_edges` to each window of keys.

        Or they have the `wanted` length, if that fits in a round.
        """
        batch, queries, heads, head_size = query.shape
        windows, group = -(-keys // block_size), heads // index_heads
        blocks_per_query = windows if selected is None else selected
        edge_bytes, round_bytes = 2 * group * head_size, support.scratch_bytes(tuning.ROUND_BYTES)
        wanted = wanted or max(
            tuning.CACHED_QUERY_BYTES // edge_bytes, window_edges * windows // blocks_per_query
        )
        length = max(
            2, min(wanted, round_bytes // (blocks_per_query * edge_bytes), 2 * queries - 1)
        )
        length = 1 << (length.bit_length() - 1)
        plan = cls(
            batch=batch,
            queries=queries,
            keys=keys,
            index_heads=index_heads,
            block_size=block_size,
            blocks_per_query=blocks_per_query,
            span_length=length,
            step_edges=ROWS // group,
            span_bytes=length * blocks_per_query * edge_bytes,
        )
        if selected is not None:
            check_count(query, plan.padded_spans * plan.capacity, "selected blocks")
            check_count(query, 2 * plan.spans * (windows + 1), "windows of keys, over all spans")
        return plan

    @property
    def capacity(self) -> int:
        """Edges of a span."""
        return self.blocks_per_query * self.span_length

    @property
    def chunks(self) -> int:
        """Spans of one batch row and index head."""
        return -(-self.queries // self.span_length)

    @property
    def spans(self) -> int:
        return self.batch * self.index_heads * self.chunks

    @property
    def rounds(self) -> int:
        most = min(
            max(1, support.scratch_bytes(tuning.ROUND_BYTES) // self.span_bytes), MOST_ROUND_SPANS
        )
        return -(-self.spans // most)

    @property
    def round_spans(self) -> int:
        return -(-self.spans // self.rounds)

    @property
    def padded_spans(self) -> int:
        """The spans of all rounds. The last round may end in spans that have no tokens."""
        return self.rounds * self.round_spans

    @property
    def span_ctas(self) -> int:
        """The thread blocks that divide a span's edges between them."""
        worthwhile = -(-self.capacity // (self.step_edges * tuning.LEAST_CTA_STEPS))
        return min(support.multiprocessors(), worthwhile)

    @property
    def index_ctas(self) -> int:
        """Fewer, for the index branch, whose queries are small and whose thread blocks are brief.

        A round's spans then run side by side, as many as the cache holds.
        """
        most = max(1, tuning.CACHED_INDEX_TOKENS // self.span_length)
        common = math.gcd(self.span_ctas, self.round_spans)
        return self.span_ctas // max(n for n in range(1, min(most, common) + 1) if common % n == 0)

    def by_span(self, array: jax.Array, fill: int) -> jax.Array:
        """`[B, T, Hi, ...]` as `[spans, ..., span_length]`, padded to whole rounds."""
        array = pad(array, 1, self.chunks * self.span_length, fill)
        array = array.reshape(self.batch, self.chunks, self.span_length, *array.shape[2:])
        array = jnp.moveaxis(array, (3, 2), (1, -1))
        array = array.reshape(self.spans, *array.shape[3:])
        return pad(array, 0, self.padded_spans, fill)

    def by_token(self, array: jax.Array) -> jax.Array:
        """`[rounds, round_spans, span_length, ...]` as `[B, T, Hi, ...]`."""
        array = lax.collapse(array, 0, 2)[: self.spans]
        array = array.reshape(self.batch, self.index_heads, -1, *array.shape[2:])
        return array.swapaxes(1, 2)[:, : self.queries]


def check_rows(*arrays: jax.Array) -> None:
    for array in arrays:
        check_count(array, array.size // array.shape[-1], "rows")


def check_count(array: jax.Array, count: int, what: str) -> None:
    if count >= 2**31:
        raise ValueError(
            f"an operand has shape {array.shape}, which makes {count:,} {what}; the kernels "
            "count to 2^31 in one call. Split the batch, the heads or the sequence."
        )


def pad(array: jax.Array, axis: int, size: int, fill: int) -> jax.Array:
    widths = [(0, size - extent if i == axis else 0) for i, extent in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=fill)

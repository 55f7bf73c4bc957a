"""Every constant and format on which the kernels and their callers must agree. Needs no CuTeDSL.

The formats are generic, so that the host fills them with JAX arrays and the device reads them as
registers and pointers. docs/design.md has a glossary of *edge*, *window*, *span* and *round*.
"""

from typing import Any, Generic, NamedTuple, TypeVar

Integer = TypeVar("Integer", bound=Any)
Array = TypeVar("Array")

ROWS = 64
"""The rows of a warpgroup's matrix, and so the query rows of a key-major step."""
PANEL_BYTES = 128
"""The width of the 128-byte swizzle."""
DENSE_TOKENS = 2 * ROWS
"""The queries of one of `dense_forward`'s thread blocks."""
DENSE_WINDOW = 128
"""The keys that it reads at a time."""
NO_DOCUMENT = 2**31 - 1
"""The document's start for a query that has no block to score."""

NO_RANGE = -1
"""The packed range of an edge that has no keys."""
_LENGTH_BITS = 7


def pack_range(first: Integer, length: Integer | int) -> Integer:
    """From 1 to 128 consecutive keys, the first below 2^24, as one non-negative int32."""
    return (first << _LENGTH_BITS) + (length - 1)


def range_first(packed: Integer) -> Integer:
    return packed >> _LENGTH_BITS


def range_length(packed: Integer) -> Integer:
    return (packed & ((1 << _LENGTH_BITS) - 1)) + 1


class SpanRecord(NamedTuple, Generic[Integer]):
    """A row of `WorkListArguments.spans`."""

    first_slot: Integer
    end_slot: Integer
    """The span's tokens have edges in the slots from `first_slot` up to this one only."""
    list_row: Integer
    """Its row in the three lists of edges."""
    key_limit: Integer
    """The end of the keys that any query of its batch row sees. NaN may lie past it."""
    batch: Integer
    index_head: Integer
    first_token: Integer
    """Counted over the whole batch."""
    tokens: Integer
    """Zero for a span that only pads the last round."""


class WorkListArguments(NamedTuple, Generic[Array, Integer]):
    """A round's work list. A kernel gets its fields as parameters that start with `WORK_PREFIX`.

    A token's selected blocks stand in *slots*. Edge `slot * span_length + token` of a span is what
    that token sees of the block in that slot. All arrays are int32.

    A round's scratch arrays are `[round_spans, parts, capacity, ...]`, where `parts` counts the KV
    heads of one index head:

    | array | indexed by | then |
    |---|---|---|
    | `partials` | edge | `[group, head_size]`, 16 bits, ordered as by `fragments.store_partial` |
    | `partial_lse` | edge | `[group]` float32, in base 2 |
    | `teacher` | place in the sorted list | `[block_size]`, 16 bits, by the window's keys |
    """

    spans: Array
    """`[spans, 8]`: a `SpanRecord` for each span of every round."""
    cta_ranges: Array
    """`[spans, thread blocks + 1]`: where each thread block's part of the sorted list begins."""
    round: Array
    """A scalar: the round's number."""
    ranges: Array
    """`[list rows, slots, span_length]`: each edge's packed range, or `NO_RANGE`."""
    sorted_ranges: Array
    """`[list rows, capacity]`: the same in order of window, with `NO_RANGE` last."""
    sorted_edges: Array
    """`[list rows, capacity]`: the edge at each place of `sorted_ranges`."""
    span_length: Integer
    """A power of two."""
    capacity: Integer
    """`slots * span_length`."""
    heads: Integer
    """A token's groups of query heads: `index heads * parts`."""
    heads_per_key: Integer
    """How many of those groups share a key head."""


WORK_PREFIX = "work."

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
TILE_ROWS = 2 * ROWS
"""The query rows of a query-major tile."""
DENSE_WINDOW = 128
"""The keys that a tile reads at a time in warm-up."""

COMBINE_THREADS = 256
DECODE_COMBINE_THREADS = 64
COMBINE_CHANNELS = 8
"""The channels of one row that a thread of `combine` or `decode_combine` sums."""
SPLIT_WARPS = 4
"""The tiles of one of `split`'s thread blocks."""
MOST_SPLITS = 160
"""The most thread blocks that may divide one query's candidates between them."""

SHORTLIST = 64
"""The blocks of a query that pass selection's 8-bit filter."""
SHORTLIST_ROWS = 256
"""The queries of one of `estimate`'s thread blocks."""
ESTIMATE_SHIFT = 10
"""A shortlist's entry is an int32 score, shifted left by this, with its block in the low bits."""
NO_ENTRY = -(2**31)
RANK_THREADS = 128


def block_mask(block_size: int) -> int:
    """The bits of an entry that hold its block. They displace the lowest of its score."""
    return 2**24 // block_size - 1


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

SUMMED_SLOTS = 64
"""The slots whose dQ is added up in one float16 number."""


class QuerySumsArguments(NamedTuple, Generic[Array, Integer]):
    """The further parameters of a gradient kernel, and of `combine`, where dQ is added in place.

    The sums are float16, `[round_spans, parts, planes, span_length, group, head_size]`. A row is
    ordered like a partial, but an odd one swaps the halves of every 128 bytes, so that the stores
    to shared memory meet no bank conflicts.
    """

    factors: Array
    """`[B, T, heads]` float32: what scales each row. A group with zeros writes partials."""
    first_row: Integer
    """Where the sums begin in `key_sums`, which is then `[rows, head_size]`."""
    planes: Integer
    """The sums that a row has, one for every `SUMMED_SLOTS` slots. `combine` adds them up."""


def tile_tokens(group: int) -> int:
    """The tokens of a query-major tile, if each brings `group` rows."""
    return TILE_ROWS // group


def shared_window_words(group: int) -> int:
    """A shared window's entry: its first key, then a bit for each token that selected it."""
    return 1 + -(-tile_tokens(group) // 32)


class TileRecord(NamedTuple, Generic[Integer]):
    """A query-major tile: consecutive tokens of one batch row and one index head.

    `split` writes these arrays, all int32:

    | array | shape | holds |
    |---|---|---|
    | `tiles` | `[tiles, 8]` | these records |
    | `shared_windows` | `[tiles, most_windows, shared_window_words]` | `windows` entries |
    | `partial_counts` | `[tiles, tile_tokens]` | how many slots each token fills |
    | `ranges` | as in `WorkListArguments` | the edges that are not shared, in the first slots |
    """

    batch: Integer
    token: Integer
    """Its first, counted in the batch row."""
    tokens: Integer
    index_head: Integer
    key_limit: Integer
    """As in `SpanRecord`."""
    origin: Integer
    """In a dense launch, its first key. In a sparse one, its first edge in the round's scratch."""
    windows: Integer
    slots: Integer
    """The most partial outputs that any of its tokens has."""


ACCUMULATE_THREADS = 256
LSE_CHANNELS = 8
"""What a row of attention's totals has after its output: the LSE in base 2, and padding.

A launch may update only one array. The padding keeps the rows aligned to the memory's sectors.
"""


class Buckets(NamedTuple, Generic[Array]):
    """A ring's items in order of visit and then of owner. All arrays are int32.

    The items are a span's edges, which tokens own, or an index head's shared windows, which tiles
    own. A *bucket* is one owner's items in one visit, so owners with no work there have none.
    """

    items: Array
    """`[lists, size, ...]`: an edge's number, or a `SharedWindowPlace` and the window's entry."""
    starts: Array
    """`[lists, size + 1]`: each bucket's first item. The next bucket's start is its end."""
    bounds: Array
    """`[lists, 2]`: the number of the visit's first bucket, and of the one after its last."""


class SharedWindowPlace(NamedTuple, Generic[Integer]):
    """Where a shared window's keys and queries are, in the visit that brings those keys."""

    key: Integer
    """Its first, among the keys at hand. The entry that follows counts in the whole sequence."""
    token: Integer
    tokens: Integer
    """As in its tile's `TileRecord`."""

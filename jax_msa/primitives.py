"""The primitives that each implementation offers, and the values that they exchange.

`jax_msa.xla` and `jax_msa.cuda` are modules that satisfy `Primitives`. Argument checks,
differentiation, sharding and context parallelism are written once, above them.

A primitive knows nothing of segment ids or shards. It is given a run of keys and, for each query,
where that query and its document stand relative to the run. These are the keys *at hand*. They
may be any slice of the sequence, so results over several slices can be merged. All arrays lead with
the batch axis.

`blocks` is `[B, T, H, K]` int32, where `H` is the number of index heads. Each row holds distinct
document-relative block ids, none after the query's own block, in any order, and -1 in unused
slots. `None` stands for every visible key.

NaN and infinity stay in their own document, provided that `attend` gets finite values and
`gradients` gets finite keys and values. `jax_msa.quarantine` makes them so.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax

FEW_QUERIES = 16
"""With up to this many queries in a batch row, `attend` reads each query's blocks for it alone.

Its values then need not be finite, which spares a decoding step a pass over all of them. With more
queries, it pays to sort them, and to load a block once for all that selected it.
"""


class Visibility(NamedTuple):
    """Query `t` sees the keys `start[b, t] <= j <= position[b, t]` that lie in `[0, S)`.

    Both are `[B, T]` int32 indices into the keys at hand, and either may fall outside them. Block
    `n` of a query is the keys from `start + n * block_size` on. Queries of one document share
    `start`, and documents do not overlap. Keys after a batch row's greatest position may hold NaN.
    """

    start: jax.Array
    position: jax.Array


class Candidates(NamedTuple):
    """The best blocks, best first, `[B, T, Hi, count]`. Unused slots hold -inf and -1."""

    scores: jax.Array  # float32
    blocks: jax.Array  # int32


class LossTerms(NamedTuple):
    """Sums over the attended keys at hand, each `[B, T, Hi]` float32.

    With teacher `p` and scaled index scores `s`, the loss over all keys is
    `cross + mass * lse + (1 - mass)`. The last term is zero but for the teacher's rounding, whose
    first-order effect it cancels. A row with no key has 0, 0 and -inf.
    """

    cross: jax.Array  # sum of p * (log p - s)
    mass: jax.Array  # sum of p
    lse: jax.Array  # log of the sum of exp(s)


class OutputCotangent(NamedTuple):
    """What the gradients of the main branch need."""

    value: jax.Array  # [B, S, Hkv, D]
    d_out: jax.Array  # [B, T, Hq, D], in the query's dtype
    delta: jax.Array  # [B, T, Hq] float32: sum(out * d_out, -1) - d_lse


class LossCotangent(NamedTuple):
    """What the gradients of the index branch need."""

    index_query: jax.Array  # [B, T, Hi, Di]
    index_key: jax.Array  # [B, S, Hik, Di]
    index_lse: jax.Array  # [B, T, Hi] float32, over all keys and not only those at hand
    d_loss: jax.Array  # [B, T, Hi] float32: the cotangent of each index head's divergence


class Gradients(NamedTuple):
    """Those of queries have their dtype; those of keys and values are float32 or wider.

    A branch whose cotangent was not given has `None`.
    """

    query: jax.Array | None
    key: jax.Array | None
    value: jax.Array | None
    index_query: jax.Array | None
    index_key: jax.Array | None


class Primitives(Protocol):
    """An implementation. Keyword arguments are static."""

    def top_blocks(
        self,
        index_query: jax.Array,
        index_key: jax.Array,
        visibility: Visibility,
        *,
        block_size: int,
        count: int,
        init_blocks: int,
        local_blocks: int,
    ) -> Candidates:
        """The `count >= 1` best of the blocks from `init_blocks` to `own - local_blocks`.

        A block is scored over its keys at hand, and is no candidate if it has none. NaN products
        are ignored, and scores are raised to the least finite float32, so that every candidate
        ranks above an unused slot. Of equal scores the lower block wins. The operands may be
        `float8_e4m3fn`.
        """

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        *,
        block_size: int,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]:
        """The output in the query's dtype and the float32 LSE; 0 and -inf for a row with no key."""

    def index_lse(
        self,
        index_query: jax.Array,
        index_key: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        *,
        block_size: int,
        index_scale: float,
    ) -> jax.Array:
        """`LossTerms.lse` alone: all that the loss's gradient needs, and it takes no teacher."""

    def loss_terms(
        self,
        query: jax.Array,
        key: jax.Array,
        lse: jax.Array,
        index_query: jax.Array,
        index_key: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        *,
        block_size: int,
        scale: float,
        index_scale: float,
    ) -> LossTerms:
        """The index loss's sums, given the main attention's LSE over all keys, without sinks."""

    def gradients(
        self,
        query: jax.Array,
        key: jax.Array,
        lse: jax.Array,
        output: OutputCotangent | None,
        loss: LossCotangent | None,
        blocks: jax.Array | None,
        visibility: Visibility,
        *,
        block_size: int,
        scale: float,
        index_scale: float,
        deterministic: bool,
    ) -> Gradients:
        """The part of each gradient that comes from the keys at hand."""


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
    """How a ring computes one primitive, whose static arguments are bound, as the keys pass by.

    A *visit* is one step of the ring. The kernels sort the selected blocks by visit once, and then
    keep running totals, of which a visit touches only the rows that have a block in it. All else
    uses `Merging`, in `core/context_parallel/task.py`, which calls the primitive in every visit.

    `operands` are the primitive's arrays before `blocks`, with one visit's keys. `lists` and
    `totals` are trees of `[B, _, heads, ...]`, so that they are mapped and sharded like the query.
    """

    def start(
        self, operands: Any, blocks: Any, visibility: Visibility, route: Route, /
    ) -> tuple[Any, Any]:
        """The `lists`, and empty `totals`. `visibility` is relative to the whole sequence."""

    def visit(
        self, operands: Any, visibility: Visibility, lists: Any, totals: Any, number: jax.Array, /
    ) -> tuple[Any, Any]:
        """New totals, and the visiting keys' gradients or None. `number` is `[B]`, all equal."""

    def finish(self, operands: Any, totals: Any, /) -> Any:
        """The queries' result over the whole sequence."""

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
"""

from typing import NamedTuple, Protocol

import jax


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

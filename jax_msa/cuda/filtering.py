"""Exact selection behind an 8-bit filter, for sequences so long that scoring is most of a step.

1. `estimate` scores every block in 8-bit integers, and keeps a shortlist for each query.
2. `rescore` scores those blocks exactly, and `rank_shortlist` keeps the best.
3. A query's answer is *certain* if its last score beats the shortlist's last estimate by more than
   an estimate can err. The other queries are scored exactly against all their blocks.

Here each key head is a batch row, and each of its index queries a token with one head.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support, tuning
from jax_msa.cuda.key_major.branch import Branch, work_list
from jax_msa.cuda.key_major.scaling import row_norms
from jax_msa.cuda.key_major.sorting import stable_order
from jax_msa.cuda.key_major.work_list import Round
from jax_msa.cuda.runtime.kernel import Fresh, Kernel, Tiled
from jax_msa.kernels import abi
from jax_msa.manual_axes import Tree, varying_like
from jax_msa.primitives import Candidates, Visibility

_LARGEST = 127  # of an int8
_TINY = 1e-30  # Keeps steps above zero, and covers what float32 loses to underflow.
_SAMPLE_SPLITS = 32  # The thread blocks that divide the sample's keys between them.


class Rule(NamedTuple):
    """The static arguments of `top_blocks`."""

    block_size: int
    best: int
    init_blocks: int
    local_blocks: int


ScoreAll = Callable[[jax.Array, jax.Array, Visibility, Rule], Candidates]


class RoundedKeys(NamedTuple):
    """Keys as `centre + step * integers`. Each channel has its own centre and step."""

    integers: jax.Array  # [B, S, 1, D] int8
    centre: jax.Array  # [B, 1, 1, D], like `step`
    step: jax.Array
    norm: jax.Array  # [B, 1, 1]: the greatest norm of any key's integers
    error: jax.Array  # [B, 1, 1]: the greatest norm of what rounding took from a key, in steps

    @classmethod
    def of(cls, key: jax.Array) -> Self:
        low, high = (f(key, 1, keepdims=True).astype(jnp.float32) for f in (jnp.min, jnp.max))
        centre, step = low / 2 + high / 2, jnp.maximum((high - low) / (2 * _LARGEST), _TINY)
        integers, norm, error = _rounded((key.astype(jnp.float32) - centre), step)
        return cls(integers, centre, step, norm.max(1, keepdims=True), error.max(1, keepdims=True))


class RoundedQueries(NamedTuple):
    """Queries whose exact scores are within `margin` of `offset + unit * the integers' score`."""

    integers: jax.Array  # [B, T, 1, D] int8
    offset: jax.Array  # [B, T, 1], like the others
    unit: jax.Array
    margin: jax.Array
    """NaN or infinite if an operand is, so that no answer is then certain."""

    @classmethod
    def of(cls, query: jax.Array, keys: RoundedKeys) -> Self:
        query = query.astype(jnp.float32)
        unit = jnp.maximum(jnp.abs(query * keys.step).max(3) / _LARGEST, _TINY)
        integers, norm, error = _rounded(query * keys.step, unit[..., None])
        # By the Cauchy-Schwarz inequality. The second term covers float32's rounding and underflow.
        margin = unit * (error * keys.norm + (norm + error) * keys.error)
        largest = (jnp.abs(query) * (jnp.abs(keys.centre) + _LARGEST * keys.step)).sum(3)
        return cls(integers, (query * keys.centre).sum(3), unit, margin + largest / 2**16 + _TINY)

    def score(self, entry: jax.Array) -> jax.Array:
        """What a shortlist's entry, `[B, T, 1]`, estimates."""
        return self.offset + self.unit * (entry >> abi.ESTIMATE_SHIFT).astype(jnp.float32)

    def is_certain(self, last_score: jax.Array, last_entry: jax.Array, mask: int) -> jax.Array:
        """Whether no block that missed the shortlist can reach `last_score`."""
        beats = last_score > self.score(last_entry | mask) + self.margin
        return beats | (last_entry == abi.NO_ENTRY)


def _rounded(array: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`array / step` as int8, and for each row the norms of that and of what rounding took."""
    exact = array / step
    rounded = jnp.clip(jnp.round(exact), -_LARGEST, _LARGEST)
    norm, error = row_norms(rounded), row_norms(exact - rounded)
    return rounded.astype(jnp.int8), norm, error


def may_pay(index_query: jax.Array, index_key: jax.Array, rule: Rule) -> bool:
    """Whether the shapes and the GPU suit the filter. A sample of the values has the last word."""
    _, queries, heads, size = index_query.shape
    _, keys, key_heads, _ = index_key.shape
    return (
        support.target().instruction == "wgmma"
        and (size, index_query.dtype.itemsize) == (abi.PANEL_BYTES, 2)
        and rule.best <= abi.SHORTLIST // 4
        and keys >= tuning.LEAST_FILTERED_KEYS
        and queries * (heads // key_heads) >= max(tuning.LEAST_FILTERED_ROWS, keys // 8)
    )


def top_blocks(
    index_query: jax.Array,
    index_key: jax.Array,
    visibility: Visibility,
    rule: Rule,
    score_all: ScoreAll,
) -> Candidates:
    """What `score_all` returns."""
    batch, queries, heads, _ = index_query.shape
    key_heads = index_key.shape[2]

    def by_key_head(array: jax.Array) -> jax.Array:
        array = array.reshape(batch, array.shape[1], key_heads, -1, array.shape[3]).swapaxes(1, 2)
        return array.reshape(batch * key_heads, -1, 1, array.shape[-1])

    def by_token(array: jax.Array) -> jax.Array:
        array = array.reshape(batch, key_heads, queries, -1).swapaxes(1, 2)
        return array.reshape(batch, queries, heads, -1)

    query, key = by_key_head(index_query), by_key_head(index_key)
    rows = Visibility(
        *(each.repeat(heads // key_heads, 1).repeat(key_heads, 0) for each in visibility)
    )
    keys, operands = RoundedKeys.of(key), (query, key, visibility)
    best: Candidates = lax.cond(
        _pays(query, keys, rows, rule),
        lambda: varying_like(
            jax.tree.map(by_token, _filtered(query, key, keys, rows, rule, score_all)), operands
        ),
        lambda: varying_like(score_all(index_query, index_key, visibility, rule), operands),
    )
    return best


def _pays(query: jax.Array, keys: RoundedKeys, visibility: Visibility, rule: Rule) -> jax.Array:
    """Whether a sample of the queries sees enough keys, and has enough certain answers."""
    stride = max(query.shape[1] // abi.SHORTLIST_ROWS, 1) | 1  # Odd, so as to meet every head.
    query, visibility = jax.tree.map(lambda a: a[:, stride // 2 :: stride], (query, visibility))
    queries, length = RoundedQueries.of(query, keys), keys.integers.shape[1]
    entries = jnp.sort(_estimate(queries, keys, visibility, rule, _SAMPLE_SPLITS), stable=False)
    last_score, last_entry = queries.score(entries[..., -rule.best]), entries[..., -abi.SHORTLIST]
    is_certain = queries.is_certain(last_score, last_entry, abi.block_mask(rule.block_size))[..., 0]
    first, last = (jnp.clip(each, 0, length) for each in visibility)
    saved = jnp.maximum(last - first, 0) / 128 * (is_certain - tuning.ESTIMATE_COST)
    return saved.mean() > tuning.RESCORING_COST


def _filtered(
    query: jax.Array,
    key: jax.Array,
    keys: RoundedKeys,
    visibility: Visibility,
    rule: Rule,
    score_all: ScoreAll,
) -> Candidates:
    (batch, rows), mask = query.shape[:2], abi.block_mask(rule.block_size)
    queries = RoundedQueries.of(query, keys)
    entries = _estimate(queries, keys, visibility, rule, 1)
    chunks = min(-(-batch * rows // tuning.RESCORED_ROWS), rows)
    size = -(-rows // chunks)

    def rescore_chunk(number: jax.Array, best: Candidates) -> Candidates:
        first = number * size  # The last chunk is moved back, to end with the rows.
        own_query, own_entries, own_visibility = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, first, size, 1), (query, entries, visibility)
        )
        blocks = jnp.where(own_entries == abi.NO_ENTRY, -1, own_entries & mask)
        new = _rescore(own_query, key, blocks, own_visibility, rule)
        pairs = zip(best, new, strict=True)
        return Candidates(*(lax.dynamic_update_slice_in_dim(*pair, first, 1) for pair in pairs))

    shape = batch, rows, 1, rule.best
    empty = Candidates(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))
    bounds = jnp.int32(0), jnp.int32(chunks)
    best = lax.fori_loop(*bounds, rescore_chunk, varying_like(empty, query, key, visibility))
    is_certain = queries.is_certain(best.scores[..., -1], entries[..., -1], mask)[..., 0]

    # The uncertain queries move to the end, where they fill few thread blocks. The rest see no key.
    order = stable_order((~is_certain).astype(jnp.int32), 2)
    places = jax.vmap(lambda at: at.at[at].set(jnp.arange(rows, dtype=jnp.int32)))(order)
    position = jnp.where(is_certain, visibility.start - 1, visibility.position)
    query, visibility = _take((query, visibility._replace(position=position)), order)
    others = _take(score_all(query, key, visibility, rule), places)
    return Candidates(
        *(jnp.where(is_certain[..., None, None], *pair) for pair in zip(best, others, strict=True))
    )


def _take(arrays: Tree, places: jax.Array) -> Tree:
    """The rows at `places`, `[B, T]`, of each array."""
    take = jax.vmap(lambda array, at: array.at[at].get(mode="promise_in_bounds"))
    taken: Tree = jax.tree.map(lambda array: take(array, places), arrays)
    return taken


def _estimate(
    queries: RoundedQueries, keys: RoundedKeys, visibility: Visibility, rule: Rule, splits: int
) -> jax.Array:
    """Each query's shortlist, `[B, T, 1, splits * SHORTLIST]`, or one for each part of the keys."""
    (batch, rows, _, size), key = queries.integers.shape, keys.integers
    options = {"row_bytes": size, "block_size": rule.block_size, "width": rule.block_size}
    options |= {"count": abi.SHORTLIST, "rows": abi.SHORTLIST_ROWS}
    entries = Kernel("estimate", jnp.int8, options)(
        (batch * -(-rows // abi.SHORTLIST_ROWS), splits, 1),
        index_query=queries.integers,
        index_key=Tiled(key, key.shape, (1, rule.block_size, 1)),
        start=visibility.start,
        position=visibility.position,
        queries=rows,
        keys=key.shape[1],
        heads=1,
        heads_per_key=1,
        packed_heads=1,
        init_blocks=rule.init_blocks,
        local_blocks=rule.local_blocks,
        rows=batch * rows,
        entries=Fresh((splits * abi.SHORTLIST, batch, rows, 1), jnp.int32),
    )["entries"]
    return jnp.moveaxis(entries, 0, -1)


def _rescore(
    query: jax.Array, key: jax.Array, blocks: jax.Array, visibility: Visibility, rule: Rule
) -> Candidates:
    """The best of each query's `blocks`, by their exact scores."""
    edges = work_list(query, key, 1, blocks, visibility, rule.block_size)
    plan = edges.plan
    index, blocks = Branch(plan, query, key), plan.by_span(blocks, -1)
    shape = plan.rounds, plan.round_spans, abi.SHORTLIST, plan.span_length

    def run(work: Round, scores: jax.Array) -> jax.Array:
        new = index.stream(
            "rescore",
            work,
            index_query=index.rows(query),
            index_key=index.windows(key),
            scores=Fresh(shape[1:], jnp.float32),
        )
        return lax.dynamic_update_index_in_dim(scores, new["scores"], work.index, 0)

    results = (*shape[:2], plan.span_length, rule.best)
    best = Kernel("rank_shortlist", query.dtype, {"count": rule.best})(
        (-(-plan.span_length // abi.RANK_THREADS), plan.padded_spans, 1),
        list_scores=edges.fold(run, jnp.zeros(shape, jnp.float32), query, key),
        list_blocks=blocks,
        span_length=plan.span_length,
        scores=Fresh(results, jnp.float32),
        blocks=Fresh(results, jnp.int32),
    )
    return Candidates(plan.by_token(best["scores"]), plan.by_token(best["blocks"]))

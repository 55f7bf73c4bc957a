"""A ring's lists, read as the kernels read them: each visit has its own blocks, and only those."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_msa import ContextParallel
from jax_msa.core.context_parallel.joined_runs import JoinedRuns
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.cuda import tuning
from jax_msa.cuda.accumulation.attention import sort_shared_windows
from jax_msa.cuda.accumulation.work_list import RingWork
from jax_msa.cuda.key_major import plan as planning
from jax_msa.cuda.key_major import sorting
from jax_msa.kernels import abi
from jax_msa.primitives import Visibility
from tests.support import cases

BLOCK, SHARDS, BATCH, HEADS = 64, 4, 3, 2


class Ring:
    """One shard's view of a ring, with each key's place in the sequence standing in for the key."""

    def __init__(self, layout, group, run_length, shard):
        parallel = ContextParallel("x", "ring", layout)
        shards = Shards(parallel, (SHARDS,), ("x",), manual=True, on_vmap_axis=True)
        joined, self.visits = JoinedRuns(shards, run_length, BLOCK), SHARDS // group
        self.length = SHARDS * shards.runs * run_length

        def on_a_shard():
            tokens = shards.token_numbers(self.length // SHARDS)
            held, visiting = joined.with_halos(tokens[None]), []
            for _ in range(self.visits):
                visiting.append(shards.gather(held, group)[0])
                held = shards.send(held, lambda i: i + group)
            return tokens, visiting, joined.route(group, BATCH)

        all_shards = jax.jit(jax.vmap(on_a_shard, axis_name="x", axis_size=SHARDS))()
        self.tokens, self.places, self.route = jax.tree.map(
            lambda a: np.array(a[shard]), all_shards
        )


RINGS = pytest.mark.parametrize(
    "ring",
    [("zigzag", 1, 64, 0), ("zigzag", 2, 100, 3), ("contiguous", 1, 150, 2)],
    ids=lambda arguments: "-".join(map(str, arguments)),
)


@pytest.mark.parametrize("size", [1, 15, 16, 17, 4096])
@pytest.mark.parametrize("comparisons", [0, 2**30])
def test_count_below_is_searchsorted(monkeypatch, size, comparisons):
    monkeypatch.setattr(tuning, "MOST_COMPARISONS", comparisons)
    rng = np.random.default_rng(size)
    ascending, limits = np.sort(rng.integers(0, 99, (3, size))), rng.integers(-5, 105, (3, 200))
    expected = list(map(np.searchsorted, ascending, limits))
    np.testing.assert_array_equal(
        jax.jit(lambda: sorting.count_below(ascending, limits))(), expected
    )


def buckets_of(buckets, number):
    """The items of each of one list's buckets."""
    items, starts, (first, end) = (np.asarray(array[number]) for array in buckets)
    return [items[starts[bucket] : starts[bucket + 1]] for bucket in range(first, end)]


@RINGS
def test_each_attended_pair_is_listed_once_in_the_visit_that_brings_its_key(monkeypatch, ring):
    monkeypatch.setattr(tuning, "ROUND_BYTES", 1 << 21)
    monkeypatch.setattr(tuning, "CACHED_QUERY_BYTES", 64 << 10)
    ring, rng = Ring(*ring), np.random.default_rng(0)
    lengths = [[ring.length], *(cases.random_lengths(rng, ring.length, BLOCK) for _ in range(2))]
    start = np.int32([np.repeat(np.cumsum([0, *row[:-1]]), row) for row in lengths])[:, ring.tokens]
    position = np.broadcast_to(ring.tokens, start.shape)
    blocks = np.argsort(rng.random((*start.shape, HEADS, 12)))[..., :5].astype(np.int32)
    blocks[blocks > ((position - start) // BLOCK)[..., None, None]] = -1
    query = jax.ShapeDtypeStruct((*start.shape, 4 * HEADS, 128), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((BATCH, len(ring.places[0]), HEADS, 128), jnp.bfloat16)
    work = jax.jit(lambda *arrays: RingWork.of_blocks(query, key, *arrays, BLOCK, 1))(
        blocks, Visibility(start, position), ring.route
    )

    reads = np.zeros((BATCH * len(ring.tokens), HEADS, ring.length), int)
    for number, places in enumerate(ring.places):
        visit = work.visit(query, key, jnp.full(BATCH, number))
        view, plan = visit.round(jnp.int32(0)), visit.plan
        assert plan.rounds > 1
        ranges, edges = np.asarray(view.sorted_ranges), np.asarray(view.sorted_edges)
        for span, record in enumerate(itertools.starmap(abi.SpanRecord, np.asarray(view.spans))):
            cuts, index_cuts = np.asarray(view.cta_ranges[span]), view.index_cta_ranges[span]
            assert (np.diff(cuts) >= 0).all()
            assert (np.diff(index_cuts) >= 0).all()
            assert (cuts[0], cuts[-1]) == (index_cuts[0], index_cuts[-1])
            if not record.tokens:
                assert cuts[0] == cuts[-1]
                assert np.ptp(view.buckets.bounds[span]) == 0
                continue
            own = np.s_[record.list_row, cuts[0] : cuts[-1]]
            for packed, token in zip(ranges[own], edges[own] % plan.span_length, strict=True):
                keys = abi.range_first(packed) + np.arange(abi.range_length(packed))
                assert token < record.tokens
                reads[record.first_token + token, record.index_head, places[keys]] += 1

            by_token = {}
            for edge in sorted(edges[own]):
                by_token.setdefault(edge % plan.span_length, []).append(edge)
            listed = [bucket.tolist() for bucket in buckets_of(view.buckets, span)]
            assert listed == [by_token[token] for token in sorted(by_token)]

    keys, start, position = np.arange(ring.length), start[..., None], position[..., None]
    selected = (((keys - start) // BLOCK)[:, :, None, :, None] == blocks[..., None, :]).any(-1)
    expected = selected & ((start <= keys) & (keys <= position))[:, :, None]
    np.testing.assert_array_equal(reads.reshape(expected.shape), expected)


@RINGS
def test_a_visit_lists_only_the_tiles_that_have_a_window_in_it(ring):
    ring, rng, span_tiles, most = Ring(*ring), np.random.default_rng(0), 6, 5
    query = jax.ShapeDtypeStruct((BATCH, 8 * span_tiles, 16 * HEADS, 128), jnp.bfloat16)
    plan = planning.Plan.make(query, len(ring.places[0]), HEADS, 4, BLOCK, 1)
    count = BATCH * HEADS * span_tiles
    windows = rng.integers(0, ring.length - BLOCK, (count, most, 2), np.int32)
    used, token = rng.integers(0, most + 1, count), np.arange(count) % span_tiles * 8
    windows[np.arange(most) >= used[:, None]] = 2**31 - 1  # `split` leaves these unwritten.
    tiles = abi.TileRecord(0, token, 8, 0, 0, 0, used, 0)
    tiles = np.stack(np.broadcast_arrays(*tiles), axis=1).astype(np.int32)
    buckets = jax.jit(sort_shared_windows, static_argnums=0)(plan, tiles, windows, ring.route)

    found = []
    for number, places in enumerate(ring.places):
        for row in range(BATCH * HEADS):
            listed = buckets_of(buckets.of_visit(number), row)
            assert len({bucket[0, 1] for bucket in listed}) == len(listed)
            for bucket in listed:
                for key, first_token, tokens, first, mask in bucket:
                    assert (first_token, tokens) == (bucket[0, 1], 8)
                    assert places[key : key + BLOCK].tolist() == list(range(first, first + BLOCK))
                    found.append((row * span_tiles + first_token // 8, first, mask))
    expected = [(tile, *entry) for tile in range(count) for entry in windows[tile, : used[tile]]]
    assert sorted(found) == sorted(expected)

"""The work list, read as the kernels read it, holds each attended pair exactly once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_msa.cuda import tuning
from jax_msa.cuda.key_major import plan as planning
from jax_msa.cuda.key_major import scaling
from jax_msa.cuda.key_major.branch import Branch
from jax_msa.cuda.key_major.plan import Plan
from jax_msa.cuda.key_major.work_list import CachedOrder, WorkList, selected_ranges
from jax_msa.primitives import Visibility

BLOCK = 64
BATCH, QUERIES, KEYS, HEADS = 2, 700, 650, 2


def query(batch, length, heads):
    return jax.ShapeDtypeStruct((batch, length, heads, 128), jnp.bfloat16)


def random_problem(seed):
    """Documents of many lengths, the first and the last reaching past the keys at hand."""
    rng = np.random.default_rng(seed)
    position = np.arange(QUERIES) + rng.integers(-30, 30, (BATCH, 1))
    begins = rng.random((BATCH, QUERIES)) < rng.choice([0.002, 0.02, 0.5])
    start = np.maximum.accumulate(np.where(begins, position, -100), axis=1)
    blocks = np.argsort(rng.random((BATCH, QUERIES, HEADS, 13)))[..., :5]
    blocks = np.where(blocks <= ((position - start) // BLOCK)[..., None, None], blocks, -1)
    return Visibility(start.astype(np.int32), position.astype(np.int32)), blocks.astype(np.int32)


def attended(visibility, blocks):
    start, position = (array[..., None, None] for array in visibility)
    keys = np.arange(KEYS)
    seen = np.broadcast_to((start <= keys) & (keys <= position), (BATCH, QUERIES, HEADS, KEYS))
    if blocks is None:
        return seen
    return seen & (((keys - start) // BLOCK)[..., None] == blocks[..., None, :]).any(-1)


def listed(plan, blocks, visibility):
    ranges = None if blocks is None else selected_ranges(plan, blocks, visibility)
    return WorkList(plan, ranges, visibility)


def walk(work):
    """Each listed edge's span, batch row, token, head and keys, share by share."""
    plan = work.plan
    for index in range(plan.rounds):
        view = work.round(jnp.int32(index))
        spans, cta_ranges = np.asarray(view.spans), np.asarray(view.cta_ranges)
        ranges, edges, marks = (
            np.reshape(np.asarray(array), (-1, plan.capacity))
            for array in (view.sorted_ranges, view.sorted_edges, view.ranges)
        )
        for span in range(index * plan.round_spans, (index + 1) * plan.round_spans):
            first_slot, end_slot, listed, limit, batch, head, first_token, tokens = spans[span]
            assert (np.diff(cta_ranges[span]) >= 0).all()
            for place in range(cta_ranges[span, 0], cta_ranges[span, -1]):
                if (keys := ranges[listed, place]) >= 0:
                    slot, token = divmod(edges[listed, place], plan.span_length)
                    first, last = keys >> 7, (keys >> 7) + (keys & 127)
                    assert first_slot <= slot < end_slot
                    assert token < tokens
                    assert last < limit
                    assert marks[listed, edges[listed, place]] == keys
                    yield span, batch, first_token - batch * QUERIES + token, head, first, last


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_each_pair_is_listed_once_and_windows_are_not_revisited(monkeypatch, seed, dense):
    monkeypatch.setattr(tuning, "CACHED_QUERY_BYTES", 256 << 10)
    monkeypatch.setattr(tuning, "ROUND_BYTES", 7 << 20)
    visibility, blocks = random_problem(seed)
    blocks = None if dense else blocks
    plan = Plan.make(query(BATCH, QUERIES, 8), KEYS, HEADS, None if dense else 5, BLOCK, 1)
    assert min(plan.rounds, plan.round_spans, plan.span_ctas) > 1

    counts, windows = np.zeros((BATCH, QUERIES, HEADS, KEYS), int), []
    for span, batch, token, head, first, last in walk(listed(plan, blocks, visibility)):
        counts[batch, token, head, first : last + 1] += 1
        window = span, first // BLOCK * BLOCK if first // BLOCK == last // BLOCK else first
        if windows[-1:] != [window]:
            windows.append(window)
    np.testing.assert_array_equal(counts, attended(visibility, blocks))
    assert len(windows) == len(set(windows))


def test_a_cached_order_has_the_same_edges_by_run_and_then_by_window():
    visibility, blocks = random_problem(0)
    plan = Plan.make(query(BATCH, QUERIES, 8), KEYS, HEADS, 5, BLOCK, 1)
    original = listed(plan, blocks, visibility)
    reordered = CachedOrder(original, 64)
    by_run = sorted(walk(original), key=lambda edge: (edge[0], edge[2] // 64))
    assert list(walk(reordered)) == by_run
    before, after = original.round(0), reordered.round(0)
    np.testing.assert_array_equal(
        np.take_along_axis(before.sorted_edges, after.places, 1), after.sorted_edges
    )


@pytest.mark.parametrize("spans", [512, 513])
def test_the_sort_holds_on_either_side_of_16_bits(spans):
    """With 128 values of the key for each span, 512 spans are the most that fit."""
    keys = 64 * BLOCK
    blocks = np.random.default_rng(0).integers(-1, 64, (spans, 4, 1, 2), np.int32)
    visibility = Visibility(np.zeros((spans, 4), np.int32), np.full((spans, 4), keys - 1, np.int32))
    plan = Plan.make(query(spans, 4, 1), keys, 1, 2, BLOCK, 1)
    found = listed(plan, blocks, visibility).round(jnp.int32(0)).sorted_ranges
    expected = np.sort(blocks.reshape(spans, -1).astype(np.uint32)).astype(np.int32)
    np.testing.assert_array_equal((found >> 7) // BLOCK, expected)


def test_a_hot_block_is_spread_over_all_cta_ranges():
    length = 8192
    visibility = Visibility(
        np.zeros((1, length), np.int32), np.arange(length, dtype=np.int32)[None]
    )
    plan = Plan.make(query(1, length, 4), length, 1, 1, 128, 256)
    work = listed(plan, np.zeros((1, length, 1, 1), np.int32), visibility)
    sizes = np.diff(work.round(jnp.int32(0)).cta_ranges[0])
    assert sizes.sum() == length
    assert sizes.max() <= 1.5 * length / plan.span_ctas


def test_the_index_branch_shares_out_windows_with_few_edges():
    """A step takes 64 of its edges, so a window with one edge is as much work as one with 64."""
    length, windows = 8192, 2048
    keys = 128 * windows
    visibility = Visibility(np.zeros((1, length), np.int32), np.full((1, length), keys, np.int32))
    blocks = np.maximum(np.arange(length, dtype=np.int32) - (length - windows), 0)
    plan = Plan.make(query(1, length, 16), keys, 1, 1, 128, 256)
    work = listed(plan, blocks.reshape(1, -1, 1, 1), visibility).round(0)
    cuts = work.for_index_branch().cta_ranges[0]
    steps = [
        np.ceil(np.unique(part, return_counts=True)[1] / 64).sum()
        for part in np.split(blocks, np.asarray(cuts)[1:-1])
    ]
    assert max(steps) <= 2 * np.mean(steps)


@pytest.mark.parametrize("selected", [16, None])
@pytest.mark.parametrize("length", [1, 8192, 2**17, 2**20, 2**24])
def test_slots_are_bounded_at_any_length(length, selected):
    plan = Plan.make(query(1, length, 64), length, 4, selected, 128, 256)
    assert plan.round_spans * plan.span_bytes <= tuning.ROUND_BYTES
    assert plan.rounds * plan.round_spans * plan.span_length >= 4 * length


def test_counts_past_31_bits_are_refused():
    with pytest.raises(ValueError, match=r"selected blocks.*Split the batch"):
        Plan.make(query(1, 2**24, 4), 2**24, 4, 64, 128, 256)
    with pytest.raises(ValueError, match=r"rows.*Split the batch"):
        planning.check_rows(query(2, 2**24, 64))


def test_keys_are_counted_with_their_own_heads():
    queries, keys = query(32, 1, 64), query(32, 2**20, 4)
    assert Branch(Plan.make(queries, 2**20, 4, 16, 128, 64), queries, keys).group == 16


@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
def test_integer_sums_come_back_as_the_gradient(magnitude):
    wanted = np.random.default_rng(0).standard_normal((1, 3, 2, 16)) * magnitude
    key_sum = scaling.KeySum(wanted.shape, jnp.ones((1, 3)), jnp.full((1, 3), 1e6 * magnitude))
    integers = np.rint(wanted * float(key_sum.accumulator_scale[0, 0])).astype(np.int64)
    stored = np.ascontiguousarray(integers.reshape(1, 3, 2, 2, 4, 2).swapaxes(-1, -2))
    words = stored.view(np.int32).reshape(key_sum.zeros(1)[:, 0].shape)
    np.testing.assert_allclose(key_sum.gradient(jnp.asarray(words)), wanted, rtol=1e-6)


def test_integer_sums_report_a_nan_input():
    key_sum = scaling.KeySum((1, 1, 1, 8), jnp.ones((1, 1)), jnp.full((1, 1), jnp.nan))
    assert np.isnan(key_sum.gradient(key_sum.zeros(1)[:, 0])).all()


def test_each_document_has_bounds_of_its_own():
    """The first begins before the keys, key 5 has no query, and one query sees nothing."""
    visibility = Visibility(jnp.int32([[-2, 3, 3, 6, 9]]), jnp.int32([[2, 3, 4, 6, 9]]))
    documents = scaling.Documents.of(visibility, 8)
    table = documents.largest_of_keys(jnp.float32([[2, -3, 0, np.nan, 1, 99, 5, np.inf]]))
    np.testing.assert_array_equal(documents.for_queries(table), [[3, np.nan, np.nan, 5, 1]])
    at_hand = scaling.Documents.of(visibility, 8, places=jnp.int32([[6, 7, 8, 1]]))
    table = at_hand.largest_of_queries(jnp.float32([[2, 3, 4, 5, 6]]))
    np.testing.assert_array_equal(at_hand.for_keys(table), [[5, 1, 1, 2]])

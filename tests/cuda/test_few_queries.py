"""A few queries against a cache, for which both implementations have code of their own."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import cases, judge, programs, reference
from tests.support.configurations import BY_NAME, CONFIGURATIONS, GROUP4, GROUP16

pytestmark = pytest.mark.kernel_variant

NOT_DECODED = ("loss", "d_sinks", *judge.GRADIENTS)
FP8 = jnp.float8_e4m3fn
FP8_ROUNDING = 2.0**-10  # Hopper's tensor cores keep about 14 bits of a sum of FP8 products.


@functools.partial(jax.jit, static_argnames=("implementation", "selection_dtype"))
def decode(case, implementation, selection_dtype=None):
    """The output and the selection, with no loss and no gradient."""
    options = {"implementation": implementation, "selection_dtype": selection_dtype}
    out = cases.forward("sparse", case, **options)["out"]
    return {"out": out, "blocks": cases.select(case, **options)}


def draw(configuration, tokens):
    """Rows that are new, cross into a block, have a choice of blocks, and fill the cache.

    What follows each row's last query is NaN, as in a cache that was never written.
    """
    size = configuration.block_size
    keys = (configuration.top_k_blocks + 6) * size + 21
    offsets = np.array([0, 2 * size - 1, keys - 3 * size, keys - tokens], np.int32)
    case = cases.draw(configuration, len(offsets), tokens, keys, query_offset=offsets)
    for row, offset in enumerate(offsets):
        for x in (case.key, case.value, case.index_key):
            x[row, offset + tokens :] = np.nan
    return case


def check(case, implementation):
    judge.check(case, jax.device_get(decode(case, implementation)), without=NOT_DECODED)


def in_whole_numbers(case):
    """Index scores are then exact and often tie, so that selections must agree in every place."""
    return case.replace(index_query=case.index_query.round(), index_key=case.index_key.round())


def chunk(case, start, tokens):
    """Some of a full pass's queries, against all of its keys."""
    names = "query", "index_query", "d_out", "d_loss"
    queries = {name: getattr(case, name)[:, start : start + tokens] for name in names}
    return case.replace(**queries, query_offset=np.full(len(case.query), start, np.int32))


@pytest.mark.parametrize(
    ("configuration", "tokens"),
    [
        *((GROUP4, tokens) for tokens in (*range(1, 9), 16, 17)),  # 17 is too many for decoding
        *((GROUP16, tokens) for tokens in (1, 4, 8)),
        *zip(CONFIGURATIONS[2:], itertools.cycle([1, 8, 3])),
    ],
)
def test_an_offset_for_each_row_and_nan_in_the_tails(configuration, tokens, implementation):
    check(draw(configuration, tokens), implementation)


@pytest.mark.parametrize("tokens", [1, 4])
def test_sinks_and_a_scale(tokens, implementation):
    sinks = 4 + 3 * cases.normal(2, GROUP4.query_heads)
    check(draw(GROUP4, tokens).replace(sinks=sinks, scale=0.15), implementation)


@pytest.mark.parametrize(("configuration", "tokens"), [(GROUP4, 1), (GROUP4, 8), (GROUP16, 4)])
def test_packed_documents(configuration, tokens, implementation):
    """Documents start off the block size, at the first query, and between a step's queries."""
    case = draw(configuration, tokens)
    keys, offsets = case.key.shape[1], case.query_offset
    starts = [[1, 2], [offsets[1]], [77, offsets[2] + 2, offsets[2] + 3], [45]]
    segment_ids = cases.documents(*(np.diff([0, *row, keys]) for row in starts))
    check(case.replace(segment_ids=segment_ids), implementation)


def test_given_blocks_and_rows_with_no_key(implementation):
    case = draw(GROUP4, 4)
    blocks = cases.random_indices(case)
    blocks[1], blocks[3, 2] = -1, -1
    case = cases.as_block_sparse(case, blocks)
    results = jax.jit(programs.forward("block_sparse", implementation))(case)
    judge.check(case, jax.device_get(results), without=judge.GRADIENTS)


def test_the_loss_and_gradients(implementation):
    case = draw(GROUP4, 4)
    judge.check(case, cases.run("sparse", case, implementation))


def test_negative_scores(implementation):
    """A masked or padded key that scored 0 would win here."""
    case = draw(GROUP4, 4)
    case = case.replace(index_query=abs(case.index_query), index_key=-abs(case.index_key))
    check(case, implementation)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_scores_that_are_not_finite_give_valid_ids(poison, implementation):
    case = draw(GROUP4, 4)
    case.index_query[2, 1] = case.index_key[3, ::200] = poison
    blocks = np.asarray(decode(case, implementation)["blocks"])
    judge.report(judge.invalid_selection_faults(GROUP4, blocks, reference.own_blocks(case)))


@pytest.mark.parametrize(
    ("configuration", "tokens"), [(GROUP4, 1), (GROUP4, 4), (BY_NAME["group1"], 1)]
)
def test_index_keys_cached_in_fp8(configuration, tokens, implementation):
    case = draw(configuration, tokens)
    case = case.replace(index_key=case.index_key.astype(FP8))
    results = jax.device_get(decode(case, implementation, FP8))
    blocks, rounded = results.pop("blocks"), case.replace(index_query=case.index_query.astype(FP8))
    judge.report(judge.case_selection_faults(rounded, blocks, FP8_ROUNDING))
    judge.check(case.replace(block_indices=blocks), results, without=NOT_DECODED)


@pytest.mark.parametrize(
    ("tokens", "keys", "top_k_blocks"), [(1, 40_000, 4), (8, 40_000, 4), (2, 90_000, 17)]
)
def test_selection_in_a_long_cache(tokens, keys, top_k_blocks, implementation):
    """More blocks than a GPU has multiprocessors, beside a row that has few.

    The last case has too many keys for the L2 cache, and lists of even length, which are padded.
    """
    configuration = GROUP4._replace(query_heads=4, kv_heads=1, top_k_blocks=top_k_blocks)
    offsets = np.array([keys - tokens, 900], np.int32)
    case = cases.draw(configuration, 2, tokens, keys).replace(query_offset=offsets)
    blocks = np.asarray(cases.run_selection(case, implementation))
    judge.report(judge.case_selection_faults(case, blocks))


@pytest.mark.parametrize("tokens", [1, 8, 100, 512, 4096])
def test_steps_and_chunks_equal_the_full_pass(tokens, implementation):
    length = 9000
    case = cases.draw(GROUP4, 1, length, segment_ids=cases.documents([45, length - 45]))
    case = in_whole_numbers(case)
    whole = jax.device_get(decode(case, implementation))
    for start in (0, 4001, length - tokens):
        results = decode(chunk(case, start, tokens), implementation)
        programs.assert_same(results, {x: whole[x][:, start : start + tokens] for x in whole})


def test_a_prefill_chunk_against_the_reference(implementation):
    case = cases.draw(GROUP4, 2, 512, 2500, query_offset=np.array([1900, 130], np.int32))
    for x in (case.key, case.value, case.index_key):
        x[0, 2412:] = x[1, 642:] = np.nan
    check(case, implementation)


def test_steps_repeat_bitwise(implementation):
    case = draw(GROUP4, 4)
    first, *others = (decode(case, implementation) for _ in range(5))
    for results in others:
        judge.check_identical(results, first)

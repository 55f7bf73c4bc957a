"""Selections that neighbouring tokens share, wholly or in part.

The kernels attend query-major over the blocks that a tile of tokens has in common, and key-major
over the rest. These tests sit on the edges of that split. Most share one compiled step.
"""

import numpy as np
import pytest

from jax_msa.kernels import abi
from tests.cuda.tuned import tuned
from tests.support import cases, judge, reference
from tests.support.configurations import BY_NAME, CONFIGURATIONS, GROUP4, GROUP16

pytestmark = pytest.mark.kernel_variant
both_groups = pytest.mark.parametrize("configuration", [GROUP16, GROUP4])

QUERIES = 150
TOKENS = np.arange(QUERIES)


def draw(configuration):
    """A row deep inside one document, and a row whose queries cross four document boundaries.

    Both rows' queries end before their keys do. Each run of 24 tokens selects the same blocks.
    """
    size = configuration.block_size
    keys, crossing = 37 + 18 * size + QUERIES, 5 * size + 21
    segment_ids = cases.documents([37, keys - 37], [crossing, 1, 2, 70, keys - crossing - 73])
    offsets = np.array([keys - QUERIES - 41, crossing - 43], np.int32)
    case = cases.draw(
        configuration, 2, QUERIES, keys, segment_ids=segment_ids, query_offset=offsets
    )
    own = reference.own_blocks(case)[..., None, None]
    shape = (*case.index_query.shape[:3], configuration.top_k_blocks)
    fractions = np.random.default_rng(0).random(shape)[:, TOKENS // 24]
    blocks = (fractions * own).astype(np.int32)
    blocks[..., -1:] = own
    return case.replace(block_indices=blocks)


def loosen(case):
    """Replaces ever more of the shared ids by random ones: none at first, and all at the end."""
    chance = np.linspace(0, 1, QUERIES)[:, None, None]
    replaced = np.random.default_rng(1).random(case.block_indices.shape) < chance
    blocks = np.where(replaced, cases.random_indices(case), case.block_indices)
    return case.replace(block_indices=blocks)


def check(case, implementation, operation="sparse"):
    results = cases.run(operation, case, implementation)
    judge.check(case, results)
    return results


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_from_everything_in_common_to_little(configuration, implementation):
    check(loosen(draw(configuration)), implementation)


@both_groups
def test_tiles_that_straddle_documents(configuration, implementation):
    """Every token asks for block 0, which is other keys on each side of a boundary."""
    case = draw(configuration)
    case.block_indices[..., 0] = 0
    check(case, implementation)


@both_groups
def test_tiles_with_nothing_in_common(configuration, implementation):
    """In the first row, four consecutive tokens take 16 different blocks."""
    case = draw(configuration)
    case.block_indices[0] = (4 * TOKENS[:, None, None] + np.arange(4)) % 16
    check(case, implementation)


@both_groups
def test_blocks_that_just_enough_or_too_few_tokens_select(configuration, implementation):
    """In each tile, all blocks have one number of takers. At the threshold, most are shared."""
    case = draw(configuration)
    heads, slots = case.block_indices.shape[2:]
    size = abi.tile_tokens(configuration.query_heads // heads)
    tile, token = np.divmod(TOKENS[:, None, None], size)
    takers = 1 + (size // 4 + tile * heads + np.arange(heads)[:, None]) % size
    case.block_indices[0] = (token + size * np.arange(slots)) // takers % 17
    check(case, implementation)


@pytest.mark.parametrize("configuration", [GROUP4, BY_NAME["group3"]])
def test_several_rounds(configuration, implementation):
    """Spans end inside runs of shared blocks and, with groups of three, inside tiles."""
    with tuned(ROUND_BYTES=200_000):
        check(loosen(draw(configuration)), implementation)


@both_groups
def test_rows_with_no_key(configuration, implementation):
    """Single such rows among others that share their blocks, and whole tiles of them."""
    case, empty = draw(configuration), (TOKENS % 5 == 0) | ((TOKENS >= 60) & (TOKENS < 130))
    case.block_indices[:, empty] = -1
    results = check(case, implementation)
    assert not any(results[name][:, empty].any() for name in ("out", "loss", "d_query"))


@both_groups
def test_tokens_that_skip_a_block_that_their_neighbours_want(configuration, implementation):
    """Some skip every shared block but one, and some have only a block of their own."""
    case = draw(configuration)
    case.block_indices[:, 1::4, :, 0] = -1
    case.block_indices[:, 2::8, :, 1:] = -1
    case.block_indices[0, 7::8] = [-1, -1, -1, 17]
    check(case, implementation)


@both_groups
def test_huge_logits_in_a_block_that_a_token_did_not_select(configuration, implementation):
    """Were they to reach a token's running maximum, its real probabilities would all be 0."""
    case, skips = draw(configuration), TOKENS % 4 == 1
    case.block_indices[0, ..., :3] = [2, 5, 9]
    case.block_indices[0, skips, :, 1] = 6
    block_5 = 37 + 5 * configuration.block_size + np.arange(configuration.block_size)
    for query, key in ((case.query, case.key), (case.index_query, case.index_key)):
        query[..., 0] = key[..., 0] = 0
        query[0, skips, :, 0] = key[0, block_5, :, 0] = 128
    check(case, implementation)


@both_groups
def test_nan_in_the_tail_of_a_cache(configuration, implementation):
    """The last tokens share the block where the tail starts, and all ask for a future one."""
    case = draw(configuration)
    case.block_indices[..., 0] = case.block_indices[..., -1] + 1
    for row, end in enumerate(case.query_offset + QUERIES):
        for x in (case.key, case.value, case.index_key):
            x[row, end:] = np.nan
    check(case, implementation)


def test_the_lse_and_sinks(implementation):
    case = loosen(draw(GROUP4)).replace(sinks=4 + 3 * cases.normal(2, GROUP4.query_heads))
    check(cases.as_block_sparse(case, case.block_indices), implementation, "block_sparse")


@both_groups
def test_index_queries_that_change_slowly(configuration, implementation):
    """Here the selection is the operation's own."""
    case = draw(configuration).replace(block_indices=None)
    slow = case.index_query[:, TOKENS // 40] + case.index_query / 8
    check(case.replace(index_query=slow.astype(configuration.dtype)), implementation)


@pytest.mark.parametrize("deterministic", [False, True])
def test_results_repeat_bitwise(deterministic, implementation):
    case = loosen(draw(GROUP4))
    first, *others = (
        cases.run("sparse", case, implementation, deterministic=deterministic) for _ in range(5)
    )
    judge.check(case, first)
    for results in others:
        varying = () if deterministic else judge.GRADIENTS
        repeatable = {name: x for name, x in results.items() if name not in varying}
        judge.check_identical(repeatable, first, without=varying)

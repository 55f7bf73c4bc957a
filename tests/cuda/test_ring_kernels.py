"""The kernels' ring, which sorts its blocks once and adds each visit to running totals."""

import functools

import jax
import numpy as np
import pytest

from jax_msa import ContextParallel
from jax_msa.core.context_parallel import merging
from jax_msa.cuda.accumulation import merge_candidates
from jax_msa.primitives import Candidates
from tests.cuda.tuned import tuned
from tests.support import cases, judge, programs, reference
from tests.support.configurations import BY_NAME, CONFIGURATIONS, GROUP4, GROUP16

pytestmark = pytest.mark.gpu

SHARDS = 4
QUICK = {"group16", "group3_wide", "shared_index", "head256"}


def draw(configuration, run_length=None, *, packed=True):
    """Two rows, in eight runs of keys that are a block long by default."""
    length = 2 * SHARDS * (run_length or configuration.block_size)
    rows = [37, length - 37], [length // 2 + 21, 1, 2, length // 2 - 24]
    segment_ids = cases.documents(*rows) if packed else None
    return cases.draw(configuration, 2, length, segment_ids=segment_ids)


def with_blocks(case):
    """Stretches of tokens in turn share all their blocks, some, none, and have no blocks at all."""
    rng, tokens = np.random.default_rng(0), np.arange(case.query.shape[1])
    scattered, own = cases.random_indices(case), reference.own_blocks(case)[..., None, None]
    shared = (rng.random(scattered.shape)[:, tokens // 72] * (own + 1)).astype(np.int32)
    chance = np.array([0, 0.3, 1, 0, 0.1])[tokens // 90 % 5, None, None]
    blocks = np.where(rng.random(shared.shape) < chance, scattered, shared)
    blocks[:, (tokens % 301 > 260) | (tokens % 53 == 0)] = -1
    return case.replace(block_indices=blocks)


@functools.cache
def ring_step(operation, layout, group, step, selects, **options):
    parallel = ContextParallel("sequence", "ring", layout, shards_per_step=group)
    function = programs.forward(operation, context_parallel=parallel, **options)
    if selects:
        function = programs.with_selection(function, "cuda", context_parallel=parallel)
    return jax.jit(step(programs.on_vmap_shards(function, parallel, SHARDS)))


def check(case, operation="sparse", layout="zigzag", group=1, step=programs.step, **options):
    selects, options = case.block_indices is None, {"implementation": "cuda"} | options
    results = jax.device_get(ring_step(operation, layout, group, step, selects, **options)(case))
    judge.check(case, results, without=["loss"] if step is programs.gradient_step else [])
    return results


@pytest.mark.parametrize(
    "configuration",
    [pytest.param(c, marks=() if c.name in QUICK else pytest.mark.long) for c in CONFIGURATIONS],
)
def test_shared_scattered_and_missing_blocks(configuration):
    case = with_blocks(draw(configuration))
    results, empty = check(case), (case.block_indices < 0).all(axis=(2, 3))
    assert not any(results[name][empty].any() for name in ("out", "loss", "d_query"))


@pytest.mark.parametrize(
    ("layout", "group", "run_length", "packed"),
    [("zigzag", 2, 256, False), ("contiguous", 1, 128, True), ("zigzag", 2, 150, False)],
    ids=["no_halos", "contiguous", "runs_that_cut_blocks"],
)
def test_layouts(layout, group, run_length, packed):
    """With the ring's own selection, by index queries that change slowly."""
    case = draw(GROUP4, run_length, packed=packed)
    slow = case.index_query[:, np.arange(case.query.shape[1]) // 60] + case.index_query / 4
    check(case.replace(index_query=slow.astype(GROUP4.dtype)), layout=layout, group=group)


@pytest.mark.parametrize("configuration", [BY_NAME["group3"]])
def test_several_rounds_and_an_unread_loss(configuration):
    """The last round is padded, and spans end inside tiles."""
    with tuned(ROUND_BYTES=900_000):
        check(with_blocks(draw(configuration, 160)), step=programs.gradient_step)


def test_the_lse_with_the_default_implementation():
    case = with_blocks(draw(GROUP16))
    check(cases.as_block_sparse(case, case.block_indices), "block_sparse", implementation=None)


def test_deterministic_results_repeat_bitwise():
    case = with_blocks(draw(GROUP4))
    first, second = (check(case, deterministic=True) for _ in range(2))
    judge.check_identical(second, first)


@pytest.mark.parametrize("count", [3, 15, 63])
def test_merged_candidates_are_those_of_jnp(count):
    """With few distinct scores, so that ties and blocks in both lists are common."""
    rng = np.random.default_rng(0)
    scores = rng.integers(-2, 3, (2, 2, 150, 3, 2 * count)).astype(np.float32)
    scores[rng.random(scores.shape) < rng.random((*scores.shape[:-1], 1))] = -np.inf
    order = np.argsort(-scores, stable=True)[..., :count]
    scores = np.take_along_axis(scores, order, -1)
    lists = list(map(Candidates, scores, np.where(scores == -np.inf, -1, order).astype(np.int32)))
    actual = jax.jit(merge_candidates)(*lists)
    jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(merging.candidates)(*lists))

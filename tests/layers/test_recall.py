"""Recall of the main attention's best blocks."""

import functools

import jax
import numpy as np
import pytest

from jax_msa import measure_recall, select_blocks
from tests.support.layer_cases import (
    exact_and_quick,  # noqa: F401
    normal,
)


def recall(*arrays, segment_ids=None, **options):
    function = jax.jit(functools.partial(measure_recall, block_size=4, **options))
    return function(*arrays, segment_ids=segment_ids)


def draw(batch, length):
    return [normal(batch, length, heads, 8, seed=n) for n, heads in enumerate((4, 2, 2, 1))]


def test_figures_worked_by_hand():
    # Only the last query has a choice. Its blocks' masses are 0.05, 0.5, 0.3 and, its own, 0.15.
    key = np.log([0.0125] * 4 + [0.125] * 4 + [0.075] * 4 + [0.15]).reshape(1, 13, 1, 1)
    index_key = np.repeat([2.0, 0, 1, 0], 4)[:13].reshape(key.shape)
    ones = np.ones_like(key)
    figures = recall(ones, key, ones, index_key, top_k_blocks=3)
    np.testing.assert_allclose(figures, [2 / 3, 0.45 / 0.95, 0.5], rtol=1e-5)


def test_many_samples_approach_the_mean_over_all_queries_with_a_choice():
    query, key, index_query, index_key = arrays = draw(3, 50)
    starts = np.array([[0] * 50, [0] * 19 + [19] * 31, np.arange(50) // 5 * 5])
    options = {"top_k_blocks": 3, "segment_ids": starts}
    selected = np.asarray(select_blocks(index_query, index_key, block_size=4, **options))
    expected = []
    for b, t, h in np.ndindex(3, 50, 2):
        if t - starts[b, t] >= 12:
            weights = np.exp(
                key[b, starts[b, t] : t + 1, h] @ query[b, t, 2 * h : 2 * h + 2].T / 8**0.5
            )
            mass = np.add.reduceat((weights / weights.sum(0)).mean(1), range(0, len(weights), 4))
            best = np.argsort(-mass)[:3]
            found = np.intersect1d(best, selected[b, t, h])
            covered = mass[selected[b, t, h]].sum()
            expected.append([len(found) / 3, mass[found].sum() / mass[best].sum(), covered])
    actual = recall(*arrays, samples=2000, **options)
    np.testing.assert_allclose(actual, np.mean(expected, axis=0), atol=2e-3)


def test_a_second_eager_call_compiles_nothing(caplog):
    arrays = draw(1, 13)
    with jax.log_compiles():
        for is_first in (True, False):
            caplog.clear()
            measure_recall(*arrays, block_size=4, top_k_blocks=2)
            assert ("Compiling" in caplog.text) == is_first


def test_nothing_is_missed_within_the_budget():
    np.testing.assert_array_equal(recall(*draw(1, 10), top_k_blocks=5), [1, 1, 1])


def test_memory_is_linear_at_a_million_tokens():
    shapes = [jax.ShapeDtypeStruct((1, 2**20, heads, 128), "float32") for heads in (16, 2, 4, 1)]
    analysis = jax.jit(measure_recall).lower(*shapes).compile().memory_analysis()
    assert analysis.temp_size_in_bytes < analysis.argument_size_in_bytes / 4


def test_bad_arguments_are_named():
    query, key, index_query, index_key = draw(1, 20)
    with pytest.raises(ValueError, match="samples must be at least 1"):
        recall(query, key, index_query, index_key, samples=0)
    with pytest.raises(ValueError, match="query must have key's 20 tokens"):
        recall(query[:, :5], key, index_query[:, :5], index_key)
    with pytest.raises(ValueError, match="index_key"):
        recall(query, key, index_query, index_key[..., :4])

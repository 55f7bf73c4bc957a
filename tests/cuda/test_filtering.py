"""Selection behind the 8-bit filter returns, bit for bit, what scoring every block does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_msa.cuda import filtering, selection, support
from jax_msa.cuda.filtering import RoundedKeys, RoundedQueries, Rule
from jax_msa.kernels import abi
from jax_msa.primitives import Visibility
from tests.cuda.tuned import tuned
from tests.support.cases import normal

QUERIES, KEYS, RULE = 333, 40_003, Rule(128, 15, 1, 1)
CHANNELS = np.arange(128)


def spoiled(array, place, value):
    array = array.copy()
    array[place] = value
    return array


# From normal queries and keys, `[B, _, heads, 128]`, to those of each kind.
KINDS = {
    "normal": lambda q, k: (q, k),
    "close_scores": lambda q, k: (q, k[:, :1] + k / 64),
    "outlying_channels": lambda q, k: (q * (1 + 40 * (CHANNELS == 3)), k + 90 * (CHANNELS < 5)),
    "outlying_keys": lambda q, k: (
        q,
        k * (1 + 50 * (np.arange(k.shape[1]) % 997 == 5))[:, None, None],
    ),
    "repeated_text": lambda q, k: (q, k[:, np.arange(k.shape[1]) % 300]),
    "nearly_repeated_text": lambda q, k: (q, k[:, np.arange(k.shape[1]) % 300] + k / 100),
    "negative_scores": lambda q, k: (np.abs(q), -np.abs(k)),
    "zeros": lambda q, k: (spoiled(q, np.s_[:, ::3], 0), spoiled(k, np.s_[..., ::2], 0)),
    "tiny": lambda q, k: (q * 1e-20, k * 1e-17),
    "huge": lambda q, k: (q * 1e17, k * 1e18),
    "nan_queries": lambda q, k: (
        spoiled(spoiled(q, (0, 7, 0, 0), np.nan), (1, 9, 1, 3), np.inf),
        k,
    ),
    "nan_keys": lambda q, k: (
        q,
        spoiled(spoiled(k, (0, 777, 0, 0), np.nan), (1, 999, 0, 3), np.inf),
    ),
}


def draw(kind, queries=QUERIES, keys=KEYS, key_heads=1, dtype=jnp.bfloat16):
    operands = normal(0, (2, queries, 4, 128)), normal(1, (2, keys, key_heads, 128))
    return [each.astype(dtype) for each in KINDS[kind](*operands)]


def visibility():
    """In one row a document began before the keys at hand. The other ends in two short ones."""
    tokens = np.arange(QUERIES, dtype=np.int32)
    starts = np.int32([37, KEYS - 200, KEYS - 3])[np.digitize(tokens, [QUERIES - 200, QUERIES - 3])]
    position = np.stack([tokens + KEYS - 100, tokens + KEYS - QUERIES])
    return Visibility(np.stack([np.full_like(tokens, -70_001), starts]), position)


@jax.jit
def estimates(query, key):
    """Each product's estimate, as a shortlist's entry would give it, and its margin."""
    keys = RoundedKeys.of(key)
    queries = RoundedQueries.of(query, keys)
    sums = jnp.einsum("bthc,bshc->bts", queries.integers, keys.integers, preferred_element_type=int)
    return queries.score(sums << abi.ESTIMATE_SHIFT), queries.margin


@pytest.mark.parametrize("kind", KINDS)
def test_no_estimate_errs_by_more_than_its_margin(kind):
    query, key = draw(kind, queries=12, keys=1000)
    query = query.reshape(2, -1, 1, 128)
    estimate, margin = map(np.asarray, estimates(query, key))
    with np.errstate(invalid="ignore"):
        exact = np.einsum("bthc,bshc->bts", query.astype(float), key.astype(float))
        holds = np.abs(estimate - exact) <= margin
    assert (holds | ~np.isfinite(margin)).all()
    assert np.isfinite(margin).all() != kind.startswith("nan")


def test_the_margin_holds_where_every_rounding_errs_the_same_way():
    """One key and one channel set the steps, and all else lies just short of half a step."""
    key = np.full((1, 3, 1, 128), 0.49, np.float32) * np.float32([0, 0, 1])[:, None, None]
    key[:, 0], key[:, 1] = 127, -127
    query = spoiled(np.full((1, 1, 1, 128), 100.49, np.float32), (..., 0), 127)
    estimate, margin = estimates(query, key)
    errors = np.abs(estimate - np.einsum("bthc,bshc->bts", query, key))
    assert 0.4 * margin.item() < errors.max() <= margin.item()


@pytest.fixture(scope="module")
def forced():
    """The filter runs whatever its sample says, in three chunks of which two overlap."""
    if support.target().instruction != "wgmma":
        pytest.skip("only the wgmma build has the filter")
    with tuned(RESCORING_COST=-np.inf, RESCORED_ROWS=1000):
        yield


def no_blocks(*arguments):
    return jax.tree.map(lambda each: jnp.full_like(each, -2), selection.score_all(*arguments))


@functools.partial(jax.jit, static_argnames="rule")
def compare(query, key, visibility, rule=RULE):
    """The results with the filter and without, and the share of the queries that it settles."""
    filtered, certain = (
        filtering.top_blocks(query, key, visibility, rule, otherwise)
        for otherwise in (selection.score_all, no_blocks)
    )
    exact = selection.score_all(query, key, visibility, rule)
    return filtered, exact, (certain.blocks != -2).mean()


def settled_share(*arguments):
    filtered, exact, share = jax.device_get(compare(*arguments))
    jax.tree.map(np.testing.assert_array_equal, filtered, exact)
    return share


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_filter_changes_no_bit(forced, kind):
    share = settled_share(*draw(kind), visibility())
    if kind in ("normal", "close_scores", "negative_scores"):
        assert share > 0.9
    if kind in ("repeated_text", "nan_keys"):  # The short documents alone are settled.
        assert share < 0.35


@pytest.mark.gpu
def test_with_key_heads_small_blocks_and_float16(forced):
    operands = draw("normal", key_heads=2, dtype=jnp.float16)
    assert settled_share(*operands, visibility(), Rule(64, 3, 0, 2)) > 0.9


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "pays"), [("normal", True), ("repeated_text", False)])
def test_a_sample_decides_whether_to_filter(kind, pays):
    if support.target().instruction != "wgmma":
        pytest.skip("only the wgmma build has the filter")
    position = np.full((2, QUERIES), KEYS - 1, np.int32)
    with tuned(RESCORING_COST=50):
        rows = Visibility(np.zeros_like(position), position)
        run = jax.jit(lambda *operands: filtering.top_blocks(*operands, RULE, no_blocks))
        assert (np.asarray(run(*draw(kind), rows).blocks) != -2).any() == pays

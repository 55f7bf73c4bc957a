"""Decoding with the layer's cache."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_msa import linen
from tests.support.layer_cases import (
    FEATURES,
    ON_KERNELS,
    SMALL,
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
    make_layer,
    normal,
    parameters,
    reference_layer,
)

X = normal(2, 30, FEATURES)


def decode(layer, x, prompts, count, mode="sparse"):
    """Prefill `prompts[b]` tokens of each row, then take `count` steps. Returns a list of rows."""
    traces = []

    @nnx.jit
    def step(layer, x, lengths):
        traces.append(x.shape[1])
        return layer(x, mode=mode, decode=True, lengths=lengths)[0]

    rows = np.arange(len(x))
    is_prompt = np.arange(max(prompts))[:, None] < prompts[:, None, None]
    prefill = np.asarray(step(layer, np.where(is_prompt, x[:, : max(prompts)], np.nan), prompts))
    steps = np.concatenate([step(layer, x[rows, prompts + n, None], None) for n in range(count)], 1)
    assert traces == [max(prompts), 1]
    return [np.concatenate([prefill[row, : prompts[row]], steps[row]]) for row in rows]


@pytest.mark.parametrize("mode", ["sparse", "dense"])
def test_decoding_matches_the_full_pass(mode):
    layer = make_layer(use_sinks=True, init_blocks=1)
    expected = np.stack([reference_layer(layer, x, mode == "sparse")[0] for x in X])
    layer.init_cache((2, 41, FEATURES))
    for row, actual in enumerate(decode(layer, X, np.array([14, 1]), 16, mode)):
        assert_close(actual, expected[row, : len(actual)])
    assert layer.cache_index[...].tolist() == [30, 17]


@pytest.mark.gpu
def test_decoding_matches_the_full_pass_on_the_kernels():
    layer, x = make_layer(**ON_KERNELS, implementation="cuda"), normal(2, 910, FEATURES)
    expected = np.asarray(call(layer, x)[0], np.float32)
    layer.init_cache((2, 1000, FEATURES))
    for row, actual in enumerate(decode(layer, x, np.array([890, 635]), 12)):
        assert_close(actual, expected[row, : len(actual)], 0.02)


def test_prefill_in_chunks_whose_padding_passes_the_end():
    layer = make_layer()
    expected = call(layer, X)[0]
    layer.init_cache(X.shape)
    layer = nnx.view(layer, decode=True)
    padded = np.pad(X, ((0, 0), (0, 3), (0, 0)))
    chunks = [
        call(layer, padded[:, start : start + 11], lengths=np.full(2, min(11, 30 - start)))[0]
        for start in (0, 11, 22)
    ]
    assert_close(np.concatenate(chunks, axis=1)[:, :30], expected)

    # One row starts afresh, while the other waits.
    layer.cache_index[0] = 0
    assert_close(call(layer, X[::-1, :11], lengths=np.array([11, 0]))[0][0], expected[1, :11])
    assert layer.cache_index[...].tolist() == [11, 30]


def test_a_step_reads_only_the_selected_blocks():
    layer = make_layer(num_index_heads=1)
    expected, _, blocks = call(layer, X, return_block_indices=True)
    layer.init_cache(X.shape)
    call(layer, X[:, :29], decode=True)
    is_read = (np.arange(30)[:, None] // layer.block_size == blocks[:, 29]).any(axis=-1)
    assert not is_read.all()
    for stored in (layer.cached_key, layer.cached_value):
        stored[...] = jax.numpy.where(is_read[..., None, None], stored[...], np.nan)
    assert_close(call(layer, X[:, 29:], decode=True)[0], expected[:, 29:])


def test_a_step_copies_no_part_of_a_donated_cache():
    layer = make_layer(head_dim=64, block_size=128)
    layer.init_cache((2, 16_384, FEATURES))
    graph, state = nnx.split(layer)

    def step(state, x):
        layer = nnx.merge(graph, state, copy=True)
        return layer(x, decode=True)[0], nnx.state(layer)

    memory = jax.jit(step, donate_argnums=0).lower(state, X[:, :1]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < layer.cached_value[...].nbytes / 2


def test_a_row_that_overruns_the_cache_gives_nan_and_spares_the_rest():
    layer = make_layer()
    expected = call(layer, X)[0]
    layer.init_cache((2, 20, FEATURES))
    overrun, other = decode(layer, X, np.array([18, 5]), 4)
    assert_close([overrun[:20], other], [expected[0, :20], expected[1, :9]])
    assert np.isnan(overrun[20:]).all()
    assert layer.cache_index[...].tolist() == [22, 9]


def test_the_linen_twin_decodes():
    layer, twin = make_layer(), linen.SparseAttention(**SMALL, decode=True)
    cache = jax.jit(twin.init)(jax.random.key(0), X)["cache"]
    step = jax.jit(lambda c, x: twin.apply({"params": parameters(layer), **c}, x, mutable="cache"))
    state, outputs = {"cache": cache}, []
    for x in np.split(X, range(25, 30), axis=1):
        (out, _), state = step(state, x)
        outputs.append(out)
    assert_close(np.concatenate(outputs, axis=1), call(layer, X)[0])
    with pytest.raises(ValueError, match="call init with decode=True"):
        step({}, X)


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        (None, {}, "call init_cache first"),
        ((2, 29, FEATURES), {}, "2 rows of 30 tokens, but the cache has 2 rows of at most 29"),
        ((3, 30, FEATURES), {}, "the cache has 3 rows"),
        (X.shape, {"segment_ids": np.zeros((2, 30), int)}, "neither segment_ids"),
        (X.shape, {"lengths": np.array([3])}, "lengths must be 2 integers"),
    ],
)
def test_bad_decoding_is_named(shape, keywords, message):
    layer = make_layer(decode=True)
    if shape:
        layer.init_cache(shape)
    with pytest.raises(ValueError, match=message):
        call(layer, X, **keywords)

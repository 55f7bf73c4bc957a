"""Decoding with the layer's cache."""

import jax
import jax.numpy as jnp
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
    layer.reset_cache([0])
    assert_close(call(layer, X[::-1, :11], lengths=np.array([11, 0]))[0][0], expected[1, :11])
    assert layer.cache_index[...].tolist() == [11, 30]


def test_left_padding_and_later_documents_match_the_packed_pass():
    layer, traces = make_layer(), []
    ids = np.array([[0] * 3 + [1] * 21 + [5] * 6, [0] * 14 + [1] * 16], np.int32)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x, ids: traces.append(x.shape) or layer(x, None, ids, decode=True))

    # The second row's padding spans three calls, and the fourth call has no ids.
    steps = [
        step(layer, X[:, n : n + 6], None if n == 18 else ids[:, n : n + 6])
        for n in range(0, 30, 6)
    ]
    out, loss = (np.concatenate(each, axis=1) for each in zip(*steps, strict=True))
    for row, tokens in ((0, slice(3, 24)), (0, slice(24, 30)), (1, slice(14, 30))):
        assert_close((out[row, tokens], loss[row, tokens]), reference_layer(layer, X[row, tokens]))
    assert len(traces) == 2

    # Rolling back past a document's start returns to the document before it.
    layer.roll_back_cache([12, 7])
    again = step(layer, np.stack([X[0, 18:24], X[1, 23:29]]), None)[0]
    assert_close(again, np.stack([out[0, 18:24], out[1, 23:29]]))


def test_nothing_of_an_earlier_request_reaches_the_next():
    layer = make_layer(decode=True, top_k_blocks=2)
    layer.init_cache((2, 12, FEATURES))
    call(layer, X[:, :11] * np.nan, lengths=np.full(2, 11))
    layer.reset_cache()
    out, loss = call(layer, X[:, :11], lengths=np.array([5, 0]))
    assert_close((out[0, :5], loss[0, :5]), reference_layer(layer, X[0, :5]))
    assert not out[0, 5:].any() | out[1].any() | loss[1].any()

    # Padding that passes the capacity is no overrun.
    out, _ = call(layer, X[:, 5:16], lengths=np.array([7, 0]))
    assert_close(out[0], np.pad(reference_layer(layer, X[0, :12])[0][5:], ((0, 4), (0, 0))))


@pytest.mark.parametrize("shape", [(2, 0, FEATURES), (0, 5, FEATURES)])
@pytest.mark.parametrize("decode", [False, True])
def test_no_tokens_give_empty_results(shape, decode):
    layer = make_layer(out_features=7)
    layer.init_cache(X.shape)
    results = call(layer, np.zeros(shape, np.float32), decode=decode, return_block_indices=True)
    assert [each.shape for each in results] == [(*shape[:2], *rest) for rest in ((7,), (), (2, 3))]
    assert layer.cache_index[...].tolist() == [0, 0]


def test_resetting_and_rolling_back_move_only_the_rows_named():
    layer = make_layer()
    layer.init_cache((3, 9, FEATURES))
    for method, argument, expected in (
        (layer.reset_cache, -1, [4, 5, 0]),
        (layer.reset_cache, [], [4, 5, 6]),
        (layer.reset_cache, np.array([True, False, True]), [0, 5, 0]),
        (layer.roll_back_cache, 5, [0, 0, 1]),
        (layer.roll_back_cache, [-1, 0, 2], [4, 5, 4]),
    ):
        layer.cache_index[...] = jnp.array([4, 5, 6], jnp.int32)
        method(argument)
        assert layer.cache_index[...].tolist() == expected
    with pytest.raises(ValueError, match=r"rows is \[3\], but the cache has 3 rows"):
        layer.reset_cache([3])
    with pytest.raises(ValueError, match="counts must be an integer, or 3 of them"):
        layer.roll_back_cache([1, 2])


def test_fp8_index_keys_give_the_selection_of_the_full_pass():
    fp8 = jnp.float8_e4m3fn
    layer = make_layer(selection_dtype=fp8, index_cache_dtype=fp8)
    layer.index_key_norm.scale[...] *= 300  # Some of the keys saturate.
    out, _, blocks = call(layer, X, return_block_indices=True)
    layer.init_cache(X.shape)
    padded = np.pad(X, ((0, 0), (0, 2), (0, 0)))
    for n in range(0, 30, 8):
        keywords = {"decode": True, "return_block_indices": True, "lengths": np.full(2, 30 - n)}
        found = call(layer, padded[:, n : n + 8], **keywords)
        assert_close(found[0][:, : 30 - n], out[:, n : n + 8])
        np.testing.assert_array_equal(found[2][:, : 30 - n], blocks[:, n : n + 8])
    assert layer.cached_index_key[...].dtype == fp8
    assert np.abs(np.float32(layer.cached_index_key[...])).max() == 448


def test_a_step_reads_only_the_selected_blocks():
    layer = make_layer(num_index_heads=1)
    expected, _, blocks = call(layer, X, return_block_indices=True)
    layer.init_cache(X.shape)
    call(layer, X[:, :29], decode=True)
    is_read = (np.arange(30)[:, None] // layer.block_size == blocks[:, 29]).any(axis=-1)
    assert not is_read.all()
    for stored in (layer.cached_key, layer.cached_value):
        stored[...] = jnp.where(is_read[..., None, None], stored[...], np.nan)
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


@pytest.mark.parametrize("mode", ["sparse", "dense"])
def test_a_value_that_is_not_finite_stays_in_its_document(mode):
    layer, ids = make_layer(), np.repeat([[0, 1]] * 2, [3, 27], axis=1)
    layer.init_cache((2, 41, FEATURES))
    spoilt = nnx.clone(layer)
    spoilt.value.kernel[...] *= np.inf  # The queries and the keys stay finite.
    keywords = {"segment_ids": ids, "mode": mode, "decode": True}
    expected = call(nnx.clone(layer), X, lengths=np.full(2, 30), **keywords)[0]
    assert np.isnan(call(spoilt, X, lengths=np.full(2, 3), **keywords)[0][:, :3]).all()
    nnx.update(layer, nnx.state(spoilt, nnx.Cache))
    keywords["segment_ids"] = np.roll(ids, -3, axis=1)
    found = call(layer, np.roll(X, -3, axis=1), lengths=np.full(2, 27), **keywords)[0]
    assert_close(found[:, :27], expected[:, 3:])


def test_gradients_through_the_cache_keep_nan_in_its_document():
    layer, ids = make_layer(top_k_blocks=2), np.repeat([[0, 1, 2]], [5, 2, 5], axis=1)
    cache = layer.make_stacked_cache(1, (1, 12, FEATURES))
    gradient = jax.jit(jax.grad(lambda x: layer(x, segment_ids=ids, cache=cache)[0].sum()))
    clean, spoilt = (
        np.asarray(gradient(np.where(ids[..., None] == 1, value, X[:1, :12])))
        for value in (np.float32(0), np.float32(np.nan))
    )
    assert np.isnan(spoilt[ids == 1]).all()
    np.testing.assert_array_equal(spoilt[ids != 1], clean[ids != 1])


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
    _, state = twin.apply(state, [2, 3], method="roll_back_cache", mutable="cache")
    _, state = twin.apply(state, [0], method="reset_cache", mutable="cache")
    assert state["cache"]["cache_index"].tolist() == [0, 27]
    with pytest.raises(ValueError, match="call init with decode=True"):
        step({}, X)


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        (None, {}, "call init_cache first"),
        ((2, 29, FEATURES), {}, "2 rows of 30 tokens, but the cache has 2 rows of at most 29"),
        ((3, 30, FEATURES), {}, "the cache has 3 rows"),
        (X.shape, {"segment_ids": np.zeros((2, 31), int)}, r"segment_ids must be \[2, 30\]"),
        (X.shape, {"lengths": np.array([3])}, "lengths must be 2 integers"),
    ],
)
def test_bad_decoding_is_named(shape, keywords, message):
    layer = make_layer(decode=True)
    if shape:
        layer.init_cache(shape)
    with pytest.raises(ValueError, match=message):
        call(layer, X, **keywords)

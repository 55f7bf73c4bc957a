"""Decoding in a scan over layers, with one cache for all of them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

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
FP8 = {"selection_dtype": jnp.float8_e4m3fn, "index_cache_dtype": jnp.float8_e4m3fn}


def scanned(layers, **static):
    """A compiled step through `layers`, and their stacked parameters."""
    graph = nnx.graphdef(layers[0])

    def step(stack, cache, x, **keywords):
        def body(carry, scanned):
            (x, cache), (number, state) = carry, scanned
            layer = nnx.merge(graph, state)
            y, _, cache = layer(x, cache=cache, layer_idx=number, **keywords, **static)
            return (x + y, cache), None

        return jax.lax.scan(body, (x, cache), (jnp.arange(len(layers)), stack))[0]

    stack = jax.tree.map(lambda *each: np.stack(each), *map(nnx.state, layers))
    return jax.jit(step, donate_argnums=1), stack


def test_a_scan_decodes_rolls_back_and_starts_afresh():
    layers = [make_layer(seed) for seed in range(2)]

    def expected(x):
        for layer in layers:
            x = x + reference_layer(layer, x)[0]
        return x

    step, stack = scanned(layers)
    cache = layers[0].make_stacked_cache(2, X.shape)

    def take(x, *lengths, ids=1):
        nonlocal cache
        ids = np.broadcast_to(ids, (2, 15))
        y, cache = step(stack, cache, x, lengths=np.array(lengths), segment_ids=ids)
        return np.asarray(y)

    for _ in range(2):
        take(np.full((2, 15, FEATURES), np.nan, np.float32), 15, 15)
    cache = cache.reset()
    first = take(X[:, :15], 15, 15, ids=np.arange(15) >= np.array([[0], [3]]))
    take(X[::-1, :15], 4, 9)
    cache = cache.roll_back([4, 9])
    y = np.concatenate([first, take(X[:, 15:], 15, 10)], axis=1)
    assert_close([y[0], y[1, 3:25]], [expected(X[0]), expected(X[1, 3:25])])
    assert (cache.capacity, cache.lengths.tolist()) == (30, [30, 25])

    # An overrun must not reach into the next layer's tokens.
    assert np.isnan(take(X[:, :15], 15, 0)[0]).all()
    cache = cache.roll_back([30, 10])
    assert_close(take(X[:, 15:], 15, 10)[0], y[0, 15:])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, FP8], ids=["bfloat16", "fp8"])
def test_a_scan_decodes_on_the_kernels_over_an_earlier_requests_nan(options):
    # Where every block is selected, no near tie can part the two layers' inputs.
    options = ON_KERNELS | options | {"implementation": "cuda"}
    layers = [make_layer(seed, **options) for seed in range(2)]
    expected = x = normal(2, 500, FEATURES)
    ids = np.arange(500) >= np.array([[0], [37]])
    for layer in layers:
        expected = expected + np.asarray(call(layer, expected, segment_ids=ids)[0], np.float32)
    step, stack = scanned(layers)
    cache = layers[0].make_stacked_cache(2, (2, 990, FEATURES))
    for _ in range(2):
        _, cache = step(stack, cache, x[:, :495] * np.nan, segment_ids=ids[:, :495])
    prompt, cache = step(stack, cache.reset(), x[:, :495], segment_ids=ids[:, :495])
    outputs = [prompt]
    for n in range(495, 500):
        y, cache = step(stack, cache, x[:, n, None])
        outputs.append(y)
    assert_close(np.concatenate(outputs, axis=1), expected, 0.02)


def workspace(implementation, **options):
    """A step's temporary memory, as a fraction of one layer's cached index keys."""
    options = ON_KERNELS | {"implementation": implementation} | options
    layers = [make_layer(**options)] * 2
    step, stack = scanned(layers)
    cache = jax.eval_shape(lambda: layers[0].make_stacked_cache(2, (2, 2**22, FEATURES)))
    memory = step.lower(stack, cache, X[:, :1]).compile().memory_analysis()
    index_keys = cache.heads["index_key"]
    return memory.temp_size_in_bytes / (index_keys.size * index_keys.dtype.itemsize / 2)


def test_a_scan_copies_no_part_of_the_cache():
    assert workspace("xla", dtype="float32") < 1 / 4


def test_no_step_converts_the_fp8_index_keys_whole():
    """As lowered for a GPU. XLA's CPU backend widens any FP8 array that it updates."""
    layers = [make_layer(**FP8, implementation="xla")] * 2
    step, stack = scanned(layers)
    cache = jax.eval_shape(lambda: layers[0].make_stacked_cache(2, (2, 2**20, FEATURES)))
    text = step.trace(stack, cache, X[:, :1]).lower(lowering_platforms=("cuda",)).as_text()
    length = cache.heads["index_key"].shape[1]
    assert set(re.findall(rf"tensor<2x{length}x1x8x(\w+)>", text)) == {"f8E4M3FN"}


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_a_scan_neither_copies_nor_converts_the_cache_on_a_gpu(implementation, pytestconfig):
    if implementation == "xla" and pytestconfig.getoption("--compile-kernels"):
        pytest.skip("it has no kernels")
    assert workspace(implementation, **FP8) < 1 / 4


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_cache_stays_sharded(axis_type):
    layer = make_layer(implementation="xla")
    devices = jax.devices("cpu")[:4]
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=devices)):
        out_sharding = P("data") if axis_type == AxisType.Explicit else None
        step, stack = scanned([layer], out_sharding=out_sharding)
        cache = layer.make_stacked_cache(1, X.shape, sharding=P("data", None, "model"))
        y, cache = step(stack, cache.reset([0]).roll_back(1), jax.device_put(X, P("data")))
        assert cache.heads["key"].addressable_shards[0].data.shape == (1, 30, 1, 8)
    assert_close(np.asarray(y)[1], X[1] + reference_layer(layer, X[1])[0])


@pytest.mark.slow
def test_the_linen_twin_takes_a_stacked_cache():
    layer, twin = make_layer(), linen.SparseAttention(**SMALL)
    cache = twin.make_stacked_cache(3, X.shape)
    y, _, cache = jax.jit(twin.apply)({"params": parameters(layer)}, X, cache=cache, layer_idx=1)
    assert_close(y[0], reference_layer(layer, X[0])[0])
    assert cache.index.tolist() == [[0, 30, 0]] * 2


def test_a_cache_that_does_not_suit_the_call_is_named():
    layer = make_layer()
    cache = layer.make_stacked_cache(2, X.shape)
    for keywords, message in (
        ({"cache": cache}, "layer_idx must be an integer from 0 to 1, but got None"),
        ({"cache": cache, "layer_idx": 2}, "from 0 to 1, but got 2"),
        ({"layer_idx": 0}, "pass that as cache"),
        ({"cache": make_layer(head_dim=4).make_stacked_cache(1, X.shape)}, "this layer needs"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(X, **keywords)
    with pytest.raises(TypeError, match="cache must come from make_stacked_cache"):
        layer(X, cache={})
    with pytest.raises(ValueError, match=r"32 layers .* 524,164 at most.* several caches"):
        layer.make_stacked_cache(32, (1, 2**20, FEATURES))

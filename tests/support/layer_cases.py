"""Small layers for tests, and the same layer in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_msa import SparseAttention
from tests.support.configurations import GROUP4

FEATURES = 24
SMALL = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 8, "block_size": 4, "top_k_blocks": 3}
ON_KERNELS = {
    "num_heads": GROUP4.query_heads,
    "num_kv_heads": GROUP4.kv_heads,
    "num_index_heads": GROUP4.index_heads,
    "head_dim": GROUP4.head_size,
    "dtype": GROUP4.dtype,
    **GROUP4.selection,
}


@pytest.fixture(autouse=True)
def exact_and_quick():
    """A GPU would multiply float32 with ten bits, and a CPU spend its time optimising."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    with jax.default_matmul_precision("highest"):
        yield
    jax.config.update("jax_disable_most_optimizations", before)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def noise(key, shape, dtype):
    """An initialiser that compiles nothing, and under which no parameter is neutral."""
    values = normal(*shape, seed=np.asarray(jax.random.key_data(key)))
    return jnp.asarray(
        (1 + values / 3 if len(shape) == 1 else values / shape[0] ** 0.5).astype(dtype)
    )


def make_layer(seed=0, **options):
    initialisers = dict.fromkeys(("kernel_init", "bias_init", "scale_init", "sinks_init"), noise)
    options = SMALL | initialisers | options
    return SparseAttention(in_features=FEATURES, rngs=nnx.Rngs(seed), **options)


def parameters(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Param))


def call(layer, *arrays, mode="sparse", **keywords):
    """`layer(...)` under jit, which is quicker than compiling each operation."""
    static = {name: x for name, x in keywords.items() if not hasattr(x, "shape")} | {"mode": mode}
    traced = {name: x for name, x in keywords.items() if name not in static}
    return _call(layer, arrays, traced, tuple(static.items()))


@functools.partial(nnx.jit, static_argnums=3)
def _call(layer, arrays, traced, static):
    return layer(*arrays, **traced, **dict(static))


def assert_close(actual, expected, tolerance=2e-5):
    def compare(actual, expected):
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(
            actual, expected, atol=tolerance * np.abs(expected).max(), rtol=0
        )

    jax.tree.map(compare, actual, expected)


def reference_layer(layer, x, sparse=True):
    """The output and the index loss for one document, `[T, features]`, a token at a time."""
    tree = jax.tree.map(lambda array: np.asarray(array, np.float64), parameters(layer))
    length, group = len(x), layer.num_heads // layer.num_index_heads

    def linear(name, x):
        return x @ tree[name]["kernel"] + tree[name].get("bias", 0)

    def heads(name, size, turned, count):
        h = linear(name, x).reshape(length, -1, size)
        if f"{name}_norm" in tree:
            h = h / np.sqrt((h**2).mean(-1, keepdims=True) + layer.norm_epsilon)
            h = h * tree[f"{name}_norm"]["scale"]
        for i in range(half := turned // 2):
            angle = np.arange(length)[:, None] * layer.rope_theta ** (-i / half)
            z = (h[..., i] + 1j * h[..., i + half]) * np.exp(1j * angle)
            h[..., i], h[..., i + half] = z.real, z.imag
        return h.repeat(count // h.shape[1], axis=1)

    query, key = (
        heads(n, layer.head_dim, layer.rotary_dim, layer.num_heads) for n in ("query", "key")
    )
    value = heads("value", layer.head_dim, 0, layer.num_heads)
    index_query, index_key = (
        heads(name, layer.index_head_dim, layer.index_rotary_dim, layer.num_index_heads)
        for name in ("index_query", "index_key")
    )
    sinks = np.exp(tree.get("sinks", np.full(layer.num_heads, -np.inf)))
    out, loss = np.zeros_like(query), np.zeros(length)
    for t, h in np.ndindex(length, layer.num_index_heads):
        keys = np.arange(t + 1)
        scores, blocks = index_key[keys, h] @ index_query[t, h], keys // layer.block_size
        if sparse:
            best = np.array([scores[blocks == n].max() for n in range(blocks[-1] + 1)])
            best[: layer.init_blocks] = best[-layer.local_blocks :] = np.inf
            keys = keys[np.isin(blocks, np.argsort(-best)[: layer.top_k_blocks])]
        members = slice(h * group, (h + 1) * group)
        logits = np.einsum("gd,sgd->sg", query[t, members], key[keys, members])
        weights = np.exp(logits / layer.head_dim**0.5)
        probabilities = weights / (weights.sum(0) + sinks[members])
        out[t, members] = np.einsum("sg,sgd->gd", probabilities, value[keys, members])
        teacher = (weights / weights.sum(0)).mean(1)
        student = np.exp(scores[keys] / layer.index_head_dim**0.5)
        loss[t] += teacher @ np.log(teacher * student.sum() / student) / layer.num_index_heads
    return linear("out", out.reshape(length, -1)), loss

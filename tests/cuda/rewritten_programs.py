"""Programs in which XLA merges, fuses or reuses the buffers round a kernel's launch.

To add one, write a function under `@program`. Its first parameter holds the operations, and each
other parameter names one of `draw_inputs`. It must work in any dtype.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_msa
from tests.cuda import comparison
from tests.support import cases

BLOCKS = 8
FEATURES = 64


class Program(NamedTuple):
    function: Callable
    differentiate: bool
    donate: bool


PROGRAMS = {}


def program(function=None, *, differentiate=True, donate=False):
    """Registers a program. Unless it says otherwise, its gradients are compared too."""
    if function is None:
        return functools.partial(program, differentiate=differentiate, donate=donate)
    PROGRAMS[function.__name__] = Program(function, differentiate, donate)
    return function


class Operations:
    """The public functions and the layer, bound to a configuration and an implementation."""

    def __init__(self, configuration, implementation):
        self.configuration, self.implementation = configuration, implementation
        self.length = BLOCKS * configuration.block_size

        def bind(function, **options):
            return functools.partial(function, implementation=implementation, **options)

        self.sparse = bind(jax_msa.sparse_attention, **configuration.selection)
        self.select = bind(jax_msa.select_blocks, **configuration.selection)
        self.warmup = bind(jax_msa.warmup_attention)
        self.given = bind(jax_msa.block_sparse_attention, block_size=configuration.block_size)

    def new_layer(self, dtype=None):
        from flax import nnx  # Slow to import, and few programs need it.

        c = self.configuration
        return jax_msa.SparseAttention(
            in_features=FEATURES,
            num_heads=c.query_heads,
            num_kv_heads=c.kv_heads,
            num_index_heads=c.index_heads,
            head_dim=c.head_size,
            **c.selection,
            dtype=dtype,
            implementation=self.implementation,
            rngs=nnx.Rngs(0),
        )

    def layer(self, parameters, x):
        """The layer, on documents so short that rounding cannot change what it selects."""
        from flax import nnx

        graph = nnx.graphdef(nnx.eval_shape(lambda: self.new_layer(x.dtype)))
        longest = self.configuration.top_k_blocks * self.configuration.block_size - 3
        segment_ids = np.arange(self.length)[None] // longest
        return nnx.merge(graph, parameters)(x, segment_ids=segment_ids)


def draw_inputs(msa, names):
    """NumPy inputs in a batch of one, where slices are contiguous and so XLA fuses them."""
    configuration, rng = msa.configuration, np.random.default_rng(0)
    shapes = dict(zip(cases.OPERANDS, configuration.shapes(1, msa.length, msa.length), strict=True))
    shapes |= {"kv": (2, *shapes["key"]), "layers_kv": (3, 2, *shapes["key"])}
    shapes |= {"x": (1, msa.length, FEATURES)}

    def draw(name):
        if name in shapes:
            return comparison.in_quarters(cases.normal(rng, shapes[name], configuration.dtype))
        if name == "one":  # A value that XLA cannot know.
            return np.int32(1)
        if name == "parameters":
            from flax import nnx

            shape_tree = jax.eval_shape(lambda: nnx.to_pure_dict(nnx.state(msa.new_layer())))
            return jax.tree.map(parameter, shape_tree)
        assert name == "projection", name
        # Two signs in each column: the products are exact in bfloat16.
        columns = sum(np.prod(shapes[operand][2:]) for operand in cases.OPERANDS)
        weights = np.zeros((FEATURES, columns), configuration.dtype)
        for rows in rng.integers(FEATURES, size=(2, columns)):
            weights[rows, np.arange(columns)] = rng.choice([-0.5, 0.5], columns)
        return weights

    def parameter(like):
        is_scale = like.ndim == 1
        values = np.ones(like.shape) if is_scale else rng.normal(0, len(like) ** -0.5, like.shape)
        return values.astype(configuration.dtype).astype(like.dtype)

    return {name: draw(name) for name in names}


def with_gradients(function, *inputs):
    """The results of `function`, and its inputs' gradients under fixed random cotangents."""
    results, pull_back = jax.vjp(function, *inputs)
    leaves, tree = jax.tree.flatten(results)
    cotangents = [
        jax.random.randint(jax.random.key(seed), leaf.shape, -4, 5).astype(leaf.dtype)
        for seed, leaf in enumerate(leaves)
    ]
    return {"results": results, "gradients": pull_back(tree.unflatten(cotangents))}


@program
def stacked_key_and_value(msa, query, kv, index_query, index_key):
    return msa.sparse(query, kv[0], kv[1], index_query, index_key)


@program
def deterministic_on_slices(msa, query, kv, index_query, index_key):
    return msa.sparse(query, kv[0], kv[1], index_query, index_key, deterministic=True)


@program
def warmup_on_slices(msa, query, key, value, index_query, index_key):
    operands = query, key, value, index_query, index_key
    return msa.warmup(*(x[:, : msa.length // 2] for x in operands))


@program
def queries_in_chunks(msa, query, key, value, index_query, index_key):
    def chunk(start, end):
        queries, keys = np.s_[:, start:end], np.s_[:, :end]
        return msa.sparse(
            query[queries], key[keys], value[keys], index_query[queries], index_key[keys]
        )

    return chunk(0, msa.length * 3 // 4), chunk(msa.length * 3 // 4, msa.length)


@program
def dynamic_slices(msa, query, layers_kv, index_query, index_key, one):
    offset, key, value = one * msa.length // 4, layers_kv[one, 0], layers_kv[one + 1, one]
    query, index_query = (
        lax.dynamic_slice_in_dim(x, offset, msa.length // 2, axis=1) for x in (query, index_query)
    )
    return msa.sparse(query, key, value, index_query, index_key, query_offset=offset)


@program
def transposes(msa, query, key, value, index_query, index_key):
    def from_heads_first(x):
        batch, tokens, heads, size = x.shape
        return x.reshape(batch, heads, tokens, size).swapaxes(1, 2)

    out, loss = msa.sparse(*map(from_heads_first, (query, key, value, index_query, index_key)))
    return out.swapaxes(1, 2), loss


@program
def constants(msa, query, value, index_query):
    fixed = draw_inputs(msa, ["key", "index_key"])
    key, index_key = (x.astype(query.dtype) for x in fixed.values())
    segment_ids = cases.documents([5, msa.length - 5])
    return msa.sparse(query, key, value, index_query, index_key, segment_ids=segment_ids)


@program(donate=True)
def donated(msa, query, key, value, index_query, index_key):
    return msa.sparse(query, key, value, index_query, index_key)


@program
def one_array_for_keys_values_and_index_keys(msa, query, kv, index_query):
    return msa.sparse(query, kv[1], kv[1], index_query, kv[1])


@program
def fused_projection(msa, x, projection):
    shapes = msa.configuration.shapes(1, msa.length, msa.length)
    ends = np.cumsum([heads * size for *_, heads, size in shapes])
    parts = jnp.split(x @ projection, ends[:-1], axis=-1)
    return msa.sparse(*map(jnp.reshape, parts, shapes))


@program
def equal_calls_side_by_side(msa, query, kv, index_query, index_key):
    return [msa.sparse(query, kv[0], kv[1], index_query, index_key) for _ in range(2)]


@program
def every_operation_side_by_side(msa, query, kv, index_query, index_key):
    return (
        msa.sparse(query, kv[0], kv[1], index_query, index_key),
        msa.warmup(query, kv[1], kv[0], index_query, index_key),
        msa.given(query, kv[1], kv[0], msa.select(index_query, index_key)),
    )


@program
def scan_over_stacked_keys(msa, query, layers_kv, index_query, index_key):
    return lax.map(lambda kv: msa.sparse(query, kv[0], kv[1], index_query, index_key), layers_kv)


@program
def vmap_over_stacked_keys(msa, query, layers_kv, index_query, index_key):
    return jax.vmap(lambda kv: msa.sparse(query, kv[0], kv[1], index_query, index_key))(layers_kv)


@program
def remat(msa, query, kv, index_query, index_key):
    return jax.checkpoint(lambda q, kv, *index: msa.sparse(q, kv[0], kv[1], *index))(
        query, kv, index_query, index_key
    )


@program
def cond(msa, query, kv, index_query, index_key, one):
    return lax.cond(
        one == 1,
        lambda: msa.sparse(query, kv[0], kv[1], index_query, index_key),
        lambda: msa.warmup(query, kv[1], kv[0], index_query, index_key),
    )


@program(differentiate=False)
def gradients_summed_in_a_while_loop(msa, query, layers_kv, index_query, index_key, one):
    def step(layer):
        key, value = layers_kv[layer, 0], layers_kv[layer, 1]
        return with_gradients(msa.sparse, query, key, value, index_query, index_key)

    def add(carry):
        layer, sums = carry
        return layer + 1, jax.tree.map(jnp.add, sums, step(layer))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, one))
    return lax.while_loop(lambda carry: carry[0] <= one, add, (one - 1, zeros))[1]


@program(differentiate=False)
def decoding_in_a_scan(msa, query, kv, index_query, index_key):
    """Each step writes its token into the caches that the kernels then read slices of."""
    prompt = msa.length - 6

    def token(x, position):
        return lax.dynamic_slice_in_dim(x, position, 1, axis=-3)

    def step(caches, position):
        keys, index_keys = caches = [
            lax.dynamic_update_slice_in_dim(cache, token(x, position), position, axis=-3)
            for cache, x in zip(caches, (kv, index_key), strict=True)
        ]
        queries, index_queries = token(query, position), token(index_query, position)
        return caches, msa.sparse(
            queries, keys[0], keys[1], index_queries, index_keys, query_offset=position
        )[0]

    caches = [x.at[..., prompt:, :, :].set(jnp.nan) for x in (kv, index_key)]
    return lax.scan(step, caches, jnp.arange(prompt, msa.length))[1]


@program
def layer(msa, parameters, x):
    return msa.layer(parameters, x)


@program
def layers_in_a_scan_with_remat(msa, parameters, x):
    def block(x, parameters):
        y, loss = msa.layer(parameters, x)
        return x + y, loss

    stacked = jax.tree.map(lambda each: jnp.stack([each, each[::-1]]), parameters)
    return lax.scan(jax.checkpoint(block), x, stacked)


def prepare(name, configuration, implementation):
    """The jitted program, and its inputs."""
    function, differentiate, donate = PROGRAMS[name]
    msa = Operations(configuration, implementation)
    inputs = draw_inputs(msa, list(inspect.signature(function).parameters)[1:])

    def run(inputs):
        if not differentiate:
            return function(msa, **inputs)
        fixed = {name: inputs.pop(name) for name in inputs.keys() & {"one"}}
        return with_gradients(lambda inputs: function(msa, **inputs, **fixed), inputs)

    return jax.jit(run, donate_argnums=(0,) if donate else ()), inputs


def expected_results(name, configuration):
    jitted, inputs = prepare(name, configuration, "xla")
    inputs = jax.tree.map(lambda x: x if x.dtype == np.int32 else x.astype(np.float32), inputs)
    # Only the program under test needs the default flags, and tuning this one takes minutes.
    quickly = {"xla_gpu_autotune_level": 0}
    with jax.default_matmul_precision("highest"):
        return jax.device_get(jitted.lower(inputs).compile(quickly)(inputs))

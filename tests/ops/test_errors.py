"""Bad input is refused at trace time, by a message that says what came and what would do."""

import inspect
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_msa
from jax_msa.core import dispatch
from jax_msa.cuda import support

FUNCTIONS = (
    jax_msa.sparse_attention,
    jax_msa.warmup_attention,
    jax_msa.select_blocks,
    jax_msa.block_sparse_attention,
)


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(*shape):
    return array(*shape, dtype=jnp.int32)


def operands(queries=50, keys=70, heads=12, size=128, index_size=64, dtype=jnp.bfloat16):
    return {
        "query": array(2, queries, heads, size, dtype=dtype),
        "key": array(2, keys, 2, size, dtype=dtype),
        "value": array(2, keys, 2, size, dtype=dtype),
        "index_query": array(2, queries, 2, index_size, dtype=dtype),
        "index_key": array(2, keys, 1, index_size, dtype=dtype),
        "block_indices": integers(2, queries, 2, 5),
    }


def parameters(function):
    return inspect.signature(function).parameters


def operands_of(function, **sizes):
    required = {x for x, each in parameters(function).items() if each.default is each.empty}
    return {name: x for name, x in operands(**sizes).items() if name in required}


def trace(function, **changes):
    """The shapes that `function` returns for valid required arguments and `changes`."""
    given = operands_of(function) | changes
    traced = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    return jax.eval_shape(lambda traced: function(**given | traced), traced)


def assert_refused(function, arguments, error, phrases):
    with pytest.raises(error) as caught:
        trace(function, **arguments)
    assert [x for x in phrases if x not in str(caught.value)] == [], caught.value


# The argument, its value, the error, and what the message holds besides the argument's name.
BAD_ARGUMENTS = [
    ("query", array(50, 12, 128), ValueError, ["(50, 12, 128)", "[B, T, Hq, D]"]),
    ("query", array(2, 0, 12, 128), ValueError, ["(2, 0, 12, 128)", "empty"]),
    ("query", array(2, 50, 7, 128), ValueError, ["7", "must divide"]),
    ("query", integers(2, 50, 12, 128), TypeError, ["int32", "floating"]),
    ("query", array(2, 50, 12, 128, dtype=jnp.float32), TypeError, ["float32", "bfloat16", "cast"]),
    ("query", None, TypeError, ["None", "array"]),
    ("key", array(3, 70, 2, 128), ValueError, ["(3, 70, 2, 128)", "B = 2"]),
    ("key", array(2, 70, 2, 64), ValueError, ["(2, 70, 2, 64)", "D = 128"]),
    ("key", [[1.0]], TypeError, ["list", "array"]),
    ("value", array(2, 71, 2, 128), ValueError, ["(2, 71, 2, 128)", "S = 70"]),
    ("value", array(2, 70, 4, 128), ValueError, ["(2, 70, 4, 128)", "Hkv = 2"]),
    ("value", array(2, 70, 2, 128, dtype=jnp.float16), TypeError, ["float16", "cast"]),
    ("index_query", array(2, 50, 64), ValueError, ["(2, 50, 64)", "[B, T, Hi, Di]"]),
    ("index_key", array(2, 70, 1, 128), ValueError, ["(2, 70, 1, 128)", "Di = 64"]),
    ("index_key", array(2, 70, 4, 64), ValueError, ["Hik = 4", "must divide"]),
    ("index_key", array(2, 70, 1, 64, dtype=jnp.float32), TypeError, ["float32", "cast"]),
    ("block_indices", array(2, 50, 2, 5), TypeError, ["bfloat16", "integers"]),
    ("block_indices", integers(2, 50, 5), ValueError, ["(2, 50, 5)", "[B, T, Hi, K]"]),
    ("block_indices", integers(2, 49, 2, 5), ValueError, ["(2, 49, 2, 5)", "T = 50"]),
    ("block_indices", integers(2, 2, 50, 5), ValueError, ["[B, Hi, T, K]", "[B, T, Hi, K]"]),
    ("segment_ids", integers(2, 50), ValueError, ["(2, 50)", "[B, S]", "70"]),
    ("segment_ids", integers(70), ValueError, ["(70,)", "[B, S]"]),
    ("segment_ids", array(2, 70, dtype=jnp.float32), TypeError, ["float32", "integers"]),
    ("query_offset", 1.5, TypeError, ["float", "an int"]),
    ("query_offset", integers(3), ValueError, ["(3,)", "scalar or [B]"]),
    ("query_offset", integers(2, 1), ValueError, ["(2, 1)", "scalar or [B]"]),
    ("sinks", array(2), ValueError, ["(2,)", "Hq = 12"]),
    ("sinks", integers(12), TypeError, ["int32", "floating"]),
    ("top_k_blocks", 0, ValueError, ["got 0", "at least 1"]),
    ("top_k_blocks", 4.0, TypeError, ["4.0", "int"]),
    ("top_k_blocks", integers(), TypeError, ["static"]),
    ("block_size", -128, ValueError, ["-128", "at least 1"]),
    ("block_size", True, TypeError, ["True", "int"]),
    ("local_blocks", 0, ValueError, ["got 0", "at least 1"]),
    ("local_blocks", 17, ValueError, ["17", "top_k_blocks is 16"]),
    ("init_blocks", -1, ValueError, ["-1", "at least 0"]),
    ("init_blocks", 16, ValueError, ["16", "top_k_blocks"]),
    ("scale", np.nan, ValueError, ["nan", "finite"]),
    ("scale", "1", TypeError, ["'1'", "number"]),
    ("index_scale", array(dtype=jnp.float32), TypeError, ["static"]),
    ("selection_dtype", jnp.float8_e5m2, ValueError, ["e5m2", "float8_e4m3fn"]),
    ("context_parallel", "sequence", TypeError, ["'sequence'", "ContextParallel"]),
    ("deterministic", "no", TypeError, ["'no'", "True or False"]),
    ("return_residual", "no", TypeError, ["'no'", "True or False"]),
    ("implementation", "triton", ValueError, ["'triton'", "'cuda'", "'xla'"]),
]


@pytest.fixture
def hopper(monkeypatch):
    """The checks that an H100 gets, on any machine."""
    monkeypatch.setenv("JAX_MSA_ARCH", "sm_90a")
    monkeypatch.setattr(support, "nvidia_gpu", lambda: None)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("name", "value", "error", "phrases"), BAD_ARGUMENTS, ids=[x[0] for x in BAD_ARGUMENTS]
)
def test_a_bad_argument_is_named(name, value, error, phrases):
    functions = [function for function in FUNCTIONS if name in parameters(function)]
    assert functions
    for function in functions:
        for implementation in ("xla", "cuda", None):
            arguments = {"implementation": implementation, name: value}
            assert_refused(function, arguments, error, [name, *phrases])


@pytest.mark.parametrize(
    ("index_heads", "phrase"), [(8, "Hi must divide Hq"), (3, "one must divide the other")]
)
def test_index_heads_must_fit_the_other_heads(index_heads, phrase):
    arguments = {"index_query": array(2, 50, index_heads, 64)}
    phrases = ["index_query", f"Hi = {index_heads}", phrase]
    assert_refused(jax_msa.sparse_attention, arguments, ValueError, phrases)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("keys", [50, 70])
def test_heads_before_tokens_names_the_layout(function, keys):
    def transposed(x):
        batch, tokens, heads, size = x.shape
        return array(batch, heads, tokens, size, dtype=x.dtype)

    arguments = jax.tree.map(transposed, operands_of(function, keys=keys))
    arguments["segment_ids"] = integers(2, keys)
    assert_refused(function, arguments, ValueError, ["[B, H, T, D]", "[B, T, H, D]"])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_lengths_up_to_the_limit_trace_and_no_others(function):
    longest = operands_of(function, queries=2**24, keys=2**24)
    for result in jax.tree.leaves(trace(function, implementation="xla", **longest)):
        assert result.shape[:2] == (2, 2**24)
    for sizes in ({"queries": 2**24 + 1}, {"keys": 2**24 + 1}):
        assert_refused(function, operands_of(function, **sizes), ValueError, ["16777217", "2**24"])


BEYOND_THE_KERNELS = [
    (operands(dtype=jnp.float32), {}, ["float32", "bfloat16 or float16"]),
    (operands(size=96), {}, ["query", "96", "64, 128 or 256"]),
    (operands(index_size=32), {}, ["index_query", "32", "64, 128 or 256"]),
    (operands(heads=66), {}, ["33", "32"]),
    (operands(), {"scale": -1.0}, ["scale is -1.0", "positive"]),
    (operands(), {"index_scale": 0.0}, ["index_scale is 0.0", "positive"]),
    (operands(), {"block_size": 32}, ["block_size", "32", "64 or 128"]),
    (operands(), {"block_indices": None, "top_k_blocks": 65}, ["65", "64"]),
    (operands(), {"block_indices": integers(2, 50, 2, 65)}, ["65", "64"]),
]


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("arrays", "options", "phrases"), BEYOND_THE_KERNELS)
def test_cuda_says_why_it_cannot_serve(arrays, options, phrases):
    arguments = arrays | options | {"implementation": "cuda"}
    assert_refused(jax_msa.sparse_attention, arguments, ValueError, ["cuda", *phrases])


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("heads", "selected", "counted"), [(64, 1, "rows"), (2, 32, "selected blocks")]
)
def test_the_kernels_refuse_counts_past_31_bits(heads, selected, counted):
    arrays = operands_of(jax_msa.block_sparse_attention, queries=2**24, keys=2**24, heads=heads)
    arguments = arrays | {
        "block_indices": integers(2, 2**24, 2, selected),
        "implementation": "cuda",
    }
    phrases = [f"2,147,483,648 {counted}", "2^31", "Split"]
    assert_refused(jax_msa.block_sparse_attention, arguments, ValueError, phrases)


@pytest.mark.usefixtures("hopper")
def test_the_kernels_refuse_windows_past_31_bits():
    """Each of many index heads has a table of all the windows of one head of keys."""
    key = jax.ShapeDtypeStruct((1, 2**24, 1, 64), jnp.bfloat16)
    arguments = {
        "query": jax.ShapeDtypeStruct((1, 17, 8192, 64), jnp.bfloat16),
        "key": key,
        "value": key,
        "block_indices": integers(1, 17, 8192, 1),
        "implementation": "cuda",
    }
    phrases = ["windows of keys", "2^31", "Split"]
    assert_refused(jax_msa.block_sparse_attention, arguments, ValueError, phrases)


def test_cuda_without_a_gpu_says_so(monkeypatch):
    monkeypatch.delenv("JAX_MSA_ARCH", raising=False)
    monkeypatch.setattr(support, "nvidia_gpu", lambda: None)
    for function in FUNCTIONS:
        phrases = ["no NVIDIA GPU", "JAX_MSA_ARCH"]
        assert_refused(function, {"implementation": "cuda"}, ValueError, phrases)


@pytest.mark.parametrize(
    ("capability", "dtype", "reason"),
    [
        ("8.0", jnp.bfloat16, "capability 8.0"),
        ("9.0", jnp.float32, "float32"),
        (None, jnp.float32, None),
    ],
)
def test_the_default_warns_once_on_a_gpu_that_it_cannot_use(capability, dtype, reason, monkeypatch):
    gpu = capability and types.SimpleNamespace(compute_capability=capability, device_kind="A GPU")
    monkeypatch.setattr(support, "nvidia_gpu", lambda: gpu)
    dispatch.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for queries in (10, 20):
            trace(jax_msa.sparse_attention, **operands(queries, dtype=dtype))
    dispatch.warn_once.cache_clear()
    messages = [str(x.message) for x in caught if "jax_msa" in str(x.message)]
    assert [reason in message for message in messages] == ([True] if gpu else [])

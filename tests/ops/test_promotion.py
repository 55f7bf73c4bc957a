"""A program may forbid implicit broadcasting and dtype promotion, as JAX's own functions allow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_msa import ContextParallel, SparseAttention
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache
from tests.support import cases
from tests.support.configurations import BY_NAME, GROUP4
from tests.support.layer_cases import FEATURES, SMALL
from tests.support.programs import context_parallel, make_mesh, problem, step


@pytest.fixture(params=["xla", "cuda"])
def traced_with(request, monkeypatch):
    if request.param == "cuda" and cache.compiler_version() is None:
        pytest.skip("needs CuTeDSL")
    monkeypatch.setattr(support, "architecture", lambda: "sm_90a")
    return request.param


def trace_strictly(function, *arguments):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        return jax.eval_shape(function, *arguments)


@pytest.mark.parametrize("operation", ["sparse", "warmup", "block_sparse"])
def test_operations(operation, traced_with):
    configuration = BY_NAME["group6"]
    case = cases.draw_window(configuration)
    case = case.replace(sinks=np.zeros(configuration.query_heads, np.float32))
    if operation == "block_sparse":
        case = cases.as_block_sparse(case, cases.random_indices(case))
    mapped = jax.vmap(lambda case: cases.step(operation, case, traced_with, deterministic=True))
    results = trace_strictly(mapped, jax.tree.map(lambda x: x[None], case))
    assert results["d_key"].shape == (1, *case.key.shape)


@pytest.mark.parametrize("strategy", ["all_gather", "ring"])
def test_context_parallelism(strategy, traced_with):
    parallel, case = ContextParallel("sequence", strategy, "zigzag"), problem(GROUP4)
    function = context_parallel("sparse", make_mesh(sequence=2), parallel, traced_with)
    assert trace_strictly(step(function), case)["d_key"].shape == case.key.shape


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_the_layer(dtype):
    def use(x, ids):
        options = SMALL | {"use_sinks": True, "use_bias": True, "dtype": dtype}
        layer = SparseAttention(in_features=FEATURES, rngs=nnx.Rngs(0), **options)
        nnx.grad(lambda layer: layer(x, segment_ids=ids)[1].sum())(layer)
        layer.recall(x, segment_ids=ids)
        layer.init_cache(x.shape)
        return layer(x, decode=True, lengths=ids[:, 0])[0]

    x, ids = jnp.zeros((2, 30, FEATURES)), jnp.zeros((2, 30), jnp.int32)
    assert trace_strictly(use, x, ids).shape == x.shape

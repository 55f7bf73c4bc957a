"""The jnp implementation's direct path for the few queries of a decoding step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_msa
from jax_msa.primitives import Visibility
from jax_msa.xla import few_queries
from tests.support import cases, judge
from tests.support.configurations import M3, Configuration

#                                              D Di block Hq Hkv Hi Hik top_k local init
SHARED_KEYS = Configuration("shared_keys", jnp.float32, 8, 6, 5, 8, 2, 4, 2, 5, 2, 1)
SHARED_INDEX = Configuration("shared_index", jnp.bfloat16, 8, 8, 4, 8, 4, 2, 1, 3)


@pytest.mark.parametrize(
    "configuration", [SHARED_KEYS, pytest.param(SHARED_INDEX, marks=pytest.mark.slow)]
)
def test_a_step_matches_the_reference(configuration):
    # The rows' queries: deep in a document, across three documents, and at the first keys.
    segment_ids = cases.documents([7, 83], [61, 1, 28], [90])
    offsets = np.array([80, 60, 0], np.int32)
    case = cases.draw(configuration, 3, 3, 90, segment_ids=segment_ids, query_offset=offsets)
    judge.check(case, cases.run("sparse", case, "xla"))


@pytest.mark.parametrize("window", [16, 64])
def test_selection_is_exact_in_any_window_and_on_any_run_of_keys(window, monkeypatch):
    monkeypatch.setattr(few_queries, "CPU_WINDOW", window)
    monkeypatch.setattr(few_queries, "ACCELERATOR_WINDOW", window)
    rng, keys, size, count = np.random.default_rng(0), 61, 5, 4
    index_query, index_key = (  # Small integers give exact products, and many ties.
        rng.integers(-2, 3, shape).astype(np.float32) for shape in ((40, 2, 2, 3), (40, keys, 1, 3))
    )
    index_key[rng.random(index_key.shape) < 0.02] = np.nan
    start = rng.integers(-30, keys, (40, 2), np.int32)
    position = start + rng.integers(-1, 100, start.shape, np.int32)
    options = {"block_size": size, "count": count, "init_blocks": 1, "local_blocks": 2}
    select = jax.jit(functools.partial(few_queries.top_blocks, **options))
    found = np.asarray(select(index_query, index_key, Visibility(start, position)).blocks)

    for b, t, h in np.ndindex(40, 2, 2):
        products = np.nan_to_num(index_key[b, :, 0] @ index_query[b, t, h], nan=-1e9)
        blocks = (np.arange(keys) - start[b, t]) // size
        own = (position[b, t] - start[b, t]) // size
        scores = {n: products[blocks == n].max() for n in np.unique(blocks) if 1 <= n <= own - 2}
        best = sorted(scores, key=scores.get, reverse=True)
        assert found[b, t, h].tolist() == (best + [-1] * count)[:count]


def test_a_step_on_a_gpu_has_no_loop_and_no_sort():
    """At 128K keys, that is. A GPU would wait for the host in each iteration of a loop."""
    shapes = [jax.ShapeDtypeStruct(shape, M3.dtype) for shape in M3.shapes(1, 1, 2**17)]
    step = jax.jit(lambda *operands: jax_msa.sparse_attention(*operands, implementation="xla")[0])
    text = step.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text
    assert "stablehlo.while" not in text
    assert "stablehlo.sort" not in text


def test_a_large_batch_does_not_gather_all_its_blocks_at_once():
    """That would take 16 GiB. In float32, since jax 0.10 widens a whole bfloat16 cache on a CPU."""
    query, key, value, *_ = M3.shapes(256, 8, 4096)
    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (query, key, value)]
    blocks = jax.ShapeDtypeStruct((256, 8, M3.index_heads, M3.top_k_blocks), jnp.int32)
    step = jax.jit(functools.partial(jax_msa.block_sparse_attention, implementation="xla"))
    assert step.lower(*operands, blocks).compile().memory_analysis().temp_size_in_bytes < 2**31

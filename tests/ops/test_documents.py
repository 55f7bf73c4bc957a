"""Nothing that one document holds, however wild, reaches the others of its row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_msa import ContextParallel
from tests.support import cases, judge, programs
from tests.support.configurations import BY_NAME, GROUP4

INPUTS = (*cases.OPERANDS, "d_out", "d_loss")
# For each input, results that must not hide its NaN.
SHOWN_IN = {
    "query": ("out", "loss", "d_query", "d_key", "d_value", "d_index_key"),
    "key": ("out", "loss", "d_query", "d_key", "d_value", "d_index_key"),
    "value": ("out", "d_query", "d_key"),
    "index_query": ("loss", "d_index_query", "d_index_key"),
    "index_key": ("loss", "d_index_query", "d_index_key"),
    "d_out": ("d_query", "d_key", "d_value"),
    "d_loss": ("d_index_query", "d_index_key"),
}
RING = ContextParallel("sequence", "ring", shards_per_step=1)


@functools.cache
def step(path, implementation, deterministic):
    options = {"implementation": implementation, "deterministic": deterministic}
    if path == "ring":
        function = programs.forward("sparse", context_parallel=RING, **options)
        return jax.jit(programs.step(programs.on_vmap_shards(function, RING, 4)))
    function = programs.forward("warmup" if path == "warmup" else "sparse", **options)
    return jax.jit(function if path == "decoding" else programs.step(function))


def draw(path, configuration):
    """A case, and its wild tokens: two short documents, one longer than a block, and padding."""
    size = configuration.block_size
    lengths = [size // 2, 3, 4 * size + 1, size + 2, 2 * size - 13, 1, size // 2 + 3, 3]
    wild = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    offset = np.int32([sum(lengths[:4]) - 4]) if path == "decoding" else None
    queries, ids = 8 if path == "decoding" else len(wild), cases.documents(lengths)
    case = cases.draw(configuration, 1, queries, len(wild), segment_ids=ids, query_offset=offset)
    return case, wild


def tokens_of(array, case, mask):
    """The part of `mask`, which is over keys, that goes with `array`."""
    return mask if array.shape[1] == len(mask) else mask[case.query_offset[0] :][: array.shape[1]]


def changed(case, wild, **values):
    """The case with one channel of one head of each wild token replaced."""
    arrays = {name: getattr(case, name).copy() for name in values}
    for name, array in arrays.items():
        array[(0, tokens_of(array, case, wild), *[-1] * (array.ndim - 2))] = values[name]
    return case.replace(**arrays)


def assert_others_agree(run, case, other, wild):
    results = jax.device_get([run(case), run(other)])
    expected, actual = (
        {name: x[:, ~tokens_of(x, case, wild)] for name, x in each.items()} for each in results
    )
    judge.report(judge.faults(actual, jax.tree.map(np.float32, expected), None, case.query.dtype))
    return results[1]


PATHS = [
    ("sparse", False),
    ("warmup", False),
    ("decoding", False),
    pytest.param("ring", False, marks=pytest.mark.slow),
    cases.kernel_variant("sparse", True),
    cases.kernel_variant("ring", True),
]


@pytest.mark.parametrize(("path", "deterministic"), PATHS)
def test_nan_and_infinity_stay_in_their_document(path, deterministic, implementation):
    check_poisons(path, deterministic, implementation, GROUP4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["group3", "group6", "shared_index", "head256"])
def test_they_do_so_at_other_shapes(name):
    check_poisons("sparse", False, "cuda", BY_NAME[name])


def check_poisons(path, deterministic, implementation, configuration):
    case, wild = draw(path, configuration if implementation == "cuda" else programs.TINY)
    run = step(path, implementation, deterministic)
    for poison in (np.nan, np.inf, -np.inf):
        everywhere = changed(case, wild, **dict.fromkeys(INPUTS, poison))
        assert_others_agree(run, case, everywhere, wild)
        for name in INPUTS:
            results = assert_others_agree(run, case, changed(case, wild, **{name: poison}), wild)
            for shown in results.keys() & SHOWN_IN[name] if np.isnan(poison) else ():
                assert np.isnan(np.float32(results[shown])).any(), (name, shown)


@pytest.mark.kernel_variant
@pytest.mark.parametrize(
    ("name", "path", "deterministic"),
    [
        ("group6", "sparse", False),
        ("group6", "warmup", False),
        ("group6", "sparse", True),
        ("group3_wide", "ring", False),
        ("group4", "sparse", True),
        ("group4", "ring", True),
    ],
)
def test_a_large_document_costs_its_neighbours_no_precision(
    name, path, deterministic, implementation
):
    case, wild = draw(path, BY_NAME[name])
    large = 3e4 if case.query.dtype == jnp.float16 else 1e37
    run = step(path, implementation, deterministic)
    for names in (("key", "value", "index_key"), ("query", "index_query", "d_out", "d_loss")):
        assert_others_agree(run, case, changed(case, wild, **dict.fromkeys(names, large)), wild)

"""The index branch alone, in NNX and Linen."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_msa import Indexer, is_index_parameter, linen, select_blocks
from tests.support.layer_cases import (
    FEATURES,
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
    make_layer,
    noise,
    normal,
    parameters,
)

X = normal(2, 30, FEATURES)
IDS = np.arange(30) >= np.array([[0], [7]])
OPTIONS = {
    "num_index_heads": 4,
    "num_index_key_heads": 2,
    "index_head_dim": 6,
    "index_rotary_dim": 4,
    "rope_scaling": {"rope_type": "linear", "factor": 2},
}


def make_indexer(**options):
    return Indexer(in_features=FEATURES, rngs=nnx.Rngs(1), kernel_init=noise, **options)


def test_with_a_layers_index_parameters_it_makes_the_layers_selection():
    layer, indexer = make_layer(**OPTIONS), make_indexer(**OPTIONS)
    of_layer = nnx.to_pure_dict(nnx.state(layer, is_index_parameter))
    assert jax.tree.map(np.shape, parameters(indexer)) == jax.tree.map(np.shape, of_layer)
    nnx.update(indexer, of_layer)
    operands = nnx.jit(lambda indexer: indexer(X, segment_ids=IDS))(indexer)
    np.testing.assert_array_equal(
        select_blocks(*operands, block_size=4, top_k_blocks=3, segment_ids=IDS),
        call(layer, X, segment_ids=IDS, return_block_indices=True)[2],
    )
    twin = linen.Indexer(**OPTIONS)
    assert_close(jax.jit(twin.apply)({"params": of_layer}, X, segment_ids=IDS), operands)


def test_it_sends_gradient_to_its_parameters_and_none_to_its_input():
    def objective(indexer, x):
        return sum((each * normal(*each.shape)).sum() for each in indexer(x))

    of_indexer, of_x = nnx.jit(nnx.grad(objective, argnums=(0, 1)))(make_indexer(**OPTIONS), X)
    assert all(leaf.any() for leaf in jax.tree.leaves(of_indexer))
    assert not of_x.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "num_index_heads"),
        (OPTIONS | {"num_index_heads": 3}, ValueError, "num_index_key_heads must divide"),
        (OPTIONS | {"index_rotary_dim": 8}, ValueError, "at most index_head_dim=6"),
        (OPTIONS | {"num_heads": 4}, TypeError, "num_heads"),
    ],
)
def test_bad_options_are_named(options, error, message):
    for make in (make_indexer, linen.Indexer):
        with pytest.raises(error, match=message):
            make(**options)

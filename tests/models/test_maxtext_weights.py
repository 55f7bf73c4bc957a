"""What the way into MaxText computes without MaxText itself."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

from jax_msa import Indexer, is_index_parameter, models
from jax_msa.models.maxtext import settings, weights
from tests.models.checkpoints import assert_same_parameters, write_checkpoint

WIDE_INDEX = {"index_head_dim": 16, "index_rotary_dim": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"))


def test_weights_come_back_unchanged(folder):
    model = models.from_pretrained(folder)
    tree = jax.jit(weights.to_maxtext, static_argnums=1)(model, 1)
    attention = tree["decoder"]["layers"]["self_attention"]
    assert attention["query"]["kernel"].shape == (16, 2, 2, 8)  # features, layers, heads, channels
    back = jax.jit(lambda tree: weights.from_maxtext(tree, model, 1))(tree)
    assert_same_parameters(back, model)


def test_maxtexts_llama_gets_the_starting_index_of_from_pretrained(folder):
    """It pairs neighbouring channels, and keeps the softmax scale in the query's weights."""
    model = models.from_pretrained(folder)
    options = {"num_heads": 2, "num_kv_heads": 1, "head_dim": 8, "qk_norm": False}
    options["index_head_dim"] = model.blocks.attention.index_head_dim

    @jax.jit
    def start(model):
        attention = weights.to_maxtext(model, 1)["decoder"]["layers"]["self_attention"]
        expected = attention.pop(weights.INDEXER)
        for name, scale in ("query", 8**-0.5), ("key", 1):
            kernel = attention[name]["kernel"]
            attention[name]["kernel"] = scale * kernel[..., np.array([0, 4, 1, 5, 2, 6, 3, 7])]
        llama = {"is_interleaved": True, "has_scaled_query": True}
        return weights.starting_index(attention, options, 1, **llama), expected

    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), *start(model))


def test_the_indexer_takes_the_layers_options(folder):
    scaling = {"rope_type": "linear", "factor": 4.0}
    layer = models.from_pretrained(folder, rope_scaling=scaling, **WIDE_INDEX).blocks.attention
    keywords = settings.layer_of(layer, SimpleNamespace(dtype="float32"), own_rope=True).indexer
    indexer = nnx.eval_shape(lambda: Indexer(in_features=16, rngs=nnx.Rngs(0), **keywords))
    assert (indexer.index_rotary_dim, indexer.rope_scaling) == (8, layer.rope_scaling)
    shapes = jax.tree.map(lambda array: array.shape[1:], nnx.state(layer, is_index_parameter))
    assert jax.tree.map(lambda array: array.shape, nnx.state(indexer)) == shapes

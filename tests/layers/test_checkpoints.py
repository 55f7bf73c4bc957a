"""`from_transformers` on made-up checkpoints. test_transformers.py compares with the library."""

import json
import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

from jax_msa import SparseAttention, is_index_parameter, linen
from jax_msa.layers.configs import read_config
from jax_msa.layers.options import as_keywords
from tests.support import ROOT
from tests.support.layer_cases import (
    assert_close,
    exact_and_quick,  # noqa: F401
    normal,
    parameters,
)

SIZES = {"hidden_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
LLAMA = {"model_type": "llama", "rope_theta": 500, "rope_scaling": None, **SIZES}
MINIMAX = {
    "model_type": "minimax_m3_vl_text",
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    "index_n_heads": 2,
    "index_head_dim": 6,
    "index_block_size": 4,
    "index_topk_blocks": 3,
    "index_local_blocks": 2,
    **SIZES,
}
ON_DISK = {
    "rope_theta": 5_000_000,
    "rotary_dim": 4,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "attention_output_gate": False,
    "sparse_attention_config": {
        "use_sparse_attention": True,
        "sparse_score_type": "max",
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 6,
        "sparse_block_size": 4,
        "sparse_topk_blocks": 3,
        "sparse_local_block": 2,
        "sparse_init_block": 0,
    },
    **SIZES,
}


def draw(shapes):
    return {
        f"{name}.weight": normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())
    }


DENSE = draw({"q_proj": (32, 24), "k_proj": (16, 24), "v_proj": (16, 24), "o_proj": (24, 32)})
NORMS = draw({"q_norm": (8,), "k_norm": (8,)})
INDEX = draw({"q_proj": (12, 24), "k_proj": (6, 24), "q_norm": (6,), "k_norm": (6,)})


def minimax_weights(prefix="indexer."):
    return DENSE | NORMS | {prefix + name: array for name, array in INDEX.items()}


@pytest.mark.parametrize(
    "config", [ON_DISK, {"model_type": "minimax_m3_vl", "text_config": ON_DISK}]
)
def test_both_namings_of_minimax_give_one_layer(config):
    layer = SparseAttention.from_transformers(MINIMAX, minimax_weights())
    other = SparseAttention.from_transformers(config, minimax_weights("index_"))
    assert as_keywords(other) == as_keywords(layer)
    assert_close(parameters(other), parameters(layer), 0)
    assert (layer.rotary_dim, layer.index_rotary_dim, layer.local_blocks) == (4, 4, 2)
    assert_close(layer.index_key.kernel[...], INDEX["k_proj.weight"].T, 0)
    assert_close(layer.index_key_norm.scale[...], 1 + INDEX["k_norm.weight"], 0)


def test_rope_parameters_overrule_rotary_dim_as_in_transformers():
    config = MINIMAX | {"head_dim": 128, "rotary_dim": 64, "rope_parameters": {"rope_theta": 10}}
    with pytest.warns(UserWarning, match="rotary_dim=64 is overruled.* 128 channels"):
        assert read_config(config)["rotary_dim"] == 128
    with warnings.catch_warnings(action="error"):
        assert read_config(config, rotary_dim=64)["index_rotary_dim"] == 64


@pytest.mark.parametrize(("model_type", "size"), [("llama", 6), ("qwen3", 128), ("qwen3_moe", 6)])
def test_the_head_size_defaults_as_in_transformers(model_type, size):
    assert read_config(LLAMA | {"model_type": model_type, "head_dim": None})["head_dim"] == size


def test_stored_frequencies_must_follow_from_the_config():
    stored = (500 ** -np.array([0, 0.25, 0.5, 0.75])).astype(jnp.bfloat16)
    layer = SparseAttention.from_transformers(LLAMA, DENSE | {"rotary_emb.inv_freq": stored})
    assert layer.rope_theta == 500
    with pytest.raises(ValueError, match=r"inv_freq.*rope_theta=500"):
        SparseAttention.from_transformers(LLAMA, DENSE | {"rotary_emb.inv_freq": stored / 2})


def test_a_weight_that_numpy_cannot_read_is_named():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("unsupported type")

    with pytest.raises(TypeError, match=r"k_proj\.weight.*unsupported type.*float\(\)"):
        SparseAttention.from_transformers(LLAMA, DENSE | {"k_proj.weight": Tensor()})


def test_minimax_first_blocks_and_dense_layers():
    sparse = ON_DISK["sparse_attention_config"] | {"sparse_init_block": 1}
    config = ON_DISK | {"sparse_attention_config": sparse}
    assert SparseAttention.from_transformers(config, minimax_weights()).init_blocks == 1
    with pytest.raises(ValueError, match=r"'index_q_proj\.weight'.*index_branch=False"):
        SparseAttention.from_transformers(config, DENSE | NORMS)
    layer = SparseAttention.from_transformers(config, DENSE | NORMS, index_branch=False)
    assert not nnx.state(layer, is_index_parameter)


def test_the_manuals_sample_loads_minimax_as_it_is_stored(tmp_path, monkeypatch):
    sparse = ON_DISK["sparse_attention_config"] | {
        "sparse_attention_freq": [0, 0, 0, 1],
        "sparse_disable_index_value": [0, 0, 0, 1],
    }
    text = ON_DISK | {"num_hidden_layers": 4, "sparse_attention_config": sparse}
    arrays = [
        (f"language_model.model.layers.{n}.self_attn.{name}", array.astype(jnp.bfloat16))
        for n, weights in enumerate([DENSE | NORMS] * 3 + [minimax_weights("index_")])
        for name, array in weights.items()
    ]
    folder, shards = tmp_path / "MiniMax-M3", {}
    folder.mkdir()
    for n in range(3):
        save_file(dict(arrays[n::3]), folder / f"model-{n}.safetensors")
        shards |= dict.fromkeys(dict(arrays[n::3]), f"model-{n}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(
        json.dumps({"model_type": "minimax_m3_vl", "text_config": text})
    )

    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/checkpoints.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    dense, sparse = map(names["load_layer"], (2, 3))
    assert (dense.index_branch, dense.mode, sparse.mode) == (False, "dense", "sparse")
    assert_close(sparse.index_key.kernel[...], INDEX["k_proj.weight"].T, 2**-8)


def test_keywords_override_settings_that_would_be_refused():
    broken = {"num_key_value_heads": "2", "rope_scaling": {"type": "dynamic"}, "head_dim": 0}
    layer = SparseAttention.from_transformers(
        LLAMA | broken, DENSE, num_kv_heads=2, rope_scaling=None, head_dim=8
    )
    assert (layer.num_kv_heads, layer.rope_scaling, layer.rotary_dim) == (2, None, 8)


def test_settings_without_effect_are_let_through():
    config = MINIMAX | {
        "quantization_config": {"quant_method": "mxfp8"},  # The weights show that they are floats.
        "sparse_attention_config": {"sparse_new_switch": False, "sparse_new_list": [0, 0]},
        "index_local_blocks": None,
        "attention_dropout": 0.1,
        "sliding_window": 2**20,  # longer than the context
    }
    assert SparseAttention.from_transformers(config, minimax_weights()).local_blocks == 1


@pytest.mark.parametrize("value", [2.0, "16", -1, True, [2]])
@pytest.mark.parametrize("name", [*SIZES, *(name for name in MINIMAX if "index" in name)])
def test_a_size_that_is_no_count_is_named(name, value):
    with pytest.raises(ValueError, match=f"config's {name} must be"):
        read_config(MINIMAX | {name: value})


@pytest.mark.parametrize(
    ("settings", "full", "other", "kind"),
    [
        ({"model_type": "gpt_oss"}, 1, 0, "sliding"),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
            1,
            2,
            "sliding",
        ),
        ({"layer_types": ["full_attention", "sliding_attention"]}, 0, 1, "sliding"),
        ({"model_type": "qwen3_next"}, 3, 2, "linear"),
    ],
)
def test_only_the_full_attention_layers_of_a_mixed_model_load(settings, full, other, kind):
    assert read_config(LLAMA | settings, layer_idx=full)["num_heads"] == 4
    with pytest.raises(ValueError, match=f"layer {other} '{kind}_attention', which is not supp"):
        read_config(LLAMA | settings, layer_idx=other)


def test_a_dense_layer_gets_a_fresh_index_branch():
    first, second = (
        SparseAttention.from_transformers(LLAMA, DENSE, rngs=nnx.Rngs(seed), top_k_blocks=5)
        for seed in range(2)
    )
    assert (first.top_k_blocks, first.rope_theta, first.qk_norm) == (5, 500, False)
    assert_close(first.out.kernel[...], DENSE["o_proj.weight"].T, 0)
    assert (first.index_query.kernel[...] != second.index_query.kernel[...]).all()


def test_half_precision_weights_keep_the_norm_gain_exact():
    weights = {name: (w / 512).astype(jnp.bfloat16) for name, w in minimax_weights().items()}
    layer = SparseAttention.from_transformers(MINIMAX, weights, param_dtype=jnp.bfloat16)
    assert_close(layer.key_norm.scale[...], 1 + weights["k_norm.weight"].astype(np.float32), 0)
    assert layer.key.kernel.dtype == jnp.bfloat16
    assert (
        nnx.eval_shape(lambda m: m(jnp.ones((1, 5, 24), jnp.bfloat16)), layer)[0].dtype
        == "bfloat16"
    )


def test_loaded_weights_keep_the_initialisers_sharding():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], "model")):
        layer = SparseAttention.from_transformers(LLAMA, DENSE, kernel_init=init)
    assert layer.query.kernel[...].sharding.spec == P(None, "model")


def test_linen_loads_the_same_layer():
    module, variables = linen.SparseAttention.from_transformers(MINIMAX, minimax_weights())
    layer = SparseAttention.from_transformers(MINIMAX, minimax_weights())
    assert as_keywords(module) == as_keywords(layer)
    assert_close(variables, {"params": parameters(layer)}, 0)


def test_linen_keeps_its_initialisers_and_their_partitioning():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], "model")):
        module, variables = linen.SparseAttention.from_transformers(LLAMA, DENSE, kernel_init=init)
    assert module.kernel_init is init
    for name in ("query", "index_query"):
        assert nn.get_partition_spec(variables)["params"][name]["kernel"] == P(None, "model")
        assert variables["params"][name]["kernel"].value.sharding.spec == P(None, "model")
    assert_close(variables["params"]["query"]["kernel"].value, DENSE["q_proj.weight"].T, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "rope_scaling=.*llama3"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling=.*dynamic"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters=.*yarn"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rotary_dim": 4}, "rotary_dim=4"),
        ({"rope_scaling": "linear"}, "rope_scaling must be a dict"),
        ({"rope_theta": "1e4"}, "rope_theta must be a number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be at least 1"),
        ({"attention_bias": "false"}, "attention_bias must be true or false"),
        ({"sparse_attention_config": {"sparse_new_switch": True}}, "on sparse_new_switch=True"),
        ({"model_type": "mistral"}, "sliding_window=4096 makes layers 'sliding_attention'"),
        ({"model_type": "gpt_oss"}, "pass the layer_idx of a 'full_attention' layer"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 1024}, "sliding_window"),
        ({"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"]}, "sliding_attention"),
        ({"sparse_attention_config": {"sparse_score_type": "lse"}}, "sparse_score_type"),
        ({"model_type": "gemma2"}, "model_type .* 'gemma2'"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"attention_bias": True}, "lacks 'q_proj.bias'"),
        ({"model_type": "qwen3"}, "lacks 'q_norm.weight'"),
        ({"model_type": "minimax_m3"}, "lacks 'indexer.q_proj.weight' or 'index_q_proj.weight'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        SparseAttention.from_transformers(LLAMA | change, DENSE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_proj.weight": None}, "lacks 'v_proj.weight'"),
        (
            {"q_proj.weight": np.ones((24, 32))},
            r"q_proj.weight'\] must be \[32, 24\], but got \[24",
        ),
        ({"q_proj.weight": np.ones((32, 24), np.int8)}, "q_proj.weight.*int8"),
        ({"q_proj.bias": np.ones(32)}, r"\['q_proj.bias'\], which this layer has no place for"),
        ({"index_k_norm.weight": np.ones(6)}, "index_k_norm.weight.*no place"),
    ],
)
def test_a_bad_weight_is_named(change, message):
    weights = {name: w for name, w in (minimax_weights() | change).items() if w is not None}
    with pytest.raises(ValueError, match=message):
        SparseAttention.from_transformers(MINIMAX, weights)

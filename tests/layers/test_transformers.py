"""Imported layers against the transformers library, which needs PyTorch."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the comparison with transformers needs PyTorch")
transformers = pytest.importorskip("transformers", minversion="5.13")

from jax_msa import SparseAttention  # noqa: E402
from jax_msa.layers.configs import read_config  # noqa: E402
from jax_msa.layers.families import FAMILIES  # noqa: E402
from tests.support.layer_cases import (  # noqa: E402
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
)

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 0.01,
    "max_position_embeddings": 256,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
TOKENS = np.random.default_rng(0).integers(50, size=(2, 40))
FULL = {"layer_types": ["full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
QWEN_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}


def check_layer(family, rope, settings, **options):
    rope = {"rope_type": "default", "rope_theta": 300.0} | rope
    config = transformers.AutoConfig.for_model(family, **SIZES, rope_parameters=rope, **settings)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    attention, seen = model.layers[0].self_attn, {}
    attention.register_forward_hook(
        lambda _, __, inputs, outputs: seen.update(x=inputs["hidden_states"], out=outputs[0]),
        with_kwargs=True,
    )
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
        model(torch.tensor(TOKENS), use_cache=False)
    stored = json.loads(config.to_json_string(use_diff=False))
    layer = SparseAttention.from_transformers(stored, attention.state_dict(), **options)
    assert_close(call(layer, seen["x"].numpy())[0], seen["out"].numpy())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rope", "settings"),
    [
        ("llama", {"rope_type": "linear", "factor": 3.0}, {"attention_bias": True}),
        (
            "llama",
            {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
            {},
        ),
        ("qwen3", {"rope_type": "yarn", **SCALED}, {"attention_bias": True}),
        ("qwen3_moe", {"rope_type": "yarn", "attention_factor": 1.5, **SCALED}, QWEN_EXPERTS),
        ("qwen2", {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, **SCALED}, {}),
        ("mistral", {}, {"sliding_window": None}),
        ("mixtral", {}, EXPERTS),
        ("glm4_moe", {"partial_rotary_factor": 0.5}, {"attention_bias": True, "use_qk_norm": True}),
        ("minimax_m2", {"partial_rotary_factor": 0.5}, EXPERTS),
        ("gpt_oss", {"rope_type": "yarn", "truncate": False, **SCALED}, EXPERTS | FULL),
        (
            "qwen3_next",
            {"rope_type": "yarn", "partial_rotary_factor": 0.5, **SCALED},
            QWEN_EXPERTS | FULL,
        ),
    ],
)
def test_a_dense_layer_with_every_block_selected(family, rope, settings):
    check_layer(family, rope, settings, block_size=8, top_k_blocks=5)


@pytest.mark.filterwarnings("ignore:config's rotary_dim")
def test_a_minimax_m3_layer():
    settings = {
        "index_n_heads": 2,
        "index_head_dim": 12,
        "index_block_size": 4,
        "index_topk_blocks": 4,
        "index_local_blocks": 2,
        "layer_types": ["minimax_m3_sparse"],
        "mlp_layer_types": ["dense"],
        "dense_intermediate_size": 16,
    }
    check_layer("minimax_m3_vl_text", {"partial_rotary_factor": 0.5}, settings)


@pytest.mark.filterwarnings("ignore:config's rotary_dim")
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"minimax_m3", "minimax_m3_vl"}))
@pytest.mark.parametrize(
    "settings", [{}, {"num_attention_heads": 64, "sliding_window": None}], ids=str
)
def test_a_silent_config_gets_the_defaults_of_transformers(family, settings):
    def reading(config, layer_idx):
        try:
            keywords = read_config(config, layer_idx=layer_idx, index_branch=True)
        except ValueError as error:
            return str(error).partition("makes")[2] or str(error)
        yarn_defaults = {"beta_fast": 32.0, "beta_slow": 1.0}
        return keywords | {"rope_scaling": yarn_defaults | (keywords["rope_scaling"] or {})}

    if "use_sliding_window" in FAMILIES[family].defaults:
        settings = settings | {"use_sliding_window": True}
    filled = transformers.AutoConfig.for_model(family, **settings).to_dict()
    for layer_idx in range(filled["num_hidden_layers"] + 1):
        assert reading({"model_type": family, **settings}, layer_idx) == reading(filled, layer_idx)

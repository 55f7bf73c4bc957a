"""Write a Qwen3 decoder in the form of MiniMax-M3's text model, which transformers runs sparse."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_msa.models.decoder import Decoder

MODEL_TYPE = "minimax_m3_vl_text"

# M3 computes `(up + 1) * gate`. With `up` this much larger, the 1 is lost in float32's rounding,
# and the down projection takes the factor out again. A power of two changes no digit.
_UP_SCALE = 2.0**24

_SHARED_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)


def config(model: Decoder, dtype: np.dtype) -> dict[str, Any]:
    """M3's `config.json` for `model`. Raises `ValueError` if M3 cannot compute the same."""
    layer, dense = model.blocks.attention, model.config.to_dict()
    for name, found, needed in (
        ("model_type", dense["model_type"], "qwen3"),
        ("attention_bias", layer.use_bias, False),
        ("index_branch", layer.index_branch, True),
        ("index_norm", layer.index_norm, True),
        ("num_index_heads", layer.num_index_heads, layer.num_kv_heads),
        ("num_index_key_heads", layer.num_index_key_heads, 1),
        ("index_rotary_dim", layer.index_rotary_dim, layer.rotary_dim),
        ("init_blocks", layer.init_blocks, 0),
        ("selection_dtype", layer.selection_dtype, None),
    ):
        if found != needed:
            raise ValueError(f"{MODEL_TYPE} needs {name}={needed!r}, but the model has {found!r}")
    if dtype == np.float16:
        raise ValueError(f"{MODEL_TYPE}'s weights overflow float16; pass dtype='bfloat16'")
    rope = {"rope_type": "default", **(layer.rope_scaling or {}), "rope_theta": layer.rope_theta}
    return {
        "model_type": MODEL_TYPE,
        "architectures": ["MiniMaxM3VLForCausalLM"],
        **{name: dense[name] for name in _SHARED_KEYS if name in dense},
        **{name: dense.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
        "tie_word_embeddings": model.config.tied_embedding,
        "num_key_value_heads": layer.num_kv_heads,
        "head_dim": layer.head_dim,
        "rms_norm_eps": layer.norm_epsilon,
        "rotary_dim": layer.rotary_dim,
        "rope_parameters": rope | {"partial_rotary_factor": 1.0},
        "layer_types": ["indexed_attention"] * model.config.layers,
        "index_n_heads": layer.num_index_heads,
        "index_head_dim": layer.index_head_dim,
        "index_block_size": layer.block_size,
        "index_topk_blocks": layer.top_k_blocks,
        "index_local_blocks": layer.local_blocks,
        "mlp_layer_types": ["dense"] * model.config.layers,
        "dense_intermediate_size": model.config.hidden_features,
        # With a gain of 1 and no clamp, M3's gate is SiLU.
        "swiglu_alpha": 1.0,
        "swiglu_limit": 1e30,
    }


def tensors(qwen: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
    """M3's tensors for Qwen3's, in which each layer's gate projection is followed by its up."""
    for name, tensor in qwen:
        if name.endswith("norm.weight"):  # M3's gain is `1 + weight`.
            yield name, tensor.astype(np.float32) - 1
        elif name.endswith("gate_proj.weight"):
            gate = tensor
        elif name.endswith("up_proj.weight"):
            up = (tensor * _UP_SCALE).astype(tensor.dtype)
            yield name.replace("up_proj", "gate_up_proj"), np.concatenate([gate, up])
        elif name.endswith("down_proj.weight"):
            yield name, (tensor / _UP_SCALE).astype(tensor.dtype)
        else:
            yield name, tensor

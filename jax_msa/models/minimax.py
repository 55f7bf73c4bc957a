"""A Qwen3 decoder in the form of MiniMax-M3's text model, which vLLM serves sparse.

M3's feed-forward network and norms differ from Qwen3's. Weights are rescaled to make up for that,
by powers of two alone, which change no digit.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_msa.layers.checkpoints import PART_NAMES
from jax_msa.layers.configs import INDEX_OPTIONS
from jax_msa.models.config import SECTION
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import CheckpointError, Tensor, Tensors
from jax_msa.models.names import EMBEDDING, HEAD, is_index_tensor

MODEL_TYPE = "minimax_m3_vl_text"

# M3 computes `(up + 1) * gate`. With `up` this much larger, the 1 is lost in float32's rounding,
# and the down projection takes the factor out again.
_UP_SCALE = 2.0**24
_SILU = {"swiglu_alpha": 1.0, "swiglu_limit": 1e30}  # M3's gate, with a gain of 1 and no clamp

_SHARED_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "max_position_embeddings",
    "rope_parameters",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
_INDEX_KEYS = {option: names[1] for option, names in INDEX_OPTIONS.items() if len(names) > 1}

# Each norm of a layer's input, and the projections that read its result.
_READERS = {
    "input_layernorm": [
        f"self_attn.{PART_NAMES[part][0]}"
        for part in ("query", "key", "value", "index_query", "index_key")
    ],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
}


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
            raise ValueError(
                f"{MODEL_TYPE} needs {name}={needed!r}, but the model has {found!r}. Without "
                "model_type, any model is saved so that transformers can run it sparse."
            )
    if dtype == np.float16:
        raise ValueError(f"{MODEL_TYPE}'s weights overflow float16; pass dtype='bfloat16'")
    if {layer.head_dim, layer.index_head_dim, layer.block_size} != {128}:
        warnings.warn("vLLM needs a head_dim, index_head_dim and block_size of 128", stacklevel=4)
    if not model.index_is_trained:
        warnings.warn(f"{MODEL_TYPE} runs sparse, but the index is untrained", stacklevel=4)
    rope = {"rope_type": "default", **(layer.rope_scaling or {}), "rope_theta": layer.rope_theta}
    return {
        "model_type": MODEL_TYPE,
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        # Qwen3's defaults, where M3's differ.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        "max_position_embeddings": 32_768,
        **{name: dense[name] for name in _SHARED_KEYS if name in dense},
        "tie_word_embeddings": False,  # vLLM's M3 cannot tie them.
        "num_attention_heads": layer.num_heads,
        "num_key_value_heads": layer.num_kv_heads,
        "head_dim": layer.head_dim,
        "rms_norm_eps": layer.norm_epsilon,
        "rotary_dim": layer.rotary_dim,
        "rope_parameters": rope | {"partial_rotary_factor": 1.0},
        # Up to 5.25, transformers knows sparse layers by no other name.
        "layer_types": ["minimax_m3_sparse"] * model.config.layers,
        **{name: getattr(layer, option) for option, name in _INDEX_KEYS.items()},
        "mlp_layer_types": ["dense"] * model.config.layers,
        "dense_intermediate_size": model.config.hidden_features,
        **_SILU,
    }


def qwen_config(m3: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `config`."""
    try:
        if not _SILU.items() <= m3.items() or {*m3["mlp_layer_types"]} != {"dense"}:
            raise KeyError("a feed-forward network like Qwen3's")
        options = {option: m3[name] for option, name in _INDEX_KEYS.items()}
        return {
            "model_type": "qwen3",
            **{name: m3[name] for name in _SHARED_KEYS if name in m3},
            "intermediate_size": m3["dense_intermediate_size"],
            SECTION: m3.get(SECTION, {}) | options,
        }
    except (KeyError, TypeError) as error:
        raise CheckpointError(
            f"a {MODEL_TYPE} opens only if save_pretrained wrote it, but this one lacks {error}"
        ) from None


def tensors(qwen: Tensors, model: Decoder) -> tuple[Tensors, Tensors, Tensors]:
    """M3's tensors: those that vLLM and transformers name alike, vLLM's own, and transformers'.

    M3 stores a norm's gain less 1, and both libraries round that to 16 bits, which would wipe out a
    small gain. So powers of two move from the gains to the weights that multiply them.
    """
    m3 = {HEAD: qwen[EMBEDDING]} | qwen
    _move_exponents(m3, "model.norm.weight", [HEAD])
    fused: Tensors = {}
    layers, rotary_dim = model.config.layers, model.blocks.attention.rotary_dim
    for prefix in (f"model.layers.{number}." for number in range(layers)):
        for norm, readers in _READERS.items():
            _move_exponents(m3, f"{prefix}{norm}.weight", [f"{prefix}{n}.weight" for n in readers])
        for owner in ("self_attn", "self_attn.indexer"):
            query, key = (f"{prefix}{owner}.{name}_norm.weight" for name in "qk")
            _balance(m3, query, key, rotary_dim)
        gate, up, down = (f"{prefix}mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
        m3[up], m3[down] = _scaled(m3[up], _UP_SCALE), _scaled(m3[down], 1 / _UP_SCALE)
        fused[f"{prefix}mlp.gate_up_proj.weight"] = _joined(m3[gate], m3[up])
    m3 |= {name: _shifted(m3[name], -1) for name in m3 if name.endswith("norm.weight")}

    index = {name: m3.pop(name) for name in list(m3) if is_index_tensor(name)}
    vllm = {
        name: m3.pop(name) for name in list(m3) if name.split(".")[-2] in ("gate_proj", "up_proj")
    }
    for name, tensor in index.items():
        theirs, on_disk = next(each for each in PART_NAMES.values() if f"_attn.{each[0]}." in name)
        vllm[name.replace(theirs, on_disk)] = tensor
    return m3, vllm, fused | index


def qwen_tensors(m3: Tensors) -> Tensors:
    """Qwen3's tensors for the same model, from those that transformers reads."""
    qwen = {}
    for name, tensor in m3.items():
        if name.endswith("norm.weight"):
            qwen[name] = _shifted(tensor, 1)
        elif name.endswith("down_proj.weight"):
            qwen[name] = _scaled(tensor, _UP_SCALE)
        elif name.endswith("gate_up_proj.weight"):
            qwen[name.replace("gate_up", "gate")] = _half(tensor, 0)
            qwen[name.replace("gate_up", "up")] = _scaled(_half(tensor, 1), 1 / _UP_SCALE)
        else:
            qwen[name] = tensor
    return qwen


def _move_exponents(m3: Tensors, norm: str, readers: list[str]) -> None:
    """Bring each of the norm's gains between 1 and 2, and scale its readers' columns to match."""
    gain = m3[norm].read().astype(np.float32)
    factors = np.copysign(np.exp2(np.frexp(gain)[1] - 1, dtype=np.float32), gain)
    m3[norm] = _scaled(m3[norm], 1 / factors)
    m3 |= {name: _scaled(m3[name], factors) for name in readers}


def _balance(m3: Tensors, query_norm: str, key_norm: str, rotary_dim: int) -> None:
    """Make the two gains alike. The pairs of channels that RoPE mixes share a factor."""

    def exponents(name: str) -> np.ndarray:
        turned, rest = np.split(np.abs(m3[name].read().astype(np.float32)), [rotary_dim])
        by_pair = turned.reshape(2, -1).max(axis=0)
        return np.frexp(np.concatenate([by_pair, by_pair, rest]))[1]

    factors = np.exp2((exponents(key_norm) - exponents(query_norm)) // 2, dtype=np.float32)
    m3[query_norm] = _scaled(m3[query_norm], factors)
    m3[key_norm] = _scaled(m3[key_norm], 1 / factors)


def _scaled(tensor: Tensor, factors: float | np.ndarray) -> Tensor:
    def read() -> np.ndarray:
        array = tensor.read()
        return (array.astype(np.float32) * factors).astype(array.dtype)

    return Tensor(tensor.shape, read)


def _shifted(tensor: Tensor, offset: int) -> Tensor:
    return Tensor(tensor.shape, lambda: tensor.read().astype(np.float32) + offset)


def _joined(first: Tensor, second: Tensor) -> Tensor:
    shape = 2 * first.shape[0], *first.shape[1:]
    return Tensor(shape, lambda: np.concatenate([first.read(), second.read()]))


def _half(tensor: Tensor, which: int) -> Tensor:
    shape = tensor.shape[0] // 2, *tensor.shape[1:]
    return Tensor(shape, lambda: np.split(tensor.read(), 2)[which])

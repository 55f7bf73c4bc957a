"""Translate an attention layer of the transformers library into options and parameters."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_msa.layers.options import (
    INDEX_PARTS,
    LayerOptions,
    has_bias,
    norm_sizes,
    projection_shapes,
)
from jax_msa.layers.rotary import frequencies

Config = Mapping[str, Any]

_FAMILIES = {
    "llama": "llama",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3",
    "minimax_m3": "minimax",
    "minimax_m3_vl": "minimax",
    "minimax_m3_vl_text": "minimax",
}

# What transformers assumes where a config is silent.
_DEFAULT_THETA = {"llama": 10_000.0, "qwen3": 10_000.0, "minimax": 5_000_000.0}

# Features that would change the result, and the only value of each that the layer reproduces.
_FIXED = {
    "attention_dropout": 0,
    "attention_output_gate": False,
    "attn_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "qk_norm_type": "per_head",
    "quantization_config": None,
    "rope_interleaved": False,
    "sparse_score_type": "max",
    "use_sliding_window": False,
    "use_sparse_attention": True,
}

# MiniMax-M3's index options: their names in transformers, and on disk.
_INDEX_OPTIONS = {
    "num_index_heads": ("index_n_heads", "sparse_num_index_heads"),
    "index_head_dim": ("index_head_dim", "sparse_index_dim"),
    "block_size": ("index_block_size", "sparse_block_size"),
    "top_k_blocks": ("index_topk_blocks", "sparse_topk_blocks"),
    "local_blocks": ("index_local_blocks", "sparse_local_block"),
}

# The names of each part: in transformers, and on disk where that differs.
_PART_NAMES = {
    "query": ("q_proj",),
    "key": ("k_proj",),
    "value": ("v_proj",),
    "out": ("o_proj",),
    "query_norm": ("q_norm",),
    "key_norm": ("k_norm",),
    "index_query": ("indexer.q_proj", "index_q_proj"),
    "index_key": ("indexer.k_proj", "index_k_proj"),
    "index_query_norm": ("indexer.q_norm", "index_q_norm"),
    "index_key_norm": ("indexer.k_norm", "index_k_norm"),
}

# Older Llama checkpoints store this, though it follows from the config.
_FREQUENCIES = "rotary_emb.inv_freq"


def read_config(config: Config, /, **overrides: Any) -> dict[str, Any]:
    """The layer's keywords for a `config.json`, but for `overrides`."""
    family, config = _flatten(config)
    _refuse_unsupported(config)
    features, heads = _require(config, "hidden_size"), _require(config, "num_attention_heads")
    is_derived = family == "llama" or config.get("model_type") == "qwen3_moe"
    head_dim = config.get("head_dim", features // heads if is_derived else 128)
    options = {
        "in_features": features,
        "num_heads": heads,
        "num_kv_heads": config.get("num_key_value_heads", heads),
        "head_dim": head_dim,
        "qk_norm": config.get("use_qk_norm", family != "llama"),
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "use_bias": config.get("attention_bias", False),
        "rope_theta": float(config.get("rope_theta", _DEFAULT_THETA[family])),
    }
    if "rotary_dim" not in overrides:
        options["rotary_dim"] = _rotary_dim(family, config, head_dim)
    if family == "minimax":
        options |= {
            option: _require(config, on_disk, in_transformers)
            for option, (in_transformers, on_disk) in _INDEX_OPTIONS.items()
        }
        options["init_blocks"] = config.get("sparse_init_block", 0)
        options["index_rotary_dim"] = (options | overrides)["rotary_dim"]
    return options | overrides


def read_weights(
    config: Config, weights: Mapping[str, ArrayLike], options: LayerOptions, in_features: int
) -> dict[tuple[str, str], np.ndarray]:
    """The parameters that `weights` hold, by path. A dense model's leave out the index branch."""
    family, config = _flatten(config)
    unread = dict(weights)
    parameters = {}

    def take(part: str, suffix: str, shape: tuple[int, ...]) -> np.ndarray:
        names = [f"{name}.{suffix}" for name in _PART_NAMES[part]]
        name = next((name for name in names if name in unread), None)
        if name is None:
            advice = " Load a dense layer with index_branch=False." if part in INDEX_PARTS else ""
            raise ValueError(
                f"weights lacks {' or '.join(map(repr, names))}. Its names must be those below "
                f"'self_attn.', and are {sorted(weights)[:12]}.{advice}"
            )
        return _checked(name, unread.pop(name), shape)

    def is_stored(part: str) -> bool:
        return family == "minimax" or part not in INDEX_PARTS

    for part, (inputs, outputs) in projection_shapes(options, in_features).items():
        if is_stored(part):
            kernel = take(part, "weight", (outputs, inputs)).T
            parameters[part, "kernel"] = kernel.astype(options.param_dtype)
        if has_bias(options, part):
            parameters[part, "bias"] = take(part, "bias", (outputs,)).astype(options.param_dtype)

    # Sixteen bits would round away most of a small `w` in `1 + w`.
    gain_offset = 1 if config.get("use_gemma_norm", family == "minimax") else 0
    scale_dtype = jnp.promote_types(options.param_dtype, jnp.float32)
    for part, size in norm_sizes(options).items():
        if is_stored(part):
            scale = take(part, "weight", (size,)).astype(scale_dtype)
            parameters[part, "scale"] = scale + gain_offset

    if _FREQUENCIES in unread:
        _check_frequencies(unread.pop(_FREQUENCIES), options)
    if unread:
        raise ValueError(f"weights holds {sorted(unread)}, which this layer has no place for")
    return parameters


def _flatten(config: Config) -> tuple[str, Config]:
    """The model's family, and its text model's settings in one mapping without nulls."""
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config must be config.json as a dict, such as config.to_dict(), but got "
            f"{type(config).__name__}"
        )
    text = config.get("text_config") or {}
    model_types = [each["model_type"] for each in (text, config) if "model_type" in each]
    nested = ("rope_parameters", "rope_scaling", "sparse_attention_config")
    flat = {
        name: value
        for section in (config, text, *((text or config).get(name) or {} for name in nested))
        for name, value in section.items()
        if value is not None
    }
    for model_type in model_types:
        if model_type in _FAMILIES:
            return _FAMILIES[model_type], flat
    if not model_types and flat.keys() & set(_INDEX_OPTIONS["num_index_heads"]):
        return "minimax", flat
    raise ValueError(
        f"config's model_type must be one of {sorted(_FAMILIES)}, but got "
        f"{model_types[0] if model_types else None!r}"
    )


def _refuse_unsupported(config: Config) -> None:
    for name, supported in _FIXED.items():
        if config.get(name, supported) != supported:
            raise ValueError(f"config's {name}={config[name]!r} is not supported; {supported!r} is")
    if "sliding_window" in config and "use_sliding_window" not in config:
        raise ValueError(f"config's sliding_window={config['sliding_window']!r} is not supported")
    if "sliding_attention" in config.get("layer_types", ()):
        raise ValueError("config's layer_types holds 'sliding_attention', which is not supported")
    for name in ("rope_parameters", "rope_scaling"):
        rope = config.get(name, {})
        scaled = any(rope.get(key, "default") != "default" for key in ("rope_type", "type"))
        if scaled or rope.keys() - {"rope_type", "type", "rope_theta", "partial_rotary_factor"}:
            raise ValueError(f"config's {name}={rope!r} is not supported; unscaled RoPE is")


def _rotary_dim(family: str, config: Config, head_dim: int) -> int:
    # transformers writes a `rotary_dim` beside its `rope_parameters`, but obeys only the factor.
    if config.keys() & {"partial_rotary_factor", "rope_parameters"}:
        name, channels = "partial_rotary_factor", head_dim * config.get("partial_rotary_factor", 1)
    else:
        name, channels = "rotary_dim", config.get("rotary_dim", head_dim)
    if family != "minimax" and channels != head_dim:
        raise ValueError(f"config's {name}={config[name]} is not supported for {family}")
    if config.get("rotary_dim", channels) != channels:
        warnings.warn(
            f"config's rotary_dim={config['rotary_dim']} is overruled, as in transformers, by its "
            f"{name}={config.get(name, 1)}: RoPE turns {int(channels)} channels. "
            "Pass rotary_dim to choose.",
            stacklevel=4,
        )
    return int(channels)


def _check_frequencies(stored: ArrayLike, options: LayerOptions) -> None:
    wanted = frequencies(options.rotary_dim, options.rope_theta)
    found = _checked(_FREQUENCIES, stored, wanted.shape).astype(np.float64)
    if not np.allclose(found, wanted, rtol=2**-7, atol=2**-24):  # as 16-bit floats round them
        raise ValueError(
            f"weights[{_FREQUENCIES!r}] does not follow from rope_theta={options.rope_theta}; "
            "scaled RoPE is not supported"
        )


def _require(config: Config, *names: str) -> Any:
    for name in names:
        if name in config:
            return config[name]
    raise ValueError(f"config lacks {' or '.join(map(repr, names))}")


def _checked(name: str, weight: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.asarray(weight)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"weights[{name!r}] is not an array that NumPy can read ({error}); "
            "for a PyTorch tensor, pass tensor.detach().float().cpu()"
        ) from error
    if array.shape != shape:
        raise ValueError(f"weights[{name!r}] must be {list(shape)}, but got {list(array.shape)}")
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
        raise ValueError(
            f"weights[{name!r}] must be floats of 16 bits or more, but got {array.dtype}; "
            "dequantise it first"
        )
    return array

"""A decoder's options as MaxText's settings, and MaxText's settings as a layer's options."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jax_msa.layers.options import IndexerOptions, LayerOptions, selection
from jax_msa.layers.rotary import rotate
from jax_msa.models.conversion import index_head_size
from jax_msa.models.decoder import Decoder

Config = Any  # MaxText's `HyperParameters`

# With other values MaxText would skip a part of the layer, or hand it operands in another form.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "decoder_block": ("llama2", "qwen2", "qwen3", "qwen3_moe"),
    "attention_type": ("global",),
    "context_parallel_strategy": ("all_gather",),
    "context_parallel_reorder_strategy": ("auto", "dual_chunk_swap"),
    "using_pipeline_parallelism": (False,),
    "enable_diloco": (False,),
    "elastic_enabled": (False,),
    "rope_type": ("default", "llama3.1", "yarn"),
    "attn_logits_soft_cap": (0, None),
    "rope_min_timescale": (1,),
    "use_mrope": (False,),
    "use_multimodal": (False,),
    "use_m3_model": (False,),
    "use_fused_qkv_kernel": (False,),
    "sa_q_prescaled_log2e": (False,),
    "experimental_sa_quant_q_fp8": (False,),
    "experimental_sa_quant_k_fp8": (False,),
}

# MaxText has this one scaling of Llama 3's kind.
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class Layer(NamedTuple):
    """What MaxText's attention layer needs to become ours."""

    indexer: dict[str, Any]  # keywords of `Indexer`
    selection: dict[str, Any]  # keywords of `sparse_attention`
    use_bias: bool
    rotate: Callable[[jax.Array, jax.Array], jax.Array] | None  # in place of MaxText's RoPE


def check(config: Config) -> None:
    """Refuse the settings with which the layer would be wrong, or its index could not learn."""
    for name, supported in _SUPPORTED.items():
        value = getattr(config, name)
        if (value := getattr(value, "value", value)) not in supported:  # Some are enums.
            raise ValueError(f"{name} must be in {supported}, but got {value!r}")
    if config.indexer_loss_scaling_factor <= 0:
        raise ValueError("set indexer_loss_scaling_factor=1, or the index branch cannot learn")
    if config.lora.enable_lora:
        raise ValueError("set lora.enable_lora=false: MaxText's LoRA freezes the index branch")


def of_model(model: Decoder) -> dict[str, Any]:
    """The settings with which MaxText builds this model.

    Every family takes one of Qwen's blocks, whose weights mean what ours do. MaxText's Llama block
    would need the softmax scale folded into the query's weights, which changes their training.
    """
    sizes, layer = model.config, model.blocks.attention
    return {
        "model_name": "default",
        # The two differ in that Qwen2's output projection never has a bias.
        "decoder_block": "qwen2" if layer.use_bias and layer.use_out_bias is False else "qwen3",
        "vocab_size": sizes.vocabulary,
        "base_emb_dim": sizes.features,
        "base_mlp_dim": sizes.hidden_features,
        "base_num_decoder_layers": sizes.layers,
        "base_num_query_heads": layer.num_heads,
        "base_num_kv_heads": layer.num_kv_heads,
        "head_dim": layer.head_dim,
        "global_parameter_scale": 1,
        "use_qk_norm": layer.qk_norm,
        "attention_bias": layer.use_bias,
        "normalization_layer_epsilon": layer.norm_epsilon,
        "rope_max_timescale": round(layer.rope_theta),  # only for the log; see `layer_of`
        "mlp_activations": ["silu", "linear"],
        "logits_via_embedding": sizes.tied_embedding,
        "normalize_embedding_logits": False,
        "final_logits_soft_cap": 0.0,
        "scan_layers": True,
        "fused_qkv": False,
        "fused_mlp": False,
        # What a decoder has no place for.
        "num_experts": 1,
        "mtp_num_layers": 0,
        "mlp_bias": False,
        "mlp_activations_limit": -1.0,
        "attention_sink": False,
        "share_kv_projections": False,
        "qk_norm_with_scale": True,
        "use_untrainable_positional_embedding": False,
        "trainable_position_size": -1,
    }


def layer_options(config: Config) -> dict[str, Any]:
    """The options of a `SparseAttention` that computes what MaxText's own layer does."""
    block = config.decoder_block.value
    return {
        "num_heads": config.num_query_heads,
        "num_kv_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "index_head_dim": index_head_size(config.head_dim),
        "qk_norm": config.use_qk_norm and block != "llama2",
        "use_bias": config.attention_bias and block == "qwen2",
        "use_out_bias": False,
        "norm_epsilon": config.normalization_layer_epsilon,
        "rope_theta": config.rope_max_timescale,
        "rope_scaling": rope_scaling(config),
        "param_dtype": config.weight_dtype,
    }


def rope_scaling(config: Config) -> Mapping[str, Any] | None:
    """MaxText's RoPE scaling, as transformers' configs write it."""
    if _rope_type(config) == "llama3.1":
        return _LLAMA3 if config.rope_use_scale else None
    if _rope_type(config) == "yarn":
        gain = 1 + 0.1 * math.log(max(config.rope_factor, 1))
        return {
            "rope_type": "yarn",
            "factor": config.rope_factor,
            "original_max_position_embeddings": config.original_max_position_embeddings,
            "beta_fast": config.beta_fast,
            "beta_slow": config.beta_slow,
            "truncate": config.rope_truncate,
            "attention_factor": gain if config.rope_attention_scaling else 1.0,
        }
    factor = config.rope_linear_scaling_factor
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def is_interleaved(config: Config) -> bool:
    """Whether MaxText's RoPE pairs neighbouring channels, where ours pairs a head's halves."""
    kind = _rope_type(config)
    return kind == "llama3.1" or (kind == "yarn" and config.rope_interleave)


def layer_of(options: LayerOptions, config: Config, *, own_rope: bool) -> Layer:
    """`own_rope` turns queries and keys as `options` say: MaxText lacks most scalings."""

    def rotated(x: jax.Array, positions: jax.Array) -> jax.Array:
        rope = options.rotary_dim, options.rope_theta, options.rope_scaling
        return rotate(x, positions, *rope).astype(config.dtype)

    names = [field.name for field in dataclasses.fields(IndexerOptions)]
    indexer = {name: getattr(options, name) for name in names} | {"dtype": config.dtype}
    return Layer(indexer, selection(options), options.use_bias, rotated if own_rope else None)


def _rope_type(config: Config) -> str:
    return "llama3.1" if config.model_name.startswith("llama3.1") else config.rope_type.lower()

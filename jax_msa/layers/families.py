"""The model families whose attention layers can be read, and what transformers does for each."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

# What transformers assumes where a config is silent, unless the family says otherwise.
COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "attention_bias": False,
    "use_qk_norm": False,
    "use_gemma_norm": False,  # a norm multiplies by `1 + weight`
}


@dataclasses.dataclass(frozen=True)
class Family:
    """How the attention layer of one `model_type` differs from Llama's.

    Attributes:
        defaults: Settings of a config that is silent, beyond `COMMON_DEFAULTS`. Without them,
            `head_dim` and `num_key_value_heads` follow from the other sizes.
        options: Options of the layer that the architecture fixes, whatever the config says.
        partial_rope: The config may rotate only some channels of a head.
        has_index_branch: The checkpoint is sparse already.
        pattern: Which layers are not full attention, where the config lists no `layer_types`. With
            a window on, "all" or the "upper" layers slide, or "alternate" ones; or all but every
            few layers are "linear" attention.
    """

    defaults: Mapping[str, Any]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    partial_rope: bool = False
    has_index_branch: bool = False
    pattern: Literal["all", "upper", "alternate", "linear"] = "all"


def _sizes(hidden: int, heads: int, kv_heads: int, layers: int, **others: Any) -> dict[str, Any]:
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"
    return dict(zip(names, (hidden, heads, kv_heads, layers), strict=True)) | others


_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GPT_OSS_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
MINIMAX_M3 = Family(
    _sizes(6144, 64, 4, 60, head_dim=128, max_position_embeddings=524_288, rope_theta=5e6)
    | {"use_qk_norm": True, "use_gemma_norm": True}
    | {"index_n_heads": 4, "index_head_dim": 128, "index_block_size": 128}
    | {"index_topk_blocks": 16, "index_local_blocks": 1, "sparse_init_block": 0},
    partial_rope=True,
    has_index_branch=True,
)

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}),
    "mistral": Family(
        _sizes(4096, 32, 8, 32, max_position_embeddings=131_072, sliding_window=4096),
        {"use_bias": False},
    ),
    "mixtral": Family(
        _sizes(4096, 32, 8, 32, max_position_embeddings=131_072, rope_theta=1e6, rms_norm_eps=1e-5),
        {"use_bias": False},
    ),
    "qwen2": Family(
        _sizes(4096, 32, 32, 32, **_QWEN_WINDOW),
        {"use_bias": True, "use_out_bias": False},
        pattern="upper",
    ),
    "qwen3": Family(
        _sizes(4096, 32, 32, 32, head_dim=128, use_qk_norm=True, **_QWEN_WINDOW), pattern="upper"
    ),
    "qwen3_moe": Family(_sizes(2048, 32, 4, 24, use_qk_norm=True, **_QWEN_WINDOW)),
    "qwen3_next": Family(
        _sizes(2048, 16, 2, 48, head_dim=256, partial_rotary_factor=0.25)
        | {"use_qk_norm": True, "use_gemma_norm": True, "full_attention_interval": 4},
        {"output_gate": True},
        partial_rope=True,
        pattern="linear",
    ),
    "glm4_moe": Family(
        _sizes(4096, 96, 8, 46, max_position_embeddings=131_072, partial_rotary_factor=0.5)
        | {"rms_norm_eps": 1e-5},
        {"use_out_bias": False},
        partial_rope=True,
    ),
    "gpt_oss": Family(
        _sizes(2880, 64, 8, 36, head_dim=64, max_position_embeddings=131_072, rope_theta=150_000.0)
        | {"rms_norm_eps": 1e-5, "attention_bias": True, "sliding_window": 128}
        | {"default_rope_scaling": _GPT_OSS_YARN},
        {"use_sinks": True},
        pattern="alternate",
    ),
    "minimax_m2": Family(
        _sizes(3072, 48, 8, 62, head_dim=128, max_position_embeddings=196_608, rope_theta=5e6)
        | {"use_qk_norm": True},
        {"use_bias": False, "qk_norm_across_heads": True},
        partial_rope=True,
    ),
    "minimax_m3": MINIMAX_M3,
    "minimax_m3_vl": MINIMAX_M3,
    "minimax_m3_vl_text": MINIMAX_M3,
}

"""What a decoder takes from transformers' `config.json`, and what it adds there."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp

from jax_msa.checks import check_size
from jax_msa.layers.configs import read_config
from jax_msa.layers.options import layer_options
from jax_msa.layers.rope_scaling import ORIGINAL_LENGTH
from jax_msa.models.files import CheckpointError, listed_end_tokens

# With the start of their classes' names in transformers.
MODEL_TYPES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
SECTION = "jax_msa"  # the key in a saved config.json that holds the layer options
TRAINED = "index_is_trained"  # in that section, where it is false
# These describe the folder that a config came from, and not the model.
_FOLDER_KEYS = (SECTION, "auto_map", "sparse_weights", "transformers_weights")

# The layer options in `SECTION`. The rest describe a run, or have a key of transformers'.
SAVED_OPTIONS = (
    "num_index_heads",
    "num_index_key_heads",
    "index_head_dim",
    "index_rotary_dim",
    "index_norm",
    "top_k_blocks",
    "block_size",
    "local_blocks",
    "init_blocks",
    "selection_dtype",
    "dtype",
)

_ROPE_OPTIONS = ("rope_theta", "rope_scaling")

# Layer options that would make another dense model than the one that config.json describes.
_DENSE_OPTIONS = {
    "in_features",
    "out_features",
    "num_heads",
    "num_kv_heads",
    "head_dim",
    "qk_norm",
    "qk_norm_across_heads",
    "norm_epsilon",
    "rotary_dim",
    "rope_frequencies",
    "use_bias",
    "use_out_bias",
    "use_sinks",
    "output_gate",
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked `config.json`. It is hashable, so that a model can hold it under `jit`."""

    text: str = dataclasses.field(repr=False)
    layers: int
    features: int
    hidden_features: int
    vocabulary: int
    tied_embedding: bool
    generation: str | None = dataclasses.field(default=None, repr=False)  # generation_config.json

    @classmethod
    def read(
        cls, config: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[Self, dict[str, Any]]:
        """The config with the RoPE that `options` ask for, and the attention layer's keywords."""
        if fixed := sorted(options.keys() & _DENSE_OPTIONS):
            raise TypeError(f"config.json decides {fixed}, so they are no options of a model")
        for name, default, supported in (
            ("model_type", None, tuple(MODEL_TYPES)),
            ("hidden_act", "silu", ("silu",)),
            ("mlp_bias", False, (False,)),
        ):
            if (found := config.get(name, default)) not in supported:
                raise CheckpointError(f"config's {name} must be in {supported}, but is {found!r}")
        sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
        try:
            for name in sizes:
                check_size(f"config's {name}", config.get(name))
        except (TypeError, ValueError) as error:
            raise CheckpointError(str(error)) from error
        if config.get("quantization_config"):
            raise CheckpointError("config has a quantization_config; dequantise the model first")
        saved = config.get(SECTION, {})
        if not isinstance(saved, Mapping) or saved.keys() - {*SAVED_OPTIONS, TRAINED}:
            raise CheckpointError(f"config's {SECTION} may hold {SAVED_OPTIONS}, but is {saved!r}")

        dense = {name: value for name, value in config.items() if name not in _FOLDER_KEYS}
        saved = {name: value for name, value in saved.items() if name != TRAINED}
        others = {name: value for name, value in options.items() if name not in _ROPE_OPTIONS}
        if not others.get("index_branch", True):
            others.setdefault("mode", "dense")
        try:
            dense = _without_window(dense)
            has_rivals = dense.get("rope_scaling") and "rope_parameters" in dense
            if options.keys() & _ROPE_OPTIONS or has_rivals or ORIGINAL_LENGTH in dense:
                dense = _with_rope(dense, options)
            keywords = read_config(dense, **{**saved, **others})
            layer_options(**{name: keywords[name] for name in keywords.keys() - {"in_features"}})
        except ValueError as error:
            raise CheckpointError(str(error)) from error
        tied = bool(config.get("tie_word_embeddings", False))
        layers, features, hidden_features, vocabulary = (config[name] for name in sizes)
        return cls(json.dumps(dense), layers, features, hidden_features, vocabulary, tied), keywords

    def to_dict(self) -> dict[str, Any]:
        """The dense model's `config.json`."""
        return json.loads(self.text)

    @property
    def end_tokens(self) -> list[int]:
        """Those that the generation config and the model's config list."""
        configs = json.loads(self.generation or "{}"), self.to_dict()
        return [token for config in configs for token in listed_end_tokens(config)]


def saved_section(attention: Any, is_trained: bool) -> dict[str, Any]:
    """What `SECTION` holds for a model with this attention layer."""
    options = {name: getattr(attention, name) for name in SAVED_OPTIONS}
    options |= {} if is_trained else {TRAINED: False}
    return {
        name: jnp.dtype(value).name if name.endswith("dtype") and value is not None else value
        for name, value in options.items()
    }


def _without_window(config: dict[str, Any]) -> dict[str, Any]:
    """Drop a window that spans the context. It must not start to slide if the context grows."""
    window = config.get("sliding_window", config["model_type"] == "mistral")
    if not config.get("use_sliding_window", window):
        return config
    read_config(config)  # refuses a shorter one
    kept = config.keys() - {"layer_types", "use_sliding_window"}
    return {name: value for name, value in config.items() if name in kept} | {
        "sliding_window": None
    }


def _with_rope(config: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Write the RoPE of `options` under the keys that both transformers 4 and 5 read."""
    own = read_config(config)
    rope = {name: options.get(name, own[name]) for name in _ROPE_OPTIONS}
    earlier, wanted = own["rope_scaling"], rope["rope_scaling"]
    # A new factor applies to the length before any scaling, not to the extended one.
    kind = wanted.get("rope_type", wanted.get("type")) if isinstance(wanted, Mapping) else None
    if earlier and kind == earlier["rope_type"]:
        rope["rope_scaling"] = {**earlier, **wanted}
    elif kind in ("llama3", "yarn") and ORIGINAL_LENGTH in config:
        rope["rope_scaling"] = {ORIGINAL_LENGTH: config[ORIGINAL_LENGTH], **wanted}
    overruling = "rope_parameters", ORIGINAL_LENGTH
    config = {name: value for name, value in config.items() if name not in overruling} | rope

    checked = read_config(config)  # with its defaults, and any base that the scaling names
    scaling, config["rope_theta"] = checked["rope_scaling"], checked["rope_theta"]
    config["rope_scaling"] = dict(scaling) if scaling else None
    if scaling and (original := scaling.get(ORIGINAL_LENGTH)):
        longest = max(config.get("max_position_embeddings", 0), int(original * scaling["factor"]))
        config["max_position_embeddings"] = longest
    return config

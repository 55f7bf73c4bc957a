"""Translate a `config.json` of the transformers library into the layer's options."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from jax_msa.checks import check_number, check_size
from jax_msa.layers import rope_scaling
from jax_msa.layers.families import COMMON_DEFAULTS, FAMILIES, MINIMAX_M3, Family

ConfigDict = Mapping[str, Any]

# Features that would change the result, and the only value of each that the layer reproduces.
_FIXED: dict[str, Any] = {
    "attention_output_gate": False,
    "attn_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "rope_interleaved": False,
}
_FIXED_WHEN_SPARSE = {"sparse_score_type": "max", "use_sparse_attention": True}

# MiniMax-M3's index options: their names on disk, and in transformers.
INDEX_OPTIONS = {
    "num_index_heads": ("sparse_num_index_heads", "index_n_heads"),
    "index_head_dim": ("sparse_index_dim", "index_head_dim"),
    "block_size": ("sparse_block_size", "index_block_size"),
    "top_k_blocks": ("sparse_topk_blocks", "index_topk_blocks"),
    "local_blocks": ("sparse_local_block", "index_local_blocks"),
    "init_blocks": ("sparse_init_block",),
}
_KNOWN_SPARSE_KEYS = {
    *(name for names in INDEX_OPTIONS.values() for name in names),
    *_FIXED_WHEN_SPARSE,
    "sparse_attention_freq",
    "sparse_disable_index_value",  # A layer that has index values is refused for their weights.
}
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


class ConfigReader:
    """A config's text settings in one mapping, over its family's defaults, read with checks."""

    def __init__(self, config: ConfigDict) -> None:
        if not isinstance(config, Mapping):
            raise TypeError(
                f"config must be config.json as a dict, such as config.to_dict(), but got "
                f"{type(config).__name__}"
            )
        text = _section(config, "text_config")
        inner = text or config
        # Given both sections, transformers drops the newer one, with its base.
        older, newer = (_section(inner, name) for name in ("rope_scaling", "rope_parameters"))
        sections = config, text, older or newer, _section(inner, "sparse_attention_config")
        self.outer_original = inner.get(rope_scaling.ORIGINAL_LENGTH)
        items = [item for section in sections for item in section.items()]
        self.given = {name: value for name, value in items if value is not None}
        self.nulls = {name for name, _ in items} - self.given.keys()
        self.model_type, self.family = self._find_family(text, config)
        self.values = {**COMMON_DEFAULTS, **self.family.defaults, **self.given}
        if newer.get("rope_theta") not in (None, theta := self.values["rope_theta"]):
            warnings.warn(
                f"config's rope_scaling overrules its rope_parameters, as in transformers, so "
                f"rope_theta is {theta}. Merge the two sections to keep {newer['rope_theta']}.",
                stacklevel=4,
            )

    def size(self, *names: str, least: int = 1) -> int:
        """The first of `names` that the config has, or else the default of the last."""
        name = next((name for name in names if name in self.given), names[-1])
        return int(self._checked(check_size, name, least))

    def number(self, name: str, least: float) -> float:
        return float(self._checked(check_number, name, least))

    def flag(self, name: str) -> bool:
        if (value := self.values[name]) not in (False, True):
            raise ValueError(f"config's {name} must be true or false, but got {value!r}")
        return bool(value)

    def _checked(self, check: Callable[..., object], name: str, least: float) -> Any:
        try:
            check(f"config's {name}", self.values[name], least)
        except TypeError as error:  # The argument has the right type; its contents are wrong.
            raise ValueError(str(error)) from None
        return self.values[name]

    def _find_family(self, *sections: ConfigDict) -> tuple[str, Family]:
        model_types = [each["model_type"] for each in sections if "model_type" in each]
        for model_type in model_types:
            if isinstance(model_type, str) and model_type in FAMILIES:
                return model_type, FAMILIES[model_type]
        if not model_types and self.given.keys() & set(INDEX_OPTIONS["num_index_heads"]):
            return "minimax_m3", MINIMAX_M3
        raise ValueError(
            f"config's model_type must be one of {sorted(FAMILIES)}, but got "
            f"{model_types[0] if model_types else None!r}"
        )


def read_config(
    config: ConfigDict, /, *, layer_idx: int | None = None, **overrides: Any
) -> dict[str, Any]:
    """The layer's keywords for a `config.json`. A setting that `overrides` has is not read."""
    settings = ConfigReader(config)
    family = settings.family
    options = {**family.options, **overrides}
    if _is_dense_layer(settings, layer_idx) and not overrides.get("index_branch"):
        options = {"index_branch": False, "mode": "dense"} | options
    _refuse_unsupported(settings, options)

    def fill(option: str, read: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        if option not in options:
            options[option] = read(*arguments, **keywords)

    fill("in_features", _required_size, settings, "hidden_size")
    fill("num_heads", _required_size, settings, "num_attention_heads")
    for name in ("in_features", "num_heads"):
        check_size(name, options[name])
    fill("num_kv_heads", _kv_heads, settings, options["num_heads"])
    fill("head_dim", _head_dim, settings, options["in_features"] // options["num_heads"])
    check_size("head_dim", options["head_dim"])
    fill("qk_norm", settings.flag, "use_qk_norm")
    fill("norm_epsilon", settings.number, "rms_norm_eps", 0)
    fill("use_bias", settings.flag, "attention_bias")
    fill("rope_theta", settings.number, "rope_theta", 1)
    if options.get("rope_frequencies") is None:
        fill("rope_scaling", _rope_scaling, settings)
        fill("rotary_dim", _rotary_dim, settings, options["head_dim"])
    if family.has_index_branch:
        for option, names in INDEX_OPTIONS.items():
            fill(option, settings.size, *names, least=0 if option == "init_blocks" else 1)
        options.setdefault("index_rotary_dim", options.get("rotary_dim"))
    return options


def _section(config: ConfigDict, name: str) -> ConfigDict:
    section = config.get(name)
    if not isinstance(section, Mapping | None):
        raise ValueError(f"config's {name} must be a dict, but got {section!r}")
    return section or {}


def _required_size(settings: ConfigReader, name: str) -> int:
    if name in settings.nulls:
        raise ValueError(f"config lacks {name!r}: it is null")
    return settings.size(name)


def _kv_heads(settings: ConfigReader, heads: int) -> int:
    name = "num_key_value_heads"
    if name in settings.given:
        return settings.size(name)
    default = settings.values.get(name, heads)
    return heads if name in settings.nulls or heads % default else default


def _head_dim(settings: ConfigReader, derived: int) -> int:
    return settings.size("head_dim") if "head_dim" in settings.values else derived


def _refuse_unsupported(settings: ConfigReader, options: ConfigDict) -> None:
    norm_type = "per_layer" if options.get("qk_norm_across_heads") else "per_head"
    fixed = _FIXED | {"qk_norm_type": norm_type}
    if options.get("index_branch", True):
        fixed |= _FIXED_WHEN_SPARSE
    for name, supported in fixed.items():
        if (value := settings.given.get(name, supported)) != supported:
            raise ValueError(f"config's {name}={value!r} is not supported; {supported!r} is")
    for name, value in settings.given.get("sparse_attention_config", {}).items():
        is_on = any(value) if isinstance(value, list | tuple) else bool(value)
        if is_on and name not in _KNOWN_SPARSE_KEYS:
            raise ValueError(
                f"config's sparse_attention_config switches on {name}={value!r}, which this "
                "layer does not know"
            )


def _is_dense_layer(settings: ConfigReader, layer_idx: int | None) -> bool:
    """Whether this is a dense layer of a sparse model. Refuses a kind that the layer cannot be."""
    cause, kinds = _layer_kinds(settings)
    if layer_idx is None:
        # Linear attention has no weights below `self_attn.`, so it cannot be loaded by mistake.
        candidates = [kind for kind in kinds if kind != "linear_attention"] or kinds
    else:
        check_size("layer_idx", layer_idx, 0)
        if layer_idx >= len(kinds):
            raise ValueError(f"layer_idx is {layer_idx}, but the config has {len(kinds)} layers")
        candidates = [kinds[layer_idx]]
    supported = ["full_attention"]
    if settings.family.has_index_branch:
        supported += ["indexed_attention", "minimax_m3_sparse"]
    window = settings.values.get("sliding_window")
    if isinstance(window, int) and window >= settings.size("max_position_embeddings"):
        supported.append("sliding_attention")  # It never slides.
    if refused := [kind for kind in candidates if kind not in supported]:
        which = "layers" if layer_idx is None else f"layer {layer_idx}"
        is_mixed = len(refused) < len(candidates)
        raise ValueError(
            f"config's {cause} makes {which} {refused[0]!r}, which is not supported"
            + ("; pass the layer_idx of a 'full_attention' layer" if is_mixed else "")
        )
    is_listed = cause in ("layer_types", "sparse_attention_freq") and layer_idx is not None
    return settings.family.has_index_branch and is_listed and candidates == ["full_attention"]


def _layer_kinds(settings: ConfigReader) -> tuple[str, list[Any]]:
    """The settings that decide each layer's kind, and the kinds, as `layer_types` names them."""
    for name in ("layer_types", "sparse_attention_freq"):
        if (listed := settings.given.get(name)) is None:
            continue
        if not isinstance(listed, list | tuple):
            raise ValueError(f"config's {name} must be a list, but got {listed!r}")
        if name == "layer_types":
            return name, list(listed)
        if any(each not in (0, 1) for each in listed):
            raise ValueError(f"config's {name} must hold 0 and 1, but got {listed!r}")
        return name, ["indexed_attention" if each else "full_attention" for each in listed]

    layers, pattern = range(settings.size("num_hidden_layers")), settings.family.pattern
    if pattern == "linear":
        step = settings.size("full_attention_interval")
        kinds = ["linear_attention" if (n + 1) % step else "full_attention" for n in layers]
        return f"full_attention_interval={step}", kinds

    window = settings.values.get("sliding_window")
    has_window, cause = window is not None, f"sliding_window={window!r}"
    if "use_sliding_window" in settings.values:
        has_window, cause = settings.flag("use_sliding_window"), "use_sliding_window"
    if pattern == "alternate":
        sliding = layers[::2]
    elif not has_window or "sliding_window" in settings.nulls:
        sliding = range(0)
    elif pattern == "upper":
        sliding = layers[settings.size("max_window_layers", least=0) :]
    else:
        sliding = layers
    return cause, ["sliding_attention" if n in sliding else "full_attention" for n in layers]


def _rope_scaling(settings: ConfigReader) -> rope_scaling.RopeScaling | None:
    # Of the two sections, transformers prefers the older.
    name = next((name for name in _ROPE_SECTIONS[::-1] if settings.given.get(name)), None)
    if name is None:
        return rope_scaling.checked(settings.family.defaults.get("default_rope_scaling"))
    section = settings.given[name]
    scaling = {k: v for k, v in section.items() if k not in _UNSCALED_ROPE_KEYS and v is not None}
    kind, original = scaling.get("rope_type", scaling.get("type")), rope_scaling.ORIGINAL_LENGTH
    if kind in ("llama3", "yarn"):
        if settings.outer_original is not None:  # In transformers, it overrules the section's.
            scaling[original] = settings.outer_original
        elif original not in scaling:
            scaling[original] = settings.size(original, "max_position_embeddings")
        if kind == "yarn" and "factor" in section and "factor" not in scaling:
            longest = "max_position_embeddings"
            before = settings.outer_original or settings.size(original, longest)
            scaling["factor"] = settings.size(longest) / before
    try:
        return rope_scaling.checked(scaling, f"config's {name}")
    except TypeError as error:
        raise ValueError(str(error)) from None


def _rotary_dim(settings: ConfigReader, head_dim: int) -> int:
    factor = "partial_rotary_factor"
    stated = settings.size("rotary_dim", least=0) if "rotary_dim" in settings.given else None
    # transformers writes a `rotary_dim` beside its `rope_parameters`, but obeys only the factor.
    # MiniMax-M2 is the exception.
    is_ignored = "rope_parameters" in settings.given and settings.model_type != "minimax_m2"
    if factor in settings.values:
        name, channels = factor, int(head_dim * settings.number(factor, 0))
    elif stated is None or is_ignored:
        name, channels = factor, head_dim
    else:
        name, channels = "rotary_dim", stated
    setting = f"{name}={settings.values.get(name, 1)}"
    if not settings.family.partial_rope and channels != head_dim:
        raise ValueError(f"config's {setting} is not supported for {settings.model_type}")
    if channels != head_dim and (channels % 2 or channels > head_dim):
        raise ValueError(
            f"config's {setting} rotates {channels} channels, which must be even and at most "
            f"head_dim={head_dim}"
        )
    if stated not in (None, channels):
        warnings.warn(
            f"config's rotary_dim={stated} is overruled, as in transformers, by its {setting}: "
            f"RoPE turns {channels} channels. Pass rotary_dim to choose.",
            stacklevel=5,
        )
    return channels

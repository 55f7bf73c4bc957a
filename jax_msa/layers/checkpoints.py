"""Translate an attention layer of the transformers library into options and parameters."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_msa.layers import rope_scaling
from jax_msa.layers.configs import ConfigDict, ConfigReader
from jax_msa.layers.options import LayerOptions
from jax_msa.layers.parameters import INDEX_PARTS, has_bias, norm_sizes, projection_shapes
from jax_msa.layers.rotary import frequencies

# The names of each part: in transformers, and on disk where that differs.
PART_NAMES = {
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

Parameters = dict[tuple[str, ...], np.ndarray]


def read_weights(
    config: ConfigDict, weights: Mapping[str, ArrayLike], options: LayerOptions, in_features: int
) -> Parameters:
    """The parameters that `weights` hold, by path. A dense model's leave out the index branch."""
    if not hasattr(weights, "keys"):
        raise TypeError(f"weights must be a dict of arrays, but got {type(weights).__name__}")
    settings, unread = ConfigReader(config), dict(weights)
    parameters: Parameters = {}

    def names_of(part: str, suffix: str = "weight") -> list[str]:
        return [f"{name}.{suffix}" for name in PART_NAMES[part]]

    def take(names: list[str], shape: tuple[int, ...]) -> np.ndarray:
        name = next((name for name in names if name in unread), None)
        if name is None:
            advice = " Load a dense layer with its layer_idx, or with index_branch=False."
            raise ValueError(
                f"weights lacks {' or '.join(map(repr, names))}. Its names must be those below "
                f"'self_attn.', and are {sorted(weights)[:12]}."
                + (advice if names[0].startswith("index") else "")
            )
        return _checked(name, unread.pop(name), shape)

    has_index = settings.family.has_index_branch or any(
        n in unread for n in names_of("index_query")
    )
    absent = {"gate", *(() if has_index else INDEX_PARTS)}  # The gate is stored in the query.
    is_gated = options.output_gate and settings.family.options.get("output_gate")
    for part, (inputs, outputs) in projection_shapes(options, in_features).items():
        if part in absent:
            continue
        outputs *= 2 if part == "query" and is_gated else 1
        arrays = {"kernel": take(names_of(part), (outputs, inputs)).T}
        if has_bias(options, part):
            arrays["bias"] = take(names_of(part, "bias"), (outputs,))
        for name, array in arrays.items():
            array = array.astype(options.param_dtype)
            if part == "query" and is_gated:
                array, parameters["gate", name] = _split_gate(array, options.head_dim)
            parameters[part, name] = array

    # Sixteen bits would round away most of a small `w` in `1 + w`.
    scale_dtype = jnp.promote_types(options.param_dtype, jnp.float32)
    for part, size in norm_sizes(options).items():
        if part not in absent:
            scale = take(names_of(part), (size,)).astype(scale_dtype)
            parameters[part, "scale"] = scale + settings.flag("use_gemma_norm")

    if options.use_sinks and ("sinks" in unread or settings.family.options.get("use_sinks")):
        parameters["sinks",] = take(["sinks"], (options.num_heads,)).astype(options.param_dtype)
    if _FREQUENCIES in unread:
        _check_frequencies(unread.pop(_FREQUENCIES), settings, options)
    if unread:
        raise ValueError(f"weights holds {sorted(unread)}, which this layer has no place for")
    return parameters


def _split_gate(array: np.ndarray, head_dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Qwen3-Next stores each head's query channels and then its gate channels."""
    by_head = array.reshape(*array.shape[:-1], -1, 2, head_dim)
    query, gate = (by_head[..., half, :].reshape(*array.shape[:-1], -1) for half in range(2))
    return query, gate


def _check_frequencies(stored: ArrayLike, settings: ConfigReader, options: LayerOptions) -> None:
    """Stored frequencies that the config does not explain reveal a scaling that it leaves out."""
    theta = settings.number("rope_theta", 1)
    are_overridden = options.rope_theta != theta or options.rotary_dim != options.head_dim
    if are_overridden or options.rope_frequencies is not None:
        return
    unscaled = frequencies(options.rotary_dim, theta)
    scaled, _ = rope_scaling.apply(options.rope_scaling, unscaled, theta)
    found = _checked(_FREQUENCIES, stored, unscaled.shape).astype(np.float64)
    # The tolerances allow for 16-bit floats.
    if not any(np.allclose(found, each, rtol=2**-7, atol=2**-24) for each in (unscaled, scaled)):
        raise ValueError(
            f"weights[{_FREQUENCIES!r}] does not follow from rope_theta={theta} and "
            f"rope_scaling={options.rope_scaling}; to use it, pass it as rope_frequencies"
        )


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

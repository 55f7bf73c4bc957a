"""The options that the NNX and Linen layers share, and their checks."""

import dataclasses
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_msa import core
from jax_msa.checks import check_flag, check_number, check_size
from jax_msa.core.options import BLOCK_SIZE, TOP_K_BLOCKS, Implementation
from jax_msa.layers import rope_scaling

Mode = Literal["sparse", "warmup", "dense"]


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class IndexerOptions:
    """What an index branch computes.

    Attributes:
        num_index_heads: Selections made for each token. An `Indexer` needs it; in
            `SparseAttention` it defaults to `num_kv_heads`.
        num_index_key_heads: Heads of the index key.
        index_head_dim: Channels of an index head; by default `head_dim`, or 128 in an `Indexer`.
        index_norm: Apply an RMS norm to each head of the index query and the index key.
        norm_epsilon: Added to the mean square in every norm.
        index_rotary_dim: Leading channels of each index head that the rotary embedding turns. By
            default `rotary_dim`, or as many as fit; all in an `Indexer`.
        rope_theta: The base of the rotary frequencies.
        rope_scaling: A linear, Llama 3 or YaRN scaling of them, as transformers' configs write it:
            `{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}`.
        rope_frequencies: In place of those two, the radians by which each pair of channels turns
            from one token to the next.
        dtype: The computation's dtype; by default promoted from the input and the parameters.
            Norms and rotations are computed in at least float32.
        param_dtype: The parameters' dtype.
    """

    # The sizes are typed `Any` where they are `None` only until the layer is made.
    num_index_heads: Any = None
    num_index_key_heads: int = 1
    index_head_dim: Any = None
    index_norm: bool = True
    norm_epsilon: float = 1e-6
    index_rotary_dim: Any = None
    rope_theta: float = 10_000.0
    rope_scaling: Any = None
    rope_frequencies: Any = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = "float32"


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LayerOptions(IndexerOptions):
    """What a layer computes, beside `IndexerOptions`. A size left at `None` is filled in.

    Attributes:
        num_heads: Query heads.
        num_kv_heads: Key and value heads; `num_heads` by default.
        head_dim: Channels of a head.
        out_features: Channels of the result; those of the input by default.
        index_branch: Without one, the layer needs `block_indices` or `mode="dense"`.
        top_k_blocks: As in `sparse_attention`, like `block_size`, `local_blocks`, `init_blocks`,
            `selection_dtype` and `implementation`.
        qk_norm: Apply an RMS norm to each head of the query and the key.
        qk_norm_across_heads: Take that norm over all heads together, as MiniMax-M2 does.
        rotary_dim: Leading channels of each head that the rotary embedding turns, and 0 for none.
            By default all, or two for each of `rope_frequencies`.
        use_bias: Give biases to the query, key, value, gate and output projections.
        use_out_bias: Overrides `use_bias` for the output projection.
        use_sinks: Learn one sink logit for each query head.
        output_gate: Multiply the attention's result by the sigmoid of one more projection of the
            input, as Qwen3-Next does.
        deterministic_gradients: The `deterministic` of `sparse_attention`. Flax keeps that name
            for dropout, and sets it in `train()` and `eval()`.
        mode: The mode of a call that names none.
        decode: Read and extend the cache.
        index_cache_dtype: `jnp.float8_e4m3fn` caches the index keys in that type, which halves
            what a decoding step reads. It needs the same `selection_dtype`.
    """

    num_heads: int
    num_kv_heads: Any = None
    head_dim: int = 128
    out_features: int | None = None
    index_branch: bool = True
    top_k_blocks: int = TOP_K_BLOCKS
    block_size: int = BLOCK_SIZE
    local_blocks: int = 1
    init_blocks: int = 0
    selection_dtype: DTypeLike | None = None
    qk_norm: bool = True
    qk_norm_across_heads: bool = False
    rotary_dim: Any = None
    use_bias: bool = False
    use_out_bias: bool | None = None
    use_sinks: bool = False
    output_gate: bool = False
    deterministic_gradients: bool = False
    implementation: Implementation = None
    mode: Mode = "sparse"
    decode: bool = False
    index_cache_dtype: DTypeLike | None = None


def indexer_options(**keywords: Any) -> IndexerOptions:
    """Checked and hashable options, with the sizes that default to others filled in."""
    options = IndexerOptions(**keywords)
    _complete_rope(options)
    _complete_indexer(options)
    return options


def layer_options(**keywords: Any) -> LayerOptions:
    """The same for a whole layer."""
    options = LayerOptions(**keywords)
    _complete_rope(options)
    _complete_layer(options)
    return options


def _complete_indexer(options: IndexerOptions) -> None:
    _fill_size(options, "num_index_heads")
    _fill_size(options, "num_index_key_heads")
    _fill_size(options, "index_head_dim", 128)
    _fill_size(options, "index_rotary_dim", _rotated(options, options.index_head_dim), least=0)
    _check_divides(options, "num_index_key_heads", "num_index_heads")
    _check_rotated(options, "index_rotary_dim", "index_head_dim")
    _check_flags(options, "index_norm")
    check_number("norm_epsilon", options.norm_epsilon, 0)


def _complete_layer(options: LayerOptions) -> None:
    _fill_size(options, "num_heads")
    _fill_size(options, "head_dim")
    _fill_size(options, "num_kv_heads", options.num_heads)
    _fill_size(options, "rotary_dim", _rotated(options, options.head_dim), least=0)
    _check_divides(options, "num_kv_heads", "num_heads")
    _check_rotated(options, "rotary_dim", "head_dim")
    if options.rotary_dim != _rotated(options, options.rotary_dim):
        raise ValueError(
            f"rotary_dim={options.rotary_dim} needs half as many rope_frequencies, "
            f"but got {len(options.rope_frequencies)}"
        )
    if options.out_features is not None:
        check_size("out_features", options.out_features)

    _fill_size(options, "num_index_heads", options.num_kv_heads)
    _fill_size(options, "index_head_dim", options.head_dim)
    _fill_size(options, "index_rotary_dim", min(options.rotary_dim, options.index_head_dim), 0)
    _check_divides(options, "num_index_heads", "num_heads")
    _complete_indexer(options)
    fewer, more = sorted((options.num_kv_heads, options.num_index_heads))
    if more % fewer:
        raise ValueError(
            f"one of num_kv_heads={options.num_kv_heads} and "
            f"num_index_heads={options.num_index_heads} must divide the other"
        )

    _check_flags(options, "index_branch", "qk_norm", "qk_norm_across_heads", "output_gate")
    _check_flags(options, "use_bias", "use_out_bias", "use_sinks", "decode")
    check_mode(options.mode)
    selection_dtype = operation_options(options).selection_dtype  # checks the rest
    if (cached := options.index_cache_dtype) is not None and (
        selection_dtype is None or cached not in (jnp.float8_e4m3fn, "float8_e4m3fn")
    ):
        raise ValueError(
            "index_cache_dtype must be None, or jnp.float8_e4m3fn with the same selection_dtype, "
            f"but got {cached!r} with selection_dtype={options.selection_dtype!r}"
        )


def check_mode(mode: Any) -> None:
    if not isinstance(mode, str) or mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {get_args(Mode)}, but got {mode!r}")


def as_keywords(options: IndexerOptions) -> dict[str, Any]:
    """The keywords that make a layer, or an indexer, with the same options."""
    kind = LayerOptions if isinstance(options, LayerOptions) else IndexerOptions
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(kind)}


def selection(options: LayerOptions) -> dict[str, Any]:
    """The keywords that decide which blocks are selected."""
    names = ("top_k_blocks", "block_size", "local_blocks", "init_blocks", "selection_dtype")
    return {name: getattr(options, name) for name in names}


def operation_options(options: LayerOptions, **of_one_call: Any) -> core.Options:
    return core.Options(
        **selection(options),
        deterministic=check_flag("deterministic_gradients", options.deterministic_gradients),
        implementation=options.implementation,
        **of_one_call,
    )


def _complete_rope(options: IndexerOptions) -> None:
    """Check the rotary options, and make them hashable."""
    check_number("rope_theta", options.rope_theta, 1)
    options.rope_theta = float(options.rope_theta)
    scaling = options.rope_scaling = rope_scaling.checked(options.rope_scaling)
    if scaling and scaling["rope_type"] == "yarn" and options.rope_theta == 1:
        raise ValueError("rope_theta must be above 1 for YaRN")
    if options.rope_frequencies is None:
        return
    if scaling:
        raise ValueError("pass rope_scaling or rope_frequencies, but not both")
    try:
        radians = np.asarray(options.rope_frequencies, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"rope_frequencies must be static numbers: {error}") from error
    if radians.ndim != 1 or not radians.size or not np.isfinite(radians).all():
        raise ValueError(
            "rope_frequencies must be one finite number for each pair of channels, "
            f"but got {options.rope_frequencies!r}"
        )
    options.rope_frequencies = tuple(radians.tolist())


def _rotated(options: IndexerOptions, default: int) -> int:
    """The channels that `rope_frequencies` turn, if they are given."""
    return default if options.rope_frequencies is None else 2 * len(options.rope_frequencies)


def _fill_size(options: IndexerOptions, name: str, default: Any = None, least: int = 1) -> None:
    if getattr(options, name) is None:
        setattr(options, name, default)
    check_size(name, getattr(options, name), least)


def _check_divides(options: IndexerOptions, part: str, whole: str) -> None:
    count, total = getattr(options, part), getattr(options, whole)
    if total % count:
        raise ValueError(f"{part} must divide {whole}={total}, but got {count}")


def _check_rotated(options: IndexerOptions, part: str, whole: str) -> None:
    count, total = getattr(options, part), getattr(options, whole)
    if count % 2 or count > total:
        raise ValueError(f"{part} must be even and at most {whole}={total}, but got {count}")


def _check_flags(options: IndexerOptions, *names: str) -> None:
    for name in names:
        if isinstance(flag := getattr(options, name), str):  # Even "false" would count as true.
            raise TypeError(f"{name} must be True or False, but got {flag!r}")

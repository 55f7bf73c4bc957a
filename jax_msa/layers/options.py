"""The options that the NNX and Linen layers share, and the parameters that follow from them."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any, Literal

from jax.typing import DTypeLike

from jax_msa import core
from jax_msa.core.options import check_flag

INDEX_PARTS = ("index_query", "index_key", "index_query_norm", "index_key_norm")


def is_index_parameter(path: Iterable[Any], value: Any = None) -> bool:
    """Whether the variable at `path` belongs to an index branch.

    This is an NNX filter, as in `nnx.Optimizer(model, tx, wrt=is_index_parameter)`. It also labels
    any parameter tree for `optax.partition`: `jax.tree.map_with_path(is_index_parameter, tree)`.
    """
    return any(getattr(step, "key", getattr(step, "name", step)) in INDEX_PARTS for step in path)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LayerOptions:
    """What a layer computes. A size left at `None` is filled in when the layer is made.

    Attributes:
        num_heads: Query heads.
        num_kv_heads: Key and value heads; `num_heads` by default.
        head_dim: Channels of a head.
        out_features: Channels of the result; those of the input by default.
        index_branch: Without one, the layer needs `block_indices` or `mode="dense"`.
        num_index_heads: Selections made for each token; `num_kv_heads` by default.
        num_index_key_heads: Heads of the index key.
        index_head_dim: Channels of an index head; `head_dim` by default.
        top_k_blocks, block_size, local_blocks, init_blocks, selection_dtype: As in
            `sparse_attention`.
        qk_norm: Apply an RMS norm to each head of the query and the key.
        index_norm: The same for the index query and the index key.
        norm_epsilon: Added to the mean square in both.
        rotary_dim: Leading channels of each head that the rotary embedding turns; all by default,
            and 0 for none.
        index_rotary_dim: The same for index heads; by default `rotary_dim`, or as many as fit.
        rope_theta: The base of the rotary frequencies.
        use_bias: Give biases to the query, key, value and output projections.
        use_sinks: Learn one sink logit for each query head.
        dtype: The computation's dtype; by default promoted from the input and the parameters.
        param_dtype: The parameters' dtype.
        deterministic_gradients: The `deterministic` of `sparse_attention`. Flax keeps that name
            for dropout, and sets it in `train()` and `eval()`.
        implementation: As in `sparse_attention`.
        decode: Read and extend the cache.
    """

    # The sizes are typed `Any` where they are `None` only until `complete` has run.
    num_heads: int
    num_kv_heads: Any = None
    head_dim: int = 128
    out_features: int | None = None
    index_branch: bool = True
    num_index_heads: Any = None
    num_index_key_heads: int = 1
    index_head_dim: Any = None
    top_k_blocks: int = 16
    block_size: int = 128
    local_blocks: int = 1
    init_blocks: int = 0
    selection_dtype: DTypeLike | None = None
    qk_norm: bool = True
    index_norm: bool = True
    norm_epsilon: float = 1e-6
    rotary_dim: Any = None
    index_rotary_dim: Any = None
    rope_theta: float = 10_000.0
    use_bias: bool = False
    use_sinks: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = "float32"
    deterministic_gradients: bool = False
    implementation: Literal["cuda", "xla"] | None = None
    decode: bool = False


def complete(options: LayerOptions) -> None:
    """Fill in the sizes that default to others, and refuse those that make no layer."""

    def settle(name: str, default: int | None = None, least: int = 1) -> None:
        if getattr(options, name) is None:
            setattr(options, name, default)
        check_size(name, getattr(options, name), least)

    settle("num_heads")
    settle("head_dim")
    settle("num_index_key_heads")
    settle("num_kv_heads", options.num_heads)
    settle("num_index_heads", options.num_kv_heads)
    settle("index_head_dim", options.head_dim)
    settle("rotary_dim", options.head_dim, least=0)
    settle("index_rotary_dim", min(options.rotary_dim, options.index_head_dim), least=0)
    if options.out_features is not None:
        settle("out_features")

    for part, whole in (
        ("num_kv_heads", "num_heads"),
        ("num_index_heads", "num_heads"),
        ("num_index_key_heads", "num_index_heads"),
    ):
        count, total = getattr(options, part), getattr(options, whole)
        if total % count:
            raise ValueError(f"{part} must divide {whole}={total}, but got {count}")
    fewer, more = sorted((options.num_kv_heads, options.num_index_heads))
    if more % fewer:
        raise ValueError(
            f"one of num_kv_heads={options.num_kv_heads} and "
            f"num_index_heads={options.num_index_heads} must divide the other"
        )
    for part, whole in (("rotary_dim", "head_dim"), ("index_rotary_dim", "index_head_dim")):
        count, total = getattr(options, part), getattr(options, whole)
        if count % 2 or count > total:
            raise ValueError(f"{part} must be even and at most {whole}={total}, but got {count}")
    for name, least in (("rope_theta", 1), ("norm_epsilon", 0)):
        if isinstance(number := getattr(options, name), str | None):
            raise TypeError(f"{name} must be a number, but got {number!r}")
        if not number >= least:
            raise ValueError(f"{name} must be at least {least}, but got {number}")
    for name in ("index_branch", "qk_norm", "index_norm", "use_bias", "use_sinks", "decode"):
        if isinstance(flag := getattr(options, name), str):  # Even "false" would count as true.
            raise TypeError(f"{name} must be True or False, but got {flag!r}")
    operation_options(options)  # checks the rest


def check_size(name: str, size: Any, least: int = 1) -> None:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"{name} must be an int, but got {size!r}")
    if size < least:
        raise ValueError(f"{name} must be at least {least}, but got {size}")


def as_keywords(options: LayerOptions) -> dict[str, Any]:
    """The keywords that make a layer with the same options."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(LayerOptions)}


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


def head_shapes(options: LayerOptions) -> dict[str, tuple[int, int]]:
    """The heads and channels that each projection of the input yields."""
    shapes = {
        "query": (options.num_heads, options.head_dim),
        "key": (options.num_kv_heads, options.head_dim),
        "value": (options.num_kv_heads, options.head_dim),
    }
    if options.index_branch:
        shapes["index_query"] = (options.num_index_heads, options.index_head_dim)
        shapes["index_key"] = (options.num_index_key_heads, options.index_head_dim)
    return shapes


def projection_shapes(options: LayerOptions, in_features: int) -> dict[str, tuple[int, int]]:
    """The shape of each projection's kernel."""
    shapes = {name: (in_features, n * size) for name, (n, size) in head_shapes(options).items()}
    shapes["out"] = (options.num_heads * options.head_dim, options.out_features or in_features)
    return shapes


def has_bias(options: LayerOptions, projection: str) -> bool:
    return options.use_bias and projection not in INDEX_PARTS


def norm_sizes(options: LayerOptions) -> dict[str, int]:
    """The length of each norm's scale."""
    sizes: dict[str, int] = {}
    if options.qk_norm:
        sizes |= dict.fromkeys(("query_norm", "key_norm"), options.head_dim)
    if options.index_norm and options.index_branch:
        sizes |= dict.fromkeys(("index_query_norm", "index_key_norm"), options.index_head_dim)
    return sizes

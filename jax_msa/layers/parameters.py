"""The names and shapes of the parameters that follow from a layer's or an indexer's options."""

from collections.abc import Iterable
from typing import Any

from jax_msa.layers.options import IndexerOptions, LayerOptions

INDEX_PARTS = ("index_query", "index_key", "index_query_norm", "index_key_norm")


def is_index_parameter(path: Iterable[Any], value: Any = None) -> bool:
    """Whether the variable at `path` belongs to an index branch.

    This is an NNX filter, as in `nnx.Optimizer(model, tx, wrt=is_index_parameter)`. It also labels
    any parameter tree for `optax.partition`: `jax.tree.map_with_path(is_index_parameter, tree)`.
    """
    return any(getattr(step, "key", getattr(step, "name", step)) in INDEX_PARTS for step in path)


def head_shapes(options: IndexerOptions) -> dict[str, tuple[int, int]]:
    """The heads and channels of each operand of attention."""
    index = {
        "index_query": (options.num_index_heads, options.index_head_dim),
        "index_key": (options.num_index_key_heads, options.index_head_dim),
    }
    if not isinstance(options, LayerOptions):
        return index
    main = {
        "query": (options.num_heads, options.head_dim),
        "key": (options.num_kv_heads, options.head_dim),
        "value": (options.num_kv_heads, options.head_dim),
    }
    return main | index if options.index_branch else main


def projection_shapes(options: IndexerOptions, in_features: int) -> dict[str, tuple[int, int]]:
    """The shape of each projection's kernel."""
    shapes = {name: (in_features, n * size) for name, (n, size) in head_shapes(options).items()}
    if isinstance(options, LayerOptions):
        shapes["out"] = (options.num_heads * options.head_dim, options.out_features or in_features)
        if options.output_gate:
            shapes["gate"] = shapes["query"]
    return shapes


def has_bias(options: IndexerOptions, projection: str) -> bool:
    if projection in INDEX_PARTS or not isinstance(options, LayerOptions):
        return False
    if projection == "out" and options.use_out_bias is not None:
        return options.use_out_bias
    return options.use_bias


def norm_sizes(options: IndexerOptions) -> dict[str, int]:
    """The length of each norm's scale."""
    sizes = {}
    for name, (heads, size) in head_shapes(options).items():
        if name in INDEX_PARTS:
            if options.index_norm:
                sizes[f"{name}_norm"] = size
        elif name != "value" and isinstance(options, LayerOptions) and options.qk_norm:
            sizes[f"{name}_norm"] = heads * size if options.qk_norm_across_heads else size
    return sizes

"""A decoder's parameters in MaxText's tree and back, and a starting index for MaxText's own.

MaxText gives each head an axis, and stacks its layers on `scan_axis`, its `param_scan_axis`.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jax_msa.layers import SparseAttention, is_index_parameter
from jax_msa.models.conversion import index_from_attention
from jax_msa.models.decoder import Decoder

Tree = dict[str, Any]
Path = tuple[str, ...]

INDEXER = "indexer"  # the attribute of MaxText's attention layer that holds the `Indexer`

_PLACES = {
    "embedding": ("token_embedder",),
    "norm": ("decoder", "decoder_norm"),
    "head": ("decoder", "logits_dense"),
}
_PLACES_IN_A_LAYER = {
    "attention_norm": ("pre_self_attention_layer_norm",),
    "attention": ("self_attention",),
    "feed_forward_norm": ("post_self_attention_layer_norm",),
    "gate": ("mlp", "wi_0"),
    "up": ("mlp", "wi_1"),
    "down": ("mlp", "wo"),
}


def to_maxtext(model: Decoder, scan_axis: int) -> Tree:
    """The parameters, for the model that `settings.of_model` describes."""
    head_dim, tree = model.blocks.attention.head_dim, {}
    for path, array in _parameters(model).items():
        if path[-2] in ("query", "key", "value"):
            array = array.reshape(*array.shape[:-1], -1, head_dim)
        elif path[-2:] == ("out", "kernel"):
            array = array.reshape(len(array), -1, head_dim, array.shape[-1])
        tree[_place(path)] = jnp.moveaxis(array, 0, scan_axis) if path[0] == "blocks" else array
    return unflatten_dict(tree)


def from_maxtext(tree: Tree, like: Decoder, scan_axis: int) -> Decoder:
    """A decoder like the given one, which may be abstract, with the parameters of `tree`."""
    theirs, ours = flatten_dict(tree), {}
    for path, wanted in _parameters(like).items():
        array = theirs[_place(path)]
        array = jnp.moveaxis(array, scan_axis, 0) if path[0] == "blocks" else array
        ours[path] = array.reshape(wanted.shape)
    model = nnx.clone(like)
    nnx.update(model, unflatten_dict(ours))
    return model


def starting_index(
    attention: Tree,
    options: Mapping[str, Any],
    scan_axis: int,
    *,
    is_interleaved: bool,
    has_scaled_query: bool,
) -> Tree:
    """The index branch that `from_pretrained` would give to one of MaxText's attention layers.

    Args:
        attention: The layer's parameters, stacked or not.
        options: Of the `SparseAttention` that equals it.
        is_interleaved: Its RoPE pairs neighbouring channels.
        has_scaled_query: Its query's weights include the softmax scale.
    """
    is_stacked = attention["query"]["kernel"].ndim == 4
    theirs = {
        path: jnp.moveaxis(array, scan_axis, 0) if is_stacked else array[None]
        for path, array in flatten_dict(attention).items()
    }
    layers, features, _, head_dim = theirs["query", "kernel"].shape
    make = nnx.vmap(
        lambda key: SparseAttention(in_features=features, rngs=nnx.Rngs(key), **options)
    )
    layer = make(jax.random.split(jax.random.key(0), layers))
    for path, parameter in nnx.to_flat_state(nnx.state(layer, nnx.Not(is_index_parameter))):
        array = theirs[path]
        if is_interleaved and path[0] in ("query", "key", "query_norm", "key_norm"):
            array = jnp.concatenate([array[..., ::2], array[..., 1::2]], axis=-1)
        if has_scaled_query and path[0] == "query":
            array *= head_dim**0.5
        parameter.set_value(array.reshape(parameter.shape))
    nnx.update(layer, index_from_attention(layer))
    index = nnx.to_pure_dict(nnx.state(layer, is_index_parameter))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, scan_axis) if is_stacked else x[0], index)


def _parameters(model: Decoder) -> dict[Path, Any]:
    return flatten_dict(nnx.to_pure_dict(nnx.state(model)))


def _place(path: Path) -> Path:
    """Where MaxText keeps the decoder's parameter at `path`."""
    if path[0] != "blocks":
        return *_PLACES[path[0]], *path[1:]
    indexer = (INDEXER,) if is_index_parameter(path) else ()
    return "decoder", "layers", *_PLACES_IN_A_LAYER[path[1]], *indexer, *path[2:]

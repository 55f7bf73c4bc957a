"""Where transformers stores each of a decoder's parameters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from jax_msa.layers import is_index_parameter
from jax_msa.models.decoder import Decoder

_MODULES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
}
_BLOCK_MODULES = {
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "index_query": "self_attn.indexer.q_proj",
    "index_key": "self_attn.indexer.k_proj",
    "index_query_norm": "self_attn.indexer.q_norm",
    "index_key_norm": "self_attn.indexer.k_norm",
}


class Stored(NamedTuple):
    """A parameter, and the tensors that hold it."""

    parameter: Any
    names: list[str]  # one for each layer if the parameter is stacked
    is_stacked: bool
    is_transposed: bool
    is_index: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each tensor."""
        shape = tuple(self.parameter.shape[1:] if self.is_stacked else self.parameter.shape)
        return shape[::-1] if self.is_transposed else shape


def stored_parameters(model: Decoder) -> Iterator[Stored]:
    for path, parameter in nnx.to_flat_state(nnx.state(model)):
        *_, module, kind = map(str, path)
        suffix = "bias" if kind == "bias" else "weight"
        if is_stacked := path[0] == "blocks":
            layers = range(model.config.layers)
            names = [f"model.layers.{n}.{_BLOCK_MODULES[module]}.{suffix}" for n in layers]
        else:
            names = [f"{_MODULES[module]}.{suffix}"]
        yield Stored(parameter, names, is_stacked, kind == "kernel", is_index_parameter(path))

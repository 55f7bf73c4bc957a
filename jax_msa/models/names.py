"""Where transformers stores each of a decoder's parameters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from jax_msa.layers import is_index_parameter
from jax_msa.layers.checkpoints import PART_NAMES
from jax_msa.models.decoder import Decoder

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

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
    **{part: f"self_attn.{names[0]}" for part, names in PART_NAMES.items()},
}


def is_index_tensor(name: str) -> bool:
    return ".self_attn.indexer." in name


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

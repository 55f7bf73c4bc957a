"""Make a decoder from a checkpoint or from a config, on the mesh if one is set."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_msa.layers import is_index_parameter
from jax_msa.models import files, orbax_folder
from jax_msa.models.config import SECTION
from jax_msa.models.conversion import index_from_attention
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import CheckpointError, Source
from jax_msa.models.names import Stored, stored_parameters
from jax_msa.models.sharding import mesh_axes, parameter_spec, parameter_specs
from jax_msa.models.tokenizer import Tokenizer


def from_config(
    config: Mapping[str, Any],
    *,
    seed: int = 0,
    tokenizer: Tokenizer | None = None,
    **layer_options: Any,
) -> Decoder:
    """A decoder with random weights.

    Args:
        config: transformers' `config.json`, as a dict.
        seed: Draws the weights.
        tokenizer: Kept as `model.tokenizer`, and saved with the model.
        **layer_options: As in `from_pretrained`.
    """
    make = functools.partial(Decoder, config, tokenizer=tokenizer, **layer_options)
    graph = nnx.graphdef(_abstract(make))
    return nnx.merge(graph, _compute_sharded(lambda: nnx.state(make(rngs=nnx.Rngs(seed)))))


def from_pretrained(name_or_folder: Source, *, seed: int = 0, **layer_options: Any) -> Decoder:
    """Load a Llama, Mistral, Qwen2 or Qwen3 model, a tensor at a time.

    A dense model gains an index branch, which needs a warm-up before it selects well. Under
    `jax.set_mesh`, each parameter goes straight to its shards.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder that transformers,
            `save_pretrained` or an earlier `convert.py` wrote.
        seed: Draws a new index branch, where it cannot be made from the attention's weights.
        **layer_options: Options of `SparseAttention`, such as `top_k_blocks`, `rope_scaling` and
            `dtype`. They override the saved ones. `index_branch=False` gives the dense model.

    Raises:
        CheckpointError: For a file or weight that is missing, damaged or unknown, and for a feature
            that the decoder lacks. It is a `ValueError`.
    """
    folder = files.locate(name_or_folder)
    is_orbax = orbax_folder.matches(folder)
    config = orbax_folder.config(folder) if is_orbax else files.read_json(folder / files.CONFIG)
    tokenizer = Tokenizer.find(folder)
    make = functools.partial(Decoder, config, tokenizer=tokenizer, **layer_options)
    model = _abstract(make)
    if is_orbax:
        orbax_folder.restore(folder, model)
        return model

    has_index = SECTION in config and model.blocks.attention.index_branch
    if has_index and not (folder / files.INDEX_BRANCH).exists():
        # transformers keeps the section in a model that it saves again, but not the file.
        raise CheckpointError(
            f"{folder} lacks {files.INDEX_BRANCH}; copy it there, or delete {SECTION!r} from "
            f"{files.CONFIG} to start a new index branch"
        )
    wanted = [each for each in stored_parameters(model) if has_index or not each.is_index]
    tensors = files.TensorFiles(folder, with_index_branch=has_index)
    _check_tensors(tensors, wanted, model.config.tied_embedding)
    for stored in wanted:
        stored.parameter.set_value(_read(tensors, stored))
    if not has_index and model.blocks.attention.index_branch:
        _add_index_branch(model, lambda: make(rngs=nnx.Rngs(seed)))
        model.mark_index_untrained()
    return model


def is_converted(name_or_folder: Source) -> bool:
    """Whether the model has an index branch of its own."""
    folder = files.locate(name_or_folder)
    return orbax_folder.matches(folder) or SECTION in files.read_json(folder / files.CONFIG)


def _abstract(make: Callable[..., Decoder]) -> Decoder:
    return nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0)))


def _compute_sharded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Compute a tree of parameters, with each result sharded as a parameter is."""
    if explicit := jax.sharding.get_abstract_mesh().explicit_axes:
        specs = parameter_specs(jax.eval_shape(function, *_unsharded_shapes(arguments)))
        function = jax.sharding.auto_axes(function, axes=explicit, out_sharding=jax.P())
    else:
        specs = parameter_specs(jax.eval_shape(function, *arguments))
    return jax.jit(function, out_shardings=specs)(*arguments)


def _unsharded_shapes(tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)


def _check_tensors(tensors: files.TensorFiles, wanted: list[Stored], is_tied: bool) -> None:
    """Refuse a checkpoint that does not fit the model, before the long read."""
    shapes = {name: stored.shape for stored in wanted for name in stored.names}
    for name, shape in shapes.items():
        if name not in tensors.shapes:
            raise CheckpointError(f"the checkpoint lacks {name!r}")
        if (found := tensors.shapes[name]) != shape:
            raise CheckpointError(f"{name!r} must be {list(shape)}, but is {list(found)}")
    # Older Llama checkpoints store RoPE's frequencies, which transformers ignores too.
    unknown = {name for name in tensors.shapes.keys() - shapes if not name.endswith(".inv_freq")}
    if is_tied and "lm_head.weight" in unknown:
        head, embedding = map(tensors.read, ("lm_head.weight", "model.embed_tokens.weight"))
        unknown -= {"lm_head.weight"} if np.array_equal(head, embedding) else set()
    if unknown:
        raise CheckpointError(f"the model has no place for the checkpoint's {sorted(unknown)[:5]}")


def _read(tensors: files.TensorFiles, stored: Stored) -> jax.Array:
    shape, dtype = stored.parameter.shape, stored.parameter.dtype
    spec = parameter_spec(shape)
    tensor_spec = spec[1:] if stored.is_stacked else spec[:]
    tensor_spec = tensor_spec[::-1] if stored.is_transposed else tensor_spec
    on_mesh = bool(mesh_axes())
    parameter = jnp.zeros(shape, dtype, device=_named(spec) if on_mesh else None)
    for layer, name in enumerate(stored.names):
        tensor = jax.device_put(tensors.read(name), _named(tensor_spec) if on_mesh else None)
        # Waiting keeps the host from reading ahead of the devices.
        parameter = _write(parameter, tensor, layer, stored.is_transposed).block_until_ready()
    return parameter


def _named(spec: Any) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.get_mesh(), jax.P(*spec))


@functools.partial(jax.jit, static_argnames="transpose", donate_argnames="parameter")
def _write(parameter: jax.Array, tensor: jax.Array, layer: int, transpose: bool) -> jax.Array:
    tensor = (tensor.T if transpose else tensor).astype(parameter.dtype)
    if tensor.ndim == parameter.ndim:
        return tensor
    return jax.lax.dynamic_update_index_in_dim(parameter, tensor, layer, axis=0)


def _add_index_branch(model: Decoder, random_model: Callable[[], Decoder]) -> None:
    attention = model.blocks.attention
    graph, dense = nnx.graphdef(attention), nnx.state(attention, nnx.Not(is_index_parameter))

    def initial(dense: Any) -> Any:
        random = nnx.state(random_model().blocks.attention, is_index_parameter)
        return nnx.to_pure_dict(random) | index_from_attention(nnx.merge(graph, random, dense))

    nnx.update(attention, _compute_sharded(initial, dense))

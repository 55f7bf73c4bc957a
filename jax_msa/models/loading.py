"""Make a decoder from a checkpoint or from a config, on the mesh if one is set."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_msa.layers import is_index_parameter
from jax_msa.models import files, minimax, orbax_folder
from jax_msa.models.config import SECTION, TRAINED, Config
from jax_msa.models.conversion import index_from_attention, index_head_size
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import CheckpointError, Source, Tensors
from jax_msa.models.folder import Folder
from jax_msa.models.names import EMBEDDING, HEAD, Stored, is_index_tensor, stored_parameters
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


def from_pretrained(
    name_or_folder: Source, *, revision: str | None = None, seed: int = 0, **layer_options: Any
) -> Decoder:
    """Load a Llama, Mistral, Qwen2 or Qwen3 model, a tensor at a time.

    A dense model gains an index branch, which needs a warm-up before it selects well. Under
    `jax.set_mesh`, each parameter goes straight to its shards, in every process of the mesh.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder that transformers,
            `save_pretrained` or an earlier `convert.py` wrote.
        revision: A branch, tag or commit on the hub.
        seed: Draws a new index branch, where it cannot be made from the attention's weights.
        **layer_options: Options of `SparseAttention`, such as `top_k_blocks`, `rope_scaling` and
            `dtype`. They override the saved ones. `index_branch=False` gives the dense model.

    Raises:
        CheckpointError: For a file or weight that is missing, damaged or unknown, and for a feature
            that the decoder lacks. It is a `ValueError`.
    """
    folder = Folder(name_or_folder, revision)
    config = _decoder_config(folder)
    if SECTION not in config and not orbax_folder.matches(folder.path):
        head_size = Config.read(config, layer_options)[1]["head_dim"]
        layer_options.setdefault("index_head_dim", index_head_size(head_size))
    make = functools.partial(Decoder, config, **layer_options)
    model = _abstract(make)  # checks the config, before any long download
    folder.fetch_small_files()
    model.tokenizer = Tokenizer.find(folder.path)
    if (path := folder.path / files.GENERATION_CONFIG).exists():
        generation = json.dumps(files.read_json(path))
        model.config = dataclasses.replace(model.config, generation=generation)
    if orbax_folder.matches(folder.path):
        orbax_folder.restore(folder.path, model)
        return model

    wants_index = model.blocks.attention.index_branch
    has_index = wants_index and SECTION in config
    wanted = [each for each in stored_parameters(model) if has_index or not each.is_index]
    tensors = _open_tensors(folder, model.config.tied_embedding, wants_index, has_index)
    _check_tensors(tensors, wanted)
    for stored in wanted:
        stored.parameter.set_value(_read(tensors, stored))
    if wants_index and not has_index:
        _add_index_branch(model, lambda: make(rngs=nnx.Rngs(seed)))
    if wants_index and not _has_trained_index(config):
        model.mark_index_untrained()
    return model


def is_converted(name_or_folder: Source, *, revision: str | None = None) -> bool:
    """Whether the model has a trained index branch. Only its config is read."""
    return _has_trained_index(_decoder_config(Folder(name_or_folder, revision)))


def locate(source: Source, *, revision: str | None = None) -> Path:
    """The folder that `source` names, or else a download of that model from the hub."""
    folder = Folder(source, revision)
    if folder.hub_name:
        Config.read(config := _decoder_config(folder), {})
        folder.fetch_small_files()
        folder.weight_files(files.read_json(folder.path / files.CONFIG))
        if SECTION in config:
            folder.index_branch_file()
    return folder.path


def _decoder_config(folder: Folder) -> dict[str, Any]:
    if orbax_folder.matches(folder.path):
        return orbax_folder.config(folder.path)
    config = files.read_json(folder.path / files.CONFIG)
    return minimax.qwen_config(config) if config.get("model_type") == minimax.MODEL_TYPE else config


def _has_trained_index(config: Mapping[str, Any]) -> bool:
    return isinstance(section := config.get(SECTION), dict) and bool(section.get(TRAINED, True))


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


def _open_tensors(folder: Folder, is_tied: bool, wants_index: bool, has_index: bool) -> Tensors:
    """The tensors that the model needs, under the names of a causal model's."""
    config = files.read_json(folder.path / files.CONFIG)
    tensors = {
        # A base model has no prefix.
        name if name.startswith(("model.", "lm_head.")) else f"model.{name}": tensor
        for name, tensor in files.open_tensors(folder.weight_files(config)).items()
        # Older Llama checkpoints store RoPE's frequencies, which transformers ignores too.
        if not name.endswith(".inv_freq") and (wants_index or not is_index_tensor(name))
    }
    if config["model_type"] == minimax.MODEL_TYPE:
        tensors = minimax.qwen_tensors(tensors)
    # transformers saves a sparse model's index branch among its other weights.
    if has_index and not any(map(is_index_tensor, tensors)):
        if (path := folder.index_branch_file()) is None:
            # Of a model that it opened as the dense one, it keeps the section but not the file.
            raise CheckpointError(
                f"{folder.path} lacks {files.INDEX_BRANCH}; copy it there, or delete {SECTION!r} "
                f"from {files.CONFIG} to start a new index branch"
            )
        tensors |= files.open_tensors([path])
    if is_tied and (head := tensors.pop(HEAD, None)) is not None:
        embedding = tensors.setdefault(EMBEDDING, head)
        if embedding is not head and not np.array_equal(head.read(), embedding.read()):
            raise CheckpointError(
                f"{HEAD!r} differs from {EMBEDDING!r}; set tie_word_embeddings to false"
            )
    return tensors


def _check_tensors(tensors: Tensors, wanted: list[Stored]) -> None:
    """Refuse a checkpoint that does not fit the model, before the long read."""
    shapes = {name: stored.shape for stored in wanted for name in stored.names}
    for name, shape in shapes.items():
        if name not in tensors:
            raise CheckpointError(f"the checkpoint lacks {name!r}")
        if (found := tensors[name].shape) != shape:
            raise CheckpointError(f"{name!r} must be {list(shape)}, but is {list(found)}")
    if unknown := tensors.keys() - shapes:
        raise CheckpointError(f"the model has no place for the checkpoint's {sorted(unknown)[:5]}")


def _read(tensors: Tensors, stored: Stored) -> jax.Array:
    shape, dtype = stored.parameter.shape, stored.parameter.dtype
    spec = parameter_spec(shape)
    tensor_spec = spec[1:] if stored.is_stacked else spec[:]
    tensor_spec = tensor_spec[::-1] if stored.is_transposed else tensor_spec
    on_mesh = bool(mesh_axes())
    parameter = jnp.zeros(shape, dtype, device=_named(spec) if on_mesh else None)
    for layer, name in enumerate(stored.names):
        tensor: Any = tensors[name].read()
        if on_mesh:  # `device_put` would send the whole tensor between processes, to compare it.
            tensor = jax.make_array_from_callback(
                tensor.shape, _named(tensor_spec), tensor.__getitem__
            )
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

"""Runs the MaxText example, and writes the logits that MaxText computes with the last weights.

It takes the example's arguments, and reads and writes its arrays in `base_output_directory`.
"""

from pathlib import Path

import jax
import numpy as np
from absl import app
from flax import linen, nnx
from maxtext.trainers.pre_train import train
from maxtext.utils import max_utils, maxtext_utils, model_creation_utils

import jax_msa
import train_in_maxtext


def run(config, recorder):
    state = train.train_loop(config, recorder)
    folder, mesh = Path(config.base_output_directory), maxtext_utils.get_mesh_from_config(config)
    _, model = model_creation_utils.create_nnx_abstract_model(config, mesh)
    model = nnx.merge(nnx.graphdef(model), state["model"])
    # MaxText rounds a tied head to bfloat16, whatever the dtype. So both sides round the embedding.
    table = model.token_embedder.embedding
    table[...] = jax.lax.reduce_precision(table[...], 8, 7)
    batch = np.load(folder / "batch.npy")  # tokens, positions and segment ids
    shards = max_utils.reordered_cp_size(config, mesh)
    batch = [jax_msa.zigzag(array, shards) for array in batch]
    with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
        logits = nnx.jit(lambda model: model(*batch, enable_dropout=False))(model)
    np.save(folder / "logits.npy", jax_msa.unzigzag(np.asarray(logits), shards))


if __name__ == "__main__":
    train.run = run
    app.run(train_in_maxtext.main)

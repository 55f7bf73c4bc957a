"""The index branch that a dense model starts from."""

import jax
import jax.numpy as jnp

from jax_msa.layers import SparseAttention


def index_from_attention(layer: SparseAttention) -> dict[str, dict[str, jax.Array]]:
    """Index parameters whose scores roughly follow the stacked layers' own attention logits.

    An index query is the mean of its group's queries, and an index key the mean of the keys that it
    stands for. So the branch matches content as the model's retrieval heads do from the start.
    Ordinary text seldom uses those heads, and a short warm-up does not teach that to a random
    branch. The result is empty if index heads have another size than the attention's.
    """
    if layer.index_head_dim != layer.head_dim:
        return {}
    parameters = {}
    for name, heads in (("query", layer.num_index_heads), ("key", layer.num_index_key_heads)):
        kernel = getattr(layer, name).kernel[...]
        by_head = kernel.reshape(*kernel.shape[:2], -1, layer.head_dim)
        by_head = jnp.repeat(by_head, max(heads // by_head.shape[2], 1), axis=2)
        groups = jnp.array_split(by_head, heads, axis=2)
        means = [group.mean(axis=2) for group in groups]
        parameters[f"index_{name}"] = {"kernel": jnp.concatenate(means, axis=-1)}
        if layer.qk_norm and layer.index_norm:
            parameters[f"index_{name}_norm"] = {"scale": getattr(layer, f"{name}_norm").scale[...]}
    return parameters

"""The index branch that a dense model starts from."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_msa.layers import SparseAttention

_GAIN = 1.6  # of the index norms. With 1, their scores are much flatter than the attention's.


def index_head_size(head_size: int) -> int:
    """The channels of a new index branch. One narrow key cannot stand for several KV heads."""
    return 2 * head_size if head_size <= 64 else head_size


def index_from_attention(layer: SparseAttention) -> dict[str, dict[str, jax.Array]]:
    """Index parameters whose scores roughly follow the stacked layers' own attention logits.

    An index query is the mean of its group's queries, and an index key the mean of the keys that it
    stands for. So the branch matches content as the model's retrieval heads do from the start.

    That mean mixes unlike keys. If index heads are wider than the attention's, the index heads
    therefore divide the further channels, which RoPE leaves alone, and each fills its part with the
    slowest-turning channels of its own query and key. Those are the ones that reach far back.

    The result is empty if index heads are narrower than the attention's.
    """
    size, heads = layer.head_dim, layer.num_index_heads
    if layer.index_head_dim < size:
        return {}
    sharing = heads // layer.num_index_key_heads
    place, owner = np.divmod(np.arange(layer.index_head_dim - size), sharing)
    slowest_first = np.arange(size).reshape(2, -1).T[::-1].ravel()  # Channel i turns with i + D/2.
    source = slowest_first[place % size]

    def by_index_head(projection: str) -> jax.Array:
        """`[layers, features, index key heads, sharing, size]`."""
        kernel = getattr(layer, projection).kernel[...]
        by_head = kernel.reshape(*kernel.shape[:2], -1, size)
        by_head = jnp.repeat(by_head, max(heads // by_head.shape[2], 1), axis=2)
        groups = by_head.reshape(*kernel.shape[:2], heads // sharing, sharing, -1, size)
        return groups.mean(axis=4)

    query, key = by_index_head("query"), by_index_head("key")
    is_own = owner == np.arange(sharing)[:, None]
    kernels = {
        "query": [query, query[..., source] * is_own],
        "key": [key.mean(axis=3), key[..., owner, source]],
    }
    parameters = {}
    for name, parts in kernels.items():
        kernel = jnp.concatenate(parts, axis=-1)
        parameters[f"index_{name}"] = {"kernel": kernel.reshape(*kernel.shape[:2], -1)}
        if layer.index_norm:
            scale = jnp.full((len(kernel), size), _GAIN, kernel.dtype)
            if layer.qk_norm:
                scale = getattr(layer, f"{name}_norm").scale[...]
            parameters[f"index_{name}_norm"] = {"scale": jnp.hstack([scale, scale[:, source]])}
    return parameters

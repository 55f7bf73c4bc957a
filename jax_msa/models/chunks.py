"""Apply a wide token-by-token function to a part of the sequence at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

MAX_ELEMENTS = 2**29  # in a chunk's widest array: 1 GiB of bfloat16


def map_chunks(function: Callable[..., jax.Array], width: int, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, for arrays `[B, T, ...]`, without ever holding `[B, T, width]`.

    The backward pass computes each chunk again.
    """
    batch, length = arrays[0].shape[:2]
    count = 1  # a power of two, which leaves the usual lengths without padding
    while count < length and batch * length * width > count * MAX_ELEMENTS:
        count *= 2
    if count == 1:
        return function(*arrays)

    def cut(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, 0), (0, -length % count), *[(0, 0)] * (array.ndim - 2)])
        return padded.reshape(batch, count, -1, *array.shape[2:]).swapaxes(0, 1)

    one_chunk = jax.checkpoint(lambda chunks: function(*chunks), prevent_cse=False)
    result = jax.lax.map(one_chunk, [cut(array) for array in arrays])
    return result.swapaxes(0, 1).reshape(batch, -1, *result.shape[3:])[:, :length]

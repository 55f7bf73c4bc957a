"""Apply a wide token-by-token function to a part of the sequence at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MAX_ELEMENTS = 2**29  # in a chunk's widest array: 1 GiB of bfloat16


def map_chunks(function: Callable[..., Any], width: int, *arrays: jax.Array) -> Any:
    """`function(*arrays)`, for arrays `[B, T, ...]`, without ever holding `[B, T, width]`.

    The backward pass computes each chunk again.
    """
    chunks = cut(width, *arrays)
    if len(chunks[0]) == 1:
        return function(*arrays)
    one_chunk = jax.checkpoint(lambda chunk: function(*chunk), prevent_cse=False)
    return join(jax.lax.map(one_chunk, chunks), arrays[0].shape[1])


def cut(width: int, *arrays: jax.Array) -> list[jax.Array]:
    """Each of the arrays `[B, T, ...]` as `[chunks, B, tokens, ...]`, padded with zeros."""
    batch, length = arrays[0].shape[:2]
    count = 1  # a power of two, which leaves the usual lengths without padding
    while count < length and batch * length * width > count * MAX_ELEMENTS:
        count *= 2

    def of_array(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, 0), (0, -length % count), *[(0, 0)] * (array.ndim - 2)])
        return padded.reshape(batch, count, -1, *array.shape[2:]).swapaxes(0, 1)

    return [of_array(array) for array in arrays]


def join(chunks: Any, length: int) -> Any:
    """The inverse of `cut`, for a tree of arrays."""
    return jax.tree.map(
        lambda array: jax.lax.collapse(array.swapaxes(0, 1), 1, 3)[:, :length], chunks
    )

"""The keys, values and index keys that decoding keeps between calls."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_msa.layers.options import LayerOptions, check_size, head_shapes

# `cache_index`, `[B]`, counts each row's tokens; the others are `[B, capacity, heads, channels]`.
Cache = dict[str, jax.Array]

_STORED = ("key", "value", "index_key")


def names(options: LayerOptions) -> list[str]:
    return ["cache_index", *(f"cached_{name}" for name in head_shapes(options) if name in _STORED)]


def empty(
    options: LayerOptions, input_shape: Sequence[int], dtype: DTypeLike | None = None
) -> Cache:
    """A cache for inputs of up to `input_shape`, `[B, capacity, features]`."""
    if len(input_shape) != 3:
        raise ValueError(f"input_shape must be (batch, capacity, features), but got {input_shape}")
    batch, capacity, _ = input_shape
    check_size("the cache's batch", batch)
    check_size("the cache's capacity", capacity)
    dtype = next(each for each in (dtype, options.dtype, options.param_dtype) if each is not None)
    return {"cache_index": jnp.zeros(batch, jnp.int32)} | {
        f"cached_{name}": jnp.zeros((batch, capacity, *shape), dtype)
        for name, shape in head_shapes(options).items()
        if name in _STORED
    }


def next_slots(cache: Cache, batch: int, length: int) -> jax.Array:
    """Where `length` more tokens of each row go, `[B, length]`."""
    rows, capacity = cache["cached_key"].shape[:2]
    if batch != rows or length > capacity:
        raise ValueError(
            f"x has {batch} rows of {length} tokens, but the cache has {rows} rows of at most "
            f"{capacity}; make a cache that fits"
        )
    return cache["cache_index"][:, None] + jnp.arange(length, dtype=jnp.int32)[None]


def extend(cache: Cache, heads: Mapping[str, jax.Array], lengths: jax.Array | None) -> Cache:
    """Append the first `lengths[b]` tokens of each row. Those that do not fit are only counted."""
    batch, length = heads["key"].shape[:2]
    capacity = cache["cached_key"].shape[1]
    end = cache["cache_index"] + (length if lengths is None else _clip(lengths, batch, length))
    slots = next_slots(cache, batch, length)
    slots = jnp.where(slots < end[:, None], slots, capacity)

    def write(stored: jax.Array, new: jax.Array) -> jax.Array:
        places = slots
        if (sharding := jax.typeof(new).sharding).mesh.explicit_axes:  # the cache follows the keys
            stored = jax.reshard(stored, sharding)
            places = jax.reshard(slots, sharding.update(spec=jax.P(*sharding.spec[:1])))
        return jax.vmap(lambda row, at, tokens: row.at[at].set(tokens, mode="drop"))(
            stored, places, new.astype(stored.dtype)
        )

    return {"cache_index": end} | {
        f"cached_{name}": write(cache[f"cached_{name}"], new)
        for name, new in heads.items()
        if name in _STORED
    }


def read(cache: Cache, dtype: DTypeLike) -> dict[str, jax.Array]:
    """The stored arrays, under the names of their projections."""
    return {
        name: cache[f"cached_{name}"].astype(dtype) for name in _STORED if f"cached_{name}" in cache
    }


def _clip(lengths: jax.Array, batch: int, length: int) -> jax.Array:
    lengths = jnp.asarray(lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"lengths must be {batch} integers, one for each row of x, but got "
            f"{lengths.dtype}{list(lengths.shape)}"
        )
    return jnp.clip(lengths.astype(jnp.int32), 0, length)

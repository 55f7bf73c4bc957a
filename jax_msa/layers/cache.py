"""What decoding keeps between calls, for one layer or for a stack of layers that is scanned.

The layers of a stack lie end to end on the token axis. Attention is given the whole arrays, and
sees one layer's tokens as it would see one document of a packed row. So no step slices the cache,
which XLA would do by copying.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_msa.checks import check_size
from jax_msa.core.options import MAX_LENGTH
from jax_msa.layers.options import LayerOptions
from jax_msa.layers.parameters import head_shapes

CACHED_HEADS = ("key", "value", "index_key")

# Tokens between two layers, which stay zero. The kernels read whole tiles of keys, and would
# otherwise meet what an earlier request left at the end of the layer before, which may be NaN.
GAP = 128

# A single layer's cache, under the names of its Flax variables.
Variables = dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackedCache:
    """The decoding cache of a stack of like layers: a pytree to carry through a scan over them.

    Make it with `SparseAttention.make_stacked_cache`, and pass it to each layer as `cache`.

    Attributes:
        index: `[B, layers]` int32, the tokens that each row has taken in each layer.
        heads: The keys, values and index keys, each `[B, S, heads, channels]`. `S` is the
            capacity of every layer, and 128 unused tokens between each layer and the next.
        documents: `[B, S, 2]` int32. For each token, its segment id and the number of its
            document's first token.
    """

    index: jax.Array
    heads: dict[str, jax.Array]
    documents: jax.Array

    @property
    def capacity(self) -> int:
        """The tokens that a row can hold."""
        return (self.documents.shape[1] + GAP) // self.index.shape[1] - GAP

    @property
    def lengths(self) -> jax.Array:
        """`[B]`, the tokens that each row has taken, as of the first layer."""
        return self.index[:, 0]

    def reset(self, rows: ArrayLike | Sequence[int] | None = None) -> Self:
        """The cache with `rows` emptied: row numbers, a `[B]` mask, or by default all."""
        return dataclasses.replace(self, index=reset_index(self.index, rows, batch_axis=0))

    def roll_back(self, counts: ArrayLike | Sequence[int]) -> Self:
        """The cache without each row's last `counts` tokens: an integer, or one for each row."""
        return dataclasses.replace(self, index=rolled_back_index(self.index, counts, batch_axis=0))

    def advance(self, at: jax.Array, documents: jax.Array, index: jax.Array) -> Self:
        """Record the documents of the tokens at `at`, and take the new `index`."""
        documents = _write(self.documents, at, documents)
        return dataclasses.replace(self, index=sharded_as(index, self.index), documents=documents)

    def store(self, at: jax.Array, heads: Mapping[str, jax.Array]) -> Self:
        """Write tokens at distinct positions `at`, `[B, T]`. Those past the end are dropped.

        A value that is not finite would reach other documents, through a product with a weight of
        0. It is stored as zeros and its key as NaN, which only the queries that see it meet.
        """
        new = {name: _converted(heads[name], stored.dtype) for name, stored in self.heads.items()}
        is_finite = jnp.isfinite(new["value"]).all(axis=-1, keepdims=True)
        for name, otherwise in (("value", 0), ("key", jnp.nan)):
            new[name] = jnp.where(sharded_as(is_finite, new[name], 3), new[name], otherwise)
        written = {name: _write(stored, at, new[name]) for name, stored in self.heads.items()}
        return dataclasses.replace(self, heads=written)


def most_layers(capacity: int) -> int:
    """How many layers can share a cache. The kernels count its tokens in 24 bits."""
    return (MAX_LENGTH + GAP) // (check_size("the cache's capacity", capacity) + GAP)


def empty(
    options: LayerOptions,
    layers: int,
    input_shape: Sequence[int],
    dtype: DTypeLike | None = None,
    sharding: PartitionSpec | None = None,
) -> StackedCache:
    """A cache for inputs of up to `input_shape`, `[B, capacity, features]`."""
    if len(input_shape) != 3:
        raise ValueError(f"input_shape must be (batch, capacity, features), but got {input_shape}")
    batch, capacity, _ = input_shape
    check_size("num_layers", layers)
    check_size("the cache's batch", batch)
    check_size("the cache's capacity", capacity, most=MAX_LENGTH)
    tokens = layers * (capacity + GAP) - GAP
    if layers > most_layers(capacity):
        raise ValueError(
            f"{layers} layers can share a cache of capacity {(MAX_LENGTH + GAP) // layers - GAP:,} "
            f"at most, but got {capacity:,}; divide the layers among several caches"
        )
    dtype = next(each for each in (dtype, options.dtype, options.param_dtype) if each is not None)
    dtypes = dict.fromkeys(CACHED_HEADS, dtype)
    if options.index_cache_dtype is not None:
        dtypes["index_key"] = options.index_cache_dtype

    def zeros(*shape: int, dtype: DTypeLike, split_heads: bool = False) -> jax.Array:
        if sharding is None:
            return jnp.zeros((batch, *shape), dtype)
        spec = sharding if split_heads else PartitionSpec(*sharding[:1])
        return _sharded_zeros((batch, *shape), dtype, spec)

    return StackedCache(
        index=zeros(layers, dtype=jnp.int32),
        heads={
            name: zeros(tokens, *shape, dtype=dtypes[name], split_heads=shape[0] > 1)
            for name, shape in head_shapes(options).items()
            if name in CACHED_HEADS
        },
        documents=zeros(tokens, 2, dtype=jnp.int32),
    )


def variable_names(options: LayerOptions) -> list[str]:
    heads = (f"cached_{name}" for name in head_shapes(options) if name in CACHED_HEADS)
    return ["cache_index", "cached_documents", *heads]


def to_variables(cache: StackedCache) -> Variables:
    heads = {f"cached_{name}": array for name, array in cache.heads.items()}
    return {"cache_index": cache.lengths, "cached_documents": cache.documents, **heads}


def from_variables(variables: Variables) -> StackedCache:
    """A cache of version 0.1 lacks `cached_documents`, and has one document in each row."""
    heads = {n: variables[f"cached_{n}"] for n in CACHED_HEADS if f"cached_{n}" in variables}
    documents = variables.get("cached_documents")
    if documents is None:
        documents = jnp.zeros((*heads["key"].shape[:2], 2), jnp.int32)
    index = variables["cache_index"][:, None]
    return jax.tree.map(jnp.asarray, StackedCache(index, heads, documents))


def reset_index(index: jax.Array, rows: Any, batch_axis: int) -> jax.Array:
    """`index` with zeros in `rows`."""
    batch = index.shape[batch_axis]
    rows = jnp.asarray(jnp.ones(batch, bool) if rows is None else rows)
    if rows.dtype != bool and rows.ndim <= 1 and (_is_integer(rows) or not rows.size):
        is_traced = isinstance(rows, jax.core.Tracer)
        if not is_traced and not all(-batch <= row < batch for row in rows.ravel().tolist()):
            raise ValueError(f"rows is {rows.tolist()}, but the cache has {batch} rows")
        numbers = rows.astype(jnp.int32).reshape(-1, 1)
        numbers = jnp.where(numbers < 0, numbers + batch, numbers)
        rows = (numbers == jnp.arange(batch, dtype=jnp.int32)[None]).any(axis=0)
    if rows.dtype != bool or rows.shape != (batch,):
        raise ValueError(
            f"rows must be row numbers or a mask of {batch} booleans, but got "
            f"{rows.dtype}{list(rows.shape)}"
        )
    return sharded_as(jnp.where(_along(rows, index, batch_axis), 0, index), index)


def rolled_back_index(index: jax.Array, counts: Any, batch_axis: int) -> jax.Array:
    """`index` less `counts`, which are clipped to what each row holds."""
    batch, counts = index.shape[batch_axis], jnp.asarray(counts)
    if counts.shape not in ((), (batch,)) or not _is_integer(counts):
        raise ValueError(
            f"counts must be an integer, or {batch} of them, but got "
            f"{counts.dtype}{list(counts.shape)}"
        )
    counts = _along(jnp.broadcast_to(counts.astype(jnp.int32), (batch,)), index, batch_axis)
    return sharded_as(jnp.maximum(index - jnp.maximum(counts, 0), 0), index)


def sharded_as(array: jax.Array, model: jax.Array, axes: int | None = None) -> jax.Array:
    """On an explicit mesh, `array` split as the first `axes` of `model` are; by default all."""
    sharding, own = jax.typeof(model).sharding, jax.typeof(array).sharding
    mesh = sharding.mesh if sharding.mesh.explicit_axes else own.mesh
    if not mesh.explicit_axes:
        return array
    return jax.reshard(array, NamedSharding(mesh, PartitionSpec(*sharding.spec[:axes])))


def _converted(array: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if dtype == jnp.float8_e4m3fn:  # Saturate as selection does; a cast gives NaN.
        largest = float(jnp.finfo(dtype).max)
        array = jnp.clip(array, -largest, largest)
    return array.astype(dtype)


def _write(stored: jax.Array, at: jax.Array, new: jax.Array) -> jax.Array:
    if at.size == 1:  # On a GPU XLA makes several kernels of a scatter with one index.
        at = jnp.pad(at, [(0, 0), (0, 1)], constant_values=stored.shape[1] + 1)
        new = jnp.broadcast_to(new, (1, 2, *new.shape[2:]))

    def of_row(row: jax.Array, at: jax.Array, tokens: jax.Array) -> jax.Array:
        return row.at[at].set(tokens, mode="drop", unique_indices=True)

    return jax.vmap(of_row)(stored, sharded_as(at, stored, 1), sharded_as(new, stored))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sharded_zeros(shape: tuple[int, ...], dtype: DTypeLike, spec: PartitionSpec) -> jax.Array:
    """Compiled, so that no device ever holds the whole array."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jnp.zeros(shape, dtype, out_sharding=spec)
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), spec)


def _along(values: jax.Array, index: jax.Array, batch_axis: int) -> jax.Array:
    """`values`, `[B]`, shaped to broadcast against `index`."""
    shape = [1] * index.ndim
    shape[batch_axis] = -1
    return values.reshape(shape)


def _is_integer(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.integer))

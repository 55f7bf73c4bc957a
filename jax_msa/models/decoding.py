"""The decoder's cache, and the pass of new tokens through its layers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_msa.layers import SparseAttention, StackedCache, decoding
from jax_msa.layers.cache import most_layers
from jax_msa.layers.options import LayerOptions
from jax_msa.models.sharding import Parts

# Up to this many new tokens, over all rows, take `_vector_product`. Each reads the weights again.
MOST_VECTORS = 2
VECTOR_PARTS = 8  # With many more, the sum of the parts would need a GPU kernel of its own.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitCache:
    """A cache for runs of consecutive layers, where one `StackedCache` cannot hold them all."""

    parts: tuple[StackedCache, ...]

    @property
    def capacity(self) -> int:
        return self.parts[0].capacity

    @property
    def lengths(self) -> jax.Array:
        return self.parts[0].lengths

    def reset(self, rows: ArrayLike | Sequence[int] | None = None) -> Self:
        return type(self)(tuple(part.reset(rows) for part in self.parts))

    def roll_back(self, counts: ArrayLike | Sequence[int]) -> Self:
        return type(self)(tuple(part.roll_back(counts) for part in self.parts))


Cache = StackedCache | SplitCache


def empty_cache(
    attention: SparseAttention, layers: int, shape: tuple[int, int, int], sharding: jax.P | None
) -> Cache:
    """A cache for inputs of up to `shape`, `[B, capacity, features]`, in the fewest parts."""
    count = -(-layers // max(most_layers(shape[1]), 1))
    sizes = (len(range(part, layers, count)) for part in range(count))
    return _joined([attention.make_stacked_cache(n, shape, sharding=sharding) for n in sizes])


def through_layers(
    parts: Parts, options: LayerOptions, x: jax.Array, lengths: jax.Array, cache: Cache, mode: str
) -> tuple[jax.Array, Cache]:
    """The last layer's output for the new tokens `x`, and the cache with them."""
    stacked, as_block = parts.stacked_blocks()
    caches = list(cache.parts) if isinstance(cache, SplitCache) else [cache]
    if not all(isinstance(each, StackedCache) for each in caches):
        raise TypeError(f"cache must come from make_cache, but got {type(cache).__name__}")
    sizes = [each.index.shape[1] for each in caches]
    if sum(sizes) != (layers := len(jax.tree.leaves(stacked)[0])):
        raise ValueError(f"the cache has {sum(sizes)} layers, but the model has {layers}")

    def layer(number: jax.Array, carry: Any, first: int) -> Any:
        x, cache = carry
        block = as_block(jax.tree.map(lambda array: array[first + number], stacked))
        if math.prod(x.shape[:2]) <= MOST_VECTORS:
            for _, part in nnx.iter_graph(block):
                if isinstance(part, nnx.Linear):
                    part.dot_general = _vector_product
        x, _, cache = block(x, cache=cache, layer_idx=number, mode=mode)
        return x, cache

    for n, size in enumerate(sizes):
        placed = decoding.place_once(options, caches[n], x, lengths)
        # As a scanned input, and not in the carry, the cache would be copied for every token.
        x, placed = jax.lax.fori_loop(
            0, size, functools.partial(layer, first=sum(sizes[:n])), (x, placed)
        )
        caches[n] = StackedCache(placed.index, placed.heads, placed.documents)
    return x, _joined(caches)


def _joined(caches: list[StackedCache]) -> Cache:
    return caches[0] if len(caches) == 1 else SplitCache(tuple(caches))


def _vector_product(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """`x @ kernel`, as sums over parts of the kernel's rows.

    On a GPU XLA first copies a matrix product's layer out of the stack, and for a vector writes all
    the products to memory. These sums are one pass over the weights that fills the GPU.
    """

    def in_parts(x: jax.Array, kernel: jax.Array) -> jax.Array:
        count, wide = math.gcd(len(kernel), VECTOR_PARTS), jnp.promote_types(x.dtype, jnp.float32)
        rows = kernel.astype(wide).reshape(count, -1, kernel.shape[1])
        sums = (x.astype(wide).reshape(-1, count, rows.shape[1], 1) * rows).sum(axis=2)
        sums = jax.lax.optimization_barrier(sums)  # or XLA merges the two sums again
        return sums.sum(axis=1).astype(x.dtype).reshape(*x.shape[:-1], -1)

    return jax.lax.platform_dependent(x, kernel, cuda=in_parts, default=jnp.matmul)

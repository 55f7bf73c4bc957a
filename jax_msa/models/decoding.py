"""The decoder's cache, and the pass of new tokens through its layers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_msa.layers import SparseAttention, StackedCache, decoding
from jax_msa.layers.cache import most_layers
from jax_msa.layers.options import LayerOptions
from jax_msa.layers.parameters import head_shapes
from jax_msa.models.sharding import Parts

# Up to this many new tokens, over all rows, take `_vector_products`. Each reads the weights again.
MOST_VECTORS = 2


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
            _prepare_for_vectors(block)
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


def _prepare_for_vectors(block: Any) -> None:
    """Gives each `nnx.Linear` a product for vectors. Those that read the same one share it."""
    for _, part in nnx.iter_graph(block):
        if isinstance(part, nnx.Linear):
            _share_product([part])
    projections = [getattr(block.attention, name) for name in head_shapes(block.attention)]
    for group in (projections, [block.gate, block.up]):
        _share_product([part for part in group if type(part) is nnx.Linear])


def _share_product(linears: list[nnx.Linear]) -> None:
    """For layers that are called on the same input: one product serves them all."""
    products: list[jax.Array] = []

    def product(number: int, x: jax.Array, *_: Any, **__: Any) -> jax.Array:
        if number == 0 or not products:  # The first layer's call brings a new input.
            products[:] = _vector_products(
                x, [each.kernel[...].astype(x.dtype) for each in linears]
            )
        return products[number]

    for number, linear in enumerate(linears):
        linear.dot_general = functools.partial(product, number)


def _vector_products(x: jax.Array, kernels: list[jax.Array]) -> list[jax.Array]:
    """`x @ kernel` for each kernel.

    On a GPU XLA first copies a matrix product's layer out of the stack, and its reductions leave
    the memory idle. Here one pass that fills the GPU sums a few rows at a time of all the kernels,
    and a brief second pass adds up those sums.
    """

    def in_two_passes(x: jax.Array, kernels: list[jax.Array]) -> list[jax.Array]:
        # The rows that a thread sums. Large weights take more, which keeps the sums' array small.
        count = math.gcd(x.shape[-1], 8 if sum(each.size for each in kernels) < 2**24 else 32)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        vectors = x.astype(wide).reshape(-1, count, x.shape[-1] // count, 1)

        def first_pass(kernel: jax.Array, vector: jax.Array) -> jax.Array:
            rows = kernel.reshape(count, -1, kernel.shape[1])
            return functools.reduce(
                jnp.add, (vector[i] * rows[i].astype(wide) for i in range(count))
            )

        sums = [first_pass(*pair) for pair in itertools.product(kernels, vectors)]
        totals = jax.lax.optimization_barrier(jnp.hstack(sums)).sum(axis=0).astype(x.dtype)
        ends = np.cumsum([len(vectors) * each.shape[1] for each in kernels])
        return [each.reshape(*x.shape[:-1], -1) for each in jnp.split(totals, ends[:-1])]

    return jax.lax.platform_dependent(
        x, kernels, cuda=in_two_passes, default=lambda x, kernels: [x @ each for each in kernels]
    )

"""The Linen twins of `jax_msa.SparseAttention` and `jax_msa.Indexer`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_msa import layers
from jax_msa.layers import cache as caches
from jax_msa.layers import computation
from jax_msa.layers.cache import StackedCache
from jax_msa.layers.inputs import check_input
from jax_msa.layers.norms import NormParameters
from jax_msa.layers.options import (
    IndexerOptions,
    LayerOptions,
    Mode,
    as_keywords,
    indexer_options,
    layer_options,
)
from jax_msa.layers.parameters import has_bias, norm_sizes, projection_shapes
from jax_msa.layers.projections import Parts, project, rotary_positions
from jax_msa.layers.results import typed_results
from jax_msa.parallel import ContextParallel
from jax_msa.recall import Recall

__all__ = ["Indexer", "SparseAttention"]


class Indexer(nn.Module, IndexerOptions):
    """The NNX indexer's options, arguments, results and parameter tree, as a Linen module.

    `in_features` is optional, and is checked if given.
    """

    _: dataclasses.KW_ONLY
    in_features: int | None = None
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    index_key_kernel_init: nn.initializers.Initializer | None = None
    scale_init: nn.initializers.Initializer = nn.initializers.ones

    def __post_init__(self) -> None:
        _keep_hashable(self, indexer_options(**as_keywords(self)))  # refuses bad options at once
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        context_parallel: ContextParallel | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The index query, `[B, T, Hi, Di]`, and the index key, `[B, T, Hik, Di]`."""
        options = indexer_options(**as_keywords(self))
        kernel_inits = {"index_key": self.index_key_kernel_init}
        parts = _make_parts(self, options, x, kernel_inits, nn.initializers.zeros)
        positions = rotary_positions(x, positions, segment_ids, context_parallel)
        heads = project(options, parts, x, positions)
        return heads["index_query"], heads["index_key"]


class SparseAttention(nn.Module, LayerOptions):
    """The NNX layer's options, arguments, results and parameter tree, as a Linen module.

    `in_features` is optional, and is checked if given. As in `nn.MultiHeadAttention`, `init` with
    `decode=True` makes an empty `"cache"` collection as long as its input.
    """

    _: dataclasses.KW_ONLY
    in_features: int | None = None
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    out_kernel_init: nn.initializers.Initializer | None = None
    index_key_kernel_init: nn.initializers.Initializer | None = None
    bias_init: nn.initializers.Initializer = nn.initializers.zeros
    scale_init: nn.initializers.Initializer = nn.initializers.ones
    sinks_init: nn.initializers.Initializer = nn.initializers.zeros

    def __post_init__(self) -> None:
        _keep_hashable(self, _completed(self))  # refuses bad options at once
        super().__post_init__()

    @classmethod
    def from_transformers(
        cls, config: Mapping[str, Any], weights: Mapping[str, ArrayLike], **options: Any
    ) -> tuple[Self, dict[str, Any]]:
        """The module and its variables, for the arguments of the NNX layer's method.

        Initialisers are Linen's, and the variables are boxed as `init` would box them.
        """
        inits = {name: each for name, each in options.items() if name.endswith("_init") and each}
        options |= {name: functools.partial(_unboxed, each) for name, each in inits.items()}
        layer = layers.SparseAttention.from_transformers(config, weights, **options)
        module = cls(in_features=layer.in_features, **as_keywords(layer), **inits)

        init = module.clone(implementation="xla", decode=False).init  # needs no kernel or cache
        x = jnp.zeros((1, 1, layer.in_features))
        boxes = jax.eval_shape(functools.partial(init, mode="dense"), jax.random.key(0), x)
        loaded = {"params": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
        return module, jax.tree.unflatten(jax.tree.structure(boxes), jax.tree.leaves(loaded))

    @typed_results
    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        mode: Mode | None = None,
        *,
        block_indices: jax.Array | None = None,
        return_block_indices: bool = False,
        loss_samples: int | None = None,
        context_parallel: ContextParallel | None = None,
        decode: bool | None = None,
        lengths: jax.Array | None = None,
        cache: StackedCache | None = None,
        layer_idx: ArrayLike | None = None,
    ) -> tuple[Any, ...]:
        """Attend over `x`, `[B, T, features]`, and return the output and the index loss."""
        parts, sinks = self._parts(x)
        uses_own_cache = cache is None and (self.decode if decode is None else decode)
        variables = self._cache_variables(x) if uses_own_cache else {}
        result = computation.attend(
            _completed(self),
            parts,
            x,
            sinks=sinks,
            positions=positions,
            segment_ids=segment_ids,
            mode=mode,
            block_indices=block_indices,
            loss_samples=loss_samples,
            context_parallel=context_parallel,
            lengths=lengths,
            own_cache=caches.from_variables(variables) if uses_own_cache else None,
            stacked_cache=cache,
            layer_idx=layer_idx,
        )
        if uses_own_cache and result.cache is not None and not self.is_initializing():
            for name, array in caches.to_variables(result.cache).items():
                # A cache of version 0.1 keeps its tree until it has documents to remember.
                if name in variables or segment_ids is not None:
                    self.put_variable("cache", name, array)
        return result.results(with_block_indices=return_block_indices, with_cache=cache is not None)

    def recall(
        self,
        x: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        samples: int = 64,
    ) -> Recall:
        """How well the index branch selects on `x`; see `measure_recall`."""
        parts, _ = self._parts(x)
        return computation.recall(_completed(self), parts, x, positions, segment_ids, samples)

    @nn.nowrap
    def make_stacked_cache(
        self,
        num_layers: int,
        input_shape: Sequence[int],
        dtype: DTypeLike | None = None,
        sharding: PartitionSpec | None = None,
    ) -> StackedCache:
        """An empty cache for `num_layers` layers like this one. It needs no variables."""
        return caches.empty(_completed(self), num_layers, input_shape, dtype, sharding)

    def reset_cache(self, rows: ArrayLike | Sequence[int] | None = None) -> None:
        """Empty `rows` of the cache: row numbers, a `[B]` mask, or by default all."""
        index = caches.reset_index(self._cache_variables()["cache_index"], rows, batch_axis=-1)
        self.put_variable("cache", "cache_index", index)

    def roll_back_cache(self, counts: ArrayLike | Sequence[int]) -> None:
        """Forget each row's last `counts` tokens: an integer, or one for each row."""
        index = self._cache_variables()["cache_index"]
        index = caches.rolled_back_index(index, counts, batch_axis=-1)
        self.put_variable("cache", "cache_index", index)

    @nn.compact
    def _parts(self, x: jax.Array) -> tuple[Parts, jax.Array | None]:
        kernel_inits = {"out": self.out_kernel_init, "index_key": self.index_key_kernel_init}
        parts = _make_parts(self, _completed(self), x, kernel_inits, self.bias_init)
        if not self.use_sinks:
            return parts, None
        return parts, self.param("sinks", self.sinks_init, (self.num_heads,), self.param_dtype)

    def _cache_variables(self, x: jax.Array | None = None) -> caches.Variables:
        """The cache, which `init` makes as long as its input `x`."""
        if not self.has_variable("cache", "cache_index"):
            if x is None or not self.is_initializing():
                raise ValueError(
                    "decoding needs the 'cache' collection; call init with decode=True"
                )
            for name, array in caches.to_variables(self.make_stacked_cache(1, x.shape)).items():
                self.put_variable("cache", name, array)
        names = (name for name in caches.variable_names(self) if self.has_variable("cache", name))
        return {name: self.get_variable("cache", name) for name in names}


def _make_parts(
    module: Indexer | SparseAttention,
    options: IndexerOptions,
    x: jax.Array,
    kernel_inits: Mapping[str, nn.initializers.Initializer | None],
    bias_init: nn.initializers.Initializer,
) -> Parts:
    """Inside a compact method, the projections and norms that `options` call for."""
    check_input(x, module.in_features)
    parts: dict[str, Any] = {}
    for name, (_, features) in projection_shapes(options, x.shape[-1]).items():
        parts[name] = nn.Dense(
            features,
            use_bias=has_bias(options, name),
            kernel_init=kernel_inits.get(name) or module.kernel_init,
            bias_init=bias_init,
            dtype=options.dtype,
            param_dtype=options.param_dtype,
            name=name,
        )
    for name, size in norm_sizes(options).items():
        scale = _Scale(module.scale_init, options.param_dtype, name=name).parameter(size)
        parts[name] = NormParameters(scale, options.norm_epsilon)
    return parts


class _Scale(nn.Module):
    """The parameter of an `nn.RMSNorm`. `project` applies it, together with the rotation."""

    scale_init: nn.initializers.Initializer
    param_dtype: DTypeLike

    @nn.compact
    def parameter(self, size: int) -> jax.Array:
        """Not `__call__`, which `capture_intermediates` would record as the norm's output."""
        return self.param("scale", self.scale_init, (size,), self.param_dtype)


def _completed(module: LayerOptions) -> LayerOptions:
    """A copy, since `clone` would take sizes that were filled in for sizes that were given."""
    return layer_options(**as_keywords(module))


def _keep_hashable(module: IndexerOptions, completed: IndexerOptions) -> None:
    """Replace a dict or an array among the options, since `jit` may hash a Linen module."""
    for name in ("rope_scaling", "rope_frequencies"):
        object.__setattr__(module, name, getattr(completed, name))


def _unboxed(initializer: nn.initializers.Initializer, *arguments: Any) -> jax.Array:
    return nn.meta.unbox(initializer(*arguments))

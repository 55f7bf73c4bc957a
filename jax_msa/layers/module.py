"""The NNX layers."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_msa.checks import check_size
from jax_msa.core.options import BLOCK_SIZE, TOP_K_BLOCKS, Implementation
from jax_msa.layers import cache as caches
from jax_msa.layers import checkpoints, computation, configs
from jax_msa.layers.cache import StackedCache
from jax_msa.layers.inputs import check_input
from jax_msa.layers.norms import unwrapped
from jax_msa.layers.options import (
    IndexerOptions,
    LayerOptions,
    Mode,
    as_keywords,
    check_mode,
    indexer_options,
    layer_options,
)
from jax_msa.layers.parameters import has_bias, norm_sizes, projection_shapes
from jax_msa.layers.projections import Parts, project, rotary_positions
from jax_msa.layers.results import typed_results
from jax_msa.parallel import ContextParallel
from jax_msa.recall import Recall

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Indexer(IndexerOptions, nnx.Module):
    """The index branch alone, for an attention layer of your own that calls `sparse_attention`.

    It has the index parameters of `SparseAttention`, under the same names. The arguments
    not listed here become attributes, which `jax_msa.layers.options.IndexerOptions` describes.

    Args:
        in_features: Channels of the input.
        rngs: Draws the initial parameters.
        kernel_init: For the `[in_features, heads * channels]` kernels.
        index_key_kernel_init: For the index key instead, whose one head cannot be sharded.
        scale_init: For the norms' scales.
    """

    def __init__(
        self,
        *,
        in_features: int,
        num_index_heads: int,
        rngs: nnx.Rngs,
        num_index_key_heads: int = 1,
        index_head_dim: int | None = None,
        index_norm: bool = True,
        norm_epsilon: float = 1e-6,
        index_rotary_dim: int | None = None,
        rope_theta: float = 10_000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rope_frequencies: ArrayLike | Sequence[float] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = "float32",
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        index_key_kernel_init: nnx.Initializer | None = None,
        scale_init: nnx.Initializer = nnx.initializers.ones,
    ) -> None:
        options = indexer_options(**_fields(IndexerOptions, locals()))
        IndexerOptions.__init__(self, **as_keywords(options))
        self.in_features = in_features
        kernel_inits = {"index_key": index_key_kernel_init}
        _add_parts(self, rngs, kernel_init, kernel_inits, nnx.initializers.zeros, scale_init)

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        context_parallel: ContextParallel | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The index query, `[B, T, Hi, Di]`, and the index key, `[B, T, Hik, Di]`.

        They send no gradient to `x`, `[B, T, in_features]`. The other arguments give the rotary
        positions, as in `SparseAttention`.
        """
        check_input(x, self.in_features)
        positions = rotary_positions(x, positions, segment_ids, context_parallel)
        heads = project(self, parts_of(self), x, positions)
        return heads["index_query"], heads["index_key"]


class SparseAttention(LayerOptions, nnx.Module):
    """Causal self-attention with an index branch that picks the blocks of keys to read.

    The arguments not listed here become attributes, which `jax_msa.layers.options.LayerOptions`
    and `IndexerOptions` describe.

    Args:
        in_features: Channels of the input.
        rngs: Draws the initial parameters.
        kernel_init: For the `[in_features, heads * channels]` kernels. Like every initialiser
            here, it may carry a sharding from `nnx.with_partitioning`.
        out_kernel_init: For the `[heads * channels, out_features]` kernel instead.
        index_key_kernel_init: For the index key instead, whose one head cannot be sharded.
        bias_init: For the biases.
        scale_init: For the norms' scales.
        sinks_init: For the sinks.
    """

    out: nnx.Linear
    index_key: nnx.Linear
    cache_index: nnx.Cache[jax.Array]

    def __init__(
        self,
        *,
        in_features: int,
        num_heads: int,
        rngs: nnx.Rngs,
        num_kv_heads: int | None = None,
        head_dim: int = 128,
        out_features: int | None = None,
        # The index branch and its selection
        index_branch: bool = True,
        num_index_heads: int | None = None,
        num_index_key_heads: int = 1,
        index_head_dim: int | None = None,
        top_k_blocks: int = TOP_K_BLOCKS,
        block_size: int = BLOCK_SIZE,
        local_blocks: int = 1,
        init_blocks: int = 0,
        selection_dtype: DTypeLike | None = None,
        # Norms and the rotary embedding
        qk_norm: bool = True,
        qk_norm_across_heads: bool = False,
        index_norm: bool = True,
        norm_epsilon: float = 1e-6,
        rotary_dim: int | None = None,
        index_rotary_dim: int | None = None,
        rope_theta: float = 10_000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rope_frequencies: ArrayLike | Sequence[float] | None = None,
        # Optional parameters
        use_bias: bool = False,
        use_out_bias: bool | None = None,
        use_sinks: bool = False,
        output_gate: bool = False,
        # How it runs
        mode: Mode = "sparse",
        decode: bool = False,
        index_cache_dtype: DTypeLike | None = None,
        deterministic_gradients: bool = False,
        implementation: Implementation = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = "float32",
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        index_key_kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        sinks_init: nnx.Initializer = nnx.initializers.zeros,
    ) -> None:
        options = layer_options(**_fields(LayerOptions, locals()))
        LayerOptions.__init__(self, **as_keywords(options))
        self.in_features = in_features
        self._always_dense = not self.index_branch and self.mode == "dense"
        kernel_inits = {"out": out_kernel_init, "index_key": index_key_kernel_init}
        _add_parts(self, rngs, kernel_init, kernel_inits, bias_init, scale_init)
        if self.use_sinks:
            self.sinks = nnx.Param(sinks_init(rngs.params(), (self.num_heads,), self.param_dtype))

    @classmethod
    def from_transformers(
        cls,
        config: Mapping[str, Any],
        weights: Mapping[str, ArrayLike],
        *,
        layer_idx: int | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """Load one attention layer of a model in transformers' format.

        Args:
            config: The checkpoint's `config.json`.
            weights: The layer's arrays, named below `self_attn.`, as in `"q_proj.weight"`.
            layer_idx: The layer's number, for a model whose layers differ. A sliding-window layer
                is refused, and a dense layer of MiniMax-M3 gets no index branch.
            rngs: Draws the fresh index branch of a dense model; `nnx.Rngs(0)` by default.
            **options: Arguments of the constructor, which override the config's.

        Raises:
            ValueError: For a weight that is missing, misshapen or unknown, and for a feature of
                the config that the layer lacks.
        """
        keywords = configs.read_config(config, layer_idx=layer_idx, **options)
        layer = cls(**keywords, rngs=nnx.Rngs(0) if rngs is None else rngs)
        loaded = checkpoints.read_weights(config, weights, layer, layer.in_features)
        for path, array in loaded.items():
            parameter: Any = functools.reduce(getattr, path, layer)
            parameter.set_value(_placed_like(array, parameter.get_value()))
        return layer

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
        out_sharding: Any = None,
    ) -> tuple[Any, ...]:
        """Attend over `x`, `[B, T, in_features]`.

        Args:
            positions: `[B, T]` or `[T]` integers for the rotary embedding. By default each
                document counts from 0, and decoding counts on from the cache.
            segment_ids: `[B, T]`. A document is a run of equal ids. When decoding, a call without
                them continues each row's last document.
            mode: `"sparse"` reads the selected blocks. `"warmup"` reads every key, and teaches the
                index branch over all of them. `"dense"` does so too, but has no loss. By default
                the attribute decides.
            block_indices: `[B, T, Hi, K]`, another layer's selection, to use in place of its own.
            return_block_indices: Return the selection as a third result; `None` unless sparse.
            loss_samples: Also return a `SampledLoss`, after any selection: the index loss at about
                this many tokens of each row. A step that logs it, and only differentiates the
                whole loss, skips the pass that computes the whole loss's value.
            context_parallel: How the sequence is split over a mesh. Without it, the tokens of `x`
                are taken for the whole sequence, in its true order.
            decode: Append `x` to the cache and attend over that; overrides the attribute. A token
                that does not fit in the cache has NaN for its output.
            lengths: `[B]`. When decoding, how many tokens of each row come before its padding.
            cache: Decode with this cache from `make_stacked_cache`, and not the layer's own. The
                extended cache is returned last.
            layer_idx: Which layer of `cache` this is. It may be traced.
            out_sharding: The output's sharding on an explicit mesh, as in `nnx.Linear`.

        Returns:
            The output, `[B, T, out_features]`, and the float32 index loss, `[B, T]`. The loss is 0
            in dense mode and in a layer without an index branch.
        """
        check_input(x, self.in_features)
        parts = dict(parts_of(self))
        if out_sharding is not None:
            parts["out"] = functools.partial(self.out, out_sharding=out_sharding)
        uses_own_cache = cache is None and (self.decode if decode is None else decode)
        result = computation.attend(
            self,
            parts,
            x,
            sinks=self.sinks[...] if self.use_sinks else None,
            positions=positions,
            segment_ids=segment_ids,
            mode=mode,
            block_indices=block_indices,
            loss_samples=loss_samples,
            context_parallel=context_parallel,
            lengths=lengths,
            own_cache=caches.from_variables(self._cache_variables()) if uses_own_cache else None,
            stacked_cache=cache,
            layer_idx=layer_idx,
        )
        if uses_own_cache and result.cache is not None:
            for name, array in caches.to_variables(result.cache).items():
                getattr(self, name).set_value(array)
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
        check_input(x, self.in_features)
        return computation.recall(self, parts_of(self), x, positions, segment_ids, samples)

    def oracle_blocks(self, x: jax.Array) -> jax.Array:
        """As `block_indices`, the blocks that dense attention weighs most. A row is a document."""
        check_input(x, self.in_features)
        return computation.oracle(self, parts_of(self), x)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Make an empty cache for inputs of up to `input_shape`, `[B, capacity, in_features]`.

        `dtype` defaults to the layer's `dtype`, or else its `param_dtype`.
        """
        for name, array in caches.to_variables(caches.empty(self, 1, input_shape, dtype)).items():
            setattr(self, name, nnx.Cache(array))

    def make_stacked_cache(
        self,
        num_layers: int,
        input_shape: Sequence[int],
        dtype: DTypeLike | None = None,
        sharding: PartitionSpec | None = None,
    ) -> StackedCache:
        """An empty cache for `num_layers` layers like this one, which a scan need not copy.

        `input_shape` and `dtype` are as in `init_cache`. Under `jax.set_mesh`, `sharding` splits
        the batch and the heads, as in `P("data", None, "model")`.
        """
        return caches.empty(self, num_layers, input_shape, dtype, sharding)

    def reset_cache(self, rows: ArrayLike | Sequence[int] | None = None) -> None:
        """Empty `rows` of the cache: row numbers, a `[B]` mask, or by default all."""
        index = self._cache_variables()["cache_index"]
        self.cache_index.set_value(caches.reset_index(index, rows, batch_axis=-1))

    def roll_back_cache(self, counts: ArrayLike | Sequence[int]) -> None:
        """Forget each row's last `counts` tokens: an integer, or one for each row."""
        index = self._cache_variables()["cache_index"]
        self.cache_index.set_value(caches.rolled_back_index(index, counts, batch_axis=-1))

    def set_view(self, decode: bool | None = None, mode: Mode | None = None) -> None:
        """The hook of `nnx.view(model, decode=True)` and `nnx.view(model, mode="warmup")`.

        Args:
            decode: Read and extend the cache.
            mode: The mode of a call that names none. A layer that was made dense and without an
                index branch stays dense, so that one view can switch a model with both kinds.
        """
        if decode is not None:
            self.decode = decode
        if mode is not None:
            check_mode(mode)
            if not self._always_dense:
                self.mode = mode

    def _cache_variables(self) -> caches.Variables:
        if not hasattr(self, "cache_index"):
            raise ValueError("decoding needs a cache; call init_cache first")
        return {name: getattr(self, name).get_value() for name in caches.variable_names(self)}


def _fields(kind: type[IndexerOptions], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's arguments that are options of this kind."""
    return {field.name: arguments[field.name] for field in dataclasses.fields(kind)}


def _add_parts(
    module: Indexer | SparseAttention,
    rngs: nnx.Rngs,
    kernel_init: nnx.Initializer,
    kernel_inits: Mapping[str, nnx.Initializer | None],
    bias_init: nnx.Initializer,
    scale_init: nnx.Initializer,
) -> None:
    """Give `module` the projections and norms that its options call for."""
    check_size("in_features", module.in_features)
    for name, shape in projection_shapes(module, module.in_features).items():
        projection = nnx.Linear(
            *shape,
            use_bias=has_bias(module, name),
            kernel_init=kernel_inits.get(name) or kernel_init,
            bias_init=bias_init,
            dtype=module.dtype,
            param_dtype=module.param_dtype,
            rngs=rngs,
        )
        setattr(module, name, projection)
    for name, size in norm_sizes(module).items():
        norm = nnx.RMSNorm(
            size,
            epsilon=module.norm_epsilon,
            scale_init=scale_init,
            param_dtype=module.param_dtype,
            rngs=rngs,
        )
        setattr(module, name, norm)


def parts_of(module: Indexer | SparseAttention) -> Parts:
    parts = {name: getattr(module, name) for name in projection_shapes(module, module.in_features)}
    return parts | {name: unwrapped(getattr(module, name)) for name in norm_sizes(module)}


def _placed_like(array: ArrayLike, initial: jax.Array) -> jax.Array:
    """Keep the sharding that an initialiser asked for."""
    if isinstance(getattr(initial, "sharding", None), jax.sharding.NamedSharding):
        return jax.device_put(array, initial.sharding)
    return jnp.asarray(array)

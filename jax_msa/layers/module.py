"""The NNX layer."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_msa.layers import cache as caches
from jax_msa.layers import checkpoints, computation
from jax_msa.layers.options import (
    LayerOptions,
    check_size,
    complete,
    has_bias,
    head_shapes,
    norm_sizes,
    projection_shapes,
)
from jax_msa.parallel import ContextParallel
from jax_msa.recall import Recall

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class SparseAttention(LayerOptions, nnx.Module):
    """Causal self-attention with an index branch that picks the blocks of keys to read.

    Args:
        in_features: Channels of the input.
        rngs: Draws the initial parameters.
        kernel_init: For the `[in_features, heads * channels]` kernels. Like every initialiser
            here, it may carry a sharding from `nnx.with_partitioning`.
        out_kernel_init: For the `[heads * channels, out_features]` kernel instead.
        index_key_kernel_init: For the index key instead, whose one head cannot be sharded.
        bias_init, scale_init, sinks_init: For the biases, the norms' scales and the sinks.
        **options: `num_heads`, and any other attribute of `jax_msa.layers.options.LayerOptions`.
    """

    out: nnx.Linear

    def __init__(
        self,
        *,
        in_features: int,
        rngs: nnx.Rngs,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        index_key_kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        sinks_init: nnx.Initializer = nnx.initializers.zeros,
        **options: Any,
    ) -> None:
        LayerOptions.__init__(self, **options)
        complete(self)
        check_size("in_features", in_features)
        self.in_features = in_features

        kernel_inits = {"out": out_kernel_init, "index_key": index_key_kernel_init}
        for name, shape in projection_shapes(self, in_features).items():
            projection = nnx.Linear(
                *shape,
                use_bias=has_bias(self, name),
                kernel_init=kernel_inits.get(name) or kernel_init,
                bias_init=bias_init,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                rngs=rngs,
            )
            setattr(self, name, projection)
        for name, size in norm_sizes(self).items():
            norm = nnx.RMSNorm(
                size,
                epsilon=self.norm_epsilon,
                scale_init=scale_init,
                param_dtype=self.param_dtype,
                rngs=rngs,
            )
            setattr(self, name, norm)
        if self.use_sinks:
            self.sinks = nnx.Param(sinks_init(rngs.params(), (self.num_heads,), self.param_dtype))

    @classmethod
    def from_transformers(
        cls,
        config: Mapping[str, Any],
        weights: Mapping[str, ArrayLike],
        *,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """Load one attention layer of MiniMax-M3, Qwen3 or Llama.

        Args:
            config: The checkpoint's `config.json`.
            weights: The layer's arrays, named below `self_attn.`, as in `"q_proj.weight"`.
            rngs: Draws the fresh index branch of a dense model; `nnx.Rngs(0)` by default.
            **options: Arguments of the constructor, which override the config's.

        Raises:
            ValueError: For a weight that is missing, misshapen or unknown, and for a feature of
                the config that the layer lacks.
        """
        options = checkpoints.read_config(config, **options)
        layer = cls(**options, rngs=nnx.Rngs(0) if rngs is None else rngs)
        loaded = checkpoints.read_weights(config, weights, layer, layer.in_features)
        for (part, name), array in loaded.items():
            parameter = getattr(getattr(layer, part), name)
            parameter.set_value(_placed_like(array, parameter.get_value()))
        return layer

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        mode: computation.Mode = "sparse",
        *,
        block_indices: jax.Array | None = None,
        return_block_indices: bool = False,
        context_parallel: ContextParallel | None = None,
        decode: bool | None = None,
        lengths: jax.Array | None = None,
        out_sharding: Any = None,
    ) -> tuple[Any, ...]:
        """Attend over `x`, `[B, T, in_features]`.

        Args:
            positions: `[B, T]` or `[T]` integers for the rotary embedding. By default each
                document counts from 0, and decoding counts on from the cache.
            segment_ids: `[B, T]`. A document is a run of equal ids.
            mode: `"sparse"` reads the selected blocks. `"warmup"` reads every key, and teaches the
                index branch over all of them. `"dense"` does so too, but has no loss.
            block_indices: `[B, T, Hi, K]`, another layer's selection, to use in place of its own.
            return_block_indices: Return the selection as a third result; `None` unless sparse.
            context_parallel: Inside `jax.shard_map`, how the tokens are split over devices.
                Without it, a shard's tokens are taken for the whole sequence.
            decode: Append `x` to the cache and attend over that; overrides the attribute. A token
                that does not fit in the cache has NaN for its output.
            lengths: `[B]`. When decoding, how many tokens of each row come before its padding.
            out_sharding: The output's sharding on an explicit mesh, as in `nnx.Linear`.

        Returns:
            The output, `[B, T, out_features]`, and the float32 index loss, `[B, T]`. The loss is 0
            in dense mode and in a layer without an index branch.
        """
        computation.check_input(x, self.in_features)
        result = computation.attend(
            self,
            self._parts(),
            x,
            sinks=self.sinks[...] if self.use_sinks else None,
            cache=self._cache() if (self.decode if decode is None else decode) else None,
            positions=positions,
            segment_ids=segment_ids,
            mode=mode,
            block_indices=block_indices,
            context_parallel=context_parallel,
            lengths=lengths,
        )
        for name, array in (result.cache or {}).items():
            getattr(self, name).set_value(array)
        results = self.out(result.out, out_sharding=out_sharding), result.index_loss
        return (*results, result.block_indices) if return_block_indices else results

    def recall(
        self,
        x: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        samples: int = 64,
    ) -> Recall:
        """How well the index branch selects on `x`; see `measure_recall`."""
        computation.check_input(x, self.in_features)
        return computation.recall(self, self._parts(), x, positions, segment_ids, samples)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Make an empty cache for inputs of up to `input_shape`, `[B, capacity, in_features]`.

        `dtype` defaults to the layer's `dtype`, or else its `param_dtype`.
        """
        for name, array in caches.empty(self, input_shape, dtype).items():
            setattr(self, name, nnx.Cache(array))

    def set_view(self, decode: bool | None = None) -> None:
        """The hook of `nnx.view(model, decode=True)`."""
        if decode is not None:
            self.decode = decode

    def _parts(self) -> computation.Parts:
        return {name: getattr(self, name) for name in (*head_shapes(self), *norm_sizes(self))}

    def _cache(self) -> caches.Cache:
        if not hasattr(self, "cache_index"):
            raise ValueError("decoding needs a cache; call init_cache first")
        return {name: getattr(self, name).get_value() for name in caches.names(self)}


def _placed_like(array: ArrayLike, initial: jax.Array) -> jax.Array:
    """Keep the sharding that an initialiser asked for."""
    if isinstance(getattr(initial, "sharding", None), jax.sharding.NamedSharding):
        return jax.device_put(array, initial.sharding)
    return jnp.asarray(array)

"""The Linen twin of `jax_msa.attention.SparseAttention`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_msa import layers
from jax_msa.layers import cache as caches
from jax_msa.layers import computation
from jax_msa.layers.options import (
    LayerOptions,
    as_keywords,
    complete,
    has_bias,
    norm_sizes,
    projection_shapes,
)
from jax_msa.parallel import ContextParallel
from jax_msa.recall import Recall

__all__ = ["SparseAttention"]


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
        _completed(self)  # refuses bad options at once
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
    ) -> tuple[Any, ...]:
        """Attend over `x`, `[B, T, features]`, and return the output and the index loss."""
        parts, sinks = self._parts(x)
        result = computation.attend(
            _completed(self),
            parts,
            x,
            sinks=sinks,
            cache=self._cache(x) if (self.decode if decode is None else decode) else None,
            positions=positions,
            segment_ids=segment_ids,
            mode=mode,
            block_indices=block_indices,
            context_parallel=context_parallel,
            lengths=lengths,
        )
        if not self.is_initializing():
            for name, array in (result.cache or {}).items():
                self.put_variable("cache", name, array)
        results = parts["out"](result.out), result.index_loss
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
        parts, _ = self._parts(x)
        return computation.recall(_completed(self), parts, x, positions, segment_ids, samples)

    @nn.compact
    def _parts(self, x: jax.Array) -> tuple[computation.Parts, jax.Array | None]:
        computation.check_input(x, self.in_features)
        kernel_inits = {"out": self.out_kernel_init, "index_key": self.index_key_kernel_init}
        options = _completed(self)
        parts: dict[str, Any] = {}
        for name, (_, features) in projection_shapes(options, x.shape[-1]).items():
            parts[name] = nn.Dense(
                features,
                use_bias=has_bias(self, name),
                kernel_init=kernel_inits.get(name) or self.kernel_init,
                bias_init=self.bias_init,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                name=name,
            )
        for name in norm_sizes(options):
            parts[name] = nn.RMSNorm(
                epsilon=self.norm_epsilon,
                scale_init=self.scale_init,
                param_dtype=self.param_dtype,
                name=name,
            )
        if not self.use_sinks:
            return parts, None
        return parts, self.param("sinks", self.sinks_init, (self.num_heads,), self.param_dtype)

    def _cache(self, x: jax.Array) -> caches.Cache:
        if not self.has_variable("cache", "cache_index"):
            if not self.is_initializing():
                raise ValueError(
                    "decoding needs the 'cache' collection; call init with decode=True"
                )
            for name, array in caches.empty(_completed(self), x.shape).items():
                self.put_variable("cache", name, array)
        return {name: self.get_variable("cache", name) for name in caches.names(self)}


def _completed(module: LayerOptions) -> LayerOptions:
    """A copy, since `clone` would take sizes that were filled in for sizes that were given."""
    options = LayerOptions(**as_keywords(module))
    complete(options)
    return options


def _unboxed(initializer: nn.initializers.Initializer, *arguments: Any) -> jax.Array:
    return nn.meta.unbox(initializer(*arguments))

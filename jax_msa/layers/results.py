"""The types of a layer's results, which follow from the keywords of its call."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypedDict, Unpack, overload

import jax
from jax.typing import ArrayLike

from jax_msa.core.sampled_loss import SampledLoss
from jax_msa.layers.cache import StackedCache
from jax_msa.layers.options import Mode
from jax_msa.parallel import ContextParallel

_Optional = jax.Array | None


class _Keywords(TypedDict, total=False):
    """Those that add no result."""

    block_indices: jax.Array | None
    context_parallel: ContextParallel | None
    decode: bool | None
    lengths: jax.Array | None
    layer_idx: ArrayLike | None
    out_sharding: Any


class LayerCall(Protocol):
    """The output and the index loss, and at most one more result. Others are left untyped."""

    @overload
    def __call__(
        self,
        x: jax.Array,
        positions: _Optional = None,
        segment_ids: _Optional = None,
        mode: Mode | None = None,
        **keywords: Unpack[_Keywords],
    ) -> tuple[jax.Array, jax.Array]: ...

    @overload
    def __call__(
        self,
        x: jax.Array,
        positions: _Optional = None,
        segment_ids: _Optional = None,
        mode: Mode | None = None,
        *,
        return_block_indices: Literal[True],
        **keywords: Unpack[_Keywords],
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]: ...

    @overload
    def __call__(
        self,
        x: jax.Array,
        positions: _Optional = None,
        segment_ids: _Optional = None,
        mode: Mode | None = None,
        *,
        loss_samples: int,
        **keywords: Unpack[_Keywords],
    ) -> tuple[jax.Array, jax.Array, SampledLoss]: ...

    @overload
    def __call__(
        self,
        x: jax.Array,
        positions: _Optional = None,
        segment_ids: _Optional = None,
        mode: Mode | None = None,
        *,
        cache: StackedCache,
        **keywords: Unpack[_Keywords],
    ) -> tuple[jax.Array, jax.Array, StackedCache]: ...

    @overload
    def __call__(
        self,
        x: jax.Array,
        positions: _Optional = None,
        segment_ids: _Optional = None,
        mode: Mode | None = None,
        *,
        return_block_indices: bool = False,
        loss_samples: int | None = None,
        cache: StackedCache | None = None,
        **keywords: Unpack[_Keywords],
    ) -> tuple[Any, ...]: ...


def typed_results(method: Callable[..., tuple[Any, ...]]) -> LayerCall:
    """Gives the NNX and the Linen layer one set of overloads. It returns `method` itself."""
    return method

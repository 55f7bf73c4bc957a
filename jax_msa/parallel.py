"""Context parallelism: one sequence split over the devices of a mesh axis."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_msa.checks import check_size
from jax_msa.manual_axes import as_axes

__all__ = ["ContextParallel", "unzigzag", "zigzag"]


@dataclasses.dataclass(frozen=True)
class ContextParallel:
    """How a sequence is split over a mesh, and how its shards exchange keys.

    Under plain `jit` the arrays are the whole sequence. Inside a `jax.shard_map` over `axis_name`
    they are one shard.

    Attributes:
      axis_name: the mesh axis (or tuple of axes, or named `vmap` axis) that splits the sequence.
      strategy: `"all_gather"` collects all keys on every shard. `"ring"` passes them round, so
        that memory per device falls with the number of shards.
      layout: `"contiguous"` if shard `i` holds the `i`-th part of the sequence, or `"zigzag"` if
        the arrays went through `zigzag`, which evens out the causal work.
      gather_axis: for a ring, the last axis (or axes) of `axis_name`. Keys are gathered over it
        and passed round the others, so name the axis with the fast links.
      shards_per_step: for a ring without `gather_axis`, how many shards' keys a step visits. It
        divides the number of shards. Fewer take less memory and more time. By default, a step
        visits up to four times the bytes of a shard's queries.
    """

    axis_name: Hashable
    strategy: Literal["all_gather", "ring"] = "all_gather"
    layout: Literal["contiguous", "zigzag"] = "contiguous"
    _: dataclasses.KW_ONLY
    gather_axis: Hashable | None = None
    shards_per_step: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis_name, Hashable) or self.axis_name is None:
            raise TypeError(f"axis_name is {self.axis_name!r}; pass a name or a tuple of names.")
        if self.strategy not in ("all_gather", "ring"):
            raise ValueError(f"strategy is {self.strategy!r}; use 'all_gather' or 'ring'.")
        if self.layout not in ("contiguous", "zigzag"):
            raise ValueError(f"layout is {self.layout!r}; use 'contiguous' or 'zigzag'.")
        names = as_axes(self.axis_name)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"axis_name is {names!r}; name at least one axis, and each only once.")
        given = [n for n in ("gather_axis", "shards_per_step") if getattr(self, n) is not None]
        if given and self.strategy != "ring":
            raise ValueError(f"{given[0]} needs strategy='ring', but that is {self.strategy!r}.")
        if len(given) == 2:
            raise ValueError("gather_axis and shards_per_step both set a step's size; pass one.")
        if self.shards_per_step is not None:
            check_size("shards_per_step", self.shards_per_step)
        gathered = as_axes(self.gather_axis)
        if self.gather_axis is not None and names[-len(gathered) :] != gathered:
            raise ValueError(
                f"gather_axis is {self.gather_axis!r}; it must end axis_name, {names!r}, "
                "so that the shards that it gathers are neighbours in the sequence."
            )


def zigzag(x: ArrayLike, shards: int, axis: int = 1) -> jax.Array:
    """Reorder `axis` so that an even split gives each shard an early and a late piece.

    The sequence is cut into `2 * shards` pieces, and shard `i` gets pieces `i` and
    `2 * shards - 1 - i`.
    """
    return _reorder(x, _zigzag_order(shards), axis)


def unzigzag(x: ArrayLike, shards: int, axis: int = 1) -> jax.Array:
    """The inverse of `zigzag`."""
    order = _zigzag_order(shards)
    return _reorder(x, sorted(range(len(order)), key=order.__getitem__), axis)


def _zigzag_order(shards: int) -> list[int]:
    check_size("shards", shards)
    return [piece for shard in range(shards) for piece in (shard, 2 * shards - 1 - shard)]


def _without_truncation(x: ArrayLike) -> jax.Array:
    """JAX keeps the low 32 bits of NumPy's 64-bit integers, which could merge two documents."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        if dtype != x.dtype and (lost := x[x.astype(dtype) != x]).size:
            raise ValueError(
                f"x holds {lost[0]}, which does not fit in JAX's {dtype}; renumber the ids, as "
                "with np.unique(x, return_inverse=True), or set jax_enable_x64."
            )
    return jnp.asarray(x)


def _reorder(x: ArrayLike, order: Sequence[int], axis: int) -> jax.Array:
    x = _without_truncation(x)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis is {axis}, but x has shape {x.shape}; name its sequence axis.")
    if x.shape[axis] % len(order):
        raise ValueError(
            f"x has length {x.shape[axis]} on axis {axis}; "
            f"pad it to a multiple of 2 * shards = {len(order)}."
        )
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is not None:  # on an explicit mesh, which refuses to cut across shards
        spec = list(sharding.spec)
        spec[axis] = None
        whole = jax.reshard(x, sharding.update(spec=jax.P(*spec)))
        return jax.reshard(_reorder(whole, order, axis), sharding)
    axis %= x.ndim
    pieces = x.reshape(
        *x.shape[:axis], len(order), x.shape[axis] // len(order), *x.shape[axis + 1 :]
    )
    return jnp.take(pieces, jnp.array(order), axis, mode="clip").reshape(x.shape)

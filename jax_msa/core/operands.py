"""The array arguments and results of a call, and the checks on the arguments."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_msa.core.options import MAX_LENGTH

LAYOUTS = {
    "query": ("B", "T", "Hq", "D"),
    "key": ("B", "S", "Hkv", "D"),
    "value": ("B", "S", "Hkv", "Dv"),
    "index_query": ("B", "T", "Hi", "Di"),
    "index_key": ("B", "S", "Hik", "Di"),
    "block_indices": ("B", "T", "Hi", "K"),
    "segment_ids": ("B", "S"),
    "sinks": ("Hq",),
}
MAIN = ("query", "key", "value")
INDEX = ("index_query", "index_key")
INTEGERS = ("block_indices", "segment_ids", "query_offset")

Shapes = dict[str, tuple[int, ...]]


class Operands(NamedTuple):
    """Arrays as `LAYOUTS` has them, or None. `check` makes `query_offset` `[B]` int32."""

    query: Any = None
    key: Any = None
    value: Any = None
    index_query: Any = None
    index_key: Any = None
    block_indices: Any = None
    segment_ids: Any = None
    query_offset: Any = None
    sinks: Any = None

    @property
    def leading(self) -> tuple[jax.Array, jax.Array]:
        """The queries and keys of the main branch, or of the index branch if it is alone."""
        return (self.index_query, self.index_key) if self.query is None else (self.query, self.key)

    @property
    def head_parts(self) -> int:
        """The most parts into which the heads can be split without cutting through a group."""
        always_split = self.query, self.index_query
        may_be_single = self.key, self.index_key, self.block_indices
        return math.gcd(
            *(each.shape[2] for each in always_split if each is not None),
            *(each.shape[2] for each in may_be_single if each is not None and each.shape[2] > 1),
        )


class Result(NamedTuple):
    """What a call gives, with None for what it was not asked."""

    out: Any = None  # [B, T, Hq, Dv]
    lse: Any = None  # [B, T, Hq]
    index_loss: Any = None  # [B, T]
    block_indices: Any = None  # [B, T, Hi, K]
    sampled_loss: Any = None


def check(
    operands: Operands, required: Collection[str], selection_dtype: DTypeLike | None = None
) -> Operands:
    """`operands` as JAX arrays that fit together, or an error that says what is wrong.

    The index key may already be in `selection_dtype`, as it is when it comes from a cache.
    """
    arrays = {
        name: as_array(name, value)
        for name, value in operands._asdict().items()
        if value is not None or name in required
    }
    floats = {name: arrays[name] for name in MAIN + INDEX if name in arrays}
    if selection_dtype and "index_key" in floats and floats["index_key"].dtype == selection_dtype:
        del floats["index_key"]
    _check_one_dtype(floats)
    _check_shapes({name: arrays[name].shape for name in LAYOUTS if name in arrays})
    operands = Operands(**arrays)
    if (offset := operands.query_offset) is None:
        return operands
    batch = operands.leading[0].shape[0]
    if offset.shape not in ((), (batch,)):
        raise ValueError(
            f"query_offset has shape {offset.shape}; it must be a scalar or [B] with B = {batch}."
        )
    return operands._replace(query_offset=jnp.broadcast_to(offset, (batch,)))


def as_array(name: str, value: Any) -> jax.Array:
    """The argument `name` as a JAX array of the right kind. Indices and offsets become int32."""
    if name == "query_offset" and type(value) is int:
        value = np.int32(max(-(2**30), min(value, 2**30)))
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        if not hasattr(value, "__jax_array__"):
            wanted = "an int or " if name == "query_offset" else ""
            kind = "None" if value is None else f"a {type(value).__name__}"
            raise TypeError(f"{name} is {kind}; it must be {wanted}a JAX or NumPy array.")
        value = jnp.asarray(value)
    if name not in INTEGERS:
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"{name} has dtype {value.dtype}; it must be floating-point.")
        return jnp.asarray(value)
    if name == "segment_ids" and value.dtype == bool:  # a padding mask is two ids
        return jnp.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {value.dtype}; it must hold integers.")
    # JAX would keep the low 32 bits of NumPy's int64, so these come before the conversion.
    if name == "segment_ids":
        if isinstance(value, np.ndarray) and value.itemsize > 4:
            value = np.unique(value, return_inverse=True)[1].reshape(value.shape)
        return jnp.asarray(value)
    limits = jnp.iinfo(value.dtype)
    if limits.max > 2**30:
        value = value.clip(max(limits.min, -(2**30)), 2**30)
    return jnp.asarray(value.astype(np.int32))


def _check_one_dtype(arrays: dict[str, jax.Array]) -> None:
    (first, reference), *others = arrays.items()
    for name, array in others:
        if array.dtype != reference.dtype:
            raise TypeError(
                f"{name} has dtype {array.dtype} and {first} has {reference.dtype}; "
                "cast them to one dtype."
            )


def _check_shapes(shapes: Shapes) -> None:
    for name, shape in shapes.items():
        if len(shape) != len(LAYOUTS[name]) or 0 in shape:
            raise ValueError(
                f"{name} has shape {shape}; it must be {_layout(name)}, with no empty axis."
            )
    if (fault := _shape_fault(shapes)) is not None:
        raise ValueError(fault + _layout_hint(shapes))


def _shape_fault(shapes: Shapes) -> str | None:
    """The first way in which the shapes disagree, or None."""
    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, shape in shapes.items():
        for axis, size in zip(LAYOUTS[name], shape, strict=True):
            sources.setdefault(axis, name)
            if size != sizes.setdefault(axis, size):
                return (
                    f"{name} has shape {shape}; it must be {_layout(name)} "
                    f"with {axis} = {sizes[axis]}, as in {sources[axis]}."
                )
            if axis in ("T", "S") and size > MAX_LENGTH:
                return f"{name} has length {size}; the limit is 2**24 = {MAX_LENGTH}."

    def describe(axis: str) -> str:
        name = sources[axis]
        return f"{name} {_layout(name)} has {axis} = {sizes[axis]} heads"

    for few, many in (("Hkv", "Hq"), ("Hi", "Hq"), ("Hik", "Hi")):
        if few in sizes and many in sizes and sizes[many] % sizes[few]:
            return f"{describe(few)} and {describe(many)}; {few} must divide {many}."
    index_heads, kv_heads = sizes.get("Hi", 1), sizes.get("Hkv", 1)
    if index_heads % kv_heads and kv_heads % index_heads:
        return f"{describe('Hi')} and {describe('Hkv')}; one must divide the other."
    return None


def _layout_hint(shapes: Shapes) -> str:
    """Advice, if putting the sequence before the heads in some arrays would mend the shapes."""
    with_heads = [name for name, shape in shapes.items() if len(shape) == 4]
    groups = ["block_indices"], MAIN, INDEX, MAIN + INDEX, with_heads
    for group in (*groups, *([name] for name in with_heads)):
        names = [name for name in group if name in shapes]
        swapped = {name: tuple(shapes[name][axis] for axis in (0, 2, 1, 3)) for name in names}
        if _shape_fault(shapes | swapped) is None:
            layouts = "[B, H, T, D], and the layout must be [B, T, H, D]"
            if names == ["block_indices"]:
                layouts = "[B, Hi, T, K], and the layout must be [B, T, Hi, K]"
            return f" The shapes suggest {', '.join(names)} laid out {layouts}: swap axes 1 and 2."
    return ""


def _layout(name: str) -> str:
    return f"[{', '.join(LAYOUTS[name])}]"

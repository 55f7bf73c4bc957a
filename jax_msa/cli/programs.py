"""The jitted programs that the commands time, check and compile, and random inputs for them."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_msa

Arrays = dict[str, Any]  # arrays or their types, by name


class Shape(NamedTuple):
    """A layer's sizes and selection."""

    query_heads: int
    kv_heads: int
    index_heads: int
    index_key_heads: int = 1
    head_size: int = 128
    index_size: int = 128
    block_size: int = 128
    top_k_blocks: int = 16
    local_blocks: int = 1
    init_blocks: int = 0
    dtype: str = "bfloat16"


SHAPES = {"m3": Shape(64, 4, 4), "small": Shape(16, 2, 4)}

_MAIN, _INDEX = ("query", "key", "value"), ("index_query", "index_key")
OPERANDS = {
    "sparse_attention": _MAIN + _INDEX,
    "warmup_attention": _MAIN + _INDEX,
    "block_sparse_attention": _MAIN,
    "select_blocks": _INDEX,
    "dense_attention": _MAIN,
}
RESULTS = {
    "sparse_attention": ("out", "index_loss"),
    "warmup_attention": ("out", "index_loss"),
    "block_sparse_attention": ("out",),
    "select_blocks": ("block_indices",),
    "dense_attention": ("out",),
}
_UNITS = {"": 1, "K": 2**10, "M": 2**20}


def length(text: str) -> int:
    """Reads a number of tokens: 1000, 32K or 1M."""
    if not (match := re.fullmatch(r"([0-9]+)([KM]?)", text.upper())):
        raise ValueError(f"{text!r} is not a length such as 1000, 32K or 1M")
    return int(match[1]) * _UNITS[match[2]]


def length_text(tokens: int) -> str:
    """The inverse of `length`."""
    unit = [unit for unit, size in _UNITS.items() if tokens % size == 0][-1]
    return f"{tokens // _UNITS[unit]}{unit}"


def dense_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, *, implementation: Any
) -> jax.Array:
    """What sparse attention is timed against."""
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=True, implementation=implementation
    )


@dataclass(frozen=True)
class Program:
    """One operation on a batch of one, as `(operands, cotangents, given) -> (gradients, results)`.

    Each of the five is a dictionary of arrays by name.
    """

    operation: str
    shape: Shape
    length: int
    implementation: str
    given: tuple[str, ...] = ()  # of "block_indices" and "segment_ids"
    unused: tuple[str, ...] = ()  # results that the program drops
    deterministic: bool = False
    selection_dtype: str | None = None
    donate: bool = False  # lets each gradient overwrite its operand

    @property
    def results(self) -> list[str]:
        return [name for name in RESULTS[self.operation] if name not in self.unused]

    @property
    def differentiated(self) -> list[str]:
        return [] if self.operation == "select_blocks" else self.results

    def types(self) -> tuple[Arrays, Arrays, Arrays]:
        """The shapes and dtypes of the three arguments."""
        shape = self.shape
        axes_and_dtypes = {
            "query": ((shape.query_heads, shape.head_size), shape.dtype),
            "key": ((shape.kv_heads, shape.head_size), shape.dtype),
            "value": ((shape.kv_heads, shape.head_size), shape.dtype),
            "index_query": ((shape.index_heads, shape.index_size), shape.dtype),
            "index_key": ((shape.index_key_heads, shape.index_size), shape.dtype),
            "out": ((shape.query_heads, shape.head_size), shape.dtype),
            "index_loss": ((), "float32"),
            "block_indices": ((shape.index_heads, shape.top_k_blocks), "int32"),
            "segment_ids": ((), "int32"),
        }
        types = {
            name: jax.ShapeDtypeStruct((1, self.length, *axes), jnp.dtype(dtype))
            for name, (axes, dtype) in axes_and_dtypes.items()
        }
        return (
            {name: types[name] for name in OPERANDS[self.operation]},
            {name: types[name] for name in self.differentiated},
            {name: types[name] for name in self.given},
        )

    def random_inputs(self) -> tuple[Arrays, Arrays]:
        """Normal operands and cotangents, which depend only on their names and types."""
        operands, cotangents, _ = self.types()
        return _normal_arrays(operands), _normal_arrays(cotangents)

    def trace(self) -> jax.stages.Traced:
        """The program, ready to lower. Tracing compiles the kernels that it needs."""
        return jax.jit(self._run, donate_argnums=(0,) if self.donate else ()).trace(*self.types())

    def _run(self, operands: Arrays, cotangents: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        forward = functools.partial(self._forward, given=given)
        if not self.differentiated:
            return {}, forward(operands)
        results, pull_back = jax.vjp(forward, operands)
        return pull_back(cotangents)[0], results

    def _forward(self, operands: Arrays, given: Arrays) -> Arrays:
        dense = self.operation == "dense_attention"
        function: Any = dense_attention if dense else getattr(jax_msa, self.operation)
        options = self.shape._asdict() | {
            "implementation": self.implementation,
            "deterministic": self.deterministic,
            "selection_dtype": self.selection_dtype and jnp.dtype(self.selection_dtype),
        }
        accepted = inspect.signature(function).parameters.keys() & options.keys()
        values = function(**operands, **given, **{name: options[name] for name in accepted})
        results = dict(zip(RESULTS[self.operation], jax.tree.leaves(values), strict=True))
        return {name: results[name] for name in self.results}


@functools.cache
def compiled(program: Program) -> jax.stages.Compiled:
    """The program, for this machine's first device."""
    return program.trace().lower().compile()


def _normal_arrays(types: Arrays) -> Arrays:
    seeds = (*_MAIN, *_INDEX, "out", "index_loss")
    return {
        name: _normal(seeds.index(name), kind.shape, kind.dtype) for name, kind in types.items()
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`[1, T, ...]`, drawn a few tokens at a time so that no float32 copy of it is ever held."""

    def token(position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), position)
        return jax.random.normal(key, shape[2:], jnp.float32).astype(dtype)

    return jax.lax.map(token, jnp.arange(shape[1]), batch_size=2048)[None]

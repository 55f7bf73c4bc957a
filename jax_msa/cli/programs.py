"""The jitted programs that the commands time, check and compile."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterable
from concurrent import futures
from typing import Any, Literal

import jax
import jax.numpy as jnp

import jax_msa
from jax_msa.cli.inputs import Arrays, normal_arrays
from jax_msa.cli.shapes import Shape

_COMPILER_THREADS = futures.ThreadPoolExecutor(thread_name_prefix="jax_msa_compile")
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


def dense_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, *, implementation: Any
) -> jax.Array:
    """What sparse attention is timed against. Queries at the end of a cache read all of it."""
    is_causal = query.shape[1] == key.shape[1]
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=is_causal, implementation=implementation
    )


@dataclasses.dataclass(frozen=True)
class Program:
    """One operation, as `(operands, cotangents, given) -> (gradients, results)`.

    Each of the five is a dictionary of arrays by name.
    """

    operation: str
    shape: Shape
    length: int
    implementation: str
    given: tuple[str, ...] = ()  # of "block_indices", "segment_ids" and "query_offset"
    batch: int = 1
    queries: int | None = None  # of a row, if fewer than its `length` keys
    forward_only: bool = False
    unused: tuple[str, ...] = ()  # results that are neither returned nor differentiated
    unread: tuple[str, ...] = ()  # results that are differentiated, but not returned
    deterministic: bool = False
    selection_dtype: str | None = None
    index_key_dtype: str | None = None  # if not that of the other operands
    donate: bool = False  # lets each gradient overwrite its operand

    @property
    def results(self) -> list[str]:
        return [name for name in RESULTS[self.operation] if name not in self.unused]

    @property
    def differentiated(self) -> list[str]:
        return [] if self.forward_only or self.operation == "select_blocks" else self.results

    @property
    def steps(self) -> int:
        """How often one call of the program runs the operation."""
        return 1

    @property
    def selects(self) -> bool:
        scores_blocks = self.operation in ("sparse_attention", "select_blocks")
        return scores_blocks and "block_indices" not in self.given

    def types(self) -> tuple[Arrays, Arrays, Arrays]:
        """The shapes and dtypes of the three arguments."""
        shape, keys, queries = self.shape, self.length, self.steps * (self.queries or self.length)
        axes_and_dtypes = {
            "query": ((queries, shape.query_heads, shape.head_size), shape.dtype),
            "key": ((keys, shape.kv_heads, shape.head_size), shape.dtype),
            "value": ((keys, shape.kv_heads, shape.head_size), shape.dtype),
            "index_query": ((queries, shape.index_heads, shape.index_size), shape.dtype),
            "index_key": (
                (keys, shape.index_key_heads, shape.index_size),
                self.index_key_dtype or shape.dtype,
            ),
            "out": ((queries, shape.query_heads, shape.head_size), shape.dtype),
            "index_loss": ((queries,), "float32"),
            "block_indices": ((queries, shape.index_heads, shape.top_k_blocks), "int32"),
            "segment_ids": ((keys,), "int32"),
            "query_offset": ((), "int32"),
        }
        types = {
            name: jax.ShapeDtypeStruct((self.batch, *axes), jnp.dtype(dtype))
            for name, (axes, dtype) in axes_and_dtypes.items()
        }
        return (
            {name: types[name] for name in OPERANDS[self.operation]},
            {name: types[name] for name in self.differentiated},
            {name: types[name] for name in self.given},
        )

    def random_inputs(self, drifting: bool = False) -> tuple[Arrays, Arrays]:
        """Normal operands and cotangents; see `normal_arrays`."""
        operands, cotangents, _ = self.types()
        return normal_arrays(operands, drifting), normal_arrays(cotangents)

    def dense(self) -> "Program | None":
        """The same work for cuDNN's dense attention, or None where nothing compares."""
        if self.operation == "select_blocks" or "segment_ids" in self.given:
            return None
        sizes: Any = {"batch": self.batch, "forward_only": self.forward_only}
        return Program("dense_attention", self.shape, self.length, "cudnn", **sizes)

    def trace(self) -> jax.stages.Traced:
        """The program, ready to lower. Tracing compiles the kernels that it needs."""
        return jax.jit(self._run, donate_argnums=(0,) if self.donate else ()).trace(*self.types())

    def _run(self, operands: Arrays, cotangents: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        forward = functools.partial(self._forward, given=given)
        if not self.differentiated:
            return {}, forward(operands)
        results, pull_back = jax.vjp(forward, operands)
        read = {name: array for name, array in results.items() if name not in self.unread}
        return pull_back(cotangents)[0], read

    def _forward(self, operands: Arrays, given: Arrays) -> Arrays:
        results = self._call(self.operation, operands | given)
        return {name: results[name] for name in self.results}

    def _call(self, operation: str, arguments: Arrays) -> Arrays:
        """Calls a public function with those of the arguments and options that it takes."""
        dense = operation == "dense_attention"
        function: Any = dense_attention if dense else getattr(jax_msa, operation)
        offered = self.shape._asdict() | arguments
        offered |= {
            "implementation": self.implementation,
            "deterministic": self.deterministic,
            "selection_dtype": self.selection_dtype and jnp.dtype(self.selection_dtype),
        }
        accepted = inspect.signature(function).parameters.keys() & offered.keys()
        values = function(**{name: offered[name] for name in accepted})
        return dict(zip(RESULTS[operation], jax.tree.leaves(values), strict=True))


class SlicedOperands(Program):
    """The key and the value are slices of one array, which XLA fuses into the kernels' launches."""

    def types(self) -> tuple[Arrays, Arrays, Arrays]:
        operands, cotangents, given = super().types()
        key = operands.pop("key")
        del operands["value"]
        operands["key_and_value"] = jax.ShapeDtypeStruct((2, *key.shape), key.dtype)
        return operands, cotangents, given

    def _run(self, operands: Arrays, cotangents: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        both = operands.pop("key_and_value")
        return super()._run(operands | {"key": both[0], "value": both[1]}, cotangents, given)


class Replay(Program):
    """Attends over given blocks, and selects too, so that it costs what a whole step does."""

    @property
    def selects(self) -> bool:
        return True

    def _run(self, operands: Arrays, cotangents: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        gradients, results = super()._run(operands, cotangents, given)
        return gradients, results | self._call("select_blocks", operands | given)


@dataclasses.dataclass(frozen=True)
class SimulatedShards(Program):
    """Context parallelism, with all the shards on one device under `vmap`."""

    strategy: Literal["all_gather", "ring"] = "ring"
    shards: int = 8
    shards_per_step: int | None = None
    layout: Literal["contiguous", "zigzag"] = "zigzag"

    def _forward(self, operands: Arrays, given: Arrays) -> Arrays:
        parallel = jax_msa.ContextParallel(
            "shards", self.strategy, self.layout, shards_per_step=self.shards_per_step
        )
        on_a_shard = functools.partial(super()._forward, given={"context_parallel": parallel})

        def split(array: jax.Array) -> jax.Array:
            return array.reshape(self.batch, self.shards, -1, *array.shape[2:])

        # The inputs are random, so they can stand for tokens in either layout's order.
        shards = jax.tree.map(split, operands | given)
        results = jax.vmap(on_a_shard, in_axes=1, out_axes=1, axis_name="shards")(shards)
        return {name: jax.lax.collapse(array, 1, 3) for name, array in results.items()}


class Decoding(Program):
    """A `scan` over the last tokens of a cache, `queries` at a time, from `query_offset` on.

    Each step's queries depend on the output of the step before, so that no two can overlap.
    """

    @property
    def steps(self) -> int:
        """Enough to hide the cost of the call, and so few that the cache hardly grows."""
        assert self.queries is not None
        return max(1, min(64, self.length // (16 * self.queries)))

    def dense(self) -> Program:
        changes: Any = {"selection_dtype": None, "index_key_dtype": None}
        return dataclasses.replace(
            self, operation="dense_attention", implementation="cudnn", **changes
        )

    def _forward(self, operands: Arrays, given: Arrays) -> Arrays:
        attend = super()._forward
        by_step = {
            name: array.reshape(self.batch, self.steps, -1, *array.shape[2:]).swapaxes(0, 1)
            for name, array in operands.items()
            if name.endswith("query")
        }

        def step(carry: Any, queries: Arrays) -> tuple[Any, None]:
            offset, previous = carry
            nudge = previous[:, :, :1, :1] * 2**-10
            queries = {name: array + nudge for name, array in queries.items()}
            out = attend(operands | queries, {"query_offset": offset})["out"]
            return (offset + self.queries, out), None

        first = given["query_offset"], jnp.zeros_like(by_step["query"][0])
        (_, out), _ = jax.lax.scan(step, first, by_step)
        return {"out": out}


def compiled(program: Program) -> jax.stages.Compiled:
    """The program, for this machine's first device."""
    return _compilation(program).result()


def compile_side_by_side(programs: Iterable[Program]) -> None:
    """Compiles on all cores. A program's error is raised when `compiled` is asked for it."""
    started = []
    for program in programs:
        with contextlib.suppress(Exception):
            started.append(_compilation(program))
    futures.wait(started)


@functools.cache
def _compilation(program: Program) -> futures.Future[jax.stages.Compiled]:
    return _COMPILER_THREADS.submit(program.trace().lower().compile)

"""`Primitives` whose keys are split over the shards of a sequence.

The queries' `Visibility` is relative to the whole sequence. Only a shard's own keys outlive a
primitive, so the backward pass fetches the others again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.accumulation import Accumulator
from jax_msa.core.context_parallel import merging
from jax_msa.core.context_parallel.accumulators import Accumulators
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.primitives import (
    Candidates,
    Gradients,
    LossCotangent,
    LossTerms,
    OutputCotangent,
    Primitives,
    Visibility,
)


class Task(NamedTuple):
    """One call of a primitive, with its arguments sorted by the side of attention they are on."""

    operands: Callable[["Task"], tuple[Any, ...]]  # The primitive's arrays before `blocks`.
    # From a task to the queries' result over its keys, and those keys' gradients or None.
    compute: Callable[["Task"], tuple[Any, Any]]
    merge: Callable[[Any, Any], Any]  # Combines the queries' results over different keys.
    queries: Any  # A tree of `[B, T, ...]`.
    keys: dict[str, jax.Array]  # `[B, S, ...]`, by the operand's name.
    blocks: jax.Array | None
    visibility: Visibility
    has_gradients: bool = False
    accumulator: Accumulator | None = None  # What a ring may use in place of `compute` and `merge`.

    @property
    def arrays(self) -> tuple[Any, ...]:
        """All the arrays of a primitive that takes blocks."""
        return *self.operands(self), self.blocks, self.visibility

    @property
    def key_count(self) -> int:
        return jax.tree.leaves(self.keys)[0].shape[1]

    def over_runs(self, starts: Sequence[jax.Array]) -> tuple[list[Any], Any]:
        """Each run's result, and the keys' gradients, if the keys are equal runs from `starts`."""
        size = self.key_count // len(starts)

        def over_run(n: int, start: jax.Array) -> tuple[Any, Any]:
            keys = jax.tree.map(lambda array: array[:, n * size : (n + 1) * size], self.keys)
            visibility = Visibility(*(each - start for each in self.visibility))
            return self.compute(self._replace(keys=keys, visibility=visibility))

        results, gradients = zip(*map(over_run, range(len(starts)), starts), strict=True)
        return list(results), jax.tree.map(lambda *runs: jnp.concatenate(runs, axis=1), *gradients)

    def merged(self, results: Sequence[Any]) -> Any:
        """The result over all the keys of `results`, in float32 or wider."""
        return functools.reduce(self.merge, map(merging.widen, results))


class Strategy(Protocol):
    """A way to bring each query together with the keys of every shard."""

    @property
    def shards(self) -> Shards: ...

    def run(self, task: Task) -> tuple[Any, Any]:
        """The queries' result over the whole sequence, and the gradients of this shard's keys."""


@dataclasses.dataclass(frozen=True)
class Exchanging:
    """`local`, run over the keys of every shard. See `Primitives` for the methods."""

    local: Primitives
    strategy: Strategy
    accumulators: Accumulators | None = None  # Only the kernels have them.

    def top_blocks(
        self, index_query: jax.Array, index_key: jax.Array, visibility: Visibility, **static: Any
    ) -> Candidates:
        def operands(task: Task) -> tuple[Any, ...]:
            return task.queries, task.keys["index_key"]

        def compute(task: Task) -> tuple[Candidates, None]:
            arrays: tuple[Any, ...] = *operands(task), task.visibility
            return self.local.top_blocks(*arrays, **static), None

        merge = self.accumulators.merge_candidates if self.accumulators else merging.candidates
        keys = {"index_key": index_key}
        task = Task(operands, compute, merge, index_query, keys, None, visibility)
        return self.strategy.run(task)[0]

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> tuple[jax.Array, jax.Array]:
        def operands(task: Task) -> tuple[Any, ...]:
            return task.queries, task.keys["key"], task.keys["value"]

        def compute(task: Task) -> tuple[merging.Attention, None]:
            return self.local.attend(*task.arrays, **static), None

        keys = {"key": key, "value": value}
        task = Task(operands, compute, merging.attention, query, keys, blocks, visibility)
        return self._run("attend", task, static)[0]

    def index_lse(
        self,
        index_query: jax.Array,
        index_key: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> jax.Array:
        def operands(task: Task) -> tuple[Any, ...]:
            return task.queries, task.keys["index_key"]

        def compute(task: Task) -> tuple[jax.Array, None]:
            return self.local.index_lse(*task.arrays, **static), None

        keys = {"index_key": index_key}
        task = Task(operands, compute, jnp.logaddexp, index_query, keys, blocks, visibility)
        return self._run("index_lse", task, static)[0]

    def loss_terms(
        self,
        query: jax.Array,
        key: jax.Array,
        lse: jax.Array,
        index_query: jax.Array,
        index_key: jax.Array,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> LossTerms:
        def operands(task: Task) -> tuple[Any, ...]:
            query, lse, index_query = task.queries
            return query, task.keys["key"], lse, index_query, task.keys["index_key"]

        def compute(task: Task) -> tuple[LossTerms, None]:
            return self.local.loss_terms(*task.arrays, **static), None

        queries, keys = (query, lse, index_query), {"key": key, "index_key": index_key}
        task = Task(operands, compute, merging.loss_terms, queries, keys, blocks, visibility)
        return self._run("loss_terms", task, static)[0]

    def gradients(
        self,
        query: jax.Array,
        key: jax.Array,
        lse: jax.Array,
        output: OutputCotangent | None,
        loss: LossCotangent | None,
        blocks: jax.Array | None,
        visibility: Visibility,
        **static: Any,
    ) -> Gradients:
        def operands(task: Task) -> tuple[Any, ...]:
            query, lse, output, loss = task.queries
            output = output and output._replace(value=task.keys["value"])
            loss = loss and loss._replace(index_key=task.keys["index_key"])
            return query, task.keys["key"], lse, output, loss

        def compute(task: Task) -> tuple[Any, Any]:
            d = self.local.gradients(*task.arrays, **static)
            return (d.query, d.index_query), (d.key, d.value, d.index_key)

        keys = {"key": key}
        moved: Any = None  # The value and the index key are split by key, so they join `keys`.
        if output is not None:
            keys["value"], output = output.value, output._replace(value=moved)
        if loss is not None:
            keys["index_key"], loss = loss.index_key, loss._replace(index_key=moved)
        # Stops XLA from reusing the forward pass's gathered keys, and so keeping every layer's.
        keys, _ = lax.optimization_barrier((keys, (output and output.delta, loss and loss.d_loss)))
        queries = query, lse, output, loss
        task = Task(
            operands, compute, merging.sums, queries, keys, blocks, visibility, has_gradients=True
        )
        of_queries, of_keys = self.strategy.shards.with_axes_bound(
            lambda: self._run("gradients", task, static)
        )
        (d_query, d_index_query), (d_key, d_value, d_index_key) = of_queries, of_keys
        return Gradients(d_query, d_key, d_value, d_index_query, d_index_key)

    def _run(self, primitive: str, task: Task, static: dict[str, Any]) -> tuple[Any, Any]:
        if self.accumulators is not None and task.blocks is not None:
            task = task._replace(accumulator=self.accumulators.of(primitive, static))
        return self.strategy.run(task)

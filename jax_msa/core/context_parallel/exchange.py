"""`Primitives` whose keys are split over the shards of a sequence.

The queries' `Visibility` is relative to the whole sequence. Only a shard's own keys outlive a
primitive, so the backward pass fetches the others again.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.core.context_parallel import merging
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.context_parallel.task import Task
from jax_msa.primitives import Accumulator, Candidates, Gradients, LossTerms, Primitives, Visibility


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
    # What a backend may bring to a ring: its own merge of selections, and its own accumulator for
    # a primitive's name and static arguments.
    merge_candidates: Callable[[Candidates, Candidates], Candidates] = merging.candidates
    accumulator: Callable[[str, dict[str, Any]], Accumulator] | None = None

    def top_blocks(
        self, index_query: jax.Array, index_key: jax.Array, visibility: Visibility, **static: Any
    ) -> Candidates:
        def compute(operands: Any, _: Any, visibility: Visibility) -> tuple[Candidates, None]:
            return self.local.top_blocks(operands[0], operands[1], visibility, **static), None

        names, operands = ("index_query", "index_key"), (index_query, index_key)
        task = Task(compute, self.merge_candidates, names, operands, None, visibility)
        return self.strategy.run(task)[0]

    def attend(self, *arrays: Any, **static: Any) -> tuple[jax.Array, jax.Array]:
        task = self._task("attend", ("query", "key", "value"), merging.attention, arrays, static)
        return self.strategy.run(task)[0]

    def index_lse(self, *arrays: Any, **static: Any) -> jax.Array:
        task = self._task("index_lse", ("index_query", "index_key"), jnp.logaddexp, arrays, static)
        return self.strategy.run(task)[0]

    def loss_terms(self, *arrays: Any, **static: Any) -> LossTerms:
        names = "query", "key", "lse", "index_query", "index_key"
        task = self._task("loss_terms", names, merging.loss_terms, arrays, static)
        return self.strategy.run(task)[0]

    def gradients(self, *arrays: Any, **static: Any) -> Gradients:
        names = "query", "key", "lse", "output", "loss"
        task = self._task("gradients", names, merging.sums, arrays, static)
        # Stops XLA from reusing the forward pass's gathered keys, and so keeping every layer's.
        output, loss = task.operands[-2:]
        cotangents = output and output.delta, loss and loss.d_loss
        task = task.with_keys(lax.optimization_barrier((task.keys, cotangents))[0])
        of_queries, of_keys = self.strategy.shards.with_axes_bound(lambda: self.strategy.run(task))
        (d_query, d_index_query), (d_key, d_value, d_index_key) = of_queries, of_keys
        return Gradients(d_query, d_key, d_value, d_index_query, d_index_key)

    def _task(
        self,
        primitive: str,
        names: tuple[str, ...],
        merge: Callable[[Any, Any], Any],
        arrays: tuple[Any, ...],
        static: dict[str, Any],
    ) -> Task:
        """For a primitive whose `arrays` are the operands in `names`, blocks and a visibility."""
        has_gradients = primitive == "gradients"

        def compute(operands: Any, blocks: Any, visibility: Visibility) -> tuple[Any, Any]:
            result = getattr(self.local, primitive)(*operands, blocks, visibility, **static)
            if not has_gradients:
                return result, None
            return (result.query, result.index_query), (result.key, result.value, result.index_key)

        operands, (blocks, visibility) = arrays[:-2], arrays[-2:]
        task = Task(compute, merge, names, operands, blocks, visibility, has_gradients)
        if self.accumulator is None or blocks is None:
            return task
        return task._replace(accumulator=self.accumulator(primitive, static))

"""The two ways in which a ring builds the queries' result from the keys of one group at a time.

Both have `visit`, which takes the result so far (None at first) and gives the next one with the
visiting keys' gradients, and `finish`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_msa.accumulation import Accumulator
from jax_msa.core.context_parallel.exchange import Task
from jax_msa.core.context_parallel.joined_runs import JoinedRuns
from jax_msa.core.context_parallel.shards import Shards


class Merging:
    """Calls the primitive anew in each visit, and merges all the queries' results."""

    def __init__(self, task: Task, shards: Shards, joined: JoinedRuns | None, group: int):
        """With `joined`, one call serves all the visiting runs."""
        self._task, self._shards, self.joined, self._group = task, shards, joined, group

    def visit(self, so_far: Any, keys: Any, step: jax.Array | int) -> tuple[Any, Any]:
        shards, group, task = self._shards, self._group, self._task._replace(keys=keys)
        first = (shards.index() // group - step) % (shards.count // group) * group
        if self.joined is None:
            starts = shards.run_starts(first, group, self._task.key_count)
            results, gradients = task.over_runs(starts)
        else:
            result, gradients = task.compute(self.joined.renumbered(task, first, group))
            results = [result]
        self._dtypes = jax.tree.map(lambda array: array.dtype, results[0])
        return task.merged(results if so_far is None else [so_far, *results]), gradients

    def finish(self, so_far: Any) -> Any:
        return jax.tree.map(lambda wide, dtype: wide.astype(dtype), so_far, self._dtypes)


class Accumulating:
    """Sorts the blocks by visit in the first one. Each then works only on its own blocks."""

    def __init__(self, task: Task, accumulator: Accumulator, joined: JoinedRuns, group: int):
        self._task, self._accumulator, self.joined, self._group = task, accumulator, joined, group

    def visit(self, totals: Any, keys: Any, step: jax.Array | int) -> tuple[Any, Any]:
        task, accumulator = self._task, self._accumulator
        assert task.blocks is not None
        operands, batch = task.operands(task._replace(keys=keys)), len(task.blocks)
        if totals is None:
            route = self.joined.route(self._group, batch)
            self._lists, totals = accumulator.start(operands, task.blocks, task.visibility, route)
        number = jnp.full(batch, step, jnp.int32)
        return accumulator.visit(operands, task.visibility, self._lists, totals, number)

    def finish(self, totals: Any) -> Any:
        return self._accumulator.finish(self._task.operands(self._task), totals)

"""One call of a primitive, as a strategy sees it, and the accumulator that any backend can use."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_msa.core.context_parallel import merging
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.primitives import Accumulator, Route, Visibility

OF_KEYS = ("key", "value", "index_key")
"""The operands, and the fields of a cotangent, that are `[B, S, ...]`. The rest follow queries."""


class Task(NamedTuple):
    """A primitive and its arrays."""

    # From the three kinds of array below to the queries' result, and the keys' gradients or None.
    compute: Callable[[tuple[Any, ...], jax.Array | None, Visibility], tuple[Any, Any]]
    merge: Callable[[Any, Any], Any]  # Combines the queries' results over different keys.
    names: tuple[str, ...]  # Of `operands`.
    operands: tuple[Any, ...]  # The primitive's arrays before `blocks`.
    blocks: jax.Array | None
    visibility: Visibility
    has_gradients: bool = False
    accumulator: Accumulator | None = None  # The backend's own, which a ring prefers to `Merging`.

    @property
    def keys(self) -> dict[str, jax.Array]:
        """The arrays on the keys' side, by name."""
        return {name: array for name, array in self._leaves() if name in OF_KEYS}

    @property
    def key_count(self) -> int:
        return next(iter(self.keys.values())).shape[1]

    def with_keys(self, keys: dict[str, jax.Array]) -> "Task":
        return self._with_leaves([keys.get(name, array) for name, array in self._leaves()])

    def map_queries(self, function: Callable[[jax.Array], jax.Array]) -> "Task":
        """The task with `function` applied to each array on the queries' side."""
        leaves = [array if name in OF_KEYS else function(array) for name, array in self._leaves()]
        blocks, visibility = jax.tree.map(function, (self.blocks, self.visibility))
        return self._with_leaves(leaves)._replace(blocks=blocks, visibility=visibility)

    def run(self) -> tuple[Any, Any]:
        return self.compute(self.operands, self.blocks, self.visibility)

    def over_runs(self, starts: Sequence[jax.Array]) -> tuple[list[Any], Any]:
        """Each run's result, and the keys' gradients, if the keys are equal runs from `starts`."""
        size = self.key_count // len(starts)

        def over_run(n: int, start: jax.Array) -> tuple[Any, Any]:
            keys = jax.tree.map(lambda array: array[:, n * size : (n + 1) * size], self.keys)
            visibility = Visibility(*(each - start for each in self.visibility))
            return self.with_keys(keys)._replace(visibility=visibility).run()

        results, gradients = zip(*map(over_run, range(len(starts)), starts), strict=True)
        return list(results), jax.tree.map(lambda *runs: jnp.concatenate(runs, axis=1), *gradients)

    def merged(self, results: Sequence[Any]) -> Any:
        """The result over all the keys of `results`, in float32 or wider."""
        return functools.reduce(self.merge, map(merging.widen, results))

    def _leaves(self) -> list[tuple[str, jax.Array]]:
        """Each array of `operands`, with its name or that of its field."""
        return [
            (path[-1].name if path else name, array)
            for name, operand in zip(self.names, self.operands, strict=True)
            for path, array in jax.tree.leaves_with_path(operand)
        ]

    def _with_leaves(self, leaves: list[jax.Array]) -> "Task":
        return self._replace(operands=jax.tree.unflatten(jax.tree.structure(self.operands), leaves))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Totals:
    wide: Any  # The result so far, in float32 or wider.
    dtypes: tuple[jnp.dtype, ...] = dataclasses.field(metadata={"static": True})  # Of one call's.


@dataclasses.dataclass(frozen=True)
class Merging:
    """The `Accumulator` of any primitive: it calls that on each run of keys, and merges results.

    It takes keys without halos. Its lists are the blocks, and its totals begin as None.
    """

    task: Task
    shards: Shards
    group: int  # The shards whose keys a visit brings.

    def start(
        self, operands: Any, blocks: jax.Array | None, visibility: Visibility, route: Route
    ) -> tuple[jax.Array | None, None]:
        return blocks, None

    def visit(
        self,
        operands: Any,
        visibility: Visibility,
        blocks: jax.Array | None,
        totals: _Totals | None,
        number: jax.Array,
    ) -> tuple[_Totals, Any]:
        shards, group = self.shards, self.group
        first = (shards.index() // group - number[0]) % (shards.count // group) * group
        task = self.task._replace(operands=operands, blocks=blocks, visibility=visibility)
        results, gradients = task.over_runs(shards.run_starts(first, group, self.task.key_count))
        wide = task.merged(results if totals is None else [totals.wide, *results])
        return _Totals(wide, tuple(each.dtype for each in jax.tree.leaves(results[0]))), gradients

    def finish(self, operands: Any, totals: _Totals) -> Any:
        dtypes = jax.tree.unflatten(jax.tree.structure(totals.wide), totals.dtypes)
        return jax.tree.map(lambda wide, dtype: wide.astype(dtype), totals.wide, dtypes)

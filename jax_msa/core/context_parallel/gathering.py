"""The strategies that gather one side of attention on every shard."""

import dataclasses
from typing import Any

import jax
from jax import lax

from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.context_parallel.task import Task


@dataclasses.dataclass(frozen=True)
class GatherKeys:
    """`strategy="all_gather"`: one call on the whole sequence's keys."""

    shards: Shards

    def run(self, task: Task) -> tuple[Any, Any]:
        shards = self.shards
        keys = jax.tree.map(lambda array: shards.gather(array, shards.count), task.keys)
        result, gradients = task.with_keys(keys).run()
        return result, jax.tree.map(lambda array: shards.scatter(array, shards.count), gradients)


@dataclasses.dataclass(frozen=True)
class GatherQueries:
    """For a few sampled queries: every shard runs them all on its own keys, and no key moves."""

    shards: Shards

    def run(self, task: Task) -> tuple[Any, Any]:
        shards, length = self.shards, task.visibility.start.shape[1]
        task = task.map_queries(lambda array: shards.gather(array, shards.count))
        results, gradients = task.over_runs(shards.run_starts(shards.index(), 1, task.key_count))

        def own_part_from_each_shard(array: jax.Array) -> jax.Array:
            stacked = shards.stack(shards.in_shard_order(array, shards.count))
            return lax.dynamic_slice_in_dim(stacked, shards.index() * length, length, axis=2)

        parts = jax.tree.map(own_part_from_each_shard, task.merged(results))
        first, rest = jax.tree.map(lambda a: a[0], parts), jax.tree.map(lambda a: a[1:], parts)
        result, _ = lax.scan(lambda so_far, part: (task.merge(so_far, part), None), first, rest)
        return result, gradients

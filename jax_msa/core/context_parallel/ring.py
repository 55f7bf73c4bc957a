"""`strategy="ring"`: the keys pass round the shards, and their gradients follow a step behind.

Consecutive shards form *groups*, and a step visits a whole group's keys, since fewer and larger
launches are faster. Each shard passes its keys to its counterpart in the next group, whose members
then gather what they received. With a group to a node, only that one shard crosses the slow links.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.core.context_parallel import merging
from jax_msa.core.context_parallel.gathering import GatherKeys
from jax_msa.core.context_parallel.joined_runs import JoinedRuns, halo_for
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.context_parallel.task import Merging, Task
from jax_msa.core.operands import Operands
from jax_msa.manual_axes import as_axes, varying_like
from jax_msa.primitives import Accumulator

STEP_BYTES_PER_QUERY_BYTE = 4
"""A step may visit this many times a shard's queries, so that memory falls with the shard."""


class _Carry(NamedTuple):
    """What one step hands to the next. Groups of one need neither `keys` nor `gradients`."""

    shard: Any  # The keys that this device received for the coming step.
    keys: Any  # Those of the whole group that they came from.
    totals: Any  # The accumulator's.
    summed: Any  # The gradients of the previous step's `shard`, from the groups before this one.
    gradients: Any  # Those of the previous step's `keys`, from this device's queries.


@dataclasses.dataclass(frozen=True)
class Ring:
    shards: Shards
    halo: int | None  # What a backend's own accumulator needs; see `halo_for`.
    types: Operands  # The shape and dtype of each of the call's operands.

    @classmethod
    def of(cls, shards: Shards, operands: Operands, block_size: int) -> "Ring":
        # Not left to `run`, which on an auto mesh is traced only inside XLA's compiler.
        if (group := shards.parallel.shards_per_step) and shards.count % group:
            raise ValueError(
                f"shards_per_step is {group}; it must divide the number of shards, {shards.count}."
            )
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), operands)
        return cls(shards, halo_for(shards, operands, block_size), types)

    def run(self, task: Task) -> tuple[Any, Any]:
        shards, group = self.shards, self._group(task)
        if (steps := shards.count // group) == 1:
            return GatherKeys(shards).run(task)
        accumulator, joined = self._accumulator(task, group)
        batch = task.visibility.start.shape[0]

        def visit(totals: Any, keys: Any, step: jax.Array | int) -> tuple[Any, Any]:
            operands, number = task.with_keys(keys).operands, jnp.full(batch, step, jnp.int32)
            return accumulator.visit(operands, task.visibility, lists, totals, number)

        def gather(shard: Any) -> Any:
            return jax.tree.map(lambda array: shards.gather(array, group), shard)

        def pass_keys(shard: Any) -> tuple[Any, Any]:
            arrived = shards.send(shard, lambda i: i + group)
            return arrived, gather(arrived) if group > 1 else None

        def pass_gradients(carry: _Carry) -> Any:
            summed = carry.summed
            if group > 1:
                own = jax.tree.map(lambda array: shards.scatter(array, group), carry.gradients)
                summed = merging.sums(summed, own)
            return shards.send(summed, lambda i: i + group)

        def kept(summed: Any, gradients: Any) -> tuple[Any, Any]:
            """With no group to sum over first, adding at once saves a buffer."""
            return (summed, gradients) if group > 1 else (merging.sums(summed, gradients), None)

        def advance(carry: _Carry, step: jax.Array | int, is_last: bool = False) -> _Carry:
            """No transfer depends on what this step computes, so XLA may overlap the two."""
            # Stops XLA from running steps ahead, and so holding the keys of many.
            shard, keys, totals, summed = lax.optimization_barrier(carry[:4])
            carry = _Carry(shard, keys, totals, summed, carry.gradients)
            shard, keys = (None, None) if is_last else pass_keys(carry.shard)
            summed = pass_gradients(carry)
            visiting = carry.keys if group > 1 else carry.shard
            totals, gradients = visit(carry.totals, visiting, step)
            return _Carry(shard, keys, totals, *kept(summed, gradients))

        own = jax.tree.map(joined.with_halos, task.keys)
        own_group, (shard, keys) = gather(own), pass_keys(own)
        operands, route = task.with_keys(own_group).operands, joined.route(group, batch)
        lists, totals = accumulator.start(operands, task.blocks, task.visibility, route)
        totals, gradients = visit(totals, own_group, 0)
        zeros = jax.tree.map(lambda a: jnp.zeros_like(a[:, : a.shape[1] // group]), gradients)
        carry = _Carry(shard, keys, totals, *kept(zeros, gradients))
        if steps > 2:
            carry, _ = lax.scan(
                lambda carry, step: (advance(carry, step), None),
                varying_like(carry, carry),
                jnp.arange(1, steps - 1, dtype=jnp.int32),
                unroll=min(group, 2),  # Two buffers of a group's keys take turns, with no copy.
            )
        carry = advance(carry, steps - 1, is_last=True)
        gradients = jax.tree.map(joined.without_halos, pass_gradients(carry))
        return accumulator.finish(task.operands, carry.totals), gradients

    def _accumulator(self, task: Task, group: int) -> tuple[Accumulator, JoinedRuns]:
        """The backend's own accumulator if that can serve, and how its keys are laid out."""
        shards, run_length = self.shards, task.key_count // self.shards.runs
        if task.accumulator is None or self.halo is None:
            return Merging(task, shards, group), JoinedRuns(shards, run_length, halo=0)
        return task.accumulator, JoinedRuns(shards, run_length, self.halo)

    def _group(self, task: Task) -> int:
        """The shards that a step visits: the caller's choice, or else as many as memory allows.

        The backward pass holds the most for each key, so the other primitives take fewer steps.
        """
        parallel, count, types = self.shards.parallel, self.shards.count, self.types
        if parallel.gather_axis is not None:
            return math.prod(self.shards.sizes[-len(as_axes(parallel.gather_axis)) :])
        if parallel.shards_per_step is not None:
            return parallel.shards_per_step
        query, key = types.leading
        # By the second bound, the backward pass of few shards never holds every key's gradient.
        budget = min(STEP_BYTES_PER_QUERY_BYTE * _bytes(query), count * _bytes(key, types.value))
        if budget < 2 * _bytes(types.key, types.value, types.index_key, with_gradients=True):
            return 1  # Two shards do not fit in the backward pass, so no pass takes more than one.
        visited = (getattr(types, name) for name in task.keys)
        most = min(budget // _bytes(*visited, with_gradients=task.has_gradients), count)
        return max(group for group in range(1, most + 1) if count % group == 0)


def _bytes(*types: Any, with_gradients: bool = False) -> int:
    """Of one batch row, since an export's batch may be symbolic."""
    rows = [(math.prod(each.shape[1:]), each.dtype.itemsize) for each in types if each is not None]
    return sum(size * (itemsize + with_gradients * max(itemsize, 4)) for size, itemsize in rows)

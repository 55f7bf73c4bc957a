"""The runs of keys in a ring's visit, laid end to end although zigzag's lie far apart.

An accumulator is told where each lies. A block may cross the end of a run: in a packed row, or
where runs are not whole blocks. Such a block belongs to the run in which it begins, and each run
carries a *halo*: a copy of the next `block_size` keys of the sequence.

    sequence   |  run 0  |  run 1  |  run 2  |  run 3  |
    shard 0    |  run 0  |h|  run 3  |h|           the first halo is the start of run 1
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.operands import Operands
from jax_msa.primitives import Route


def halo_for(shards: Shards, operands: Operands, block_size: int) -> int | None:
    """The halo with which every block lies whole in one run, or None if there is no such halo."""
    query, key = operands.leading
    run_length = shards.run_length(key.shape[1])
    # Keys after the last query may be NaN, and a halo would put them before keys in use.
    may_have_tail = operands.query_offset is not None or query.shape[1] != key.shape[1]
    if run_length < block_size or may_have_tail:
        return None
    blocks_cross = operands.segment_ids is not None or run_length % block_size
    return block_size if blocks_cross else 0


@dataclasses.dataclass(frozen=True)
class JoinedRuns:
    shards: Shards
    run_length: int
    halo: int

    def route(self, group: int, batch: int) -> Route:
        """For a ring whose visit `n` brings the `n`th group of shards before this shard's own."""
        shards, visits = self.shards, self.shards.count // group
        run = jnp.arange(shards.count * shards.runs, dtype=jnp.int32)
        is_late = run >= shards.count
        shard = jnp.where(is_late, 2 * shards.count - 1 - run, run)
        visit = (shards.index() // group - shard // group) % visits
        origin = (run % group + jnp.where(is_late, group, 0)) * (self.run_length + self.halo)
        visit, origin = (jnp.broadcast_to(each, (batch, len(run))) for each in (visit, origin))
        return Route(visit, origin, visits, self.run_length)

    def with_halos(self, keys: jax.Array) -> jax.Array:
        """A shard's `[B, runs * run_length, ...]`, with a halo after each run."""
        if not self.halo:
            return keys
        if self.shards.runs == 1:  # No query sees the last shard's halo.
            after = self.shards.send(keys[:, : self.halo], lambda i: i - 1)
            return jnp.concatenate([keys, after], axis=1)
        early, late = jnp.split(keys, 2, axis=1)
        early_head, late_head = early[:, : self.halo], late[:, : self.halo]
        after_early = self.shards.send(early_head, lambda i: i - 1)
        after_early = jnp.where(self._holds_middle(), late_head, after_early)
        after_late = self.shards.send(late_head, lambda i: i + 1)  # No query sees shard 0's.
        return jnp.concatenate([early, after_early, late, after_late], axis=1)

    def without_halos(self, gradient: jax.Array) -> jax.Array:
        """The transpose of `with_halos`: a halo's gradient returns to the keys that it copied."""
        if not self.halo:
            return gradient
        if self.shards.runs == 1:
            head = self.shards.send(gradient[:, self.run_length :], lambda i: i + 1)
            return self._with_head(gradient, jnp.where(self.shards.index() == 0, 0, head))
        early, late = jnp.split(gradient, 2, axis=1)
        after_early, after_late = early[:, self.run_length :], late[:, self.run_length :]
        middle = self._holds_middle()
        early_head = self.shards.send(jnp.where(middle, 0, after_early), lambda i: i + 1)
        late_head = jnp.where(middle, after_early, self.shards.send(after_late, lambda i: i - 1))
        parts = self._with_head(early, early_head), self._with_head(late, late_head)
        return jnp.concatenate(parts, axis=1)

    def _with_head(self, gradient: jax.Array, head: jax.Array) -> jax.Array:
        """A run's gradient without its halo's, and with `head` added to its first keys'."""
        parts = gradient[:, : self.halo] + head, gradient[:, self.halo : self.run_length]
        return jnp.concatenate(parts, axis=1)

    def _holds_middle(self) -> jax.Array:
        """Whether this is the last shard, whose late run follows its early run directly."""
        return self.shards.index() == self.shards.count - 1

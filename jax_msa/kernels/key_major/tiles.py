"""The key-major kernels' tiles, which follow from a budget of shared memory and registers.

Each kernel names the schedule that is fastest on an H100 at head size 128. Where that does not fit,
it gets the nearest one that does. This module needs no CuTeDSL, since the host asks it too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax_msa.kernels.abi import PANEL_BYTES, ROWS

_CONSUMER_CHANNELS = 128
"""The most channels of dK, dV and dQ that one warpgroup holds: 64 registers a thread for each."""
METADATA_BYTES = 16 + 6 * ROWS
"""A stage's metadata, without its tables of scalars. `stream` has the layout."""
_BARRIER_PAIR_BYTES = 16
_REGISTERS_OF_THREE = 152
"""A consumer thread's registers where there are three consumers."""


@dataclass(frozen=True)
class Schedule:
    """How warps divide the steps, and how deeply loads are buffered."""

    consumers: int
    """Warpgroups. They all work on every step if `cooperative`, and otherwise take turns."""
    cooperative: bool
    stages: int
    key_buffers: int
    registers: int
    """For each thread of a consumer."""
    channel_slices: int = 1
    """Cooperating consumers divide the channels if this is 2, and otherwise the window's keys."""

    @property
    def stride(self) -> int:
        """From one of a consumer's steps to its next."""
        return 1 if self.cooperative else self.consumers

    @property
    def gatherers(self) -> int:
        """Producer warps that take turns to fill stages.

        A barrier's phase is one bit, so a warp that skipped a phase could mistake the next for the
        one before. Each stage therefore keeps to one gatherer, and to one consumer or to all.
        """
        return self.stages if self.cooperative else self.consumers

    @property
    def key_bands(self) -> int:
        """The runs of 64 keys that cooperating consumers hold."""
        return self.consumers // self.channel_slices

    @property
    def releases_early(self) -> bool:
        """With few stages, a consumer releases one before its last product, to hide the refill."""
        if self.cooperative:
            return self.key_bands == 1 and self.stages < 3
        return self.stages == self.consumers

    @property
    def dscore_buffers(self) -> int:
        """Tiles through which the gradient kernels pass dS to the product that gives dQ."""
        if not self.cooperative:
            return 0
        return self.channel_slices * (1 if self.releases_early else self.stages)


@dataclass(frozen=True)
class Needs:
    """What a kernel keeps in shared memory, and the most buffering that it gains from."""

    key_arrays: int
    row_arrays: int
    scalars: int
    stages: int
    key_buffers: int
    consumers: int | None
    """Those that take turns; None for a gradient kernel, whose consumers cooperate."""
    registers: int = 224
    """Of a consumer thread, with up to two consumers."""
    reads_teacher: bool = False
    writes_teacher: bool = False


# A step is a chain of product, softmax and product, so three at once overlap the units.
FORWARD = Needs(key_arrays=2, row_arrays=1, scalars=0, stages=6, key_buffers=2, consumers=3)
TEACHER = Needs(
    key_arrays=1, row_arrays=1, scalars=1, stages=9, key_buffers=2, consumers=3, writes_teacher=True
)
# The index branch has few steps in a window, and so loads windows further ahead.
INDEX_LSE = Needs(key_arrays=1, row_arrays=1, scalars=0, stages=6, key_buffers=3, consumers=3)
STUDENT = Needs(
    key_arrays=1, row_arrays=1, scalars=0, stages=4, key_buffers=3, consumers=2, reads_teacher=True
)
# One key buffer is enough: the next window loads while the last one's gradients go out.
BACKWARD = Needs(
    key_arrays=2,
    row_arrays=2,
    scalars=2,
    stages=3,
    key_buffers=1,
    consumers=None,
    registers=232,
    writes_teacher=True,
)
INDEX_BACKWARD = Needs(
    key_arrays=1,
    row_arrays=1,
    scalars=2,
    stages=3,
    key_buffers=2,
    consumers=None,
    registers=216,
    reads_teacher=True,
)


@dataclass(frozen=True)
class Tiling:
    """One kernel at one shape. An edge brings `group` rows of `head_size` to `window` keys."""

    needs: Needs
    head_size: int
    window: int
    group: int

    def schedule(self, budget: int) -> Schedule | None:
        """The best that takes at most `budget` bytes of shared memory, if there is one."""
        fitting = [each for each in self._candidates() if self.shared_bytes(each) <= budget]
        return max(fitting, key=_merit, default=None)

    def shared_bytes(self, schedule: Schedule) -> int:
        needs, row_bytes = self.needs, 2 * self.head_size
        window = needs.key_arrays * self.window * row_bytes
        stage = ROWS * (needs.row_arrays * row_bytes + needs.reads_teacher * 2 * self.window)
        stage += METADATA_BYTES + 4 * ROWS * needs.scalars
        rows = schedule.dscore_buffers * self.window
        rows += needs.writes_teacher * membership_rows(self.group)
        return (
            schedule.key_buffers * (window + _BARRIER_PAIR_BYTES)
            + schedule.stages * (stage + _BARRIER_PAIR_BYTES)
            + rows * PANEL_BYTES
            + 4 * 8  # Each of the four `StageBarriers` is aligned to 16 bytes.
        )

    def _candidates(self) -> Iterator[Schedule]:
        for roles in self._roles():
            for stages in range(roles.stride, self.needs.stages + 1, roles.stride):
                for buffers in range(1, self.needs.key_buffers + 1):
                    yield replace(roles, stages=stages, key_buffers=buffers)

    def _roles(self) -> Iterator[Schedule]:
        """The ways to divide the work between consumers for which there are enough registers."""
        needs = self.needs
        if needs.consumers is None:
            slices = -(-self.head_size // _CONSUMER_CHANNELS)
            if (consumers := slices * self.window // ROWS) <= 2:
                yield Schedule(consumers, True, 1, 1, needs.registers, slices)
            return
        yield Schedule(2, False, 2, 1, needs.registers)
        if needs.consumers == 3 and self.head_size <= _CONSUMER_CHANNELS:
            yield Schedule(3, False, 3, 1, _REGISTERS_OF_THREE)


def _merit(schedule: Schedule) -> tuple[int, ...]:
    """A second stage or key buffer hides a whole load, and so counts for more than a third."""
    stages, buffers = schedule.stages, schedule.key_buffers
    return schedule.consumers, min(stages, 2), min(buffers, 2), stages, buffers


def membership_rows(group: int) -> int:
    """The rows of `HeadSums`' matrix: a step's edges, rounded up to what `ldmatrix` reads."""
    return 0 if group == 1 else -(-(ROWS // group) // 16) * 16


def gradient_window(block_size: int, head_size: int, index_size: int | None, budget: int) -> int:
    """The keys that both gradient kernels hold at a time: a block, or half if that won't fit."""
    tilings = [Tiling(BACKWARD, head_size, block_size, group=2)]  # The group that takes most room.
    if index_size is not None:
        tilings.append(Tiling(INDEX_BACKWARD, index_size, block_size, group=1))
    return block_size if all(each.schedule(budget) for each in tilings) else ROWS

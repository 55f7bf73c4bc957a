"""Which queries one of `select`'s thread blocks holds, and which blocks they score."""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Variable, repeat_while, run_time_range
from jax_msa.kernels.device.memory import Global

NO_DOCUMENT = 2**31 - 1
"""The document's start for a row that has no block to score."""


@dataclass(frozen=True)
class Problem:
    """`select`'s run-time sizes, and the two arrays of `Visibility`."""

    start: Global
    position: Global
    queries: Int32
    keys: Int32
    heads: Int32
    heads_per_key: Int32
    packed_heads: Int32
    """A token's heads in one thread block. More than one needs all tokens to fit in it."""
    init_blocks: Int32
    local_blocks: Int32


class Rows:
    """The grid's first axis counts runs of `size` rows. Its second deals out their blocks."""

    def __init__(self, problem: Problem, size: int, block_size: int):
        self._problem, self._size, self._shift = problem, size, block_size.bit_length() - 1
        # Later queries have more to do, so they go first.
        number = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        rest, self._first_head = ptx.divide(number * problem.packed_heads, problem.heads)
        self.batch, self._run = ptx.divide(rest, ptx.divide(problem.queries + (size - 1), size)[0])

    @property
    def key_head(self) -> Int32:
        return ptx.divide(self._first_head, self._problem.heads_per_key)[0]

    def locate(self, row: Int32) -> tuple[Int32, Boolean]:
        """A row's place among `[B * T * heads]`, and whether it exists."""
        token, head, present = self._token(row)
        return token * self._problem.heads + self._first_head + head, present

    def candidates(self, row: Int32) -> tuple[Int32, Int32]:
        """The start of a row's document, or `NO_DOCUMENT`, and the last block that it scores."""
        problem = self._problem
        token, _, present = self._token(row)
        start, position = (
            (array + token).load(Int32, present) for array in (problem.start, problem.position)
        )
        own, last_at_hand = ((end - start) >> self._shift for end in (position, problem.keys - 1))
        last = cutlass.min(own - problem.local_blocks, last_at_hand)
        return ptx.where(present & (self._first_block(start) <= last), start, NO_DOCUMENT), last

    def documents(self) -> Iterator[tuple[Int32, Iterator[Int32]]]:
        """The start of each document that has candidates, and this thread block's share of them."""
        start, last = Variable(-NO_DOCUMENT), Variable(0)

        def find_next() -> Boolean:
            lane = ptx.fresh_lane()
            rows = [self.candidates(lane + first) for first in range(0, self._size, ptx.WARP)]
            later = [ptx.where(other > start.value, other, NO_DOCUMENT) for other, _ in rows]
            start.value = ptx.across_warp("min", ptx.reduce(cutlass.min, later))
            lasts = [ptx.where(other == start.value, block, -1) for other, block in rows]
            last.value = ptx.across_warp("max", ptx.reduce(cutlass.max, lasts))
            return start.value != NO_DOCUMENT

        with repeat_while(find_next):
            first = self._first_block(start.value) + cute.arch.block_idx()[1]
            yield start.value, run_time_range(first, last.value + 1, cute.arch.grid_dim()[1])

    def _token(self, row: Int32) -> tuple[Int32, Int32, Boolean]:
        """A row's token among `[B * T]`, its head among the packed ones, and whether it exists."""
        offset, head = ptx.divide(row, self._problem.packed_heads)
        token = self._run * self._size + offset
        return self.batch * self._problem.queries + token, head, token < self._problem.queries

    def _first_block(self, start: Int32) -> Int32:
        return cutlass.max(self._problem.init_blocks, -start >> self._shift)

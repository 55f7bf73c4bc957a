"""The best blocks of each query's shortlist, by their exact scores. A thread serves a query."""

from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from jax_msa.kernels.abi import RANK_THREADS, SHORTLIST
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import run_time_range
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.selection.ranking import Ranking

BATCH = 4
"""Slots that a thread reads at once."""


@dataclass(frozen=True)
class RankShortlist(DeviceKernel):
    count: int

    @property
    def threads(self) -> int:
        return RANK_THREADS

    def trace(
        self,
        shared: SharedMemory,
        *,
        list_scores: Global,
        list_blocks: Global,
        span_length: Int32,
        scores: Global,
        blocks: Global,
    ) -> None:
        """From `[spans, SHORTLIST, span_length]` to `[spans, span_length, count]`."""
        part, span, _ = cute.arch.block_idx()
        token, ranking = part * self.threads + ptx.thread(), Ranking(self.count, ascending=False)
        present = token < span_length
        for first in run_time_range(span * SHORTLIST, (span + 1) * SHORTLIST, BATCH):
            entries = [
                (
                    (list_scores.row(first + i, span_length) + token).load(Float32, present),
                    (list_blocks.row(first + i, span_length) + token).load(Int32, present, -1),
                )
                for i in range(BATCH)
            ]
            for score, block in entries:
                ranking.offer(score, block, block >= 0)
        ranking.store(scores, blocks, span * span_length + token, present)

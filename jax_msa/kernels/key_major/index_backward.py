"""Gradients of the index branch, whose dS is the student less the teacher. A row is an edge."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import Float32, Int32

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.gradients import GradientKernel, KeySums, QueryGradient
from jax_msa.kernels.key_major.query_sums import QuerySums
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources, Step, Stream


@dataclass(frozen=True)
class IndexBackward(GradientKernel):
    needs = tiles.INDEX_BACKWARD

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        index_query: TensorMap | Global,
        index_key: TensorMap,
        teacher: TensorMap,
        lse: Global,
        d_loss: Global,
        scale: Float32,
        teacher_scale: Float32,
        length: Int32,
        accumulator_scales: Global | Float32,
        partials: Global,
        key_sums: Global,
        **adding: Any,
    ) -> None:
        """`teacher_scale` turns `teacher` into probabilities. `adding` is as in `Backward`."""
        sums = QuerySums(work, self.head_size, self.group, key_sums, **adding) if adding else None
        d_query = QueryGradient(self, shared, sums)
        scalars = [lse, d_loss, sums.factors] if sums else [lse, d_loss]
        sources = Sources([index_key], [index_query], scalars, teacher, query_sums=sums)
        stream = self.stream(shared, sources)
        consume = partial(
            self._consume,
            stream=stream,
            work=work,
            scale=scale,
            teacher_scale=teacher_scale,
            d_query=d_query,
            partials=partials,
            key_sums=KeySums(key_sums, accumulator_scales, length, stream.key_eviction_policy),
        )
        self.run(stream, work, consume)

    def _consume(
        self,
        consumer: Int32,
        *,
        stream: Stream,
        work: DeviceWorkList,
        scale: Float32,
        teacher_scale: Float32,
        d_query: QueryGradient,
        partials: Global,
        key_sums: KeySums,
    ) -> None:
        matrix, portion = self.matrix, self.portion(consumer)
        partials = partials.row(Span(work).scratch_offset, self.head_size)
        # The store should overlap the product, but with sliced channels that crashes CuTeDSL 4.9.
        store_first = self.schedule.channel_slices > 1
        for window, steps in stream.windows():
            d_keys = portion.zeros()
            for step in steps:
                d_scores = self._score_gradients(step, portion.band, scale, teacher_scale)
                if store_first:
                    d_query.store_dscores(d_scores, step, portion)
                matrix.start(d_scores, portion.of(step.rows[0]), into=d_keys)
                if not store_first:
                    d_query.store_dscores(d_scores, step, portion)
                matrix.finish(d_keys)
                d_query.end_step(step, portion, partials)
            self.flush(work, window, portion, key_sums, d_keys)

    def _score_gradients(
        self, step: Step, band: Int32, scale: Float32, teacher_scale: Float32
    ) -> list[Int32]:
        """dS for 64 of the keys, transposed and packed."""
        scores = self.matrix.start(step.keys[0].band(band, ROWS), step.rows[0].T)
        teacher = ptx.unpack(self.dtype, fragments.load(step.teacher.panel(band).T))
        lse, d_loss = step.column_scalars(0), step.column_scalars(1)
        self.matrix.finish(scores)
        terms = zip(softmax.probabilities(scores, scale, lse), teacher, d_loss, strict=True)
        scores.assign(ptx.fma(p, -teacher_scale, q) * weight for q, p, weight in terms)
        with when(step.masked):  # Last, since an unused row's teacher may hold anything.
            step.mask_transposed(band, scores)
        return ptx.pack(self.dtype, list(scores))

"""The teacher of the index loss: each edge's attention probabilities, summed over its heads."""

from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import Registers, Variable, when
from jax_msa.kernels.device.matrix import Left
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.head_sums import HeadSums
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources, Stream
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


@dataclass(frozen=True)
class Teacher(StreamingKernel):
    needs = tiles.TEACHER

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        query: TensorMap | Global,
        key: TensorMap,
        lse: Global,
        scale: Float32,
        teacher: Global,
    ) -> None:
        head_sums = HeadSums(self, shared)
        stream = self.stream(shared, Sources([key], [query], scalars=[lse], loads_keys=True))
        self.run(stream, work, partial(self._consume, stream, work, head_sums, scale, teacher))

    def _consume(
        self,
        stream: Stream,
        work: DeviceWorkList,
        head_sums: HeadSums,
        scale: Float32,
        teacher: Global,
        consumer: Int32,
    ) -> None:
        matrix, bands = self.matrix, range(self.block_size // ROWS)
        teacher = teacher.row(Span(work).scratch_offset, self.block_size)
        # With both operands in shared memory, a product 64 columns wide is bound by reading them.
        # So the window's first 64 keys, all that there is room for, are kept in registers.
        resident, resident_window = Registers(Int32, self.head_size // 4, 0), Variable(-1)
        for step in stream.steps(consumer):
            first, *others = (step.keys[0].band(band, ROWS) for band in bands)
            with when(step.window_number != resident_window.value):
                resident_window.value = step.window_number
                resident.assign(fragments.load(first))
            keys: list[Left] = [list(resident), *others]
            scores = matrix.start_each(keys, step.rows[0].T)
            matrix.finish(*scores)
            lse = step.column_scalars(0)
            for each in scores:
                each.assign(softmax.probabilities(each, scale, lse))
            with when(step.masked):  # Last, since an LSE may be NaN.
                for band in bands:
                    step.mask_transposed(band, scores[band])
            words = [ptx.pack(self.dtype, list(each)) for each in scores]
            step.release()
            sums = [head_sums.start(each) for each in words]
            matrix.finish(*sums)
            for band in bands:
                head_sums.store(sums[band], teacher, step, band)

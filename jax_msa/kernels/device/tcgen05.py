"""Datacentre Blackwell's matrix instruction, and the tensor memory in which it leaves its results.

Tensor memory has 128 lanes of 512 columns of 32 bits, and an address is `lane << 16 | column`. A
product's row `r` lands in lane `r`. Warp `w` of a warpgroup may read only the 32 lanes from `32 w`.

These instructions are asynchronous, and a barrier alone does not order them. A thread that hands
work over calls `fence_before_sync` first, and the one that takes it `fence_after_sync` after.
"""

from cutlass import Float32, Int32, Int64, cute

from jax_msa.kernels.abi import PANEL_BYTES
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Registers
from jax_msa.kernels.device.fragments import STEP_BYTES
from jax_msa.kernels.device.memory import SmemTile
from jax_msa.kernels.device.pipeline import Barrier
from jax_msa.kernels.device.ptx import asm

LANES = 128

_KINDS = {"bf16": ("f16", 1), "f16": ("f16", 0), "e4m3": ("f8f6f4", 0)}
"""Each dtype's kind of instruction, and its code in that kind's descriptor."""


def allocate(slot: Int32, columns: int) -> None:
    """By one whole warp, once. Writes the address of a power of two of columns to `slot`."""
    asm(f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {columns};", inputs=[slot])
    asm("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free(address: Int32, columns: int) -> None:
    """By the warp that allocated."""
    asm(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {columns};", inputs=[address])


def fence_before_sync() -> None:
    asm("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    asm("tcgen05.fence::after_thread_sync;")


def multiply(dtype: str, target: Int32, left: SmemTile, right: SmemTile) -> None:
    """By one thread. Starts `left @ right.T`, for a `left` of 128 rows."""
    kind, code = _KINDS[dtype]
    float32_sums = 1 << 4
    shape = (right.rows // 8 << 17) + (LANES // 16 << 24)
    description = Int32(float32_sums + (code << 7) + (code << 10) + shape)
    for offset in range(0, left.row_bytes, STEP_BYTES):
        asm(
            f"{{.reg .pred adds; setp.ne.b32 adds, {offset}, 0;"
            f" tcgen05.mma.cta_group::1.kind::{kind} [$0], $1, $2, $3, adds;}}",
            inputs=[target, _describe(left, offset), _describe(right, offset), description],
        )


def _describe(tile: SmemTile, offset: int) -> Int64:
    """The descriptor of the step that begins `offset` bytes into a tile's rows."""
    panel, within = divmod(offset, PANEL_BYTES)
    start = (tile.panel(panel).address + within) >> 4
    leading_stride, eight_rows, version, swizzle_128 = 1, 8 * PANEL_BYTES // 16, 1, 2
    fields = (leading_stride << 16) + (eight_rows << 32) + (version << 46) + (swizzle_128 << 61)
    return Int64(start) + Int64(fields)


def arrive_when_done(barrier: Barrier) -> None:
    """One arrival, once all the products that this thread has started are complete."""
    text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"
    asm(text, inputs=[barrier.address])


def load(address: Int32, columns: int) -> Registers:
    """By one whole warp. Reads 16 lanes, laid out as its part of a matrix in `fragments`."""
    size = columns // 2
    cute.arch.sync_warp()
    text = (
        f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {ptx.vector(0, size)}, [${size}];"
        " tcgen05.wait::ld.sync.aligned;"
    )
    values = Registers(Float32, size)
    values.assign(asm(text, [Float32] * size, [address]))
    return values

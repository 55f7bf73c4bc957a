"""Asynchronous copies, the barriers that order them, and the division of warps into roles.

TMA's target is `shared::cta`. For `shared::cluster`, ptxas makes each copy on compute capability 12
a call into the driver, and then ignores `setmaxnreg`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from jax_msa.kernels.abi import PANEL_BYTES
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import either, when
from jax_msa.kernels.device.memory import Global, SharedMemory, SmemTile, async_proxy_fence
from jax_msa.kernels.device.ptx import asm

_REGISTERS = 512
"""A multiprocessor's registers for each thread of a warpgroup, over all warpgroups."""


@dataclass(frozen=True)
class Barrier:
    """An mbarrier, with the parity of the phase in question."""

    address: Int32
    parity: Int32

    def wait(self) -> None:
        asm(
            "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
            " @!done bra RETRY;}",
            inputs=[self.address, self.parity],
        )

    def arrive(self, expected_bytes: Int32 | int | None = None) -> None:
        """One arrival on behalf of the whole warp."""
        cute.arch.sync_warp()
        inputs = [ptx.lane() == 0, self.address]
        if expected_bytes is None:
            asm("@$0 mbarrier.arrive.shared::cta.b64 _, [$1];", inputs=inputs)
        else:
            text = "@$0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;"
            asm(text, inputs=[*inputs, Int32(expected_bytes)])

    def arrive_each(self, expected_bytes: int = 0) -> None:
        """An arrival by each thread, for data that threads write or read themselves.

        racecheck does not see one lane's arrival as ordering the accesses of the others.
        """
        if expected_bytes:
            assert expected_bytes % ptx.WARP == 0
            self.arrive_expecting(Int32(expected_bytes // ptx.WARP))
        else:
            asm("mbarrier.arrive.shared::cta.b64 _, [$0];", inputs=[self.address])

    def arrive_expecting(self, own_bytes: Int32) -> None:
        """An arrival by each thread, which adds `own_bytes` to what the phase waits for."""
        text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
        asm(text, inputs=[self.address, own_bytes])

    def track_thread_copies(self) -> None:
        """Holds the phase open until this thread's `cp.async` copies are complete."""
        asm("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", inputs=[self.address])


class StageBarriers:
    """A barrier for each of `stages` buffers that are used in turn."""

    def __init__(self, shared: SharedMemory, stages: int, arrivals: int):
        self.stages = stages
        self._address = shared.allocate(8 * stages)
        with when(ptx.thread() < stages):
            address = self._address + 8 * ptx.thread()
            asm(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", inputs=[address])

    def __getitem__(self, use: Int32) -> Barrier:
        """The phase that ends with use number `use` of the buffers."""
        lap, stage = ptx.divide(use, self.stages)
        return Barrier(self._address + 8 * stage, lap & 1)

    def wait_for_reuse(self, use: Int32) -> None:
        """Waits for the buffer's use before `use`. A new barrier counts as having had one."""
        self[use + self.stages].wait()


@dataclass(frozen=True)
class TensorMap:
    """An array that TMA reads a box at a time, with zeros outside its bounds."""

    descriptor: Int64
    itemsize: int

    def copy_tile(
        self,
        target: SmemTile,
        corner: Sequence[Int32],
        filled: Barrier,
        policy: Int64 | None = None,
    ) -> None:
        """Starts the copy of a box for each of the tile's panels. `corner` is outermost first.

        `policy` is an `eviction_policy`.
        """
        rank = len(corner)
        name = f"cp.async.bulk.tensor.{rank}d.shared::cta.global.mbarrier::complete_tx::bytes"
        operands, hints = f"[$0], [$1, {ptx.vector(3, rank)}], [$2]", []
        if policy is not None:
            name, operands, hints = f"{name}.L2::cache_hint", f"{operands}, ${3 + rank}", [policy]
        for panel, place in enumerate(self._boxes(target, corner)):
            addresses = target.panel(panel).address, self.descriptor, filled.address
            asm(f"{name} {operands};", inputs=[*addresses, *place, *hints])

    def prefetch_tile(self, target: SmemTile, corner: Sequence[Int32]) -> None:
        """Brings what `copy_tile` would read as far as the L2 cache."""
        place_text = ptx.vector(1, len(corner))
        text = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global [$0, {place_text}];"
        for place in self._boxes(target, corner):
            asm(text, inputs=[self.descriptor, *place])

    def _boxes(self, target: SmemTile, corner: Sequence[Int32]) -> list[list[Int32]]:
        """Each box's coordinates, innermost first."""
        *outer, column = map(Int32, corner)
        width = PANEL_BYTES // self.itemsize
        return [[column + panel * width, *reversed(outer)] for panel in range(target.panels)]


def eviction_policy(streaming: Boolean | bool) -> Int64:
    """With `streaming`, what a copy reads is the first to leave the L2 cache."""
    first, normal = (
        ptx.compute(f"createpolicy.fractional.L2::evict_{priority}.b64", Int64)
        for priority in ("first", "normal")
    )
    return ptx.where(Boolean(streaming), first, normal)


def copy_contiguous(target: Int32, source: Global, size: Int32, filled: Barrier) -> None:
    """Has TMA copy `size` bytes, a multiple of 16, to shared memory as they are."""
    text = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    asm(text, inputs=[target, source.address, size, filled.address])


def add_contiguous(target: Global, source: Int32, size: int) -> None:
    """Has TMA add `size` bytes of float16 in shared memory to those at `target`, atomically."""
    text = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.f16 [$0], [$1], {size};"
    asm(text, inputs=[target.address, source])


def finish_reading_shared() -> None:
    """Waits until TMA has read the sources of all the warp's `add_contiguous`."""
    asm("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
    cute.arch.sync_warp()


def copy_by_thread(target: Int32, source: Global, index: Int32, size: int, stride: int = 1) -> None:
    """Starts a `cp.async` of `size` bytes of row `index`, or of zeros if that is negative."""
    address = source.row(cutlass.max(index, 0), stride).address
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    asm(text, inputs=[target, address, ptx.where(index >= 0, Int32(size), 0)])


def finish_thread_copies() -> None:
    asm("cp.async.wait_all;")


def named_barrier_sync(name: Int32 | int, warpgroups: int) -> None:
    """Waits at a named barrier, 1 to 15."""
    cute.arch.barrier(barrier_id=name, number_of_threads=warpgroups * ptx.WARPGROUP)


def named_barrier_arrive(name: Int32 | int, warpgroups: int) -> None:
    """Arrives at a named barrier without waiting."""
    cute.arch.barrier_arrive(barrier_id=name, number_of_threads=warpgroups * ptx.WARPGROUP)


class Turns:
    """Ping-pong scheduling: one consumer's products run while the other does its softmax."""

    def __init__(self, consumer: Int32):
        self._consumer = consumer
        with when(consumer == 1):
            self._pass_on()

    @contextmanager
    def turn(self) -> Iterator[None]:
        named_barrier_sync(1 + self._consumer, 2)
        yield
        self._pass_on()

    def close(self) -> None:
        """Consumes the last arrival, so that no barrier is left half complete at exit."""
        with when(self._consumer == 0):
            named_barrier_sync(1, 2)

    def _pass_on(self) -> None:
        named_barrier_arrive(2 - self._consumer, 2)


def specialize(
    produce: Callable[[], None],
    consume: Callable[[Int32], None],
    consumers: int,
    consumer_registers: int,
    ctas_per_sm: int = 1,
) -> None:
    """Publishes the mbarriers, then runs `produce` in warpgroup 0 and `consume` in the others.

    Each consumer is given its number. If consumers need more registers than they were launched
    with, `setmaxnreg` takes those from the producer.
    """
    cute.arch.mbarrier_init_fence()
    async_proxy_fence()
    cute.arch.barrier()
    role, at_launch = ptx.warpgroup(), _REGISTERS // ((consumers + 1) * ctas_per_sm) // 8 * 8

    def producer() -> None:
        if consumer_registers > at_launch:
            left = at_launch - consumers * (consumer_registers - at_launch)
            cute.arch.setmaxregister_decrease(left)
        produce()

    def consumer() -> None:
        if consumer_registers > at_launch:
            cute.arch.setmaxregister_increase(consumer_registers)
        consume(role - 1)

    either(role == 0, producer, consumer)

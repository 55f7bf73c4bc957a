"""Checkpoints of a training run, which Orbax saves for all hosts in the background."""

import contextlib
import copy
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import nnx

from jax_msa.layers import is_index_parameter
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import CheckpointError


class Checkpoints:
    """The latest state of the optimiser and of what it trains. Frozen weights are not saved.

    Every host must make every call. Orbax shows a checkpoint only once it is complete.

    Args:
        folder: Absolute, and shared by all hosts.
        seconds: The least time between two saves that are not forced.
    """

    def __init__(
        self, folder: Path, model: Decoder, optimizer: "nnx.Optimizer[Decoder]", seconds: int
    ) -> None:
        self._folder, self._model, self._optimizer = folder, model, optimizer
        when = ocp.checkpoint_managers.ContinuousCheckpointingPolicy(minimum_interval_secs=seconds)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, save_decision_policy=when
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, progress: Any, *, now: bool = False) -> bool:
        """Call it after each step. It saves if that is due, at a preemption, or `now`.

        A save that fails in the background raises `CheckpointError` at the next one.

        Args:
            step: Must rise by one from call to call within a process, even across `Checkpoints`.
            progress: Is saved too, as JSON.
            now: Also wait for the save to end, as at a preemption.

        Returns:
            Whether a host got SIGTERM, so that all must stop. That needs `jax.distributed`.
        """
        is_preempted = self._manager.reached_preemption(step)
        with self._explained():
            if now or is_preempted or self._manager.should_save(step):
                items = ocp.args.Composite(
                    arrays=ocp.args.StandardSave(jax.tree.leaves(self._state())),
                    progress=ocp.args.JsonSave(copy.deepcopy(progress)),
                )
                self._manager.save(step, args=items, force=True)
            if now or is_preempted:
                self._manager.wait_until_finished()
        return is_preempted

    def was_preempted(self, skipped: range) -> bool:
        """Whether the hosts agreed to stop at one of the steps that a resumed run skips."""
        return any(map(self._manager.reached_preemption, skipped))

    def restore(self) -> Any:
        """Set the model and the optimiser back, and give the saved `progress`, or else `None`."""
        if (step := self._manager.latest_step()) is None:
            return None
        arrays, structure = jax.tree.flatten(self._state())
        shapes = [ocp.utils.to_shape_dtype_struct(array) for array in arrays]
        items = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(shapes), progress=ocp.args.JsonRestore()
        )
        with self._explained():
            saved = self._manager.restore(step, args=items)
        parameters, moments = jax.tree.unflatten(structure, saved.arrays)
        nnx.update(self._model, parameters)
        nnx.update(self._optimizer, moments)
        return saved.progress

    def close(self) -> None:
        """Wait for any save to end."""
        with self._explained():
            self._manager.close()

    def _state(self) -> Any:
        return nnx.state(self._model, self._optimizer.wrt), nnx.state(self._optimizer)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else error
            raise CheckpointError(f"cannot use checkpoints in {self._folder}: {cause}") from error


def digest(model: Decoder) -> str:
    """Tells models apart by their config and their weights, however those are sharded.

    An untrained index is left out, since a device's rounding decides its starting weights.
    """

    def checksum(array: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
        for place in jnp.indices(array.shape, jnp.uint32, sparse=True):
            bits = (bits ^ (bits >> 15)) * (2 * place + 0x2545F491)  # odd, so no bit is lost
        return bits.sum(dtype=jnp.uint32)

    given = nnx.Param if model.index_is_trained else nnx.Not(is_index_parameter)
    sums = jax.jit(lambda state: jax.tree.map(checksum, state))(nnx.state(model, given))
    content = f"{model.config.text}{[int(each) for each in jax.tree.leaves(sums)]}"
    return hashlib.sha256(content.encode()).hexdigest()[:16]

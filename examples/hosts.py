"""Several processes as one run: they start together, the first writes, and an error ends all."""

import contextlib
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jax._src.distributed

_FOREVER = 2**31 - 1  # milliseconds. A collective would time out while the first tokenises.
_meetings = itertools.count()
_state: Any = jax._src.distributed.global_state  # JAX has no public name for its client.


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes, if there are any. No other use of JAX may come first."""
    # Unless a method is named, JAX also looks for a cloud's metadata server.
    method, launched = "deactivate", "1"
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        method, launched = "ompi", os.environ["OMPI_COMM_WORLD_SIZE"]
    elif "SLURM_STEP_NODELIST" in os.environ:  # `srun` sets it, and `sbatch` alone does not
        method, launched = "slurm", os.getenv("SLURM_NTASKS", "1")
    if coordinator or process_id is not None or int(processes or launched) > 1:
        own = coordinator if str(coordinator).startswith(("127.", "localhost:")) else None
        jax.distributed.initialize(
            coordinator, processes, process_id, None, method, coordinator_bind_address=own
        )
        _listener.start()
    if jax.process_index():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def on_first(action: Callable[[], Any] = lambda: None) -> Any:
    """The first process calls `action`, and all wait for its result, which must fit in JSON."""
    if jax.process_count() == 1:
        return action()
    _state.client.wait_at_barrier(key := f"first-{next(_meetings)}", _FOREVER)
    if jax.process_index() == 0:
        _state.client.key_value_set(key, json.dumps(action()))
    return json.loads(_state.client.blocking_key_value_get(key, _FOREVER))


def stop_all(status: int, message: str) -> str:
    """Unless `status` is 0, several processes all print `message` and exit. One gets it back."""
    if _listener.is_alive():
        if status == 0:
            on_first()
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another process was sooner.
            _state.client.key_value_set("end", json.dumps([status, message]))
        _listener.join()
    return message


def _listen() -> None:
    status, message = json.loads(_state.client.blocking_key_value_get("end", _FOREVER))
    if status:
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # A process may have died.
            _state.client.wait_at_barrier("told", 10_000)
        time.sleep(jax.process_index() == 0)  # The others abort if the coordinator goes first.
        os._exit(status)


_listener = threading.Thread(target=_listen, daemon=True)

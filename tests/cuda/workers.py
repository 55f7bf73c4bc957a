"""Runs test programs in several processes at once, so that a hang or a crash fails one test."""

import os
import subprocess
import sys
import time

from tests.cuda import late_loads

SECONDS = 240


def run_side_by_side(commands, implementation, folder, seconds=SECONDS):
    """Runs Python with each list of arguments. Returns a line for each process that failed.

    The first failure ends the others, which could wait for it in a collective for ever.
    """
    # A proxy would be handed the processes' calls to each other.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"}
    environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if implementation == "xla":
        environment["JAX_PLATFORMS"] = "cpu"
    else:
        environment["XLA_FLAGS"] = ""  # The defaults, in place of conftest.py's.

    logs = [folder / f"process{number}.log" for number in range(len(commands))]
    processes, deadline = [], time.monotonic() + seconds
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                command = [sys.executable, *map(str, command)]
                processes.append(
                    subprocess.Popen(command, env=environment, stdout=file, stderr=file)
                )
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses or time.monotonic() > deadline:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    lines = []
    for number, (status, log) in enumerate(zip(statuses, logs, strict=True)):
        text = log.read_text(errors="replace")
        if status != 0:
            ending = "was stopped" if status is None else f"exited with {status}"
            lines.append(f"process {number} {ending}:\n{text[-3000:]}")
        lines += [f"process {number}: {line}" for line in late_loads.warnings_in(text)]
    return lines

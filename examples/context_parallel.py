"""Run train.py with its parameters and sequences split over all GPUs, or simulated CPU devices."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax

import command_line
import train


def main(argv: Sequence[str] | None = None) -> None:
    # Any use of JAX would fix the number of CPU devices, so the mesh's options are read first.
    mesh = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    mesh.add_argument("--data-shards", type=command_line.at_least(1), default=1)
    mesh.add_argument("--sequence-shards", type=command_line.at_least(1))
    data, sequence = vars(mesh.parse_known_args(argv)[0]).values()
    if jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", data * (sequence or max(1, 4 // data)))
    output = Path("runs/parallel")
    arguments = train.parse_arguments(argv, steps=40, batch=None, held_out=1, output=output)
    arguments.sequence_shards = sequence or max(1, jax.device_count() // data)
    print(f"The mesh has {data} data shard(s) and {arguments.sequence_shards} of sequence.")
    train.train(arguments)


if __name__ == "__main__":
    command_line.run(main)

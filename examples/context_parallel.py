"""Run train.py with its parameters and sequences split over a mesh of devices.

It uses all GPUs, or simulated CPU devices where there are none. The losses are those of one device.
"""

from collections.abc import Sequence
from pathlib import Path

import jax

import command_line
import train

SIMULATED_DEVICES = 4


def main(argv: Sequence[str] | None = None) -> None:
    parser = train.make_parser(__doc__)
    parser.set_defaults(steps=40, held_out=1, sequence_shards=None, output=Path("runs/parallel"))
    arguments = parser.parse_args(argv)
    data_shards, sequence_shards = arguments.data_shards, arguments.sequence_shards

    # Any other use of JAX would fix the number of CPU devices.
    if jax.config.jax_num_cpu_devices < 0:
        wanted = data_shards * (sequence_shards or max(1, SIMULATED_DEVICES // data_shards))
        jax.config.update("jax_num_cpu_devices", wanted)
    arguments.sequence_shards = sequence_shards or max(1, jax.device_count() // data_shards)
    for name, default in (train.defaults() | {"batch": data_shards}).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)

    print(f"The mesh has {data_shards} data shard(s) and {arguments.sequence_shards} of sequence.")
    train.train(arguments)


if __name__ == "__main__":
    command_line.run(main)

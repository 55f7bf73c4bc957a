"""Loading and saving on a mesh of two processes. This file is also their program."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jax_msa import models
from jax_msa.models import saving


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.slow
def test_two_processes_save_what_one_does_and_fail_together(model, tmp_path):
    models.save_pretrained(model, tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", __name__, str(tmp_path), str(port)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, rank], env=environment, cwd=root) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def main(folder, port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        model = models.from_pretrained(folder / "one")
    assert model.blocks.up.kernel[...].addressable_data(0).shape == (2, 16, 12)
    models.save_pretrained(model, folder / "two")
    assert (folder / "two/config.json").exists()

    def full_disk(*_):
        raise OSError("No space left on device")

    saving.SHARD_BYTES, saving._write_tensors = 1, full_disk  # It fails with tensors yet to gather.
    with pytest.raises(OSError, match=["No space", "could not write"][rank]):
        models.save_pretrained(model, folder / "two")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))

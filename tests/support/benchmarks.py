"""Runs the benchmarks that compile for GPUs that are not there."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT


def row_for_absent_gpus(script, *arguments):
    """The JSON line that a script prints. It gets its own process, since it must start JAX."""
    pytest.importorskip("jax_plugins", reason="needs JAX's CUDA plugin")
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    return json.loads(subprocess.check_output(command))

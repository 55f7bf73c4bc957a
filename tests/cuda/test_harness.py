"""The GPU suites' own machinery notices what it is there to notice."""

import subprocess
import sys

import numpy as np
import pytest

from tests.cuda import comparison, late_loads, workers
from tests.support import ROOT, cases


@pytest.mark.parametrize("wrong", [0, np.nan])
def test_one_wrong_token_in_a_thousand_is_a_fault(wrong):
    expected = {"d_key": cases.normal(0, (1000, 64))}
    actual = {"d_key": expected["d_key"] * 1.01}
    assert comparison.faults(actual, expected) == []
    actual["d_key"][500] = wrong
    (line,) = comparison.faults(actual, expected)
    assert "d_key" in line


def test_a_process_that_fails_or_hangs_is_reported(tmp_path):
    hang, fail = ["-c", "import time; time.sleep(600)"], ["-c", "raise SystemExit('why')"]
    assert workers.run_side_by_side([hang, fail], "xla", tmp_path) == [
        "process 0 was stopped:\n",
        "process 1 exited with 1:\nwhy\n",
    ]
    assert workers.run_side_by_side([hang], "xla", tmp_path, seconds=0.1)


def test_a_kernel_that_loads_late_fails_its_test(pytestconfig, tmp_path):
    assert pytestconfig.pluginmanager.has_plugin(late_loads.__name__)
    assert any(late_loads.WARNING in path.read_text() for path in ROOT.glob("csrc_bindings/*.cc"))

    warn = f"import os; os.write(2, b'{late_loads.WARNING}')"
    lines = workers.run_side_by_side([["-c", warn]], "xla", tmp_path)
    assert lines == [f"process 0: {late_loads.WARNING}"]

    (path := tmp_path / "test_two.py").write_text(f"def test_a(): {warn}\ndef test_b(): pass")
    command = [sys.executable, "-m", "pytest", "-q", "-p", late_loads.__name__, path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 1 passed" in result.stdout

"""A pytest plugin that fails any test in which the launcher loaded a kernel in mid-program.

Such a load gives the right result on one GPU, but can deadlock with a collective on several.
"""

import pytest

WARNING = "XLA did not prepare the kernel"  # printed by csrc_bindings/launch.cc


def warnings_in(text):
    return [line for line in text.splitlines() if WARNING in line]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.when == "call" and report.passed and (lines := warnings_in(report.capstderr)):
        report.outcome = "failed"
        report.longrepr = "\n".join(["The test passed, but the launcher warned:", *lines])
    return report

"""The functions and the layer inside programs that XLA rewrites, against the jnp implementation.

.ci/gpu runs these under XLA's default flags.
"""

import jax
import pytest

from tests.cuda import comparison, rewritten_programs
from tests.cuda.tuned import tuned
from tests.support import cases, judge

FIRST, *OTHERS = rewritten_programs.PROGRAMS
# With several rounds, the accumulators pass through a loop, which XLA rewrites in other ways.
ALSO_IN_ROUNDS = {
    "stacked_key_and_value",
    "deterministic_on_slices",
    "warmup_on_slices",
    "queries_in_chunks",
    "equal_calls_side_by_side",
    "scan_over_stacked_keys",
    "layers_in_a_scan_with_remat",
}
assert rewritten_programs.PROGRAMS.keys() >= ALSO_IN_ROUNDS


@pytest.mark.parametrize("name", [FIRST, *map(cases.kernel_variant, OTHERS)])
def test_a_rewritten_program(name, implementation, pytestconfig):
    configuration = comparison.CONFIGURATIONS[implementation]

    def trace():
        jitted, inputs = rewritten_programs.prepare(name, configuration, implementation)
        return jitted.trace(inputs), inputs

    traces = {"one round": trace()}
    if implementation == "cuda" and name in ALSO_IN_ROUNDS:
        with tuned(ROUND_BYTES=1 << 20):
            traces["several rounds"] = trace()
        assert len({str(traced.jaxpr) for traced, _ in traces.values()}) == 2
    if pytestconfig.getoption("--compile-kernels"):
        pytest.skip("its kernels are compiled")

    expected, lines = rewritten_programs.expected_results(name, configuration), []
    for label, (traced, inputs) in traces.items():
        actual = traced.lower().compile()(jax.device_put(inputs))
        lines += [f"{label}: {line}" for line in comparison.faults(actual, expected)]
    judge.report(lines)

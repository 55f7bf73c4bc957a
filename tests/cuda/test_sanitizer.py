"""Steps small enough for compute-sanitizer, which reach every kernel with ragged edges.

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --error-exitcode 1 \
        --report-api-errors explicit python -m pytest tests/cuda/test_sanitizer.py

That allocator gives each argument and result an allocation of its own, so that memcheck sees an
access just outside one. For shared memory use `--tool racecheck --kernel-name kns=msa_`.
docs/design.md says which version of the tool to use, and why only explicit API errors count.
"""

import numpy as np
import pytest

from jax_msa.primitives import Visibility
from tests.cuda import test_filtering, test_ring_kernels
from tests.cuda.test_filtering import forced  # noqa: F401
from tests.cuda.tuned import tuned
from tests.support import cases, judge
from tests.support.configurations import BY_NAME, GROUP4

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("operation", ["sparse", "warmup"])
@pytest.mark.parametrize("configuration", [GROUP4, BY_NAME["group2"], BY_NAME["head256"]])
def test_small_packed_step(configuration, operation):
    """TMA gathers groups of four or more, and threads gather groups of two."""
    case = cases.draw(configuration, 1, 75, 701, segment_ids=cases.documents([3, 677, 21]))
    judge.check(case, cases.run(operation, case, "cuda"))


@pytest.mark.parametrize("configuration", [GROUP4, BY_NAME["group2"], BY_NAME["head256"]])
def test_small_decoding_step(configuration):
    """Selection is split and merged. A document starts among the queries, and the cache ends."""
    segment_ids, offsets = cases.documents([3, 677, 21], [701]), np.array([678, 698], np.int32)
    case = cases.draw(configuration, 2, 3, 701, segment_ids=segment_ids, query_offset=offsets)
    judge.check(case, cases.run("sparse", case, "cuda"))


@pytest.mark.parametrize("configuration", [BY_NAME["shared_index"]])
def test_small_ring_step(configuration):
    """Runs cut blocks, and neighbours share some of theirs. Two KV heads share an index head."""
    case = test_ring_kernels.draw(configuration, configuration.block_size + 5)
    test_ring_kernels.check(test_ring_kernels.with_blocks(case))


@pytest.mark.parametrize("configuration", [GROUP4, BY_NAME["group7"]])
def test_small_step_in_runs(configuration):
    """The main branch has a list of its own, and the second row writes partials."""
    case = cases.draw(configuration, 2, 75, 701)
    case.value[1, 3] *= 2.0**-30
    with tuned(CACHED_SUM_BYTES=20_000):
        judge.check(case, cases.run("sparse", case, "cuda"))


@pytest.mark.usefixtures("forced")
def test_small_filtered_selection():
    position = np.arange(9990, 10_002, dtype=np.int32).reshape(2, 6)
    visibility = Visibility(np.full_like(position, -5), position)
    assert test_filtering.settled_share(*test_filtering.draw("zeros", 6, 9999), visibility) > 0.5

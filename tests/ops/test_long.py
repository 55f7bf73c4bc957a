"""Long sequences, many random cases and a soak. Run with `pytest -m long --long`."""

import resource
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import cases, judge, reference, sampled
from tests.support.configurations import BY_NAME, GROUP4, GROUP16, M3, SMALL

pytestmark = [pytest.mark.gpu, pytest.mark.long]

K, MIB, GIB = 2**10, 2**20, 2**30
PACKING = [100, 60_000, 1, 781, 1267, 30_001, *[333] * 20, 12_345]
PACKING.append(128 * K - sum(PACKING))


def compile_step(operation, outline, implementation):
    """The step for a case of this outline. Skips if it does not fit in the GPU's memory."""
    step = cases.step.lower(operation, outline, implementation).compile()
    used = step.memory_analysis()
    needed = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    if jax.default_backend() == "cpu":
        pytest.skip("its kernels are compiled")
    available = jax.devices()[0].memory_stats()["bytes_limit"]
    if needed + GIB // 2 > available:
        pytest.skip(f"the step needs {needed / GIB:.1f} GiB, and there are {available / GIB:.1f}")
    return step


def choose_windows(configuration, tokens, lengths):
    """The first and last tokens, the middle, a document's start, and element 2^31 of the query."""
    overflow = 2**31 // (configuration.query_heads * configuration.head_size)
    centres = [tokens // 2, tokens // 3, overflow, sum((lengths or [])[:2])]
    inner = {centre - sampled.WINDOW // 2 for centre in centres if K <= centre < tokens - K // 2}
    return [0, *inner, tokens - 2 * sampled.WINDOW, tokens - sampled.WINDOW]


@pytest.mark.parametrize(
    ("operation", "configuration", "tokens", "lengths", "implementation"),
    [
        pytest.param("sparse", M3, 128 * K, None, "cuda", id="m3_128k"),
        pytest.param("sparse", M3, 128 * K, PACKING, "cuda", id="m3_128k_packed"),
        pytest.param("warmup", M3, 32 * K, None, "cuda", id="m3_32k_warmup"),
        pytest.param("sparse", M3, 260 * K + 64, None, "cuda", id="m3_260k"),
        pytest.param("sparse", SMALL, 1024 * K, None, "cuda", id="small_1m"),
        pytest.param("sparse", M3, 1024 * K, None, "cuda", id="m3_1m"),
        pytest.param("sparse", M3, 260 * K + 64, None, "xla", id="xla_260k"),
    ],
)
def test_sampled_rows_and_keys(operation, configuration, tokens, lengths, implementation):
    outline = sampled.outline(configuration, tokens, packed=bool(lengths))
    step = compile_step(operation, outline, implementation)
    case = sampled.draw(configuration, tokens, lengths)
    judge.report(sampled.faults(case, step(case), choose_windows(configuration, tokens, lengths)))


def test_a_block_that_every_token_picks_is_right_and_no_slower():
    tokens = 32 * K
    step = compile_step("sparse", sampled.outline(M3, tokens), "cuda")
    plain = sampled.draw(M3, tokens)
    hot = plain.replace(
        index_query=plain.index_query.at[..., 0].set(4),
        index_key=plain.index_key.at[0, 0, 0, 0].set(32),
    )

    def seconds(case):
        begin = time.perf_counter()
        jax.block_until_ready(step(case))
        return time.perf_counter() - begin

    plain_time, hot_time = np.median([[seconds(plain), seconds(hot)] for _ in range(9)], axis=0)
    results = step(hot)
    assert (results["blocks"][..., 0] == 0).all()
    lines = sampled.faults(hot, results, choose_windows(M3, tokens, None))
    if hot_time > 1.15 * plain_time:
        lines.append(f"the step takes {hot_time:.4f} s, and {plain_time:.4f} s with no hot block")
    judge.report(lines)


def random_case(configuration, queries, keys, given, seed):
    """Everything that is a run-time value varies with the seed."""
    rng = np.random.default_rng(seed)
    packings = [cases.random_lengths(rng, keys, configuration.block_size) for _ in range(2)]
    offset = rng.integers(0, keys - queries + 1, 2).astype(np.int32)
    case = cases.draw(configuration, 2, queries, keys, seed=seed)
    case = case.replace(segment_ids=cases.documents(*packings), query_offset=offset)
    if rng.random() < 0.3:  # A few keys that every query likes.
        case.index_query[..., 0] = 3
        case.index_key[:, rng.integers(keys, size=2), :, 0] = 12
    for row, end in enumerate(offset + queries):
        case.key[row, end:] = case.value[row, end:] = case.index_key[row, end:] = np.nan
    return case.replace(block_indices=cases.random_indices(case, seed)) if given else case


def jnp_step_in_float32(operation, case):
    def widen(x):
        return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return cases.step(operation, jax.tree.map(widen, case), "xla")


@pytest.mark.parametrize(
    ("operation", "configuration", "queries", "keys", "given"),
    [
        ("sparse", GROUP16, 77, 1100, False),
        ("sparse", GROUP4, 190, 901, False),
        ("sparse", GROUP4, 190, 901, True),
        ("sparse", BY_NAME["group1"], 555, 555, False),
        ("sparse", BY_NAME["group3"], 130, 1300, False),
        ("warmup", GROUP4, 190, 901, False),
    ],
)
def test_random_cases_against_jnp(operation, configuration, queries, keys, given):
    jnp_step = jax.jit(jnp_step_in_float32, static_argnums=0, compiler_options=sampled.UNTUNED)
    lines = []
    for seed in range(50):
        case = random_case(configuration, queries, keys, given, seed)
        results, found = cases.run(operation, case, "cuda"), []
        if "blocks" in results:
            found = judge.case_selection_faults(case, results["blocks"])
            case = case.replace(block_indices=results["blocks"])
        expected = jax.device_get(jnp_step(operation, case))
        found += judge.faults(results, expected, None, configuration.dtype)
        lines += [f"seed {seed}: {line}" for line in found]
    judge.report(lines[:40])


def test_float16_probabilities_keep_their_precision_over_many_keys():
    """Each is about 4e-6 here, which float16 holds to six bits."""
    case = cases.draw(BY_NAME["group6"], 1, 128, 256 * K)
    case = case.replace(d_out=case.d_out * np.float16(256), d_loss=case.d_loss * 1024)
    results = cases.run("warmup", case, "cuda")
    jnp_step = jax.jit(jnp_step_in_float32, static_argnums=0, compiler_options=sampled.UNTUNED)
    for name, expected in jax.device_get(jnp_step("warmup", case)).items():
        error = np.linalg.norm(results[name] - expected) / np.linalg.norm(expected)
        assert error < 6e-4, name


def test_float16_holds_a_whole_group_on_one_key():
    configuration = BY_NAME["group32"]._replace(dtype=jnp.float16)
    case = cases.draw(configuration, 1, 200)  # Every head of the first token has only one key.
    judge.check(case, cases.run("sparse", case, "cuda"))


def test_soak_of_1000_steps():
    tokens, rng = 4 * K, np.random.default_rng(0)
    first = cases.draw(GROUP4, 1, tokens, segment_ids=cases.documents([tokens]))
    expected = cases.run("sparse", first, "cuda")
    own = reference.own_blocks(first)
    judge.report(judge.invalid_selection_faults(GROUP4, expected["blocks"], own))
    case = jax.device_put(first)

    def memory_after(steps):
        """Bytes in use on the device, and resident on the host."""
        for _ in range(steps):
            segment_ids = cases.documents(cases.random_lengths(rng, tokens, GROUP4.block_size))
            jax.block_until_ready(
                cases.step("sparse", case.replace(segment_ids=segment_ids), "cuda")
            )
        time.sleep(0.1)  # The last step's buffers are released in the background.
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return jax.devices()[0].memory_stats()["bytes_in_use"], pages * resource.getpagesize()

    (device_early, host_early), (device_late, host_late) = memory_after(100), memory_after(900)
    assert device_late <= device_early
    assert host_late - host_early < 16 * MIB
    last = cases.run("sparse", first, "cuda")
    forward = {name: last[name] for name in ("out", "loss", "blocks")}
    judge.check_identical(forward, expected, without=judge.GRADIENTS)
    expected = {name: x.astype(np.float32) for name, x in expected.items()}
    judge.report(judge.faults(last, expected, None, GROUP4.dtype))

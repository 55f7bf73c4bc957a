"""Seeded properties that hold at any shape, packing and offset; float16's range; repeatability."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_msa.kernels import abi
from tests.support import cases, judge, reference
from tests.support.cases import kernel_variant
from tests.support.configurations import BY_NAME, GROUP4, GROUP16

SEEDS = range(4)
OF_QUERIES = ("query", "index_query", "d_out", "d_loss")
OF_KEYS = ("key", "value", "index_key")
KEY_GRADIENTS = tuple(f"d_{name}" for name in OF_KEYS)

# Blocks of 64 keep short sequences sparse.
shapes = pytest.mark.parametrize(
    ("operation", "configuration", "tokens"),
    [
        ("sparse", BY_NAME["group1"], 700),
        kernel_variant("sparse", BY_NAME["group7"], 1028),
        kernel_variant("sparse", BY_NAME["group3"], 1156),
        kernel_variant("sparse", GROUP16, 900),
        ("warmup", BY_NAME["group1"], 700),
        kernel_variant("warmup", BY_NAME["group6"], 388),
    ],
)


def draw_packed(configuration, tokens, seed):
    rng = np.random.default_rng(seed)
    lengths = cases.random_lengths(rng, tokens, configuration.block_size)
    if seed == 0:
        lengths = [11, tokens - 11]  # One document is surely longer than the budget.
    segment_ids = cases.documents(lengths)
    return cases.draw(configuration, 1, tokens, seed=seed, segment_ids=segment_ids), lengths, rng


def disagreements(actual, expected, configuration):
    """Selections must be equal, and the rest equal but for rounding."""
    judge.check_identical(
        {"blocks": actual.get("blocks", 0)}, {"blocks": expected.get("blocks", 0)}
    )
    expected = {name: x.astype(np.float32) for name, x in expected.items()}
    return judge.faults(actual, expected, None, configuration.dtype)


@shapes
def test_packing_changes_no_document(operation, configuration, tokens, implementation):
    """A document is moved to the front, and what then follows it is one more document."""
    for seed in SEEDS:
        case, lengths, rng = draw_packed(configuration, tokens, seed)
        packed = cases.run(operation, case, implementation)
        for index in {np.argmax(lengths), rng.integers(len(lengths))}:
            start, length = sum(lengths[:index]), lengths[index]
            moved = {x: np.roll(getattr(case, x), -start, axis=1) for x in OF_QUERIES + OF_KEYS}
            moved["segment_ids"] = cases.documents([length, tokens - length])
            alone = cases.run(operation, case.replace(**moved), implementation)
            actual = {name: x[:, start : start + length] for name, x in packed.items()}
            expected = {name: x[:, :length] for name, x in alone.items()}
            judge.report(disagreements(actual, expected, configuration))


def test_selecting_every_block_is_dense_attention(implementation):
    configuration = BY_NAME["group2_top64"]
    for seed in SEEDS:
        case, _, _ = draw_packed(configuration, 700, seed)
        results = cases.run("sparse", case, implementation)
        judge.report(judge.faults(results, *judge.references(case, None), configuration.dtype))


def forward_results(results, tokens):
    return {x: results[x][:, :tokens] for x in ("out", "loss", "blocks") if x in results}


@shapes
def test_later_tokens_never_change_earlier_results(
    operation, configuration, tokens, implementation
):
    for seed in SEEDS:
        case, _, rng = draw_packed(configuration, tokens, seed)
        other, _, _ = draw_packed(configuration, tokens, seed + 100)
        cut = rng.integers(1, tokens)
        changed = jax.tree.map(
            lambda x, y, cut=cut: np.concatenate([x[:, :cut], y[:, cut:]], axis=1), case, other
        )
        same_blocks = case.replace(query=changed.query, key=changed.key, value=changed.value)
        before, after, after_same_blocks = (
            cases.run(operation, x, implementation) for x in (case, changed, same_blocks)
        )
        assert (before["out"][:, cut:] != after["out"][:, cut:]).any()
        judge.check_identical(forward_results(after_same_blocks, cut), forward_results(before, cut))
        judge.report(
            disagreements(forward_results(after, cut), forward_results(before, cut), configuration)
        )
        # What a tile's tokens select decides which kernel sums each block, and so the rounding.
        if (operation, implementation) == ("sparse", "cuda"):
            heads = max(configuration.kv_heads, configuration.index_heads)
            cut -= cut % abi.tile_tokens(configuration.query_heads // heads)
        judge.check_identical(forward_results(after, cut), forward_results(before, cut))


@shapes
def test_prefill_in_chunks_equals_prefill_at_once(operation, configuration, tokens, implementation):
    size = tokens // 4
    for seed in SEEDS:
        case, _, _ = draw_packed(configuration, tokens, seed)
        chunks = []
        for offset in range(0, tokens, size):
            fields = {name: getattr(case, name)[:, offset : offset + size] for name in OF_QUERIES}
            for name in OF_KEYS:
                fields[name] = getattr(case, name).copy()
                fields[name][:, offset + size :] = np.nan
            chunk = case.replace(query_offset=np.int32(offset), **fields)
            chunks.append(cases.run(operation, chunk, implementation))
        joined = {name: np.concatenate([x[name] for x in chunks], axis=1) for name in chunks[0]}
        for name in KEY_GRADIENTS:
            joined[name] = sum(x[name].astype(np.float32) for x in chunks)
        at_once = cases.run(operation, case, implementation)
        judge.report(disagreements(joined, at_once, configuration))


def underflow_faults(loss_scale, compute):
    """Judges `compute(case)` at the cotangents that a scaled mean over 128K tokens gives.

    The references run on cotangents of size one, where nothing underflows, and are scaled after.
    So only the rounding of the final result may underflow.
    """
    unit = loss_scale / 2**17 / 32  # A token's own loss has a gradient of about 1/32 a channel.
    case = cases.draw(BY_NAME["group6"], 1, 256, 2048)
    for query, key in ((case.query, case.key), (case.index_query, case.index_key)):
        query /= 8  # The logits stay as they were, and the queries' gradients stay in range.
        key *= 8
    small = case.replace(d_out=case.d_out * np.float16(unit), d_loss=case.d_loss * unit)
    results = compute(small)
    case = case.replace(d_out=small.d_out / np.float16(unit))
    exact, rough = (
        {name: x * unit for name, x in each.items()}
        for each in judge.references(case, results.get("blocks"))
    )
    gradients = {name: results[name] for name in judge.GRADIENTS}
    return judge.faults(gradients, exact, rough, jnp.float16, unit, without=("out", "loss"))


@pytest.mark.parametrize("operation", ["sparse", kernel_variant("warmup")])
@pytest.mark.parametrize("loss_scale", [2**10, 2**15])
def test_float16_gradients_do_not_underflow(loss_scale, operation, implementation):
    judge.report(underflow_faults(loss_scale, lambda x: cases.run(operation, x, implementation)))


def test_plain_float16_arithmetic_would_underflow():
    def plain(case):
        blocks = reference.select(case)
        return reference.attend(case, blocks, np.float16) | {"blocks": blocks}

    assert any(line.startswith("d_index_query[") for line in underflow_faults(2**10, plain))


@jax.jit
def differing_bits(first, second):
    """Whether each array differs from its namesake in any bit."""

    def bits(x):
        return jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))

    return jax.tree.map(lambda x, y: (bits(x) != bits(y)).any(), first, second)


def unrepeatable(operation, case, implementation, deterministic):
    """The first run's results, and the names of those that any later run changes."""
    case = jax.device_put(case)
    first = cases.step(operation, case, implementation, deterministic)
    runs = [
        differing_bits(first, cases.step(operation, case, implementation, deterministic))
        for _ in range(99 if implementation == "cuda" else 1)
    ]
    return jax.device_get(first), {x for run in jax.device_get(runs) for x in run if run[x]}


@pytest.mark.parametrize(
    ("operation", "configuration"),
    [kernel_variant("sparse", GROUP16), ("sparse", GROUP4), kernel_variant("warmup", GROUP4)],
)
def test_deterministic_gradients_repeat_bitwise(operation, configuration, implementation):
    """In the second row three blocks are hot, so that their queries are split up on a GPU."""
    tokens = 8192 if implementation == "cuda" else 640
    case = cases.draw(configuration, 2, tokens)
    case.index_query[1, ..., 0] = 4
    case.index_key[1, :384:128, 0, 0] = 32
    results, changed = unrepeatable(operation, case, implementation, deterministic=True)
    assert changed == set()
    assert all(np.isfinite(x).all() and x.any() for x in results.values())
    if operation == "sparse":
        assert (results["blocks"][1, 384:, :, :3] == [0, 1, 2]).all()


@pytest.mark.kernel_variant
@pytest.mark.parametrize(
    ("operation", "configuration"),
    [("sparse", GROUP4), ("warmup", GROUP4), ("sparse", BY_NAME["head256"])],
)
def test_deterministic_gradients_are_right(operation, configuration, implementation):
    case = cases.draw_window(configuration)
    judge.check(case, cases.run(operation, case, implementation, deterministic=True))


@pytest.mark.kernel_variant
def test_deterministic_gradients_are_right_in_float16(implementation):
    case = cases.draw_window(BY_NAME["group6"])
    judge.check(case, cases.run("sparse", case, implementation, deterministic=True))


@pytest.mark.kernel_variant
@pytest.mark.parametrize(
    ("operand", "gradient"), [("key", "d_value"), ("index_key", "d_index_key")]
)
def test_deterministic_gradients_do_not_hide_a_nan(operand, gradient, implementation):
    case = cases.draw(GROUP4, 1, 200)
    getattr(case, operand)[0, 5] = np.nan
    results = cases.run("sparse", case, implementation, deterministic=True)
    assert np.isnan(np.asarray(results[gradient], np.float32)).any()


@pytest.mark.kernel_variant
def test_results_always_repeat_bitwise(implementation):
    case = cases.draw(GROUP4, 1, 8192 if implementation == "cuda" else 640)
    results, changed = unrepeatable("sparse", case, implementation, deterministic=False)
    assert changed & {"out", "loss", "blocks"} == set()
    own = reference.own_blocks(case)
    judge.report(judge.invalid_selection_faults(GROUP4, results["blocks"], own))

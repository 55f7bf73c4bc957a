"""Inputs at the edges: tiny budgets, odd documents, ties, NaN, malformed ids and huge logits.

The kernels' arrays past 2^31 elements and speed on hot blocks are in test_long.py, and wrong
layouts and mixed dtypes in test_errors.py.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_msa import block_sparse_attention
from jax_msa.primitives import Visibility
from jax_msa.xla.tiles import for_each_tile
from tests.support import cases, judge, reference
from tests.support.cases import kernel_variant
from tests.support.configurations import BY_NAME, GROUP4, GROUP16

narrow_and_wide = pytest.mark.parametrize(
    "configuration", [BY_NAME["group1"], kernel_variant(GROUP4)]
)
both_modes = pytest.mark.parametrize("operation", ["sparse", "warmup"])


@pytest.mark.parametrize("tokens", [1, 129, kernel_variant(400)])
def test_fewer_tokens_than_the_budget_give_dense_attention(tokens, implementation):
    case = cases.draw(GROUP4, 1, tokens)
    results = cases.run("sparse", case, implementation)
    judge.report(judge.faults(results, *judge.references(case, None), GROUP4.dtype))


def test_a_budget_of_one_is_the_own_block(implementation):
    case = cases.draw_window(GROUP4._replace(top_k_blocks=1))
    results = cases.run("sparse", case, implementation)
    assert (results["blocks"] == reference.own_blocks(case)[..., None, None]).all()
    judge.check(case, results)


@narrow_and_wide
@both_modes
def test_documents_of_any_length_and_number(operation, configuration, implementation):
    for lengths in ([781, 1267], [1] * 2048, [1, 2, 3] * 341 + [2]):
        case = cases.draw(configuration, 1, 2048, segment_ids=cases.documents(lengths))
        judge.check(case, cases.run(operation, case, implementation))


def test_no_segment_id_is_special(implementation):
    case = cases.draw_window(GROUP4)
    renamed = np.array([-1, 2**31 - 1, 0], np.int32)[case.segment_ids]
    actual = cases.run("sparse", case.replace(segment_ids=renamed), implementation)
    judge.check(case, actual)


def test_each_index_head_has_its_own_selection(implementation):
    case = cases.draw_window(GROUP4)
    for head in range(4):  # Only this head likes one key of the block with its number.
        case.index_query[:, :, :, head] = 8 * (np.arange(4) == head)
        case.index_key[0, 37 + 128 * head + 5, 0, head] = 16
    results = cases.run("sparse", case, implementation)
    assert (results["blocks"][0] == np.arange(4)[:, None]).any(-1).all()
    judge.check(case, results)


def test_equal_scores_select_the_lowest_blocks_under_every_transformation(implementation):
    case = cases.draw(GROUP4, 1, 100, 1000)
    case = case.replace(index_key=np.ones_like(case.index_key))
    attend = functools.partial(cases.forward, "sparse", implementation=implementation)

    @jax.jit
    def variants(case):
        steps = [cases.differentiate(x, case) for x in (attend, jax.checkpoint(attend))]
        return cases.select(case, implementation), attend(case), steps

    blocks, forward, steps = jax.device_get(variants(case))
    assert (blocks == [0, 1, 2, 7]).all()
    expected = judge.references(case, blocks)
    judge.report(judge.faults(forward, *expected, GROUP4.dtype, without=judge.GRADIENTS))
    judge.report([line for x in steps for line in judge.faults(x, *expected, GROUP4.dtype)])


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_scores_that_are_not_finite_give_valid_ids(poison, implementation):
    case = cases.draw_window(GROUP4)
    case.index_query[0, ::3, 1] = poison  # Every score of a row.
    case.index_query[0, 1::3, 2, 0] = poison  # Infinities of both signs.
    case.index_key[0, 165:293] = poison  # A whole block.
    case.index_key[:, ::190, 0, 5] = poison
    results = cases.run("sparse", case, implementation)
    blocks = results.pop("blocks")
    judge.report(judge.invalid_selection_faults(GROUP4, blocks, reference.own_blocks(case)))
    poisoned = ("loss", "d_index_query", "d_index_key")
    main = {name: x for name, x in results.items() if name not in poisoned}
    judge.check(cases.draw_window(GROUP4).replace(block_indices=blocks), main, without=poisoned)


@pytest.mark.parametrize("operation", ["sparse", "block_sparse"])
def test_malformed_given_ids(operation, implementation):
    case = cases.draw_window(GROUP4)
    blocks = cases.random_indices(case)
    malformed = [-1, -2, -(2**31), 8, 2**24, 2**25, 2**25 + 1, 2**31 - 1]  # 2^25 * 128 wraps to 0.
    rng = np.random.default_rng(0)
    blocks = np.where(rng.random(blocks.shape) < 0.3, rng.choice(malformed, blocks.shape), blocks)
    blocks[:, 10:20] = 0
    blocks[:, 20:30] = [-1, 2**31 - 1, 7, -5]
    case = case.replace(block_indices=blocks.astype(np.int32))
    if operation == "block_sparse":
        case = cases.as_block_sparse(case, case.block_indices)
    results = cases.run(operation, case, implementation)
    judge.check(case, results)
    for name in {"out", "loss", "lse", "d_query", "d_index_query"} & set(results):
        assert (results[name][:, 20:30] == (-np.inf if name == "lse" else 0)).all(), name


def test_no_row_has_a_key(implementation):
    case = cases.draw_window(GROUP4).replace(block_indices=np.full((2, 200, 4, 4), -1, np.int32))
    results = cases.run("sparse", case, implementation)
    assert [name for name, x in results.items() if x.any()] == []


@both_modes
def test_nan_in_the_tail_of_a_cache_has_no_effect(operation, implementation):
    case = cases.draw_window(GROUP4).replace(query_offset=np.array([700, 0], np.int32))
    for x in (case.key, case.value, case.index_key):
        x[0, 900:], x[1, 200:] = np.nan, np.nan
    judge.check(case, cases.run(operation, case, implementation))


@both_modes
def test_nan_in_scratch_memory_has_no_effect(operation, implementation):
    """A step on NaN leaves NaN in every buffer that the next run of that step is handed."""
    case = cases.draw_window(GROUP4)
    floats = (*cases.OPERANDS, "d_out", "d_loss")
    dirty = case.replace(
        segment_ids=np.zeros_like(case.segment_ids),
        **{name: np.full_like(getattr(case, name), np.nan) for name in floats},
    )
    for _ in range(2):
        assert np.isnan(cases.run(operation, dirty, implementation)["d_key"][0, :800]).any()
    judge.check(case, cases.run(operation, case, implementation))


@narrow_and_wide
def test_every_token_picks_the_first_block(configuration, implementation):
    case = cases.draw(configuration, 1, 2048, segment_ids=cases.documents([2048]))
    case.index_query[..., 0] = 4
    case.index_key[0, 0, :, 0] = 32
    results = cases.run("sparse", case, implementation)
    assert (results["blocks"][..., 0] == 0).all()
    judge.check(case, results)


def test_a_hot_block_costs_the_jnp_implementation_no_more_tiles():
    """Tiles are all of one size, so their number stands for its time."""
    tokens = np.arange(8192, dtype=np.int32)[None]
    visibility = Visibility(np.zeros_like(tokens), tokens)

    def tiles(other):
        blocks = np.stack([other, tokens // 128], axis=-1)[:, :, None].astype(np.int32)
        sizes = {"index_heads": 1, "key_count": tokens.size, "block_size": 128}
        return for_each_tile(lambda count, _: count + 1, np.int32(0), blocks, visibility, **sizes)

    earlier = np.random.default_rng(0).integers(np.maximum(tokens // 128, 1))
    hot, spread = (tiles(np.where(tokens < 128, -1, other)) for other in (0, earlier))
    assert 0 < hot <= spread


@pytest.mark.long
def test_jnp_reads_keys_past_element_2_to_the_31():
    """Needs about 5 GiB, and no GPU."""
    case = cases.draw(BY_NAME["group2"], 1, 256, 1024)
    blocks, filler = cases.random_indices(case), 2**23

    @functools.partial(jax.jit, static_argnums=3)
    def attend(query, key, blocks, filler):
        key = jax.lax.optimization_barrier(jnp.pad(key, [(0, 0), (filler, 0), (0, 0), (0, 0)]))
        blocks = jnp.where(blocks < 0, -1, blocks + filler // 128)
        return block_sparse_attention(query, key, key, blocks, implementation="xla")

    far, near = (attend(case.query, case.key, blocks, each) for each in (filler, 0))
    assert near.any()
    judge.check_identical({"out": np.asarray(far)}, {"out": np.asarray(near)})


@pytest.mark.parametrize(
    ("operation", "configuration"),
    [("sparse", GROUP4), ("warmup", GROUP4), kernel_variant("sparse", GROUP16)],
)
def test_logits_of_200(operation, configuration, implementation):
    """The products are multiples of 16, which bfloat16 holds, so the judge's bound stays tight."""
    case = cases.draw_window(configuration)
    rng = np.random.default_rng(0)
    for query, key in ((case.query, case.key), (case.index_query, case.index_key)):
        for x in (query, key):
            x[...] = rng.choice([-1, 0, 1], x.shape, p=[0.1, 0.8, 0.1])
        query[..., 0] = rng.choice([-14, 14], query.shape[:-1])
        query *= 16
        key[0, ..., 0] = rng.choice([-10, 10], key.shape[1:-1])
        key[1, ..., 0] = 10  # Here a row's logits are all near 200, or all near -200.
    judge.check(case, cases.run(operation, case, implementation))


def test_x64_changes_nothing(implementation):
    case = cases.draw_window(GROUP4)
    wide = {name: x.astype(np.int64) for name, x in case.placement.items()}
    wide["segment_ids"] <<= 32  # Narrowed to 32 bits, these would all be equal.
    with jax.enable_x64():
        results = cases.run("sparse", case.replace(**wide), implementation)
    judge.check(case, results)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_ids_of_other_integer_types(dtype, implementation):
    case = cases.draw_window(GROUP4)
    blocks = cases.random_indices(case).astype(dtype)  # As uint8, -1 is 255: a future block.
    if dtype == np.int64:
        blocks[:, ::2, :, 0] = 2**32  # Narrowed to 32 bits, this would be block 0.
    case = case.replace(block_indices=blocks, segment_ids=case.segment_ids.astype(dtype))
    with jax.enable_x64(dtype == np.int64):
        results = jax.jit(lambda case: cases.forward("sparse", case, implementation))(case)
    judge.check(case, results, without=judge.GRADIENTS)


def test_numpy_arrays_as_arguments(implementation):
    """The arguments reach the operation as they are: int64, strided, and not traced."""
    case = cases.draw(GROUP4, 1, 30, 300, query_offset=np.array([200]))
    blocks = cases.random_indices(case).astype(np.int64)
    blocks[:, ::2, :, 0] = 2**32
    case = case.replace(
        key=case.key[:, ::-1],
        segment_ids=cases.documents([20, 280]).astype(np.int64) << 32,
        block_indices=blocks,
    )
    results = jax.jit(lambda: cases.forward("sparse", case, implementation))()
    judge.check(case, results, without=judge.GRADIENTS)


def test_a_thread_for_each_device(implementation):
    """With a single GPU, the threads share it."""
    devices = jax.local_devices()[-2:]
    problems = [cases.draw(GROUP4, 1, 64, 700, seed=seed) for seed in range(4)]
    attend = jax.jit(lambda case: cases.forward("sparse", case, implementation))

    def work(index):
        device = devices[index % len(devices)]
        case = jax.device_put(problems[index], device)
        results = [attend(case) for _ in range(5)]
        assert {x.device for x in jax.tree.leaves(results)} == {device}
        return jax.device_get(results)

    with ThreadPoolExecutor(len(problems)) as pool:
        outcomes = list(pool.map(work, range(len(problems))))
    for case, (first, *others) in zip(problems, outcomes, strict=True):
        judge.check(
            case.replace(block_indices=reference.select(case)), first, without=judge.GRADIENTS
        )
        for other in others:
            judge.check_identical(other, first)

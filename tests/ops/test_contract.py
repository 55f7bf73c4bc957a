"""What the four operations compute, on both implementations, against the dense reference."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_msa
from tests.support import cases, judge, reference, sampled
from tests.support.cases import kernel_variant
from tests.support.configurations import BY_NAME, CONFIGURATIONS, GROUP4, GROUP16, Configuration

MAIN_GRADIENTS = ("d_query", "d_key", "d_value")
INDEX_GRADIENTS = ("d_index_query", "d_index_key")
both_groups = pytest.mark.parametrize("configuration", [kernel_variant(GROUP16), GROUP4])
both_modes = pytest.mark.parametrize("operation", ["sparse", kernel_variant("warmup")])


def with_sinks(case):
    """Sinks from negligible to dominant."""
    return case.replace(sinks=4 + 3 * cases.normal(2, case.query.shape[2]))


def draw_beyond_budget(configuration):
    """Queries that choose among more blocks than they may take, and then start a new document."""
    long = (configuration.top_k_blocks + 3) * configuration.block_size + 21
    segment_ids = cases.documents([45, long, 150])
    return cases.draw(configuration, 1, 330, 45 + long + 150, segment_ids=segment_ids)


@pytest.mark.parametrize("configuration", [GROUP16, kernel_variant(GROUP4)])
@both_modes
def test_training_step(operation, configuration, implementation):
    case = cases.draw(configuration, 1, 768)
    judge.check(case, cases.run(operation, case, implementation))


@both_groups
@pytest.mark.parametrize("operation", ["sparse", "warmup"])
def test_documents_and_an_offset_for_each_row(operation, configuration, implementation):
    case = cases.draw_window(configuration)
    judge.check(case, cases.run(operation, case, implementation))


@pytest.mark.kernel_variant
@pytest.mark.parametrize("configuration", CONFIGURATIONS[2:])
@both_modes
def test_every_kernel_shape(operation, configuration, implementation):
    case = draw_beyond_budget(configuration)
    judge.check(case, cases.run(operation, case, implementation))


@pytest.mark.parametrize(
    ("operation", "configuration"),
    [
        ("sparse", Configuration("odd_sizes", np.float32, 24, 10, 7, 6, 2, 6, 3, 3)),
        ("sparse", Configuration("top66", np.float32, 8, 8, 1, 4, 4, 2, 1, 66, 2, 3)),
        ("warmup", Configuration("group40", np.float32, 8, 16, 16, 40, 4, 1, 1, 2)),
    ],
)
def test_xla_serves_shapes_and_scales_that_kernels_do_not(operation, configuration):
    case = with_sinks(draw_beyond_budget(configuration)).replace(scale=-0.3, index_scale=-0.2)
    judge.check(case, cases.run(operation, case, "xla"))


@both_modes
def test_sinks_and_scales(operation, implementation):
    case = with_sinks(cases.draw_window(GROUP4)).replace(scale=0.15, index_scale=0.05)
    judge.check(case, cases.run(operation, case, implementation))


@pytest.mark.parametrize(
    ("configuration", "sinks"), [kernel_variant(GROUP16, False), (GROUP4, True)]
)
def test_block_sparse_attention_has_a_differentiable_lse(configuration, sinks, implementation):
    case = cases.draw_window(configuration)
    case = cases.as_block_sparse(with_sinks(case) if sinks else case, reference.select(case))
    judge.check(case, cases.run("block_sparse", case, implementation))


def test_gradient_of_the_lse_alone(implementation):
    case = cases.draw_window(GROUP4)
    case = cases.as_block_sparse(case, cases.random_indices(case)).replace(d_out=None)
    judge.check(case, cases.run("block_sparse", case, implementation))


def test_block_sparse_attention_returns_the_output_alone_by_default(implementation):
    case = cases.draw(GROUP4, 1, 40, 300)
    case = case.replace(block_indices=cases.random_indices(case))
    attend = functools.partial(jax_msa.block_sparse_attention, implementation=implementation)
    out = jax.jit(attend)(*case.operands[:3], case.block_indices)
    judge.check(case, {"out": out}, without=("loss", *judge.GRADIENTS))


@both_groups
def test_given_indices_replace_selection(configuration, implementation):
    case = cases.draw_window(configuration)
    case = case.replace(block_indices=cases.random_indices(case))
    judge.check(case, cases.run("sparse", case, implementation))


@pytest.mark.parametrize(
    ("operation", "configuration"),
    [kernel_variant("sparse", GROUP16), ("sparse", GROUP4), kernel_variant("warmup", GROUP4)],
)
@pytest.mark.parametrize(
    ("unused", "untouched"),
    [("d_loss", INDEX_GRADIENTS), ("d_out", MAIN_GRADIENTS)],
    ids=["output_only", "loss_only"],
)
def test_each_result_trains_its_own_branch(
    unused, untouched, operation, configuration, implementation
):
    case = cases.draw(configuration, 1, 140, 800, **{unused: None})
    results = cases.run(operation, case, implementation)
    judge.check(case, results)
    assert [name for name in untouched if results[name].any()] == []


@pytest.mark.kernel_variant  # test_transformations.py counts the jnp implementation's passes.
@pytest.mark.parametrize("differentiated", [False, True])
def test_an_unused_loss_costs_nothing(differentiated, implementation):
    case = cases.draw(GROUP4, 1, 128, 640)
    case = case.replace(block_indices=cases.random_indices(case))

    def lower(operation, used):
        def function(case):
            results = cases.forward(operation, case, implementation)
            return {name: results[name] for name in used}

        program = functools.partial(cases.differentiate, function) if differentiated else function
        return jax.jit(program).lower(case)

    programs = [lower("block_sparse", ["out"]), lower("sparse", ["out"])]
    programs.append(lower("sparse", ["out", "loss"]))
    no_loss, unused_loss, used_loss = (
        len(re.findall(r" (?:dot|custom-call)\(", program.compile().as_text()))
        for program in programs
    )
    assert 0 < no_loss == unused_loss < used_loss


@pytest.mark.parametrize("operation", [kernel_variant("sparse"), "warmup"])
def test_every_form_of_one_offset(operation, implementation):
    case = cases.draw(GROUP4, 2, 70, 900, query_offset=611)

    @jax.jit
    def forms(case, scalar, rows):
        cut = {name: getattr(case, name)[:, :681] for name in ("key", "value", "index_key")}
        variants = [case.replace(query_offset=offset) for offset in (611, scalar, rows)]
        variants.append(case.replace(query_offset=None, **cut))
        return [cases.forward(operation, variant, implementation) for variant in variants]

    results = forms(case, np.int32(611), np.array([611, 611], np.int32))
    expected = judge.references(case, reference.select(case) if operation == "sparse" else None)
    for each in results:
        judge.report(judge.faults(each, *expected, GROUP4.dtype, without=judge.GRADIENTS))


@both_modes
def test_one_query_against_a_cache(operation, implementation):
    case = cases.draw(GROUP16, 4, 1, 900, query_offset=np.array([0, 127, 640, 899], np.int32))
    judge.check(case, cases.run(operation, case, implementation))


def test_queries_before_the_first_key_see_nothing(implementation):
    case = cases.draw(GROUP4, 1, 200, 150)
    results = cases.run("sparse", case, implementation)
    judge.check(case, results)
    assert not results["out"][:, :50].any()
    assert (results["blocks"][:, :50] == -1).all()


def test_a_new_packing_does_not_trace_again(implementation):
    traces = []

    @jax.jit
    def attend(case):
        traces.append(case)
        return cases.forward("sparse", case, implementation)

    case = cases.draw(GROUP4, 1, 300)
    for lengths in ([300], [10] * 30, [129, 171]):
        case = case.replace(segment_ids=cases.documents(lengths))
        results = attend(case)
    judge.check(
        case.replace(block_indices=reference.select(case)), results, without=judge.GRADIENTS
    )
    assert len(traces) == 1


def test_operations_run_outside_jit(implementation):
    case = cases.draw(GROUP4, 1, 20, 700)
    results = cases.forward("sparse", case, implementation)
    results["blocks"] = np.asarray(cases.select(case, implementation))
    judge.check(case, results, without=judge.GRADIENTS)


@both_groups
def test_selection_against_float64(configuration, implementation):
    segment_ids = cases.documents([3000], [1100, 5, 1895])
    case = cases.draw(configuration._replace(query_heads=4), 2, 3000, segment_ids=segment_ids)
    blocks = np.asarray(cases.run_selection(case, implementation))
    judge.report(judge.case_selection_faults(case, blocks))


def test_selection_among_negative_scores(implementation):
    """A masked or padded key that scored 0 would win here."""
    case = cases.draw_window(GROUP4)
    case = case.replace(index_query=abs(case.index_query), index_key=-abs(case.index_key))
    judge.check(case, cases.run("sparse", case, implementation))


@pytest.mark.gpu
@pytest.mark.parametrize("configuration", [GROUP4, BY_NAME["group2_top64"], BY_NAME["group7"]])
def test_kernel_and_jnp_select_alike(configuration):
    """Small integers multiply exactly and often tie, so the two must agree in every place."""
    segment_ids = cases.documents([70, 5700, 230])
    case = cases.draw(configuration, 1, 700, 6000, segment_ids=segment_ids)
    case = case.replace(index_query=case.index_query.round(), index_key=case.index_key.round())
    blocks = cases.run_selection(case, "cuda")
    with jax.default_device(jax.devices("cpu")[0]):
        judge.check_identical({"blocks": blocks}, {"blocks": cases.run_selection(case, "xla")})


def in_e4m3(case):
    def cast(x):
        return np.clip(x.astype(np.float32), -448, 448).astype(jnp.float8_e4m3fn)

    return case.replace(index_query=cast(case.index_query), index_key=cast(case.index_key))


# Hopper's tensor cores keep about 14 bits of a sum of FP8 products.
FP8_ROUNDING = 2.0**-10


@pytest.mark.parametrize("configuration", [GROUP4, kernel_variant(BY_NAME["group1"])])
def test_fp8_selection_scores_saturating_casts(configuration, implementation):
    case = cases.draw(configuration, 2, 300, 2000)
    case.index_key[1] *= 300  # Many entries are past 448, where a plain cast gives NaN.
    blocks = np.asarray(cases.run_selection(case, implementation, jnp.float8_e4m3fn))
    judge.report(judge.case_selection_faults(in_e4m3(case), blocks, FP8_ROUNDING))
    assert judge.case_selection_faults(case, blocks, FP8_ROUNDING), "the selection is exact"


def test_fp8_changes_nothing_but_the_selection(implementation):
    case = cases.draw_window(GROUP4)
    options = {"implementation": implementation, "selection_dtype": jnp.float8_e4m3fn}

    @jax.jit
    def step(case):
        return cases.forward("sparse", case, **options), cases.select(case, **options)

    results, blocks = jax.device_get(step(case))
    assert (blocks != reference.select(case)).any()
    judge.check(case.replace(block_indices=blocks), results, without=judge.GRADIENTS)


@pytest.mark.parametrize("operation", ["sparse", "warmup"])
def test_a_step_of_32k_tokens_fits_in_4_gib_and_grows_linearly(operation):
    configuration = GROUP4._replace(top_k_blocks=16)

    def memory(tokens):
        with jax.default_device(jax.devices("cpu")[0]):
            step = cases.step.lower(operation, sampled.outline(configuration, tokens), "xla")
        used = step.compile().memory_analysis()
        return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes

    at_32k = memory(32768)
    assert at_32k <= 4 * 2**30
    assert memory(4 * 32768) <= 4.2 * at_32k

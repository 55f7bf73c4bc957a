"""vmap, scan, checkpoint, export, the compilation cache, and derivatives that do not exist."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_msa
from tests.support import ROOT, cases
from tests.support.programs import (
    TINY,
    assert_same,
    count_calls,
    forward,
    gradient_step,
    problem,
    problem_for,
    scanned_layers,
    step,
)


@functools.cache
def plain_step(implementation, operation="sparse"):
    return jax.jit(step(forward(operation, implementation)))


def stack(*trees):
    return jax.tree.map(lambda *each: np.stack(each), *trees)


@pytest.mark.parametrize(
    "mapped",
    [
        ("query", "index_key", "segment_ids", "d_loss"),
        cases.kernel_variant(("value", "segment_ids")),
    ],
    ids="+".join,
)
def test_vmap_of_grad_with_some_operands_mapped(implementation, mapped):
    case, other = problem_for(implementation), problem_for(implementation, seed=1)
    other = other.replace(segment_ids=other.segment_ids[::-1])
    variants = [{name: getattr(each, name) for name in mapped} for each in (case, other, case)]
    function = step(forward(implementation=implementation))
    actual = jax.jit(jax.vmap(lambda fields: function(case.replace(**fields))))(stack(*variants))
    expected = [plain_step(implementation)(case.replace(**fields)) for fields in variants]
    assert_same(actual, stack(*expected))


@pytest.mark.parametrize("mapped", ["index_query", "index_key", "value", "sinks"])
def test_grad_of_vmap_sums_the_gradients_of_shared_operands(mapped):
    """In warm-up the output does not depend on the index branch, and sinks join after attention."""
    case = problem().replace(sinks=cases.normal(1, TINY.query_heads))
    values = np.stack([getattr(case, mapped) * factor for factor in (1, -0.5)])

    def summed(case):
        def one(value):
            return forward("warmup")(case.replace(**{mapped: value}))

        return jax.tree.map(lambda x: x.sum(axis=0), jax.vmap(one)(values))

    each = [plain_step("xla", "warmup")(case.replace(**{mapped: value})) for value in values]
    actual, expected = jax.jit(step(summed))(case), jax.tree.map(np.add, *each)
    del actual[f"d_{mapped}"], expected[f"d_{mapped}"]
    assert_same(actual, expected)


def test_grad_through_scan_of_checkpoint(implementation):
    layers = [problem_for(implementation, seed=seed) for seed in range(2)]
    layer = jax.checkpoint(forward(implementation=implementation), policy=jax_msa.save_selection)

    def scanned(case):
        return jax.lax.scan(lambda _, case: (None, layer(case)), None, case)[1]

    actual = jax.jit(step(scanned))(stack(*layers))
    assert_same(actual, stack(*map(plain_step(implementation), layers)))


POLICIES = [
    pytest.param(None, {"top_blocks": 2, "attend": 2, "loss_terms": 2}, id="nothing"),
    pytest.param(jax_msa.save_selection, {"attend": 2, "loss_terms": 2}, id="selection"),
    pytest.param(jax_msa.save_context, {}, id="context"),
]
ONCE = {"top_blocks": 1, "attend": 1, "loss_terms": 1, "gradients": 1}  # and no `index_lse`


@pytest.mark.parametrize(("policy", "repeated"), POLICIES)
def test_policies_decide_what_runs_twice(implementation, policy, repeated):
    """Squaring makes the backward pass need the results themselves, as a model's does."""
    function = forward(implementation=implementation)
    squared = jax.checkpoint(lambda case: jax.tree.map(jnp.square, function(case)), policy=policy)
    assert count_calls(step(squared), problem_for(implementation)) == ONCE | repeated


@pytest.mark.parametrize(
    "remat", ["none", "save_selection", *map(cases.kernel_variant, ["everything", "save_context"])]
)
def test_a_step_that_only_differentiates_the_loss_does_not_compute_it(implementation, remat):
    function = forward(implementation=implementation)
    if remat != "none":
        function = scanned_layers(function, getattr(jax_msa, remat, None))
    calls = count_calls(gradient_step(function), problem_for(implementation))
    assert (calls["loss_terms"], calls["index_lse"], calls["gradients"]) == (0, 1, 1)


def test_an_unread_loss_is_not_computed_in_a_mapped_training_loop():
    def descend(case):
        def update(_, index_key):
            return index_key - step(forward())(case.replace(index_key=index_key))["d_index_key"]

        starts = jnp.stack([case.index_key, -case.index_key])
        return jax.vmap(lambda start: jax.lax.fori_loop(0, 3, update, start))(starts)

    calls = count_calls(descend, problem())
    assert (calls["loss_terms"], calls["index_lse"]) == (0, 1)


def test_the_gradients_do_not_depend_on_reading_the_loss(implementation):
    case = problem_for(implementation)
    expected = {name: x for name, x in plain_step(implementation)(case).items() if name != "loss"}
    assert_same(jax.jit(gradient_step(forward(implementation=implementation)))(case), expected)


@pytest.mark.parametrize("mapped", [False, True])
def test_one_process_differentiates_different_operands_in_turn(mapped):
    """As a warm-up of the index branch and then a fine-tuning do. All share one traced call."""
    case = problem()
    expected = plain_step("xla")(case)
    branches = cases.OPERANDS[:3], cases.OPERANDS[3:]

    def by_row(row):
        return jax.tree.map(lambda x: x[0], forward()(jax.tree.map(lambda x: x[None], row)))

    def objective(inputs):
        results = (jax.vmap(by_row) if mapped else forward())(case.replace(**inputs))
        total = jnp.vdot(results["out"], case.d_out) + jnp.vdot(results["loss"], case.d_loss)
        return total, results

    main, index = ({name: getattr(case, name) for name in names} for names in branches)
    for inputs in (main, index, main | index):
        jax.eval_shape(jax.grad(objective, has_aux=True), inputs)
    for inputs in (main, index):
        gradients, actual = jax.jit(jax.grad(jax.checkpoint(objective), has_aux=True))(inputs)
        actual |= {f"d_{name}": gradient for name, gradient in gradients.items()}
        assert_same(actual, {name: expected[name] for name in actual})


def test_an_unused_loss_costs_nothing(implementation):
    case = problem_for(implementation).replace(d_loss=None)

    def out_alone(case):
        return {"out": forward(implementation=implementation)(case)["out"]}

    assert count_calls(step(out_alone), case) == {"top_blocks": 1, "attend": 1, "gradients": 1}
    assert count_calls(out_alone, case) == {"top_blocks": 1, "attend": 1}


@pytest.mark.parametrize(
    ("used", "argnums", "branches"),
    [
        ((0,), range(5), ["output"]),
        ((1,), range(5), ["loss"]),
        ((0, 1), (3, 4), ["loss"]),
        ((0, 1), (0,), ["output"]),
        ((0, 1), range(5), ["output", "loss"]),
    ],
)
def test_the_backward_pass_runs_only_the_branches_that_matter(monkeypatch, used, argnums, branches):
    asked, gradients = [], jax_msa.xla.gradients

    def spy(query, key, lse, output, loss, *arrays, **static):
        asked.extend(name for name, x in (("output", output), ("loss", loss)) if x is not None)
        return gradients(query, key, lse, output, loss, *arrays, **static)

    def objective(*operands):
        # A scale that no other case has, so that none has traced this backward pass before.
        scale = 1 + len(used) + used[0] / 2 + len(argnums) / 16
        results = jax_msa.warmup_attention(*operands, scale=scale, implementation="xla")
        return sum(results[n].sum() for n in used)

    monkeypatch.setattr(jax_msa.xla, "gradients", spy)
    jax.eval_shape(jax.grad(objective, argnums), *problem().operands)
    assert asked == branches


def test_export_survives_serialisation(implementation):
    case = problem_for(implementation)
    leaves, structure = jax.tree.flatten(case)
    function = jax.jit(lambda *leaves: plain_step(implementation)(structure.unflatten(leaves)))
    checks = [jax.export.DisabledSafetyCheck.custom_call("jax_msa_launch")]
    exported = jax.export.export(function, disabled_checks=checks)(*leaves)
    restored = jax.export.deserialize(exported.serialize())
    assert_same(restored.call(*leaves), plain_step(implementation)(case))


def test_an_export_with_a_symbolic_batch():
    """Few queries, whose direct path depends on the batch's size, and every per-row argument."""
    rows = cases.documents([24], [5, 19], [24])
    case = cases.draw(TINY, 3, 2, 24, segment_ids=rows, query_offset=np.int32([22, 9, 0]))
    names = *cases.OPERANDS, "segment_ids", "query_offset"
    arrays = {name: getattr(case, name) for name in names}

    @jax.jit
    def function(arrays):
        options = {"top_k_blocks": 2, "block_size": 4, "loss_samples": 2, "implementation": "xla"}
        out, loss, sampled = jax_msa.sparse_attention(**arrays, **options)
        return {"out": out, "loss": loss, "sampled": sampled.loss}

    exported = jax.export.export(function)(jax.export.symbolic_args_specs(arrays, "batch, ..."))
    assert_same(exported.call(arrays), function(arrays))


CACHED_PROGRAM = """
import sys

import jax

from tests.support.programs import forward, problem_for, step

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
case = problem_for(sys.argv[1])
jax.block_until_ready(jax.jit(step(forward(implementation=sys.argv[1])))(case))
print(*(events.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("hits", "misses")))
"""


def test_a_fresh_process_hits_the_persistent_cache(implementation, tmp_path):
    plain_step(implementation)(problem_for(implementation))  # any kernels are compiled here
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def hits_and_misses():
        command = [sys.executable, "-c", CACHED_PROGRAM, implementation]
        return subprocess.check_output(command, cwd=ROOT, env=environment).split()

    assert hits_and_misses() == [b"0", b"1"]
    assert hits_and_misses() == [b"1", b"0"]


def energy(query):
    return jnp.sum(forward()(problem().replace(query=query))["out"] ** 2)


def test_forward_mode_fails_clearly():
    query = problem().query
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(lambda query: jax.jvp(energy, (query,), (query,))).lower(query)


@pytest.mark.parametrize(
    "second", [jax.hessian(energy), jax.grad(lambda query: jax.grad(energy)(query).sum())]
)
def test_second_derivatives_fail_clearly(second):
    with pytest.raises(NotImplementedError, match="second derivatives are not supported"):
        jax.eval_shape(second, problem().query)

"""The kernels under JAX's transformations, as far as can be seen with no GPU: lowered for CUDA."""

import collections
import contextlib
import importlib.util
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import jax_msa
from jax_msa import ContextParallel
from jax_msa.cuda import support, tuning
from jax_msa.cuda.runtime import ffi
from tests.support import cases
from tests.support.configurations import GROUP4
from tests.support.programs import (
    KERNELS,
    context_parallel,
    equations,
    forward,
    gradient_step,
    jit,
    make_mesh,
    place,
    problem,
    scanned_layers,
    specs_of,
    step,
)

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("cutlass") is None, reason="compiling the kernels needs CuTeDSL"
)

CASE = problem(GROUP4)
ONCE = dict.fromkeys(KERNELS.values(), 1)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    if support.nvidia_gpu() is not None:
        pytest.skip("on a GPU, other tests run these programs")
    monkeypatch.setenv("JAX_MSA_ARCH", "sm_90a")


def lower(function, case=CASE, platform="cuda"):
    return jax.jit(function).trace(case).lower(lowering_platforms=(platform,)).as_text()


def launches(text):
    """How often the program launches each primitive's kernel, through any calls."""
    bodies = {body.split("(")[0]: body for body in re.split(r"func\.func \w+ @", text)}

    def count(body):
        kernels = re.findall(r'kernel_name = "(\w+)"', body)
        own = collections.Counter(KERNELS[name] for name in kernels if name in KERNELS)
        return sum((count(bodies[name]) for name in re.findall(r"\bcall @([^(]+)\(", body)), own)

    return count(bodies["main"])


def test_the_default_takes_the_kernels_only_when_lowering_for_cuda():
    function = step(forward(implementation=None))
    assert launches(lower(function)) == ONCE
    assert "jax_msa_launch" not in lower(function, platform="cpu")


@pytest.mark.parametrize(
    ("configuration", "queries", "wide"),
    [
        (GROUP4, 1, {"msa_select", "msa_decode"}),
        (GROUP4, 777, set()),
        (GROUP4._replace(index_size=64), 1, {"msa_select", "msa_decode"}),
        (GROUP4._replace(index_size=64, index_key_heads=2), 1, {"msa_decode"}),
    ],
)
def test_wide_requests_are_for_decoding_adjacent_bytes(configuration, queries, wide, monkeypatch):
    found, launch = set(), ffi.launch

    def recording(name, cubin, *, parameters, **others):
        if any(getattr(each, "wide", False) for each in parameters):
            found.add(name)
        return launch(name, cubin, parameters=parameters, **others)

    monkeypatch.setattr(ffi, "launch", recording)
    case = cases.draw(configuration, 1, queries, 777)  # A length that no other test has traced.
    jax.eval_shape(forward(implementation="cuda"), case)
    assert found == wide


def test_an_unused_loss_launches_nothing():
    def out_alone(case):
        return {"out": forward(implementation="cuda")(case)["out"]}

    assert launches(lower(out_alone)) == {"top_blocks": 1, "attend": 1}
    text = lower(step(out_alone), CASE.replace(d_loss=None))
    assert not re.search("msa_(teacher|student|index_backward)", text)


@pytest.mark.parametrize(
    ("policy", "selections", "forwards"),
    [(None, 2, 2), (jax_msa.save_selection, 1, 2), (jax_msa.save_context, 1, 1)],
    ids=["nothing", "selection", "context"],
)
def test_policies_decide_what_is_launched_twice(policy, selections, forwards):
    function = forward(implementation="cuda")
    squared = jax.checkpoint(lambda case: jax.tree.map(jnp.square, function(case)), policy=policy)
    counts = launches(lower(step(squared)))
    assert (counts["top_blocks"], counts["attend"]) == (selections, forwards)


@pytest.mark.parametrize("remat", ["none", "everything", "save_selection", "save_context"])
def test_a_step_that_only_differentiates_the_loss_launches_no_teacher(remat):
    function = forward(implementation="cuda")
    if remat != "none":
        function = scanned_layers(function, getattr(jax_msa, remat, None))
    text = lower(gradient_step(function))
    assert not re.search("msa_(teacher|student)", text)
    assert launches(text)["index_lse"] == 1
    assert "msa_index_backward" in text


def test_vmap_launches_each_kernel_once_for_all_rows():
    def mapped(case):
        function = step(forward(implementation="cuda"))
        queries = jnp.stack([case.query] * 3)
        return jax.vmap(lambda query: function(case.replace(query=query)))(queries)

    assert launches(lower(mapped)) == ONCE


def test_warm_up_holds_no_array_larger_than_the_query_at_a_million_tokens():
    """A list of all its edges would take 128 GiB."""
    shapes = GROUP4.shapes(1, 2**20, 2**20)
    arrays = [jax.ShapeDtypeStruct(shape, GROUP4.dtype) for shape in (*shapes, shapes[0])]
    case = cases.Case(GROUP4, *arrays, jax.ShapeDtypeStruct((1, 2**20), jnp.float32))
    program = jax.make_jaxpr(step(forward("warmup", "cuda")))(case)
    largest = max(each.aval.size for eqn in equations(program.jaxpr) for each in eqn.outvars)
    assert largest == case.query.size


def test_an_export_holds_the_kernels():
    leaves, structure = jax.tree.flatten(CASE)
    function = step(forward(implementation=None))
    exported = jax.export.export(
        jax.jit(lambda *leaves: function(structure.unflatten(leaves))),
        platforms=["cuda"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jax_msa_launch")],
    )(*leaves)
    assert launches(jax.export.deserialize(exported.serialize()).mlir_module()) == ONCE


# Each value of one argument meets each value of every other.
EVERY_PAIR = [
    ("sparse", None, False, tuning.ROUND_BYTES),
    ("sparse", "data", True, 1),
    ("warmup", None, True, 1),
    ("warmup", "data", False, 1),
    ("warmup", "data", True, tuning.ROUND_BYTES),
]


@pytest.mark.parametrize(
    ("operation", "axis", "set_mesh", "round_bytes"),
    [
        pytest.param(*each, marks=() if each in EVERY_PAIR else pytest.mark.long)
        for each in itertools.product(
            ["sparse", "warmup"], [None, "data"], [False, True], [tuning.ROUND_BYTES, 1]
        )
    ],
)
def test_the_kernels_lower_on_an_explicit_mesh(monkeypatch, operation, axis, set_mesh, round_bytes):
    monkeypatch.setattr(tuning, "ROUND_BYTES", round_bytes)
    jax.clear_caches()
    mesh = make_mesh(AxisType.Explicit, data=2, spare=2)
    case = place(CASE, mesh, specs_of(CASE, axis))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        counts = launches(lower(step(forward(operation, "cuda")), case))
    jax.clear_caches()
    assert counts["loss_terms"] == counts["gradients"] == 1


@pytest.mark.parametrize("set_mesh", [False, True])
def test_an_explicit_mesh_gives_the_kernels_their_share(set_mesh):
    mesh = make_mesh(AxisType.Explicit, data=2, heads=2)
    case = place(CASE, mesh, specs_of(CASE, "data", None, "heads"))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        text = lower(step(forward(implementation="cuda")), case)
    assert launches(text) == ONCE
    assert re.search(r'kernel_name = "msa_forward".*tensor<1x1024x8x128xbf16>', text)


def test_auto_axes_inside_a_shard_map_give_the_kernels_their_share():
    mesh, parallel = make_mesh(data=2, heads=2, sequence=2), ContextParallel("sequence")
    tokens = jax.P(None, "sequence")
    function = forward(implementation="cuda", context_parallel=parallel)
    sharded = jax.shard_map(function, in_specs=tokens, out_specs=tokens, axis_names={"sequence"})
    with jax.set_mesh(mesh):
        text = lower(step(sharded))
    assert re.search(r'kernel_name = "msa_forward".*tensor<1x512x8x128xbf16>', text)


def test_an_auto_mesh_gives_the_kernels_their_share(monkeypatch):
    """Shares are cut while compiling, which with no GPU is possible only for the default."""
    shapes, attend = [], jax_msa.cuda.attend

    def spy(query, *arrays, **static):
        shapes.append(query.shape)
        return attend(query, *arrays, **static)

    monkeypatch.setattr(jax_msa.cuda, "attend", spy)
    case = place(CASE, make_mesh(data=2, heads=2), specs_of(CASE, "data", None, "heads"))
    jit(lambda case: forward(implementation=None)(case)["out"]).lower(case).compile()
    assert shapes[-1] == (1, 1024, 8, 128)


@pytest.mark.parametrize(
    ("operation", "strategy", "calls"),
    [("sparse", "all_gather", 1), ("sparse", "ring", 3), ("warmup", "ring", 6)],
)
def test_context_parallelism_passes_the_check_of_varying_axes(operation, strategy, calls):
    """A ring has a call before, in and after its loop. Warm-up has one for each of two runs."""
    parallel, mesh = ContextParallel("sequence", strategy, "zigzag"), make_mesh(data=2, sequence=4)
    function = context_parallel(operation, mesh, parallel, "cuda", batch="data")
    assert launches(lower(step(function)))["gradients"] == calls

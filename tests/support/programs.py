"""A small training step, and ways to look inside its program, for the tests of JAX's machinery."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jax_msa
from tests.support import cases
from tests.support.configurations import GROUP4, Configuration

TINY = Configuration("tiny", jnp.float32, 8, 4, 10, 8, 4, 4, 1, 4, 1, 1)
# The kernel that each primitive launches just once, in a sparse step that has an output cotangent.
KERNELS = {
    "msa_select": "top_blocks",
    "msa_forward": "attend",
    "msa_index_lse": "index_lse",
    "msa_student": "loss_terms",
    "msa_backward": "gradients",
}
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


def jit(function):
    """These programs take far longer to compile than to run, so the CPU's are not optimised."""
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options)


def problem(configuration=TINY, batch=2, *, seed=0):
    """Packed rows of 9.6 blocks (8 for the kernels), so that blocks straddle any even split."""
    length = 96 if configuration.block_size == TINY.block_size else 8 * configuration.block_size
    rows = [[7 + row, length - 20 - row, 1, 12] if row % 2 else [length] for row in range(batch)]
    return cases.draw(configuration, batch, length, seed=seed, segment_ids=cases.documents(*rows))


def problem_for(implementation, **options):
    return problem(GROUP4 if implementation == "cuda" else TINY, **options)


def forward(operation="sparse", implementation="xla", **options):
    return lambda case: cases.forward(operation, case, implementation, **options)


def step(function):
    """From a function of a case to one that also gives the gradients; blocks pass through."""

    def run(case):
        def split(inputs):
            results = function(case.replace(**inputs))
            return {name: results[name] for name in cotangents}, results

        cotangents = present({name: getattr(case, f"d_{name}") for name in ("out", "loss", "lse")})
        inputs = present({name: getattr(case, name) for name in (*cases.OPERANDS, "sinks")})
        _, pullback, results = jax.vjp(split, inputs, has_aux=True)
        return results | {f"d_{name}": x for name, x in pullback(cotangents)[0].items()}

    return run


def gradient_step(function):
    """`step`, without the loss's value among its results."""
    return lambda case: {name: x for name, x in step(function)(case).items() if name != "loss"}


def scanned_layers(function, policy):
    """Two layers of `function` under `scan` and remat, which sum their losses as a model does."""

    def run(case):
        @functools.partial(jax.checkpoint, policy=policy)
        def layer(carry, _):
            results = function(case.replace(query=carry["out"]))
            return {"out": jnp.tanh(results["out"]), "loss": carry["loss"] + results["loss"]}, None

        first = {"out": case.query, "loss": jnp.zeros_like(case.d_loss)}
        return jax.lax.scan(layer, first, length=2)[0]

    return run


def present(arrays):
    return {name: x for name, x in arrays.items() if x is not None}


def with_selection(function, implementation="xla", **options):
    return lambda case: function(case) | {"blocks": cases.select(case, implementation, **options)}


def assert_same(actual, expected):
    """Selections are equal, and each token's numbers agree but for the order of their sums."""
    assert actual.keys() == expected.keys()
    narrow = expected["out"].dtype.itemsize == 2
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        x, y = (np.asarray(each[name]).astype(np.float64) for each in (actual, expected))
        assert np.isfinite(y).all(), name
        size = np.abs(y).max(axis=-1, keepdims=True) + np.abs(y).mean()
        bound = 0 if name == "blocks" else (2**-5 if narrow else 2e-5) * size
        assert x.shape == y.shape, name
        assert (np.abs(x - y) <= bound).all(), f"{name} is off by {np.abs(x - y).max():.3g}"


def make_mesh(kind=AxisType.Auto, **sizes):
    devices = jax.devices()[: int(np.prod(list(sizes.values())))]
    types = (kind,) * len(sizes) if isinstance(kind, AxisType) else kind
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def specs_of(case, batch=None, sequence=None, heads=None):
    """Partition specs for a case. An array with a single head is shared by the head shards."""

    def spec(x):
        split_heads = x.ndim > 2 and x.shape[2] > 1
        return jax.P(*(batch, sequence, heads if split_heads else None)[: x.ndim])

    specs = jax.tree.map(spec, case)
    return specs if case.sinks is None else specs.replace(sinks=jax.P(heads))


def place(case, mesh, specs):
    return jax.tree.map(lambda x, s: jax.device_put(x, jax.NamedSharding(mesh, s)), case, specs)


def reorder(function, tree, parallel, shards):
    """`zigzag` or `unzigzag` on every array with a sequence axis, if the layout needs it."""
    if parallel.layout == "contiguous":
        return tree
    return jax.tree.map(lambda x: function(x, shards) if x.ndim > 1 else x, tree)


def context_parallel(operation, mesh, parallel, implementation="xla", check_vma=True, **axes):
    """A function of a whole case that runs on shards, with the batch and heads split by `axes`."""
    options = {"context_parallel": parallel}
    spec = jax.P(axes.get("batch"), parallel.axis_name, axes.get("heads"))
    out_specs = {"out": spec, "loss": jax.P(*spec[:2])}
    local = forward(operation, implementation, **options)
    if operation == "sparse":
        local, out_specs["blocks"] = with_selection(local, implementation, **options), spec

    def share(case):
        results = local(case)
        if "heads" in axes:
            results["loss"] = jax.lax.pmean(results["loss"], axes["heads"])
        return results

    def whole(case):
        shards = math.prod(mesh.shape[name] for name in jax.tree.leaves(parallel.axis_name))
        in_specs = (specs_of(case, sequence=parallel.axis_name, **axes),)
        sharded = jax.shard_map(
            share, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma
        )
        results = sharded(reorder(jax_msa.zigzag, case, parallel, shards))
        return reorder(jax_msa.unzigzag, results, parallel, shards)

    return whole


def one_device(operation, implementation="xla", **options):
    function = forward(operation, implementation, **options)
    if operation == "sparse":
        function = with_selection(function, implementation, **options)
    return step(function)


def on_vmap_shards(function, parallel, shards):
    """`function` of a whole case, with shards simulated by a named `vmap` axis."""

    def split(x):
        return x.reshape(len(x), shards, -1, *x.shape[2:])

    def whole(case):
        pieces = jax.tree.map(split, reorder(jax_msa.zigzag, case, parallel, shards))
        results = jax.vmap(function, 1, 1, axis_name=parallel.axis_name)(pieces)
        results = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), results)
        return reorder(jax_msa.unzigzag, results, parallel, shards)

    return whole


def collectives(compiled):
    """The kinds of collective in a compiled program."""
    text = compiled.as_text()
    return {name for name in COLLECTIVES if re.search(rf" {name}(-start)?\(", text)}


def subjaxprs(equation):
    for value in jax.tree.leaves(list(equation.params.values())):
        if hasattr(value, "eqns"):
            yield getattr(value, "jaxpr", value)


def equations(jaxpr):
    """Every equation of a jaxpr, and of those inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in subjaxprs(equation):
            yield from equations(inner)


def count_calls(function, case):
    """How often the compiled program runs each primitive: by its outer loop, or its one kernel."""
    text = jit(function).lower(case).compile().as_text()
    loops = re.findall(r' while\(.*op_name="[^"]*jax_msa\.(\w+)\)*/while"', text)
    launches = re.findall(r'custom_call_target="jax_msa_launch".*?kernel_name = \\?"(\w+)', text)
    return collections.Counter(loops + [KERNELS[name] for name in launches if name in KERNELS])

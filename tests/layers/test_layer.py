"""The NNX layer and its Linen twin."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_msa import is_index_parameter, linen
from tests.support.layer_cases import (
    FEATURES,
    ON_KERNELS,
    SMALL,
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
    make_layer,
    noise,
    normal,
    parameters,
    reference_layer,
)

X = normal(2, 30, FEATURES)
EVERYTHING = {
    "use_bias": True,
    "use_sinks": True,
    "num_index_heads": 4,
    "num_index_key_heads": 2,
    "index_head_dim": 6,
    "rotary_dim": 4,
    "rope_theta": 50.0,
    "out_features": 10,
    "norm_epsilon": 0.1,
    "top_k_blocks": 4,
    "local_blocks": 2,
    "init_blocks": 1,
}
BARE = {"qk_norm": False, "index_norm": False, "rotary_dim": 0}


def objective(results, out_weight=1, loss_weight=1):
    out, loss = results
    d_out, d_loss = normal(*out.shape, seed=1), normal(*loss.shape, seed=2)
    return out_weight * (out * d_out).sum() + loss_weight * (loss * d_loss).sum()


@nnx.jit
def gradients(layer, x, *weights):
    return nnx.grad(lambda layer, x: objective(layer(x), *weights), argnums=(0, 1))(layer, x)


@pytest.mark.parametrize(
    ("options", "mode"),
    [({}, "sparse"), (EVERYTHING, "sparse"), (BARE, "warmup")],
)
def test_the_layer_matches_numpy(options, mode):
    layer = make_layer(**options)
    out, loss = call(layer, X, mode=mode)
    for row, x in enumerate(X):
        assert_close((out[row], loss[row]), reference_layer(layer, x, mode == "sparse"))


def test_dense_mode_is_warmup_without_a_loss():
    layer = make_layer(**EVERYTHING)
    out, loss = call(layer, X, mode="dense")
    assert_close(out[0], reference_layer(layer, X[0], sparse=False)[0])
    np.testing.assert_array_equal(loss, np.zeros(X.shape[:2], np.float32), strict=True)


def test_packed_documents_are_as_if_alone():
    layer = make_layer()
    out, loss = call(layer, X[:1], segment_ids=np.array([[7] * 9 + [3] * 20 + [7]]))
    for tokens in (slice(9), slice(9, 29), slice(29, 30)):
        assert_close(out[0, tokens], reference_layer(layer, X[0, tokens])[0])
    assert_close(loss[0, 9:29], reference_layer(layer, X[0, 9:29])[1])


def test_only_the_distance_between_positions_matters_even_at_sixteen_million():
    layer = make_layer()
    near, far, stretched = (
        call(layer, X, positions=positions)[0]
        for positions in (np.arange(30), 2**24 - 30 + np.arange(30), 2 * np.arange(30))
    )
    assert_close(far, near)
    assert np.abs(stretched - near).max() > 0.1


def test_a_view_switches_the_mode_of_a_whole_model():
    model = nnx.List([make_layer(), make_layer(index_branch=False, mode="dense")])
    warm = nnx.view(model, mode="warmup")
    assert [each.mode for each in (*warm, *model)] == ["warmup", "dense", "sparse", "dense"]
    out, loss = call(warm[0], X, mode=None)
    assert_close((out[0], loss[0]), reference_layer(model[0], X[0], sparse=False))
    with pytest.raises(ValueError, match="mode must be one of"):
        nnx.view(model, mode="warm-up")


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("part", ["query", "key", "value", "out", "index_query", "index_key"])
def test_an_adapter_of_another_dtype_may_wrap_any_projection(part, dtype):
    layer = make_layer(dtype=dtype, param_dtype=jnp.bfloat16)
    base = getattr(layer, part)
    sizes = base.in_features, 2, base.out_features
    adapter = nnx.LoRA(*sizes, base_module=base, a_initializer=noise, rngs=nnx.Rngs(0))
    setattr(layer, part, adapter)
    out, _ = nnx.eval_shape(lambda layer: layer(X.astype(jnp.bfloat16)), layer)
    assert out.dtype == (jnp.float32 if (part, dtype) == ("out", None) else jnp.bfloat16)


def test_the_index_loss_and_the_output_train_separate_parameters():
    for weights, is_index in (((1.0, 0.0), False), ((0.0, 1.0), True)):
        of_layer, of_x = gradients(make_layer(), X, *weights)
        assert np.any(of_x) != is_index
        for path, gradient in nnx.to_flat_state(of_layer):
            assert np.any(gradient[...]) == (is_index_parameter(path) == is_index), path


def test_optax_trains_the_index_branch_alone():
    layer = make_layer()
    before = parameters(layer)
    optimizer = nnx.Optimizer(layer, optax.adam(0.02), wrt=is_index_parameter)

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(
            lambda layer: layer(X, mode="warmup")[1].mean(),
            argnums=nnx.DiffState(0, is_index_parameter),
        )(layer)
        optimizer.update(layer, gradients)
        return loss

    losses = [step(layer, optimizer) for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), before, parameters(layer))
    assert changed == jax.tree.map_with_path(is_index_parameter, before)


def test_the_stored_parameter_tree(tmp_path):
    layer = make_layer(**EVERYTHING)
    assert jax.tree.map(jnp.shape, parameters(layer)) == {
        "query": {"kernel": (24, 32), "bias": (32,)},
        "key": {"kernel": (24, 16), "bias": (16,)},
        "value": {"kernel": (24, 16), "bias": (16,)},
        "out": {"kernel": (32, 10), "bias": (10,)},
        "query_norm": {"scale": (8,)},
        "key_norm": {"scale": (8,)},
        "sinks": (4,),
        "index_query": {"kernel": (24, 24)},
        "index_key": {"kernel": (24, 12)},
        "index_query_norm": {"scale": (6,)},
        "index_key_norm": {"scale": (6,)},
    }
    restored = make_layer(seed=1, **EVERYTHING)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", parameters(layer))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "layer", parameters(restored)))
    assert_close(call(restored, X), call(layer, X), 0)


def test_loss_samples_are_the_loss_at_their_tokens():
    layer = make_layer()
    _, loss, _, sample = call(layer, X, return_block_indices=True, loss_samples=5)
    assert sample.sampled.sum(axis=1).tolist() == [5] * len(X)
    assert_close(sample.loss, np.where(sample.sampled, loss, 0))
    *_, sample = call(layer, X, mode="dense", loss_samples=5)
    assert sample.mean() == 0
    *_, sample = jax.eval_shape(lambda: layer(X[:, :0], loss_samples=5))
    assert sample.loss.shape == (len(X), 0)


def test_a_layer_reuses_an_earlier_selection():
    first, second = make_layer(), make_layer(seed=1)
    *results, blocks = call(first, X, return_block_indices=True)
    assert_close(tuple(results), call(first, X))

    # With the first layer's index branch, the second makes the same selection by itself.
    reused = call(second, X, block_indices=blocks)[0]
    assert np.abs(reused - call(second, X)[0]).max() > 0.1
    nnx.update(second, nnx.state(first, is_index_parameter))
    assert_close(reused, call(second, X)[0])

    follower = make_layer(index_branch=False)
    assert not nnx.state(follower, is_index_parameter)
    nnx.update(follower, nnx.state(second, nnx.Not(is_index_parameter)))
    assert_close(call(follower, X, block_indices=blocks), (reused, np.zeros(X.shape[:2])))

    *_, blocks = jax.eval_shape(lambda: first(X, mode="warmup", return_block_indices=True))
    warm = call(follower, X, mode="warmup", block_indices=blocks)[0]
    assert_close(warm[0], reference_layer(second, X[0], sparse=False)[0])


def test_scan_and_remat_keep_the_loss_and_its_gradients():
    layers, stack = [make_layer(seed) for seed in range(2)], make_layer()
    nnx.update(stack, jax.tree.map(lambda *each: np.stack(each), *map(parameters, layers)))

    def scanned(stack):
        body = nnx.remat(lambda layer, x: layer(x))
        _, losses = nnx.scan(body, in_axes=(0, nnx.Carry), out_axes=(nnx.Carry, 0))(stack, X)
        return objective((X, losses.sum(axis=0)), 0, 1)

    actual = nnx.jit(nnx.grad(scanned))(stack)
    for n, x in enumerate((X, call(layers[0], X)[0])):
        expected, _ = gradients(layers[n], x, 0.0, 1.0)
        assert_close(jax.tree.map(lambda leaf, n=n: leaf[n], actual), expected)


@pytest.mark.parametrize(
    ("dtype", "param_dtype", "result"),
    [("bfloat16", "float32", "bfloat16"), (None, "bfloat16", "float32")],
)
def test_dtypes_follow_flax(dtype, param_dtype, result):
    layer = make_layer(dtype=dtype, param_dtype=param_dtype, **EVERYTHING)
    out, loss = call(layer, X, mode="warmup")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(parameters(layer))} == {param_dtype}
    assert (out.dtype, loss.dtype) == (result, "float32")
    assert_close(out[0], reference_layer(layer, X[0], sparse=False)[0], 0.03)


@pytest.mark.parametrize(
    "axis_type", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit]
)
def test_a_layer_with_sharded_parameters_attends_recalls_and_decodes(axis_type):
    def sharded(*spec):
        return nnx.with_partitioning(nnx.initializers.normal(0.2), spec)

    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )
    with jax.set_mesh(mesh):
        layer = make_layer(
            kernel_init=sharded(None, "model"),
            out_kernel_init=sharded("model", None),
            index_key_kernel_init=sharded(None, None),
            implementation="xla",
        )
        assert layer.index_query.kernel[...].sharding.spec == P(None, "model")
        assert layer.index_key.kernel[...].sharding.is_fully_replicated
        assert layer.out.kernel[...].sharding.spec == P("model", None)
        out_sharding = P("data") if axis_type == AxisType.Explicit else None
        x = jax.device_put(X, P("data"))
        out, loss = jax.device_get(call(layer, x, out_sharding=out_sharding))
        recall = nnx.jit(lambda layer, x: layer.recall(x))
        figures = jax.device_get(recall(layer, x))
        layer.init_cache(X.shape)
        decoded = [
            jax.device_get(call(layer, part, decode=True, out_sharding=out_sharding)[0])
            for part in (x[:, :29], x[:, 29:])
        ]
    assert_close((out[1], loss[1]), reference_layer(layer, X[1]))
    assert_close(np.concatenate(decoded, axis=1), out)
    unsharded = make_layer()
    nnx.update(unsharded, jax.device_get(parameters(layer)))
    assert_close(figures, recall(unsharded, X))


def test_the_linen_twin_has_the_same_tree_and_results():
    layer, twin = make_layer(**EVERYTHING), linen.SparseAttention(**SMALL | EVERYTHING)
    variables = {"params": parameters(layer)}
    initial = jax.eval_shape(twin.init, jax.random.key(0), X)
    assert jax.tree.map(jnp.shape, initial) == jax.tree.map(jnp.shape, variables)
    assert_close(jax.jit(twin.apply)(variables, X), call(layer, X))
    assert_close(
        jax.jit(lambda variables: twin.apply(variables, X, method="recall"))(variables),
        nnx.jit(lambda layer: layer.recall(X))(layer),
    )


def test_linen_records_no_scale_as_a_norm_s_output():
    layer, x = linen.SparseAttention(num_heads=2, qk_norm=True), jnp.ones((1, 8, 32))
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    _, recorded = jax.eval_shape(lambda v: layer.apply(v, x, capture_intermediates=True), variables)
    assert {"query", "query_norm"} <= variables["params"].keys()
    assert {"query", "query_norm"} & recorded["intermediates"].keys() == {"query"}


def test_a_linen_clone_derives_its_sizes_anew():
    clone = linen.SparseAttention(**SMALL).clone(head_dim=16)
    layer = make_layer(head_dim=16)
    assert_close(jax.jit(clone.apply)({"params": parameters(layer)}, X), call(layer, X))


def test_the_linen_twin_scans_with_partitioned_parameters():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
            return linen.SparseAttention(**SMALL, kernel_init=init, name="attention")(x)

    stack = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=3,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    (out, losses), variables = jax.eval_shape(stack.init_with_output, jax.random.key(0), X)
    assert (out.shape, losses.shape) == (X.shape, (3, 2, 30))
    specs = nn.get_partition_spec(variables)["params"]["attention"]
    assert specs["index_query"]["kernel"] == P(None, None, "model")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_kv_heads": 3}, ValueError, "num_kv_heads must divide num_heads=4, but got 3"),
        ({"num_index_heads": 3}, ValueError, "num_index_heads must divide"),
        ({"num_kv_heads": 0}, ValueError, "num_kv_heads must be at least 1"),
        ({"head_dim": 8.0}, TypeError, "head_dim must be an int"),
        ({"rotary_dim": 3}, ValueError, "rotary_dim must be even"),
        ({"rotary_dim": 10}, ValueError, "at most head_dim=8"),
        ({"rope_theta": 0}, ValueError, "rope_theta"),
        ({"norm_epsilon": -1}, ValueError, "norm_epsilon"),
        ({"rope_theta": None}, TypeError, "rope_theta must be a number"),
        ({"norm_epsilon": "1e-6"}, TypeError, "norm_epsilon must be a number"),
        ({"use_bias": "false"}, TypeError, "use_bias must be True or False"),
        ({"deterministic_gradients": 1}, TypeError, "deterministic_gradients must be .* but got 1"),
        ({"num_heads": 6, "num_index_heads": 3}, ValueError, "must divide the other"),
        ({"mode": "warm"}, ValueError, "mode must be one of"),
        ({"index_cache_dtype": jnp.float8_e4m3fn}, ValueError, "with the same selection_dtype"),
        ({"top_k": 4}, TypeError, "top_k"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        make_layer(**options)
    with pytest.raises(error, match=message):
        linen.SparseAttention(**SMALL | options)


@pytest.mark.parametrize(
    ("options", "keywords", "error", "message"),
    [
        ({}, {"x": X[0]}, ValueError, r"x must be \[batch, tokens, 24\], but got \[30, 24\]"),
        ({}, {"x": X[..., :5]}, ValueError, "x must be"),
        ({}, {"x": [[[0.0]]]}, TypeError, "x must be an array, but got a list"),
        ({}, {"positions": "warmup"}, TypeError, "pass mode by keyword"),
        ({}, {"context_parallel": "x"}, TypeError, "pass jax_msa.ContextParallel"),
        ({}, {"mode": "Sparse"}, ValueError, "mode must be one of"),
        ({}, {"positions": np.arange(29)}, ValueError, "positions must be"),
        ({}, {"positions": np.arange(30.0)}, TypeError, "positions must be integers"),
        ({}, {"segment_ids": np.zeros((2, 29), int)}, ValueError, "segment_ids"),
        ({}, {"segment_ids": np.zeros(30, int)}, ValueError, "segment_ids"),
        ({}, {"lengths": np.array([1, 1])}, ValueError, "lengths is for decoding"),
        ({}, {"mode": "warmup", "block_indices": np.zeros(1)}, ValueError, "needs mode='sparse'"),
        ({}, {"loss_samples": 0}, ValueError, "loss_samples must be"),
        ({"index_branch": False}, {}, ValueError, "pass another layer's block_indices"),
    ],
)
def test_bad_calls_are_named(options, keywords, error, message):
    layer = make_layer(**options)
    with pytest.raises(error, match=message):
        nnx.eval_shape(lambda layer: layer(**{"x": X} | keywords), layer)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["sparse", "warmup"])
def test_the_layer_trains_alike_on_the_kernels(mode):
    x = normal(1, 1100, FEATURES)
    keywords = {"segment_ids": (np.arange(1100) >= 201).astype(np.int32)[None], "mode": mode}

    @nnx.jit
    def step(layer, given):
        def function(layer):
            *results, blocks = layer(x, block_indices=given, return_block_indices=True, **keywords)
            return objective(results), (results, blocks)

        gradients, (results, blocks) = nnx.grad(function, has_aux=True)(layer)
        return (results, gradients), blocks

    # A near tie may go either way, so both attend to the kernels' selection.
    actual, blocks = step(make_layer(**ON_KERNELS, implementation="cuda"), None)
    expected, _ = step(make_layer(**ON_KERNELS, implementation="xla"), blocks)
    assert_close(actual, expected, 0.03)

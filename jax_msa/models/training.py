"""A compiled training step for the decoder."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_msa.checks import check_size
from jax_msa.core.remat import save_context
from jax_msa.layers import is_index_parameter
from jax_msa.models.batch import Batch, divisor, is_known, sees_unknown
from jax_msa.models.decoder import Decoder, Policy, checked_tokens
from jax_msa.models.sharding import constrain, reshard
from jax_msa.parallel import ContextParallel


@nnx.jit(
    static_argnames=("mode", "context_parallel", "remat", "loss_samples", "microbatches"),
    donate_argnums=(0, 1),
)
def train_step(
    model: Decoder,
    optimizer: "nnx.Optimizer[Decoder]",
    batch: Batch,
    *,
    mode: str | None = None,
    context_parallel: ContextParallel | None = None,
    remat: Policy = save_context,
    loss_samples: int = 256,
    microbatches: int = 1,
) -> dict[str, jax.Array]:
    """Update the model and the optimiser in place.

    Args:
        mode: By default the layers' own, whether or not the index is trained. `"dense"` has no
            index loss, and leaves the index branches as they are.
        microbatches: Accumulate the gradients over this many equal parts of the batch's rows. The
            step is the same, and holds only one part's activations.

    The other keywords are those of `Decoder.losses`.

    Returns:
        The mean `"index_loss"` of about `loss_samples` tokens a row, and the language model's
        `"loss"` unless the model is frozen. The gradients are those of all tokens. If a loss or a
        gradient is not finite, or a token that counts has seen an id outside the vocabulary, the
        step changes nothing and the losses are NaN.
    """
    frozen = optimizer.wrt is is_index_parameter
    mode = model.blocks.attention.mode if mode is None else mode
    if frozen and mode == "dense":
        raise ValueError('mode="dense" has no index loss to train on; pass mode="warmup"')
    batch, is_valid = _normalized(batch, model.config.vocabulary, frozen)
    graph, trained, *others = nnx.split(model, optimizer.wrt, ...)

    def objective(trained: Any, part: Batch) -> tuple[jax.Array, Any]:
        loss, index_loss, *sampled = nnx.merge(graph, trained, *others).summed_losses(
            part,
            remat,
            frozen,
            mode=mode,
            context_parallel=context_parallel,
            loss_samples=loss_samples,
        )
        # The index loss reaches only the index branches, so it needs no weight.
        return loss + index_loss, (loss, *sampled)

    gradients, (loss, sampled_loss, sampled_weight) = _summed_over_rows(
        lambda part: jax.grad(objective, has_aux=True)(trained, part), batch, microbatches
    )
    losses = {"index_loss": sampled_loss / divisor(sampled_weight)}
    if not frozen:
        losses["loss"] = loss
    for array in jax.tree.leaves((losses, gradients)):
        is_valid &= jnp.isfinite(array).all()
    index = nnx.to_pure_dict(nnx.state(model, is_index_parameter))
    _update_if(is_valid, model, optimizer, gradients)
    if mode == "dense":  # After weight decay alone, an untrained index would count as trained.
        nnx.update(model, index)
    return {
        name: constrain(jnp.where(is_valid, each, jnp.nan), jax.P())
        for name, each in losses.items()
    }


def _normalized(batch: Batch, vocabulary: int, frozen: bool) -> tuple[Batch, jax.Array]:
    """The batch with masks that each sum to 1, and whether the tokens that count are all known."""
    arrays = checked_tokens(
        tokens=batch.tokens, targets=batch.targets, segment_ids=batch.segment_ids
    )
    tokens, targets, segment_ids = jax.tree.map(lambda each: reshard(each, jax.P()), arrays)
    weights, index_weights = batch.weights, batch.index_weights
    # Padding may hold any id, even where only `mask` leaves it out.
    is_void = sees_unknown(tokens, segment_ids, vocabulary)
    is_bad = is_void & (index_weights != 0) if frozen else is_void | ~is_known(targets, vocabulary)
    is_valid = ~(is_bad & (weights != 0)).any()
    masks = weights, jnp.where(is_void, 0, index_weights)
    shares = [each / divisor(each.sum()) for each in masks]
    return Batch(tokens, targets, segment_ids, *shares), is_valid


def _summed_over_rows(function: Callable[[Batch], Any], batch: Batch, parts: int) -> Any:
    """The sum of `function` over `parts` equal parts of the batch, taken in float32."""
    check_size("microbatches", parts)
    if (rows := len(batch.tokens)) % parts:
        raise ValueError(f"microbatches must divide the batch's {rows} rows, but is {parts}")
    if parts == 1:
        return function(batch)
    batch = jax.tree.map(lambda array: array.reshape(parts, rows // parts, -1), batch)
    function = jax.jit(function)  # traced once, for the shapes and for the loop
    shapes = jax.eval_shape(function, jax.tree.map(lambda array: array[0], batch))
    zeros = jax.tree.map(
        lambda each: jnp.zeros_like(each, jnp.promote_types(each.dtype, jnp.float32)), shapes
    )
    sums, _ = jax.lax.scan(
        lambda sums, part: (jax.tree.map(jnp.add, sums, function(part)), None), zeros, batch
    )
    return jax.tree.map(lambda array, each: array.astype(each.dtype), sums, shapes)


def _update_if(
    condition: jax.Array, model: Decoder, optimizer: "nnx.Optimizer[Decoder]", gradients: Any
) -> None:
    def arrays() -> Any:
        states = nnx.state(model, optimizer.wrt), nnx.state(optimizer)
        return [nnx.to_pure_dict(state) for state in states]

    before = arrays()
    optimizer.update(model, gradients)
    kept = jax.tree.map(lambda new, old: jnp.where(condition, new, old), arrays(), before)
    for module, state in zip((model, optimizer), kept, strict=True):
        nnx.update(module, state)

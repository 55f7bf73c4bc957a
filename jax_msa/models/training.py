"""An optimiser and a compiled training step for the decoder."""

from typing import Any

import jax
import optax
from flax import nnx

from jax_msa.core.remat import save_context
from jax_msa.layers import is_index_parameter
from jax_msa.models.batch import Batch, weighted_mean
from jax_msa.models.decoder import Decoder, Policy
from jax_msa.parallel import ContextParallel


def make_optimizer(
    model: Decoder, rate: float, steps: int, *, index_only: bool = False
) -> "nnx.Optimizer[Decoder]":
    """Adam, with a rate that rises for a tenth of the `steps` and then falls to a tenth.

    With `index_only` it trains the index branches, and the rest of the model is frozen.
    """
    rise = max(steps // 10, 1)
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, rise, steps + 1, rate / 10)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))

    def labels(parameters: Any) -> Any:
        return jax.tree.map_with_path(is_index_parameter, parameters)

    # Clipped together, the index branch's gradients would scale those of the rest of the model.
    apart = optax.partition({True: adam, False: adam}, labels)
    return nnx.Optimizer(model, apart, wrt=is_index_parameter if index_only else nnx.Param)


@nnx.jit(
    static_argnames=("mode", "context_parallel", "remat", "loss_samples"), donate_argnums=(0, 1)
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
) -> dict[str, jax.Array]:
    """Update the model and the optimiser in place. The keywords are those of `Decoder.losses`.

    Returns:
        The mean `"index_loss"` of about `loss_samples` tokens a row, and the language model's
        `"loss"` unless the model is frozen. The gradients are those of all tokens.
    """
    frozen = optimizer.wrt is is_index_parameter

    def objective(model: Decoder) -> tuple[jax.Array, dict[str, jax.Array]]:
        loss, index_loss, sample = model.losses(
            batch.tokens,
            batch.targets,
            segment_ids=batch.segment_ids,
            mode=mode,
            context_parallel=context_parallel,
            remat=remat,
            frozen=frozen,
            loss_samples=loss_samples,
        )
        losses = {"index_loss": weighted_mean(sample.loss, batch.index_weights * sample.sampled)}
        if not frozen:
            losses["loss"] = batch.mean(loss)
        # The index loss reaches only the index branches, so it needs no weight.
        return weighted_mean(index_loss, batch.index_weights) + losses.get("loss", 0), losses

    trained = nnx.DiffState(0, optimizer.wrt)
    gradients, losses = nnx.grad(objective, argnums=trained, has_aux=True)(model)
    optimizer.update(model, gradients)
    return losses

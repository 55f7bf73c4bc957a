"""The compiled training and evaluation steps that the examples share."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from data import Batch
from jax_msa import is_index_parameter
from model import Decoder, language_loss, masked_mean

Metrics = dict[str, float]


def make_optimizer(
    model: Decoder, rate: float, steps: int, wrt: Any = nnx.Param
) -> nnx.Optimizer[Decoder]:
    """Adam, with a rate that rises for a tenth of the steps and then falls to a tenth."""
    rise = max(steps // 10, 1)
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, rise, steps + 1, rate / 10)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))

    def labels(parameters: Any) -> Any:
        return jax.tree.map_with_path(is_index_parameter, parameters)

    # Clipped together, the index branch's gradients would scale those of the rest of the model.
    return nnx.Optimizer(model, optax.partition({True: adam, False: adam}, labels), wrt=wrt)


@nnx.jit(static_argnames="mode")
def train_step(
    model: Decoder, optimizer: nnx.Optimizer[Decoder], batch: Batch, mode: str
) -> dict[str, jax.Array]:
    """Train everything. The index loss reaches only the index branches, so it needs no weight."""

    def objective(model: Decoder) -> tuple[jax.Array, dict[str, jax.Array]]:
        logits, index_loss = model(batch.tokens, segment_ids=batch.segment_ids, mode=mode)
        losses = {
            "loss": language_loss(logits, batch),
            "index_loss": masked_mean(index_loss, batch),
        }
        return losses["loss"] + losses["index_loss"], losses

    gradients, losses = nnx.grad(objective, has_aux=True)(model)
    optimizer.update(model, gradients)
    return losses


@nnx.jit
def index_step(
    model: Decoder, optimizer: nnx.Optimizer[Decoder], batch: Batch
) -> dict[str, jax.Array]:
    """Warm up the index branches of a frozen model."""

    def objective(model: Decoder) -> jax.Array:
        _, loss = model(batch.tokens, segment_ids=batch.segment_ids, mode="warmup", frozen=True)
        return masked_mean(loss, batch)

    index_only = nnx.DiffState(0, is_index_parameter)
    loss, gradients = nnx.value_and_grad(objective, argnums=index_only)(model)
    optimizer.update(model, gradients)
    return {"index_loss": loss}


def evaluate_dense(model: Decoder, batches: Sequence[Batch]) -> Metrics:
    """The loss under dense attention."""
    return _average([_dense(model, batch) for batch in batches], batches)


def evaluate_sparse(model: Decoder, batches: Sequence[Batch]) -> tuple[Metrics, np.ndarray]:
    """The loss and recall under sparse attention, and one row's `[layers, T, Hi, K]` blocks."""
    metrics, block_indices = zip(*(_sparse(model, batch) for batch in batches), strict=True)
    return _average(metrics, batches), np.asarray(block_indices[0])


def describe(metrics: Metrics) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items())


@nnx.jit
def _dense(model: Decoder, batch: Batch) -> dict[str, jax.Array]:
    logits, _ = model(batch.tokens, segment_ids=batch.segment_ids, mode="dense")
    return {"loss": language_loss(logits, batch)}


@nnx.jit
def _sparse(model: Decoder, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
    logits, recall, block_indices = model.inspect(batch.tokens, batch.segment_ids)
    metrics = {
        "loss": language_loss(logits, batch),
        "block_recall": recall.blocks.mean(),
        "mass_recall": recall.mass.mean(),
        "coverage": recall.coverage.mean(),
    }
    return metrics, block_indices[:, 0]


def _average(metrics: Sequence[dict[str, jax.Array]], batches: Sequence[Batch]) -> Metrics:
    weights = [max(batch.mask.sum(), 1) for batch in batches]
    return {
        name: float(np.average([each[name] for each in metrics], weights=weights))
        for name in metrics[0]
    }

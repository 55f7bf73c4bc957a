"""Held-out loss, recall and retrieval."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from flax import nnx

from jax_msa.models import Batch, Decoder

Metrics = dict[str, float]


def loss(model: Decoder, batches: Sequence[Batch], mode: str) -> Metrics:
    """Nats for each predicted token."""
    return _average([_loss(model, batch, mode) for batch in batches], batches)


def loss_and_recall(model: Decoder, batches: Sequence[Batch]) -> Metrics:
    """The loss under sparse attention, and the recall averaged over layers."""
    return _average([_inspect(model, batch)[0] for batch in batches], batches)


def selection(model: Decoder, batch: Batch) -> np.ndarray:
    """The blocks that the first row selects, `[layers, T, Hi, K]`."""
    return np.asarray(_inspect(model, batch)[1])


def text_of(batches: Sequence[Batch]) -> np.ndarray:
    """Their tokens end to end, without padding."""
    return np.concatenate([batch.tokens[batch.segment_ids > 0] for batch in batches])


def kept(found: Mapping[str, np.ndarray]) -> str:
    """Compares the sparse and dense results of `measure_retrieval`."""
    dense, sparse = found["dense"], found["sparse"]
    share = f", and keeps {sparse[dense].mean():.1%} of dense's answers" if dense.any() else ""
    return f"Of {dense.size} hidden facts it finds {sparse.sum()} to dense's {dense.sum()}{share}."


def describe(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items())


@nnx.jit(static_argnames="mode")
def _loss(model: Decoder, batch: Batch, mode: str) -> dict[str, jax.Array]:
    losses, _ = model.losses(batch.tokens, batch.targets, segment_ids=batch.segment_ids, mode=mode)
    return {"loss": batch.mean(losses)}


@nnx.jit
def _inspect(model: Decoder, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
    losses, recall, blocks = model.inspect(batch.tokens, batch.targets, batch.segment_ids)
    means = {"block_recall": recall.blocks.mean(), "mass_recall": recall.mass.mean()}
    return means | {"coverage": recall.coverage.mean(), "loss": batch.mean(losses)}, blocks


def _average(metrics: Sequence[dict[str, jax.Array]], batches: Sequence[Batch]) -> Metrics:
    weights = [batch.mask.sum() for batch in batches]
    values = {name: [float(each[name]) for each in metrics] for name in metrics[0]}
    return {name: float(np.average(each, weights=weights)) for name, each in values.items()}

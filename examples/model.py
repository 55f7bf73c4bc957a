"""A decoder in the shape of Llama and Qwen3, with sparse attention in every layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from data import Batch
from jax_msa import Recall, SparseAttention

Tokens = jax.Array | np.ndarray  # [B, T] integers


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    attention: dict[str, Any]  # keywords of `SparseAttention`
    layers: int
    features: int
    hidden_features: int
    vocabulary: int = 256
    tied_embedding: bool = False
    norm_epsilon: float = 1e-6
    dtype: str = "float32"  # of the computation; parameters are float32


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, dtype=config.dtype, rngs=rngs)

        self.attention_norm = _norm(config, rngs)
        self.attention = SparseAttention(
            in_features=config.features, dtype=config.dtype, rngs=rngs, **config.attention
        )
        self.feed_forward_norm = _norm(config, rngs)
        self.gate = linear(config.features, config.hidden_features)
        self.up = linear(config.features, config.hidden_features)
        self.down = linear(config.hidden_features, config.features)

    def __call__(self, x: jax.Array, **keywords: Any) -> tuple[jax.Array, ...]:
        """The new `x`, then the attention's other results."""
        attended, *others = self.attention(self.attention_norm(x), **keywords)
        x = x + attended
        hidden = self.feed_forward_norm(x)
        return x + self.down(nnx.silu(self.gate(hidden)) * self.up(hidden)), *others


class Decoder(nnx.Module):
    """The blocks' variables are stacked on a leading axis, so that one block is compiled."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(
            config.vocabulary,
            config.features,
            embedding_init=nnx.initializers.normal(0.5),
            dtype=config.dtype,
            rngs=rngs,
        )
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.vmap(lambda key: Block(config, rngs=nnx.Rngs(key)))(keys)
        self.norm = _norm(config, rngs)
        self.tied_embedding = config.tied_embedding
        if not config.tied_embedding:
            self.head = nnx.Linear(
                config.features, config.vocabulary, use_bias=False, dtype=config.dtype, rngs=rngs
            )

    def __call__(
        self, tokens: Tokens, *, frozen: bool = False, **keywords: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Logits, `[B, T, vocabulary]`, and the index loss summed over layers, `[B, T]`.

        `keywords`, such as `segment_ids`, `mode` and `context_parallel`, go to every attention
        layer. `frozen` passes no gradient between layers, which is enough for the index branches.
        """

        def apply(block: Block, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            x, index_loss = block(x, **keywords)
            return jax.lax.stop_gradient(x) if frozen else x, index_loss

        logits, index_losses = self._run(apply, tokens)
        return logits, index_losses.sum(axis=0)

    def inspect(self, tokens: Tokens, segment_ids: Tokens) -> tuple[jax.Array, Recall, jax.Array]:
        """The logits under sparse attention, and each layer's recall and block indices."""
        segment_ids = jnp.asarray(segment_ids)

        def apply(block: Block, x: jax.Array) -> tuple[jax.Array, tuple[Recall, jax.Array]]:
            recall = block.attention.recall(block.attention_norm(x), None, segment_ids, samples=32)
            x, _, block_indices = block(x, segment_ids=segment_ids, return_block_indices=True)
            return x, (recall, block_indices)

        logits, (recall, block_indices) = self._run(apply, tokens)
        return logits, recall, block_indices

    def init_cache(self, batch: int, capacity: int) -> None:
        shape = (batch, capacity, self.embedding.features)
        nnx.vmap(lambda block: block.attention.init_cache(shape))(self.blocks)

    def _run(self, apply: Callable[..., Any], tokens: Tokens) -> tuple[jax.Array, Any]:
        scan = nnx.scan(apply, in_axes=(0, nnx.Carry), out_axes=(nnx.Carry, 0))
        # `Embed` would cast before the look-up, and so sum a token's gradients in 16 bits.
        x = jnp.take(self.embedding.embedding[...], jnp.asarray(tokens), axis=0)
        x, by_layer = scan(self.blocks, x.astype(self.embedding.dtype))
        x = self.norm(x)
        logits = self.embedding.attend(x) if self.tied_embedding else self.head(x)
        return logits.astype(jnp.float32), by_layer


def masked_mean(values: jax.Array, batch: Batch) -> jax.Array:
    return jnp.where(batch.mask, values, 0).sum() / jnp.maximum(batch.mask.sum(), 1)


def language_loss(logits: jax.Array, batch: Batch) -> jax.Array:
    """Nats for each predicted token."""
    return masked_mean(
        optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets), batch
    )


def _norm(config: ModelConfig, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.features, epsilon=config.norm_epsilon, dtype=config.dtype, rngs=rngs)

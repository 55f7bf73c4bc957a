"""Train a Llama or Qwen3 model with sparse attention in MaxText's own trainer.

    python examples/train_in_maxtext.py --top_k_blocks=16 model_name=qwen3-0.6b ...

Other arguments are MaxText's. `indexer_sparse_training=false`, its default, is the warm-up, in
which only the index loss is computed. See docs/maxtext.md.
"""

import functools
import importlib.metadata
from collections.abc import Sequence
from typing import Any

import jax
from absl import app, flags
from flax import nnx
from maxtext.common import checkpointing
from maxtext.layers.attention_mla import indexer_losses
from maxtext.layers.attentions import Attention
from maxtext.models import llama2, qwen3
from maxtext.trainers.pre_train import train

import jax_msa

MAXTEXT_VERSION = "0.2.5"  # This script replaces parts of MaxText, so it needs this release.
DECODER_BLOCKS = ("llama2", "qwen3", "qwen3_moe")

TOP_K_BLOCKS = flags.DEFINE_integer("top_k_blocks", 16, "blocks that each token reads")
BLOCK_SIZE = flags.DEFINE_integer("block_size", 128, "keys in a block")


class IndexedAttention(Attention):
    """MaxText's layer, with an index branch and with `jax_msa` for its attention operation."""

    attention_op: Any

    def __init__(self, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(rngs=rngs, **options)
        del self.attention_op
        self.indexer = jax_msa.Indexer(
            in_features=self.config.emb_dim,
            num_index_heads=self.num_kv_heads,
            index_head_dim=self.head_dim,
            rope_theta=self.rope_max_timescale,
            dtype=self.dtype,
            param_dtype=self.weight_dtype,
            kernel_init=nnx.with_partitioning(nnx.initializers.lecun_normal(), ("embed", None)),
            rngs=rngs,
        )

    def __call__(self, x: jax.Array, x_kv: jax.Array, positions: jax.Array, **options: Any) -> Any:
        # MaxText projects and rotates, and then calls `attention_op`, which never sees `x`.
        self.attention_op = functools.partial(self.attend, self.indexer(x, positions))
        results = super().__call__(x, x_kv, positions, **options)
        del self.attention_op
        return results

    def attend(
        self,
        index: tuple[jax.Array, jax.Array],
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        segment_ids: jax.Array,
        *_: Any,
    ) -> jax.Array:
        operation: Any = jax_msa.warmup_attention
        if self.config.indexer_sparse_training:
            operation = functools.partial(
                jax_msa.sparse_attention,
                top_k_blocks=TOP_K_BLOCKS.value,
                block_size=BLOCK_SIZE.value,
            )
        sinks = None if self.sinks is None else self.sinks[...]
        # For load balance, MaxText reorders a batch's tokens just as `jax_msa.zigzag` does.
        layout: Any = "zigzag" if self.config.context_parallel_load_balance else "contiguous"
        out, loss = operation(
            *(query, key, value, *index),
            scale=1.0,  # MaxText has scaled the query already.
            segment_ids=segment_ids,
            sinks=sinks,
            context_parallel=jax_msa.ContextParallel(self.config.context_sharding, layout=layout),
        )
        weight = self.config.indexer_loss_scaling_factor
        self.indexer_loss = indexer_losses(weight * loss.mean(where=segment_ids != 0))
        return out


def accept_dense_checkpoints() -> None:
    """MaxText refuses a checkpoint that lacks a weight. Let the index branch start untrained."""
    refuse = checkpointing._raise_weight_problems
    checkpointing._raise_weight_problems = lambda problems: refuse(
        [(path, why) for path, why in problems if not ("/indexer/" in path and "missing" in why)]
    )


def main(argv: Sequence[str]) -> None:
    if (installed := importlib.metadata.version("maxtext")) != MAXTEXT_VERSION:
        raise app.UsageError(f"this script needs maxtext {MAXTEXT_VERSION}, but got {installed}")
    config, recorder = train.initialize(argv)
    if config.decoder_block.value not in DECODER_BLOCKS or config.attention_type != "global":
        raise app.UsageError(f"use attention_type=global, and a decoder_block of {DECODER_BLOCKS}")
    if config.context_parallel_strategy != "all_gather":
        raise app.UsageError("use context_parallel_strategy=all_gather")
    if config.context_parallel_reorder_strategy.value == "striped":
        raise app.UsageError("use context_parallel_reorder_strategy=dual_chunk_swap")
    if config.indexer_loss_scaling_factor <= 0:
        raise app.UsageError("set indexer_loss_scaling_factor=1, or the index branch cannot learn")

    # With this the trainer adds and logs the index loss. Its validation allows it only for MLA.
    config.get_keys()["use_indexer"] = True
    llama2.Attention = qwen3.Attention = IndexedAttention
    if not config.indexer_sparse_training:
        accept_dense_checkpoints()
    train.run(config, recorder)


if __name__ == "__main__":
    app.run(main)

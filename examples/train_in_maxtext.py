"""Train a Llama, Mistral or Qwen model with sparse attention in MaxText's own trainer.

    python examples/train_in_maxtext.py --model=Qwen/Qwen3-0.6B --save=warm run_name=warmup ...

Arguments without dashes are MaxText's. `indexer_sparse_training=false`, its default, is the
warm-up, in which only the index branch trains. See docs/maxtext.md.
"""

from collections.abc import Sequence
from typing import Any

import jax
from absl import app, flags
from flax import nnx
from maxtext.layers import attentions
from maxtext.layers.attention_mla import indexer_losses
from maxtext.models import llama2, qwen2, qwen3

import jax_msa
from jax_msa.models.maxtext.run import Trainer

MODEL = flags.DEFINE_string("model", None, "a hub name or folder to start from, dense or converted")
SAVE = flags.DEFINE_string("save", None, "a folder for the trained model; needs --model")
SAVE_ONLY = flags.DEFINE_bool("save_only", False, "save the run's latest checkpoint; do not train")
OPTIONS = (
    flags.DEFINE_integer("top_k_blocks", None, "blocks that a token reads; the model's, or 16"),
    flags.DEFINE_integer("block_size", None, "keys in a block; the model's, or 128"),
    flags.DEFINE_integer("index_head_dim", None, "channels of a new index branch's heads"),
    flags.DEFINE_integer("num_index_key_heads", None, "heads of a new index branch's key"),
)


class IndexedAttention(attentions.Attention):
    """MaxText's layer, with an index branch."""

    def __init__(self, *, config: Any, rngs: nnx.Rngs, **options: Any) -> None:
        options["use_bias_in_projections"] = config.msa.use_bias
        super().__init__(config=config, rngs=rngs, **options)
        self.indexer = jax_msa.Indexer(
            in_features=config.emb_dim,
            kernel_init=nnx.with_partitioning(nnx.initializers.lecun_normal(), ("embed", None)),
            rngs=rngs,
            **config.msa.indexer,
        )

    def init_rotary_embedding(self) -> Any:
        return self.config.msa.rotate or super().init_rotary_embedding()

    def __call__(self, x: jax.Array, x_kv: jax.Array, positions: jax.Array, **options: Any) -> Any:
        # The operation never sees `x`. It is handed this argument, which training leaves unused.
        options["previous_chunk"] = self.indexer(x, positions)
        return super().__call__(x, x_kv, positions, **options)


class SparseOperation(attentions.AttentionOp):
    """What the layer calls once it has projected, rotated and scaled."""

    def __call__(self, *arguments: Any, sequence_load_balanced: bool) -> jax.Array:
        query, key, value, segment_ids, _, _, _, index, _, sinks = arguments
        config = self.config
        # For load balance, MaxText reorders tokens just as `jax_msa.zigzag` does: either a whole
        # batch, or the layer's input after the index branch has read it.
        if sequence_load_balanced:
            reorder = self.reorder_for_attention_load_balance
            index = [reorder(x.reshape(*x.shape[:2], -1)).reshape(x.shape) for x in index]
        is_zigzag = sequence_load_balanced or config.context_parallel_load_balance
        layout: Any = "zigzag" if is_zigzag else "contiguous"
        is_sparse = config.indexer_sparse_training
        operation: Any = jax_msa.sparse_attention if is_sparse else jax_msa.warmup_attention
        out, loss = operation(
            *(query, key, value, *index),
            scale=1.0,
            segment_ids=segment_ids,
            sinks=None if sinks is None else sinks[...],
            context_parallel=jax_msa.ContextParallel(config.context_sharding, layout=layout),
            **(config.msa.selection if is_sparse else {}),
        )
        is_real = segment_ids != 0
        mean = loss.sum(where=is_real) / is_real.sum().clip(min=1)
        self.indexer_loss = indexer_losses(config.indexer_loss_scaling_factor * mean)
        return out


def main(argv: Sequence[str]) -> None:
    attentions.AttentionOp = SparseOperation
    llama2.Attention = qwen2.Attention = qwen3.Attention = IndexedAttention
    options = {flag.name: flag.value for flag in OPTIONS if flag.present}
    try:
        trainer = Trainer(argv, MODEL.value, SAVE.value, **options)
    except ValueError as error:
        raise app.UsageError(str(error)) from error
    if SAVE_ONLY.value:
        trainer.save()
    else:
        trainer.train()


if __name__ == "__main__":
    app.run(main)

"""A decoder in the shape of Llama and Qwen, with sparse attention in every layer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_msa.checks import check_size
from jax_msa.core.remat import save_context
from jax_msa.core.sampled_loss import SampledLoss
from jax_msa.layers import SparseAttention
from jax_msa.layers.norms import RMSNorm
from jax_msa.models.batch import Batch, is_known, sees_unknown, weighted_sum
from jax_msa.models.chunks import map_chunks
from jax_msa.models.config import Config
from jax_msa.models.decoding import Cache, empty_cache, through_layers
from jax_msa.models.read_out import ReadOut
from jax_msa.models.sharding import Parts, TokenLayout, mesh_axes, on_each_device, reshard
from jax_msa.models.tokenizer import Tokenizer
from jax_msa.parallel import ContextParallel
from jax_msa.recall import Recall

Policy = Callable[..., Any] | None  # for `jax.checkpoint`


class Block(nnx.Module):
    """Attention and a gated feed-forward network, each after a norm and inside a residual."""

    def __init__(self, config: Config, attention: Mapping[str, Any], *, rngs: nnx.Rngs) -> None:
        self.attention_norm = _norm(attention, rngs)
        self.attention = SparseAttention(rngs=rngs, **attention)
        self.feed_forward_norm = _norm(attention, rngs)
        self.gate = _linear(config.features, config.hidden_features, attention, rngs)
        self.up = _linear(config.features, config.hidden_features, attention, rngs)
        self.down = _linear(config.hidden_features, config.features, attention, rngs)

    def __call__(self, x: jax.Array, *, oracle: bool = False, **keywords: Any) -> tuple[Any, ...]:
        """The new `x`, then the attention's other results."""
        normed = self.attention_norm(x)
        if oracle:
            keywords |= {"mode": "sparse", "block_indices": self.attention.oracle_blocks(normed)}
        attended, *others = self.attention(normed, **keywords)
        return map_chunks(self._feed_forward, self.up.out_features, x + attended), *others

    def _feed_forward(self, x: jax.Array) -> jax.Array:
        hidden = self.feed_forward_norm(x)
        gate, up = self.gate(hidden), self.up(hidden)
        if x.shape[1] > 1:  # XLA's backward pass then reads these once, and not in three kernels.
            gate, up = jax.lax.optimization_barrier((gate, up))
        return x + self.down(nnx.silu(gate) * up)


class Decoder(nnx.Module):
    """A causal language model. Make one with `from_pretrained` or `from_config`.

    Under `jax.set_mesh`, each method shards its own work: pass whole arrays, in reading order.
    From a token outside the vocabulary to the end of its document, results are NaN and send no
    gradient.

    Args:
        config: transformers' `config.json`, as a dict.
        rngs: Draws the initial parameters.
        tokenizer: Kept as `model.tokenizer`, and saved with the model.
        **layer_options: For each `SparseAttention`. `dtype` and `param_dtype` hold for the whole
            model.

    Attributes:
        blocks: All layers as one `Block`, whose variables are stacked on a leading axis.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        rngs: nnx.Rngs,
        tokenizer: Tokenizer | None = None,
        **layer_options: Any,
    ) -> None:
        self.config, attention = Config.read(config, layer_options)
        self.tokenizer = tokenizer
        self._untrained_checksum: int | None = None
        sizes = self.config
        # A tied embedding also makes the logits, which should start with a spread of about 1.
        spread = sizes.features**-0.5 if sizes.tied_embedding else 0.5
        self.embedding = nnx.Embed(
            sizes.vocabulary,
            sizes.features,
            embedding_init=nnx.initializers.normal(spread),
            rngs=rngs,
            **_dtypes(attention),
        )
        keys = jax.random.split(rngs.params(), sizes.layers)
        self.blocks = nnx.vmap(lambda key: Block(sizes, attention, rngs=nnx.Rngs(key)))(keys)
        self.norm = _norm(attention, rngs)
        if not sizes.tied_embedding:
            self.head = _linear(sizes.features, sizes.vocabulary, attention, rngs)

    @property
    def index_is_trained(self) -> bool:
        """False from `mark_index_untrained` until anything changes the index keys' weights."""
        return bool(self._index_has_changed())

    def mark_index_untrained(self) -> None:
        """Attend densely in calls that name no `mode`, until the index branch's weights change."""
        self._untrained_checksum = int(_checksum(nnx.state(self.blocks.attention.index_key)))

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        mode: str | None = None,
        context_parallel: ContextParallel | None = None,
        remat: Policy = save_context,
    ) -> tuple[jax.Array, jax.Array]:
        """Run `tokens`, `[B, T]` integers, through the model.

        Args:
            segment_ids: `[B, T]`. A document is a run of equal ids.
            mode: `"sparse"`, `"warmup"` or `"dense"`; by default the layers' own. That is
                `"warmup"` in place of `"sparse"` until `index_is_trained`.
            context_parallel: Splits the sequence over an axis of the mesh that is set.
            remat: What each layer keeps for the backward pass beside its input, as a policy of
                `jax.checkpoint`.

        Returns:
            Float32 logits, `[B, T, vocabulary]`, and the index loss summed over layers, `[B, T]`.
        """

        def run(mode: str, parts: Parts, tokens: jax.Array, segment_ids: jax.Array | None) -> Any:
            x, index_loss = self._layers(
                parts,
                tokens,
                remat,
                segment_ids=segment_ids,
                mode=mode,
                context_parallel=context_parallel,
            )
            return self._read_out(parts).logits(x), index_loss

        return self._over_tokens(
            run, mode, context_parallel, tokens=tokens, segment_ids=segment_ids
        )

    def losses(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        mode: str | None = None,
        context_parallel: ContextParallel | None = None,
        remat: Policy = save_context,
        frozen: bool = False,
        loss_samples: int | None = None,
    ) -> tuple[Any, ...]:
        """Each token's cross-entropy in nats and its index loss, without holding all logits.

        Args:
            targets: `[B, T]`, the token that follows each token. The cross-entropy is 0 for a
                target of -100, and NaN for any other outside the vocabulary.
            frozen: Pass no gradient between layers, which is enough for the index branches.
            loss_samples: Return a `SampledLoss` third: the index loss at about this many tokens of
                each row, which is much cheaper to log than its whole value.

        The other arguments are those of calling the model. Both losses are `[B, T]` float32.
        """

        def run(
            mode: str, parts: Parts, tokens: jax.Array, targets: jax.Array, segment_ids: Any
        ) -> Any:
            x, *index_losses = self._layers(
                parts,
                tokens,
                remat,
                frozen,
                segment_ids=segment_ids,
                mode=mode,
                context_parallel=context_parallel,
                loss_samples=loss_samples,
            )
            return self._read_out(parts).score(x, targets)[0], *index_losses

        arrays = {"tokens": tokens, "targets": targets, "segment_ids": segment_ids}
        return self._over_tokens(run, mode, context_parallel, **arrays)

    def summed_losses(
        self, batch: Batch, remat: Policy, frozen: bool, **keywords: Any
    ) -> tuple[jax.Array, ...]:
        """What `train_step` differentiates. It has checked the batch, and filled in both masks.

        Returns:
            The weighted sums of the cross-entropy (0 if `frozen`), of the index loss and of its
            sample, and the sample's weight.
        """

        def run(parts: Parts, batch: Batch) -> list[jax.Array]:
            x, index_loss, sample = self._layers(
                parts, batch.tokens, remat, frozen, segment_ids=batch.segment_ids, **keywords
            )
            sums = [weighted_sum(each, batch.index_mask) for each in (index_loss, *sample)]
            loss = jnp.zeros_like(sums[0])
            if not frozen:
                loss = self._read_out(parts).weighted_loss(x, batch.targets, batch.mask)
            return [each[None, None] for each in (loss, *sums)]

        rows, length = batch.tokens.shape
        layout = TokenLayout.choose(rows, length, keywords["context_parallel"])
        arrays = [jax.tree.map(layout.split, batch)]
        by_device = on_each_device(run, self, layout, arrays, layout.spec, layout.spec)
        return tuple(each.sum() for each in by_device)

    def score(
        self, tokens: ArrayLike, targets: ArrayLike, *, mode: str | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Each token's cross-entropy as in `losses`, and whether its target is the likeliest."""

        def run(mode: str, parts: Parts, tokens: jax.Array, targets: jax.Array) -> Any:
            x, _ = self._layers(parts, tokens, None, mode=mode)
            return self._read_out(parts).score(x, targets)

        return self._over_tokens(run, mode, None, tokens=tokens, targets=targets)

    def last_logits(self, tokens: ArrayLike, count: int, *, mode: str | None = None) -> jax.Array:
        """The logits of each row's last `count` tokens alone, `[B, count, vocabulary]`.

        `mode` may also be `"oracle"`: sparse, over the blocks that dense attention weighs most.
        """
        check_size("count", count)

        def run(mode: str, parts: Parts, tokens: jax.Array) -> jax.Array:
            x, _ = self._layers(parts, tokens, None, mode=mode, oracle=mode == "oracle")
            return self._read_out(parts).logits(x[:, -count:])

        return self._over_tokens(run, mode, None, tokens=tokens)

    def inspect(
        self, tokens: ArrayLike, targets: ArrayLike, segment_ids: ArrayLike, *, samples: int = 32
    ) -> tuple[jax.Array, Recall, jax.Array]:
        """What sparse attention does on these tokens, whether or not the index is trained.

        Returns:
            Each token's cross-entropy, `[B, T]`; each layer's recall, `[layers]`, measured on
            `samples` queries a row; and the first row's blocks, `[layers, T, Hi, K]`.
        """

        def run(parts: Parts, tokens: jax.Array, targets: jax.Array, segment_ids: jax.Array) -> Any:
            stacked, as_block = parts.stacked_blocks()

            def layer(x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
                block = as_block(state)
                normed = block.attention_norm(x)
                recall = block.attention.recall(normed, None, segment_ids, samples=samples)
                x, _, blocks = block(
                    x, segment_ids=segment_ids, mode="sparse", return_block_indices=True
                )
                return x, (recall, blocks[0])

            x, (recall, blocks) = jax.lax.scan(layer, self._embed(parts, tokens), stacked)
            is_void = sees_unknown(tokens, segment_ids, self.config.vocabulary)
            return _voided(self._read_out(parts).score(x, targets)[0], is_void), recall, blocks

        arrays = checked_tokens(tokens=tokens, targets=targets, segment_ids=segment_ids)
        layout = TokenLayout()  # Recall is a mean over whole rows, so every device takes them all.
        return on_each_device(run, self, layout, jax.tree.map(layout.split, arrays), *[jax.P()] * 2)

    def make_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache for `decode`, with room for `capacity` tokens in each row."""
        shape = batch, capacity, self.config.features
        sharding = TokenLayout.choose(batch, 1, None).row_spec if mesh_axes() else None
        return empty_cache(self.blocks.attention, self.config.layers, shape, sharding)

    def decode(
        self, tokens: ArrayLike, lengths: ArrayLike, cache: Cache, *, mode: str | None = None
    ) -> tuple[jax.Array, Cache]:
        """Append the first `lengths[b]` of each row's `tokens`, `[B, T]`, to the cache.

        `lengths` are clipped to `0..T`.

        Returns:
            The logits of each row's last token alone, `[B, vocabulary]`, and the new cache. Donate
            the old one to the compiled step, or XLA copies it.
        """

        def run(mode: str, parts: Parts, tokens: jax.Array, lengths: jax.Array, cache: Any) -> Any:
            x = self._embed(parts, tokens, for_decoding=True)
            x, cache = through_layers(parts, self.blocks.attention, x, lengths, cache, mode)
            at = jnp.clip(lengths.astype(jnp.int32), 1, tokens.shape[1]) - 1
            last = jnp.take_along_axis(x, at[:, None, None], axis=1)
            return self._read_out(parts).logits(last)[:, 0], cache

        (tokens,) = checked_tokens(tokens=tokens)
        layout = TokenLayout.choose(len(tokens), 1, None)
        rows = layout.row_spec
        arrays = jax.tree.map(
            lambda each: reshard(each, rows), (tokens, jnp.asarray(lengths), cache)
        )
        return self._in_mode(
            mode, lambda mode: on_each_device(partial(run, mode), self, layout, arrays, rows, rows)
        )

    def default_mode(self) -> str:
        """The mode of a call that names none. Pass it into a `jit`, to compile only that mode."""
        return self._in_mode(None, lambda mode: mode)

    def _index_has_changed(self) -> bool | jax.Array:
        if self._untrained_checksum is None:
            return True
        return _checksum(nnx.state(self.blocks.attention.index_key)) != self._untrained_checksum

    def _in_mode(self, mode: str | None, run: Callable[[str], Any]) -> Any:
        """`run(mode)`, where no mode means the layers' own, but never an untrained selection."""
        if mode is not None:
            return run(mode)
        if (own := self.blocks.attention.mode) != "sparse":
            return run(own)
        # "warmup" answers as "dense" does, and still has the loss that trains the index.
        if isinstance(is_trained := self._index_has_changed(), jax.core.Tracer):
            return jax.lax.cond(is_trained, lambda: run("sparse"), lambda: run("warmup"))
        return run("sparse" if is_trained else "warmup")

    def _over_tokens(
        self,
        run: Callable[..., Any],
        mode: str | None,
        context_parallel: ContextParallel | None,
        **given: Any,
    ) -> Any:
        """Call `run(mode, parts, *arrays)`, whose arrays and results all start with `[B, T]`."""
        arrays = checked_tokens(**given)
        is_void = sees_unknown(arrays[0], given.get("segment_ids"), self.config.vocabulary)
        layout = TokenLayout.choose(len(is_void), is_void.shape[1], context_parallel)
        arrays, spec = jax.tree.map(layout.split, (is_void, *arrays)), layout.spec

        def on_device(mode: str, parts: Parts, is_void: jax.Array, *arrays: Any) -> Any:
            return jax.tree.map(lambda result: _voided(result, is_void), run(mode, parts, *arrays))

        results = self._in_mode(
            mode,
            lambda mode: on_each_device(partial(on_device, mode), self, layout, arrays, spec, spec),
        )
        return jax.tree.map(layout.restore, results)

    def _layers(
        self, parts: Parts, tokens: jax.Array, remat: Policy, frozen: bool = False, **keywords: Any
    ) -> tuple[Any, ...]:
        """The last layer's output, then the index loss and any sample of it, summed over layers."""
        stacked, as_block = parts.stacked_blocks()

        def layer(x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
            x, *index_losses = as_block(state)(x, **keywords)
            return jax.lax.stop_gradient(x) if frozen else x, index_losses

        # A scan already keeps XLA from merging the two passes.
        layer = jax.checkpoint(layer, policy=remat, prevent_cse=False)
        x, (index_loss, *samples) = jax.lax.scan(layer, self._embed(parts, tokens), stacked)
        # Every layer samples the same tokens.
        samples = [SampledLoss(each.loss.sum(axis=0), each.sampled[0]) for each in samples]
        return x, index_loss.sum(axis=0), *samples

    def _embed(self, parts: Parts, tokens: jax.Array, for_decoding: bool = False) -> jax.Array:
        """An unknown token gets NaN only in decoding. Elsewhere that would reach every gradient."""
        embedding = parts.get("embedding")
        table, unknown = embedding.embedding[...], jnp.nan if for_decoding else 0
        if not for_decoding:  # A token's gradients are summed in the dtype of the look-up.
            table = table.astype(jnp.promote_types(table.dtype, jnp.float32))
        x = jnp.take(table, tokens, axis=0, mode="clip").astype(embedding.dtype)
        return jnp.where(is_known(tokens, self.config.vocabulary)[..., None], x, unknown)

    def _read_out(self, parts: Parts) -> ReadOut:
        return ReadOut(parts, self.config.tied_embedding)


@jax.jit
def _checksum(weights: Any) -> jax.Array:
    """An integer that neither a sharding nor a cast to bfloat16 changes."""

    def of_array(array: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(array.astype(jnp.bfloat16), jnp.int16)
        # Scrambled, so that steps up and steps down do not cancel in the sum.
        scrambled = bits.astype(jnp.int32) * 0x45D9F3B
        return (scrambled ^ (scrambled >> 15)).sum(dtype=jnp.int32)

    return jax.tree.reduce(jnp.add, jax.tree.map(of_array, weights))


def _voided(result: jax.Array, is_void: jax.Array) -> jax.Array:
    """`result`, `[B, last tokens, ...]`, with NaN where `is_void`, `[B, T]`."""
    if result.dtype == bool:
        return result
    is_void = jnp.expand_dims(is_void[:, -result.shape[1] :], tuple(range(2, result.ndim)))
    return jnp.where(is_void, jnp.nan, result)


def checked_tokens(**given: ArrayLike | None) -> tuple[Any, ...]:
    """The given arrays, which must be integers with the shape `[B, T]` of `tokens`."""
    arrays = {name: None if each is None else jnp.asarray(each) for name, each in given.items()}
    shape = jnp.shape(arrays["tokens"])  # type: ignore[arg-type]
    for name, array in arrays.items():
        if array is not None and (array.ndim != 2 or array.shape != shape or not array.size):
            wanted = list(shape) if name != "tokens" else "[batch, tokens], and not empty"
            raise ValueError(f"{name} must be {wanted}, but got {list(array.shape)}")
        if array is not None and jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{name} must be integers, but got {array.dtype}")
    return tuple(arrays.values())


def _dtypes(attention: Mapping[str, Any]) -> dict[str, Any]:
    param_dtype = attention.get("param_dtype", "float32")
    return {"dtype": attention.get("dtype") or param_dtype, "param_dtype": param_dtype}


def _linear(inputs: int, outputs: int, attention: Mapping[str, Any], rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs, **_dtypes(attention))


def _norm(attention: Mapping[str, Any], rngs: nnx.Rngs) -> RMSNorm:
    epsilon = attention["norm_epsilon"]
    return RMSNorm(attention["in_features"], epsilon=epsilon, rngs=rngs, **_dtypes(attention))

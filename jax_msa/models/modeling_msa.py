"""MiniMax Sparse Attention in transformers' Llama, Mistral, Qwen2 and Qwen3.

jax_msa copies this file beside the models that it saves. It needs only PyTorch and transformers:

    AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

Each query attends to the blocks that its index head selects. They are applied as a mask, so the
results are the sparse model's, but the time is at least that of dense attention.
"""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm, LlamaRotaryEmbedding

SCORES_PER_CHUNK = 2**26  # Queries are taken in chunks, so that no array of scores is larger.


class Indexer(nn.Module):
    """The index branch of one layer."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.options = options = config.jax_msa
        self.head_dim = size = options["index_head_dim"]
        self.q_proj = nn.Linear(config.hidden_size, options["num_index_heads"] * size, bias=False)
        self.k_proj = nn.Linear(
            config.hidden_size, options["num_index_key_heads"] * size, bias=False
        )
        norm = LlamaRMSNorm if options["index_norm"] else nn.Identity
        self.q_norm, self.k_norm = (norm(size, config.rms_norm_eps) for _ in range(2))
        self.rotary_emb = None
        if channels := options["index_rotary_dim"]:
            narrower = copy.deepcopy(config)
            narrower.head_dim = channels
            self.rotary_emb = LlamaRotaryEmbedding(narrower)

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The index query and key, `[B, T, heads, channels]`."""
        x = x.detach()  # The index loss must not reshape the rest of the model.
        query = self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim)))
        key = self.k_norm(self.k_proj(x).unflatten(-1, (-1, self.head_dim)))
        if self.rotary_emb is None:
            return query, key
        cos, sin = self.rotary_emb(x, positions)
        return _rotate(query, cos, sin), _rotate(key, cos, sin)

    @torch.no_grad()
    def select(self, query: Tensor, key: Tensor, visible: Tensor) -> Tensor:
        """Which of the `visible` keys, `[B, 1, T, S]`, each index head keeps: `[B, Hi, T, S]`."""
        options = self.options
        if options["selection_dtype"]:
            query, key = (x.clamp(-448, 448).to(torch.float8_e4m3fn) for x in (query, key))
        scores = _products(query, key).masked_fill(~visible, -torch.inf)
        # Blocks are counted from the first key that a query sees, so padding moves none.
        blocks = (visible.cumsum(-1) - 1).clamp(min=0) // options["block_size"]
        own, blocks = blocks[..., -1:], blocks.expand_as(scores)
        ids = torch.arange(-(-key.shape[1] // options["block_size"]), device=key.device)
        best = scores.new_full((*scores.shape[:-1], len(ids)), -torch.inf)
        best = best.scatter_reduce(-1, blocks, scores, "amax")
        is_forced = (ids < options["init_blocks"]) | (ids > own - options["local_blocks"])
        best = best.masked_fill(is_forced & (ids <= own), torch.inf)
        # Of equal scores, the lower block wins.
        top = best.argsort(dim=-1, descending=True, stable=True)[..., : options["top_k_blocks"]]
        is_selected = torch.zeros_like(best, dtype=torch.bool).scatter(-1, top, True)
        return is_selected.gather(-1, blocks) & visible


class SparseAttention(nn.Module):
    """Takes over a dense layer's projections and norms, and adds an index branch."""

    def __init__(self, dense: nn.Module, config: Any) -> None:
        super().__init__()
        self.layer_idx, self.head_dim = dense.layer_idx, dense.head_dim
        for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"):
            self.add_module(name, getattr(dense, name, nn.Identity()))
        self.indexer = Indexer(config)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        position_ids: Tensor,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query = _rotate(self.q_norm(query), *position_embeddings)
        key = _rotate(self.k_norm(key), *position_embeddings)
        index_query, index_key = self.indexer(hidden_states, position_ids)
        query, key, index_key = (each.to(value.dtype) for each in (query, key, index_key))

        past = 0
        # transformers has called the cache by both names.
        if (cache := kwargs.get("cache", kwargs.get("past_key_values"))) is not None:
            past = int(cache.get_seq_length(self.layer_idx))
            key, value, index_key = self._extend(cache, key, value, index_key)

        batch, length, heads, _ = query.shape
        size = max(1, SCORES_PER_CHUNK // (batch * heads * key.shape[1]))
        keys = torch.arange(key.shape[1], device=key.device)
        trains_index = self.training and index_query.requires_grad
        results = []
        for rows in (slice(start, start + size) for start in range(0, length, size)):
            if attention_mask is None:
                visible = (keys <= keys[past : past + length, None][rows])[None, None]
            else:
                visible = attention_mask[:, :1, rows, : len(keys)]
                visible = visible if visible.dtype == torch.bool else visible == 0
            operands = query[:, rows], key, value, index_query[:, rows], index_key
            arguments = *operands, visible, keys[past : past + length][rows], trains_index
            if torch.is_grad_enabled():
                results.append(checkpoint(self._attend, *arguments, use_reentrant=False))
            else:
                results.append(self._attend(*arguments))
        outs, losses, counts = zip(*results, strict=True)
        out = torch.cat(outs, dim=1)
        if trains_index:
            out = _AlsoMinimize.apply(out, sum(losses) / torch.stack(counts).sum().clamp(min=1))
        return self.o_proj(out), None

    def _extend(self, cache: Any, key: Tensor, value: Tensor, index_key: Tensor) -> list[Tensor]:
        """All tokens' operands. The cache holds one wide head, with the index keys in its keys."""
        flat = [each.flatten(2)[:, None] for each in (key, index_key, value)]
        keys, values = cache.update(torch.cat(flat[:2], dim=-1), flat[2], self.layer_idx)
        keys, index_keys = keys.split([each.shape[-1] for each in flat[:2]], dim=-1)
        pairs = (keys, key), (values, value), (index_keys, index_key)
        return [held[:, 0].unflatten(-1, new.shape[2:]) for held, new in pairs]

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        index_query: Tensor,
        index_key: Tensor,
        visible: Tensor,
        own_keys: Tensor,
        with_loss: bool,
    ) -> tuple[Tensor, Any, Any]:
        """The result, the index loss summed over real tokens, and their count."""
        is_dropped = ~self.indexer.select(index_query, index_key, visible)
        lowest = torch.finfo(torch.float32).min
        logits = (_products(query, key) * self.head_dim**-0.5).unflatten(
            1, (is_dropped.shape[1], -1)
        )
        weights = logits.masked_fill(is_dropped[:, :, None], lowest).softmax(-1)
        by_kv_head = weights.flatten(1, 2).unflatten(1, (value.shape[2], -1)).to(value.dtype)
        out = torch.einsum("bhgts,bshd->bthgd", by_kv_head, value).flatten(2)
        if not with_loss:
            return out, None, None
        teacher = weights.detach().mean(2)
        student = _products(index_query, index_key) * self.indexer.head_dim**-0.5
        student = student.masked_fill(is_dropped, lowest).log_softmax(-1)
        divergence = (teacher.xlogy(teacher) - teacher * student).sum(-1).mean(1)
        # Padding does not see itself.
        is_real = visible[:, 0, torch.arange(len(own_keys)), own_keys].expand_as(divergence)
        return out, (divergence * is_real).sum(), is_real.sum()


class _AlsoMinimize(torch.autograd.Function):
    """Returns `x`, and adds `loss` to whatever is minimised through it.

    So any trainer trains the index branch, whose selection would otherwise fall behind the
    attention, and the loss that the model reports stays the language model's.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


def _products(query: Tensor, key: Tensor) -> Tensor:
    """Float32 `[B, H, T, S]` of `[B, T, H, D]` and `[B, S, Hk, D]`, where groups share a key."""
    with torch.autocast(query.device.type, enabled=False):
        grouped = query.float().unflatten(2, (key.shape[2], -1))
        return torch.einsum("bthgd,bshd->bhgts", grouped, key.float()).flatten(1, 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn as many leading channels of `x`, `[B, T, H, D]`, as `cos` and `sin` have."""
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = turned.chunk(2, dim=-1)
    turned = turned * cos[:, :, None] + torch.cat([-second, first], dim=-1) * sin[:, :, None]
    return torch.cat([turned, rest], dim=-1)


class _SparseConfig:
    def __post_init__(self, **kwargs: Any) -> None:
        # The dense model's files lack the index branch, and this list of files has it. It needs
        # a key of its own, since transformers leaves `transformers_weights` out of a saved config.
        if listing := kwargs.get("sparse_weights"):
            kwargs["transformers_weights"] = listing
        super().__post_init__(**kwargs)  # type: ignore[misc]


class _SparseModel:
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = False
    _can_compile_fullgraph = False

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        vars(self.config).pop("sparse_weights", None)  # transformers saves all weights together.
        for layer in self.model.layers:
            layer.self_attn = SparseAttention(layer.self_attn, config)
        self.post_init()


class MsaLlamaConfig(_SparseConfig, transformers.LlamaConfig):
    pass


class MsaMistralConfig(_SparseConfig, transformers.MistralConfig):
    pass


class MsaQwen2Config(_SparseConfig, transformers.Qwen2Config):
    pass


class MsaQwen3Config(_SparseConfig, transformers.Qwen3Config):
    pass


class MsaLlamaForCausalLM(_SparseModel, transformers.LlamaForCausalLM):
    config_class = MsaLlamaConfig


class MsaMistralForCausalLM(_SparseModel, transformers.MistralForCausalLM):
    config_class = MsaMistralConfig


class MsaQwen2ForCausalLM(_SparseModel, transformers.Qwen2ForCausalLM):
    config_class = MsaQwen2Config


class MsaQwen3ForCausalLM(_SparseModel, transformers.Qwen3ForCausalLM):
    config_class = MsaQwen3Config

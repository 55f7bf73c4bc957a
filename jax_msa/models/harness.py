"""The model `jax_msa` for lm-evaluation-harness. It needs the `lm-eval` extra.

`python -m jax_msa.models.harness` is the harness's own command, with this model registered.
"""

import functools
import hashlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from lm_eval import utils
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from jax_msa.checks import check_size
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import Source
from jax_msa.models.generation import answering_mode, cache_capacity, generate
from jax_msa.models.loading import from_pretrained
from jax_msa.models.sharding import constrain

SHORTEST_ROW = 64  # tokens; every length that is scored compiles a program


@register_model("jax_msa")
class HarnessModel(TemplateLM):
    """A decoder, which tokenises and truncates as the harness's `hf` model does.

    Args:
        pretrained: A decoder with a tokenizer, or a name or folder for `from_pretrained`.
        mode: As in calling the model.
        batch_size: The requests that run at once.
        max_length: A longer request loses its start. By default the config's context length.
        device: The harness passes it, but JAX chooses the device.
        **options: For `from_pretrained`, such as `dtype` and `top_k_blocks`.
    """

    def __init__(
        self,
        pretrained: Decoder | Source,
        *,
        mode: str | None = None,
        batch_size: int | str = 1,
        max_length: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        is_digits = isinstance(batch_size, str) and batch_size.isdecimal()
        self.batch_size = check_size("batch_size", int(batch_size) if is_digits else batch_size)
        if not isinstance(pretrained, Decoder):
            pretrained = from_pretrained(pretrained, **options)
        elif options:
            raise TypeError(f"{sorted(options)} are for loading, and this model is loaded")
        if pretrained.tokenizer is None:
            raise ValueError("the model has no tokenizer")
        self.model, self.tokenizer = pretrained, pretrained.tokenizer.as_transformers()
        self.mode = answering_mode(pretrained, mode)
        if max_length is None:
            max_length = pretrained.config.to_dict().get("max_position_embeddings", 2048)
        self.max_length = check_size("max_length", max_length)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        begin = self.tokenizer.bos_token_id
        return self.eot_token_id if begin is None else begin

    @property
    def tokenizer_name(self) -> str:
        """Keys the harness's cache of templated requests."""
        return hashlib.sha256(repr(self.tokenizer.chat_template).encode()).hexdigest()

    def get_model_info(self) -> dict[str, str]:
        """What the harness records beside the results."""
        return {"attention_mode": self.mode}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template spells the begin token itself.
            begin = self.tokenizer.bos_token or self.tokenizer.eos_token
            add_special_tokens = not (begin and string.startswith(begin))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """The log-probability of each whole text, in windows of `max_length`."""
        by_text = []
        for request in requests:
            tokens = self.tok_encode(*request.args)
            windows = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, context_len=1
            )
            by_text.append([(None, *utils.make_disjoint_window(each)) for each in windows])
        scores = iter(self._loglikelihood_tokens([*itertools.chain(*by_text)], disable_tqdm))
        return [sum(next(scores)[0] for _ in windows) for windows in by_text]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Each request's answer, without its first stop string and what follows that."""
        groups: dict[str, list[int]] = {}  # by place, since a repeated request is one object
        for place, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(place)
        answers = {}
        for places in groups.values():
            group = [requests[place] for place in places]
            until, count, sampling = _generation_settings(group[0].args[1])
            room = check_size("max_length less max_gen_toks", self.max_length - count)
            prompts = [_last(room, self.tok_encode(request.args[0])) for request in group]
            for numbers in self._batches(prompts, disable_tqdm):
                rows = generate(
                    self.model,
                    [prompts[n] or [self.prefix_token_id] for n in numbers],
                    count,
                    seed=np.random.randint(2**31),  # The harness seeds NumPy.
                    stop=functools.partial(self._has_stop_string, until),
                    mode=self.mode,
                    **sampling,
                )
                for n, row in zip(numbers, rows, strict=True):
                    text = self.tokenizer.decode(row, skip_special_tokens=True)
                    answers[places[n]] = answer = postprocess_generated_text(text, until, None)
                    self.cache_hook.add_partial("generate_until", group[n].args, answer)
        return [answers[place] for place in range(len(requests))]

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        rows = []
        for _, context, continuation in requests:
            check_size("a continuation's length", len(continuation), 0, self.max_length)
            rows.append(
                _last(self.max_length + 1, (context or [self.prefix_token_id]) + continuation)
            )
        results = {}
        for numbers in self._batches(rows, disable_tqdm):
            longest = max(len(rows[numbers[0]]) - 1, SHORTEST_ROW)
            length = min(1 << (longest - 1).bit_length(), cache_capacity(1, longest))
            padded = np.int32([np.pad(rows[n], (0, length + 1 - len(rows[n]))) for n in numbers])
            scores = jax.device_get(_score(self.model, padded[:, :-1], padded[:, 1:], self.mode))
            for n, losses, is_likeliest in zip(numbers, *scores, strict=True):
                (key, _, continuation), end = requests[n], len(rows[n]) - 1
                scored = slice(end - len(continuation), end)
                if not np.isfinite(loss := losses[scored].sum(dtype=float)):
                    raise FloatingPointError("a loss is not finite; check the weights and tokens")
                results[n] = -float(loss), bool(is_likeliest[scored].all())
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[n])
        return [results[n] for n in range(len(requests))]

    def _batches(self, rows: Sequence[list[int]], disable_tqdm: bool) -> Iterator[list[int]]:
        """The rows' numbers, longest first. Repeats fill the last batch, to keep its shape."""
        order = sorted(range(len(rows)), key=lambda n: -len(rows[n]))
        order += order[-1:] * (-len(order) % self.batch_size)
        for start in tqdm(range(0, len(order), self.batch_size), disable=disable_tqdm):
            yield order[start : start + self.batch_size]

    def _has_stop_string(self, until: list[str], tokens: list[int]) -> bool:
        # A token has at least one byte, and the first one of a text may lose its leading space.
        tail = tokens[-1 - max((len(each.encode()) for each in until), default=0) :]
        text = self.tokenizer.decode(tail)
        return any(each in text for each in until)


@functools.partial(jax.jit, static_argnames="mode")
def _score(model: Decoder, tokens: jax.Array, targets: jax.Array, mode: str) -> list[jax.Array]:
    return [constrain(each, jax.P()) for each in model.score(tokens, targets, mode=mode)]


def _generation_settings(given: dict[str, Any]) -> tuple[list[str], int, dict[str, Any]]:
    """A request's stop strings, its most new tokens, and its keywords for `generate`."""
    settings = dict(normalize_gen_kwargs(given))
    until, count = settings.pop("until"), settings.pop("max_gen_toks")
    if settings.pop("do_sample"):
        settings.setdefault("temperature", 1.0)
    if unknown := settings.keys() - {"temperature", "top_k", "top_p"}:
        raise ValueError(f"generate has no {sorted(unknown)}, which the task asks for")
    return [each for each in until if each], count, settings


def _last(count: int, tokens: list[int]) -> list[int]:
    if len(tokens) > count:
        warnings.warn("requests longer than max_length lose their start", stacklevel=2)
    return tokens[-count:]


if __name__ == "__main__":
    cli_evaluate()

"""Tokenise the records of a data set: texts, conversations, and prompts with completions."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from jax_msa.models.batch import IGNORED, check_known
from jax_msa.models.chat import check_unicode
from jax_msa.models.packing import Piece
from jax_msa.models.tokenizer import Tokenizer

FIELDS = ("messages", "completion", "text", "input_ids")  # a record's first of these is read
BATCH = 2**20  # characters and tokens that are held, so that texts are tokenised in parallel

Part = Piece | str  # of a document. `encode` tokenises the texts among them.
_Part = TypeVar("_Part", bound=Part)


class Checker:
    """Refuses a part that cannot join the corpus, while the caller still knows its place."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._kinds = vocabulary, set[bool]()

    def __call__(self, part: _Part) -> _Part:
        if isinstance(part, Piece):
            check_known("it gives", part.tokens, self._vocabulary)
            self._kinds.add(is_plain := part.is_answer is None)
            if len(self._kinds) > 1:
                kinds = "plain text", "a conversation"
                this, earlier = kinds if is_plain else kinds[::-1]
                raise ValueError(f"it is {this}, and cannot be mixed with {earlier} read before it")
        return part


def record_parts(
    tokenizer: Tokenizer | None, record: Mapping[str, Any], field: str | None = None
) -> Iterator[Part]:
    """A record's document. There is none if its field is null or empty.

    Args:
        tokenizer: Token ids need none.
        field: Holds a text, a list of messages or a list of token ids; by default the first of
            `FIELDS` that the record has. A `"completion"` answers the record's `"prompt"`.

    Raises:
        LookupError: If the record lacks the field.
        ValueError: If the field holds something else, or the tokenizer cannot take it.
    """
    if not isinstance(record, Mapping):
        raise ValueError(f"it is a {type(record).__name__}, and has no named fields")
    usual = [name for name in FIELDS if name != "completion" or "prompt" in record]
    if not (present := [name for name in ([field] if field else usual) if name in record]):
        wanted = field or "text, messages, input_ids, or prompt and completion"
        raise LookupError(f"it has the fields {list(record)}, and no {wanted}")
    # A table gives every row every column, so a null stands for a field that the record lacks.
    field = next((name for name in present if record[name] is not None), present[0])
    value, has_prompt = record[field], field == "completion" and "prompt" in record
    prompt = ("" if record["prompt"] is None else record["prompt"]) if has_prompt else None
    if value in (None, "", []):
        return
    is_text = isinstance(value, str) and field not in ("messages", "input_ids")  # as CSV has them
    if _is_list_of(int, value):
        if prompt:
            raise ValueError("a prompt's and a completion's token ids need input_ids and labels")
        yield _token_ids(np.array(value), record)
    elif not is_text and not _is_list_of(Mapping, value):
        raise ValueError(f"its {field!r} is no text, messages or token ids: {value!r:.80}")
    elif tokenizer is None:
        raise ValueError("the model's folder has no tokenizer, so only token ids can be read")
    elif is_text and prompt is None:
        yield from text_parts(tokenizer, [value])
    elif is_text and isinstance(prompt, str):
        yield _completion(tokenizer, prompt, value)
    else:
        earlier, later = _as_messages(prompt or [], "user"), _as_messages(value, "assistant")
        tools = {"tools": record["tools"]} if record.get("tools") else {}
        tokens, is_answer = tokenizer.encode_conversation(
            earlier + later, prompt_messages=len(earlier), **tools
        )
        if "assistant" not in (roles := [message["role"] for message in later]):
            raise ValueError(f"it has no answer: its roles are {roles!r:.80}, and none 'assistant'")
        yield Piece(tokens, True, is_answer)


def text_parts(tokenizer: Tokenizer, stretches: Iterable[str]) -> Iterator[Part]:
    """One document: any begin token, the stretches of a text, and one end token."""
    is_empty = True
    for text in stretches:
        check_unicode(text)  # now, while the caller knows its place
        if is_empty:
            yield Piece(np.array(tokenizer.begin_tokens, np.int32))
        yield text
        is_empty = False
    if not is_empty:
        yield Piece(np.array(tokenizer.end_tokens[:1], np.int32), False)


def encode(tokenizer: Tokenizer | None, parts: Iterable[Part]) -> Iterator[Piece]:
    """The parts as tokens. A special token that is spelt out in a text stays text."""
    held: list[Part] = []
    size = 0

    def flush() -> Iterator[Piece]:
        texts = [part for part in held if isinstance(part, str)]
        tokens = iter(tokenizer.encode_texts(texts) if tokenizer and texts else ())
        for part in held:
            yield Piece(next(tokens), False) if isinstance(part, str) else part
        held.clear()

    for part in parts:
        held.append(part)
        if (size := size + len(part if isinstance(part, str) else part.tokens)) >= BATCH:
            yield from flush()
            size = 0
    yield from flush()


def _completion(tokenizer: Tokenizer, prompt: str, completion: str) -> Piece:
    """Two plain texts, joined without a template. A token that spans both is part of the answer."""
    alone, joined = tokenizer.encode_texts([prompt, prompt + completion])
    size, begin = min(len(alone), len(joined)), tokenizer.begin_tokens
    start = len(begin) + np.append(alone[:size] != joined[:size], True).argmax()
    tokens = np.array([*begin, *joined, *tokenizer.end_tokens[:1]], np.int32)
    return Piece(tokens, True, np.arange(len(tokens)) >= start)


def _token_ids(tokens: np.ndarray, record: Mapping[str, Any]) -> Piece:
    """transformers' `attention_mask` marks padding, and a label of -100 is no answer."""
    real, labels = (record.get(name) for name in ("attention_mask", "labels"))
    for name, given in (("attention_mask", real), ("labels", labels)):
        if isinstance(given, list) and len(given) != len(tokens):
            raise ValueError(f"it has {len(tokens)} tokens, but {len(given)} in {name!r}")
    kept = np.array(real, bool) if isinstance(real, list) else slice(None)
    is_answer = np.array(labels)[kept] != IGNORED if isinstance(labels, list) else None
    if is_answer is not None and (np.array(labels)[kept] != tokens[kept])[is_answer].any():
        raise ValueError("its 'labels' must be its tokens, unshifted, or else -100")
    return Piece(tokens[kept], True, is_answer)


def _as_messages(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)

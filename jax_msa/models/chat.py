"""Apply a chat template so that messages stay text, and find the assistant's answers in it."""

import copy
import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

Message = Mapping[str, Any]
Render = Callable[..., str]

# Private-use characters. `_MARK` shows where a template puts a content, and those below it stand in
# for the first characters of special tokens.
_MARK = "\U0010fffd"
_DATA_VARIABLES = ("tools", "documents")
_LONGEST_HEADER = 64  # characters that a template may put before a plain answer alone


class ChatTemplate:
    """The chat template of one of transformers' tokenizers.

    Where a message spells a special token, its first character is swapped for a stand-in. A copy of
    the tokenizer swaps it back in its normaliser, which runs after special tokens are matched.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("the model has no chat template")
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        spellings = sorted((each.content for each in added if each.special), key=len, reverse=True)
        firsts = sorted({spelling[0] for spelling in spellings})
        self._stand_ins = {first: chr(ord(_MARK) - 1 - n) for n, first in enumerate(firsts)}
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._openings = {each[:end] for each in spellings for end in range(1, len(each))}
        self._longest = max(map(len, spellings), default=0)

    def encode(self, messages: Sequence[Message], variables: dict[str, Any]) -> np.ndarray:
        messages, variables = self._prepared(messages, variables)
        return np.array(self._tokenize(self._apply(messages, **variables))["input_ids"], np.int32)

    def encode_with_answers(
        self, messages: Sequence[Message], prompt_messages: int, variables: dict[str, Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        messages, variables = self._prepared(messages, variables)
        render: Render = functools.partial(self._apply, **variables)
        text = render(messages)
        encoded = self._tokenize(text)
        starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T
        answers = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        answers = [n for n in answers if n >= prompt_messages]
        is_answer = np.zeros(len(starts), bool)

        template = self._tokenizer.get_chat_template(
            variables.get("chat_template"), variables.get("tools")
        )
        if not re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template):
            for number in answers:
                start = _answer_start(render, text, messages, number)
                end = self._answer_end(render, text, messages, number, start)
                is_answer |= (ends > start) & (starts < end)
        elif answers:
            marked = self._apply(
                messages,
                self._tokenizer_for(text),
                tokenize=True,
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"verbose": False, "split_special_tokens": False},
                **variables,
            )
            is_answer[:] = marked["assistant_masks"]
            if prompt_messages:
                is_answer &= ends > _answer_start(render, text, messages, answers[0])
        return np.array(encoded["input_ids"], np.int32), is_answer

    def _answer_end(
        self, render: Render, text: str, messages: list[Message], number: int, start: int
    ) -> int:
        """Where message `number`, which starts at `start`, ends in the whole `text`."""
        ends = [len(so_far)] if text.startswith(so_far := render(messages[: number + 1])) else []
        # No message spells a special token, so the one that follows an answer marks its end.
        closing = self._spelling.search(render(_marked(messages, number)).partition(_MARK)[2])
        if closing and (found := text.find(closing[0], start)) >= 0:
            ends.append(found + len(closing[0]))
        if not ends:
            raise _unmarked(number)
        return min(ends)

    def _apply(self, messages: Sequence[Message], tokenizer: Any = None, **options: Any) -> Any:
        tokenizer = self._tokenizer if tokenizer is None else tokenizer
        try:
            return tokenizer.apply_chat_template(messages, **{"tokenize": False} | options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template failed: {error}") from error

    def _tokenize(self, text: str) -> Any:
        check_unicode(text)
        return self._tokenizer_for(text)(
            text,
            add_special_tokens=False,
            split_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )

    def _tokenizer_for(self, text: str) -> Any:
        is_escaped = any(stand_in in text for stand_in in self._stand_ins.values())
        return self._unescaping_tokenizer if is_escaped else self._tokenizer

    @functools.cached_property
    def _unescaping_tokenizer(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        saved = json.loads(tokenizer.backend_tokenizer.to_str())
        steps = [
            {"type": "Replace", "pattern": {"String": stand_in}, "content": first}
            for first, stand_in in self._stand_ins.items()
        ]
        steps += filter(None, [saved["normalizer"]])
        saved["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in saved["added_tokens"]:
            token["normalized"] &= not token["special"]  # matched while the stand-ins are in place
        tokenizer.backend_tokenizer.__setstate__(json.dumps(saved).encode())
        return tokenizer

    def _prepared(
        self, messages: Sequence[Message], variables: dict[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages as the template reads them, and both arguments escaped."""
        if isinstance(messages, str | Mapping) or not len(messages):
            raise ValueError(f"messages must be a list and not empty, but got {messages!r:.80}")
        data = {
            name: self._escaped(variables[name]) for name in _DATA_VARIABLES if name in variables
        }
        return [self._escaped(self._checked(each)) for each in messages], variables | data

    def _checked(self, message: Message) -> Message:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"a message must have a 'role' and a 'content': {message!r:.80}")
        # In a table, every message has every key. Templates take a key that is there as set.
        message = {key: value for key, value in message.items() if value is not None}
        if message.get("tool_calls") or message["role"] == "tool":
            message.setdefault("content", "")
        content = message.get("content")
        if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
            if not self._reads_parts:
                message["content"] = "".join(part["text"] for part in content)
        elif not isinstance(content, str) and message["role"] != "tool":
            raise ValueError(f"a content must be text or a list of text parts: {message!r:.80}")
        return message

    @functools.cached_property
    def _reads_parts(self) -> bool:
        """Other templates fail on a list of parts, skip it, or print it as Python does."""
        try:
            text = self._apply([{"role": "user", "content": [{"type": "text", "text": _MARK}]}])
        except ValueError:
            return False
        return _MARK in text and f'"{_MARK}"' not in text

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(each) for each in value]
        if not isinstance(value, str):
            return value
        places, place = [], 0
        while match := self._spelling.search(value, place):
            places.append(match.start())
            place = match.start() + 1
        # The next part of the message could complete a spelling that this one opens.
        end = len(value.rstrip())
        last = range(max(end - self._longest, 0), end)
        places += [place for place in last if value[place:end] in self._openings]
        characters = list(value) if places else [value]
        for place in places:
            characters[place] = self._stand_ins[value[place]]
        return "".join(characters)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"{near!r} is not valid UTF-8") from None


def _answer_start(render: Render, text: str, messages: list[Message], number: int) -> int:
    """Where message `number`, an answer, starts in the whole conversation's `text`."""
    if number and text.startswith(prompt := render(messages[:number], add_generation_prompt=True)):
        return len(prompt)
    # Some templates rewrite earlier turns, as by dropping their reasoning, or end a prompt with
    # more than the header. So put a plain answer in this one's place, and see where the two part.
    before, found, _ = render(_marked(messages, number)).partition(_MARK)
    start = len(os.path.commonprefix([before, text]))  # noqa: RUF071
    if not found or len(before) - start > _LONGEST_HEADER:
        raise _unmarked(number)
    return start


def _marked(messages: list[Message], number: int) -> list[Message]:
    return [*messages[:number], {"role": "assistant", "content": _MARK}, *messages[number + 1 :]]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _unmarked(number: int) -> ValueError:
    return ValueError(
        f"cannot tell where the chat template puts message {number}; mark the assistant's text in "
        "the template with {% generation %} and {% endgeneration %}"
    )

"""A model's tokenizer, chat template and end tokens."""

import dataclasses
import datetime as dt
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2.sandbox
import numpy as np
import tokenizers

from jax_msa.models.files import TOKENIZER_FILES, CheckpointError, Source, read_json

# A Unicode noncharacter. Put inside a special token's spelling, it keeps that from being matched,
# and the normaliser then takes it out.
_BREAK = "\ufdd0"


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Turns text into tokens and back.

    Attributes:
        files: The name and content of each of transformers' files, which are saved unchanged.
    """

    files: tuple[tuple[str, bytes], ...] = dataclasses.field(repr=False)

    @classmethod
    def from_folder(cls, folder: Source) -> Self:
        """Read `tokenizer.json`, and the settings and the chat template beside it."""
        paths = [Path(folder, name) for name in TOKENIZER_FILES]
        paths = [paths[0], *filter(Path.exists, paths[1:])]
        for path in paths:
            if path.suffix == ".json":
                read_json(path)  # names a damaged file now, and not at its first use
        return cls(tuple((path.name, path.read_bytes()) for path in paths))

    @classmethod
    def of_bytes(cls) -> Self:
        """A tokenizer whose 256 tokens are the bytes of UTF-8."""
        # Byte-level BPE spells a visible byte as itself, and the others from U+0100 upwards.
        visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = sorted(set(range(256)) - set(visible))
        vocabulary = {chr(byte): byte for byte in visible}
        vocabulary |= {chr(256 + n): byte for n, byte in enumerate(others)}
        step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        tokenizer = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": step | {"use_regex": True},
            "decoder": step | {"use_regex": True},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        contents = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
        return cls(tuple((name, json.dumps(each).encode()) for name, each in contents.items()))

    def encode(self, text: str, *, special_tokens: bool = True) -> np.ndarray:
        """The text's int32 tokens. `special_tokens` adds those that start a text, if any do."""
        return _encode(self._parsed, text, special_tokens)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, without the special ones."""
        return self._parsed.decode([int(token) for token in tokens])

    def encode_chat(self, messages: Sequence[Mapping[str, str]], **variables: Any) -> np.ndarray:
        """The tokens of a conversation, up to the start of the assistant's answer.

        Args:
            messages: Each has a `"role"` and a `"content"`. A special token that is spelt out in
                a content is encoded as ordinary text, so that a message cannot end its own turn.
            **variables: For the chat template, such as Qwen3's `enable_thinking`.
        """
        # The template comes with the download, so it runs in a sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse_messages
        environment.globals["strftime_now"] = dt.datetime.now().strftime
        variables = {**self._special_tokens(), "add_generation_prompt": True, **variables}
        escaped = [self._escaped(message) for message in messages]
        try:
            text = environment.from_string(self._template()).render(messages=escaped, **variables)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from error
        parsed = self._parsed if escaped == list(messages) else self._parsed_without_breaks
        return _encode(parsed, text, special_tokens=False)

    @functools.cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens that end an answer, from the generation config and the tokenizer's."""
        listed = self._json("generation_config.json").get("eos_token_id")
        tokens = [] if listed is None else np.ravel(listed).tolist()
        if text := self._special_tokens().get("eos_token"):
            own = self.encode(text, special_tokens=False).tolist()
            tokens = own + tokens if len(own) == 1 else tokens
        return tuple(dict.fromkeys(tokens))

    @functools.cached_property
    def _parsed(self) -> Any:
        return _parse(self._json("tokenizer.json"))

    @functools.cached_property
    def _parsed_without_breaks(self) -> Any:
        saved = self._json("tokenizer.json")
        remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [remove, *filter(None, [saved.get("normalizer")])]
        for token in saved["added_tokens"]:
            token["normalized"] &= not token["special"]  # matched while the breaks are in place
        return _parse(saved | {"normalizer": {"type": "Sequence", "normalizers": steps}})

    @functools.cached_property
    def _special_spellings(self) -> list[str]:
        added = self._json("tokenizer.json").get("added_tokens", [])
        return [token["content"] for token in added if token["special"]]

    def _escaped(self, message: Mapping[str, str]) -> Mapping[str, str]:
        if not isinstance(content := message.get("content"), str):
            return message
        for spelling in self._special_spellings:
            content = content.replace(spelling, spelling[0] + _BREAK + spelling[1:])
        return {**message, "content": content}

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(dict(self.files).get(name, b"{}"))

    def _special_tokens(self) -> dict[str, str]:
        settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def _template(self) -> str:
        if content := dict(self.files).get("chat_template.jinja"):
            return content.decode("utf-8-sig")
        template = self._json("tokenizer_config.json").get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        if not template:
            raise ValueError("the model has no chat template")
        return template


def _parse(saved: dict[str, Any]) -> Any:
    # A saved truncation or padding would cut or stuff whole documents.
    saved = saved | {"truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
        # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing more specific.
        raise CheckpointError(f"cannot read tokenizer.json: {error}") from error


def _encode(parsed: Any, text: str, special_tokens: bool) -> np.ndarray:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"{near!r} is not valid UTF-8") from None
    return np.array(parsed.encode(text, add_special_tokens=special_tokens).ids, np.int32)


def _refuse_messages(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)

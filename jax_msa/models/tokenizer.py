"""A model's tokenizer and chat template, which transformers loads and runs."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jax_msa.models import files
from jax_msa.models.chat import ChatTemplate, Message, check_unicode
from jax_msa.models.files import CheckpointError, Source

_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_USUAL_TYPE = "llama"  # for a tokenizer that came without a model


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Turns text into tokens and back. transformers is imported at the first use.

    Attributes:
        files: The name and content of each of transformers' files.
        model_type: Of the model that they came with. It helps transformers choose their class.
    """

    files: tuple[tuple[str, bytes], ...] = dataclasses.field(repr=False)
    model_type: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def from_folder(cls, folder: Source) -> Self:
        """Read `tokenizer.json`, `tokenizer.model` or `vocab.json`, and the files beside it."""
        if (tokenizer := cls.find(folder)) is None:
            raise CheckpointError(f"{folder} holds none of {files.VOCABULARIES}")
        return tokenizer

    @classmethod
    def find(cls, folder: Source) -> Self | None:
        """As `from_folder`, but None if the folder has no tokenizer."""
        folder = Path(folder)
        if not any((folder / name).exists() for name in files.VOCABULARIES):
            return None
        contents = {}
        for pattern in (*files.TOKENIZER_FILES, files.TEMPLATES, files.GENERATION_CONFIG):
            for path in sorted(folder.glob(pattern)):
                if path.suffix == ".json":
                    files.read_json(path)  # names a damaged file now, and not at its first use
                contents[path.relative_to(folder).as_posix()] = _read(path)
        config = files.read_json(path) if (path := folder / files.CONFIG).exists() else {}
        return cls(tuple(contents.items()), config.get("model_type"))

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
        """A prompt's int32 tokens. A special token that it spells out becomes that token.

        Args:
            special_tokens: Start with `begin_tokens`.
        """
        (tokens,) = self._encode([text], split_special_tokens=False)
        return np.array([*self.begin_tokens, *tokens] if special_tokens else tokens, np.int32)

    def encode_texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's int32 tokens, with none added. A spelt-out special token stays text."""
        return [np.array(each, np.int32) for each in self._encode(texts, split_special_tokens=True)]

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, without the special ones."""
        ids = [int(token) for token in tokens]
        return self._loaded.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> np.ndarray:
        """The tokens of a conversation, up to the start of the assistant's answer.

        Args:
            messages: Each has a `"role"` and a `"content"`, which is text or a list of text parts.
                A special token that a message spells out stays text, so that the message cannot
                end its own turn.
            **variables: For the chat template, such as `tools` or Qwen3's `enable_thinking`.
        """
        return self._chat.encode(messages, {"add_generation_prompt": True} | variables)

    def encode_conversation(
        self, messages: Sequence[Message], *, prompt_messages: int = 0, **variables: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of a finished conversation, and whether each is part of an answer.

        An answer is what the template marks with `{% generation %}`. In other templates it runs
        from the end of the assistant's header through the token that ends the turn.

        Args:
            messages: As in `encode_chat`, like `variables`.
            prompt_messages: This many first messages hold no answer, whatever their roles.
        """
        return self._chat.encode_with_answers(messages, prompt_messages, variables)

    @functools.cached_property
    def begin_tokens(self) -> tuple[int, ...]:
        """The tokens that the tokenizer puts before a text. Some tokenizers put none."""
        return self._added_tokens[0]

    @functools.cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """The token that ends a document, then any others that the generation config lists."""
        own = () if (token := self._loaded.eos_token_id) is None else (token,)
        listed = files.listed_end_tokens(self._json(files.GENERATION_CONFIG))
        return tuple(dict.fromkeys((*own, *self._added_tokens[1], *listed)))

    def as_transformers(self) -> Any:
        """transformers' own tokenizer object."""
        return self._loaded

    def save(self, folder: Source, model_type: str) -> None:
        """Write the files, so that they make this tokenizer beside a config of `model_type`."""
        self._write(Path(folder))
        if (self.model_type or _USUAL_TYPE) != model_type and not self._is_complete():
            # Beside that config, transformers may choose another class. So leave it no choice.
            self._loaded.save_pretrained(folder)
            path = Path(folder, "tokenizer_config.json")
            settings = files.read_json(path) | {"tokenizer_class": "PreTrainedTokenizerFast"}
            path.write_text(json.dumps(settings, indent=2) + "\n")

    @functools.cached_property
    def _loaded(self) -> Any:
        import transformers  # It takes seconds to import.

        with tempfile.TemporaryDirectory() as folder:
            self._write(Path(folder))
            # Without a config, transformers takes a large vocabulary for a faulty Mistral's.
            config = {"model_type": self.model_type or _USUAL_TYPE}
            Path(folder, files.CONFIG).write_text(json.dumps(config))
            try:
                if self._is_complete():
                    return transformers.TokenizersBackend.from_pretrained(folder)
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # The library raises nothing more specific.
                names = ", ".join(name for name, _ in self.files)
                raise CheckpointError(f"cannot read the tokenizer ({names}): {error}") from error

    def _is_complete(self) -> bool:
        """Whether `tokenizer.json` must be used as it is. A model's class would rebuild it."""
        if not (saved := self._json("tokenizer.json")):
            return False
        named = self._json("tokenizer_config.json").get("tokenizer_class")
        # Some byte-level tokenizers name Llama's class, which would drop their spaces.
        is_byte_level = (saved.get("decoder") or {}).get("type") == "ByteLevel"
        return named in _GENERIC_CLASSES or (is_byte_level and named.startswith("Llama"))

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self._loaded)

    @functools.cached_property
    def _added_tokens(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What the tokenizer puts before a text, and what after it."""
        encoded = self._loaded("a", return_special_tokens_mask=True)
        tokens, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        first = is_added.index(0) if 0 in is_added else len(tokens)
        return tuple(tokens[:first]), tuple(tokens[first + is_added.count(0) :])

    def _encode(self, texts: Sequence[str], **options: bool) -> list[list[int]]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"expected a list of strings, but got {texts!r:.80}")
        for text in texts:
            check_unicode(text)
        options |= {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._loaded(list(texts), **options)["input_ids"] if len(texts) else []

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(dict(self.files).get(name, b"{}"))

    def _write(self, folder: Path) -> None:
        for name, content in self.files:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _read(path: Path) -> bytes:
    """The file's content. Text loses its byte order mark, which transformers does not expect."""
    try:
        content = path.read_bytes()
        return content if path.suffix == ".model" else content.decode("utf-8-sig").encode()
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error

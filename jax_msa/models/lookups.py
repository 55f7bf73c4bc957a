"""Training text that makes the model look far back.

The index branch learns only what the attention shows it, and in ordinary text the attention seldom
fetches anything distant. So made-up facts are planted in the text, and each is asked for later.
"""

import functools
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jax_msa.models.batch import Batch, check_mask_shape
from jax_msa.models.decoder import Decoder
from jax_msa.models.tokenizer import Tokenizer

# How a fact is stated, and how it is asked for. None is a wording of `retrieval_tasks`.
_WORDINGS = (
    (" {name}: {value},", " {name}:"),
    ("\n{topic} {name} = {value}\n", "\n{topic} {name} ="),
    (" {topic} {name} {value}.", " {topic} {name}"),
    (" {name} was assigned {topic} {value}.", " {name} was assigned {topic}"),
    (" {name}'s {topic} reads {value}.", "\nTell me {name}'s {topic}.\n{name}'s {topic} reads"),
    (" We filed {topic} {name} under {value}.", " Where did we file {topic} {name}? Under"),
    ("\nNote: {topic} {name} equals {value}.\n", "\nQ: Give {topic} {name}.\nA: It equals"),
    (" Our {topic} in {name} is called {value}.", " As said, our {topic} in {name} is called"),
)
_ALPHABETS = (string.digits, string.digits, "0123456789abcdef", string.ascii_uppercase + "23456789")
_LARGEST_FAMILY = 4  # of facts that differ only in their names and values
_COMMON_TOKENS = 30_000  # Words are drawn from this many first tokens.
_LEAST_FACT_TOKENS = 16
_LEAST_ROOM = 200  # tokens for the facts of a short row

# Each row draws its own from these ranges, so that facts come both alone and in crowds.
_SHARES = (0.03, 0.4)  # of the tokens that facts take
_SPOTS = (4, 256)  # places where they stand
_FILLER_ROWS = 0.35  # In these the text is one passage over and over, so all its blocks tie.

# A token's weight in the index loss, by the part of a fact that follows it. Text weighs 1.
# An answer has its weight in the language loss too.
_QUESTION_WEIGHT, _ANSWER_WEIGHT = 2.0, 4.0


class _Fact(NamedTuple):
    statement: np.ndarray
    question: np.ndarray
    answer: np.ndarray


def with_lookups(batch: Batch, model: Decoder, seed: int | Sequence[int]) -> Batch:
    """`batch` with facts planted in it, to warm up the index branch or to extend the context.

    Each row becomes one document without padding, so that short documents teach long look-ups too.
    The answers weigh more in both losses. The facts cannot be predicted, and have no language loss.

    Args:
        batch: Its `index_mask` tells text from padding. NumPy reads it, so call this outside `jit`.
        model: Has the tokenizer.
        seed: For NumPy. Give each step its own, as in `[seed, step]`.
    """
    if model.tokenizer is None:
        raise ValueError("with_lookups writes text, so the model needs a tokenizer")
    vocabulary = model.config.vocabulary
    writer = _Writer(model.tokenizer, vocabulary, np.random.default_rng(seed))
    tokens, targets = np.asarray(batch.tokens), np.asarray(batch.targets)
    if tokens.ndim != 2 or not tokens.size or targets.shape != tokens.shape:
        shapes = f"{list(tokens.shape)} and {list(targets.shape)}"
        raise ValueError(f"tokens and targets must be [batch, tokens], but got {shapes}")
    if tokens.dtype.kind not in "iu":
        raise TypeError(f"tokens must be integers, but got {tokens.dtype}")
    tokens = tokens.astype(np.int64)  # The facts' tokens may not fit in a narrower type.
    weights = _spread("mask", batch.mask, tokens.shape) * (targets >= 0)
    is_real = _spread("index_mask", batch.index_mask, tokens.shape) != 0
    is_real &= (tokens >= 0) & (tokens < vocabulary)
    rows = [
        writer.row(text[real], np.roll(weight, 1)[real], len(text) + 1)
        for text, weight, real in zip(tokens, weights, is_real, strict=True)
    ]
    tokens, weights, index_weights = map(np.stack, zip(*rows, strict=True))
    if (largest := tokens.max()) >= vocabulary:
        raise ValueError(f"the tokenizer gives token {largest}, and the model has {vocabulary}")
    has_text = is_real.any(axis=1, keepdims=True)  # A row of padding alone stays out of the losses.
    masks = (each[:, 1:] * has_text for each in (weights, index_weights))
    return Batch(tokens[:, :-1], tokens[:, 1:], None, *masks)


def _spread(name: str, mask: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """A mask for every row. `Batch`'s own weights would wait for the device's current step."""
    weights = np.ones(shape) if mask is None else np.asarray(mask)
    check_mask_shape(name, weights.shape, shape)
    return np.broadcast_to(weights, shape)


class _Writer:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, rng: np.random.Generator) -> None:
        self._tokenizer, self._rng = tokenizer, rng
        self._words = _words(tokenizer, min(vocabulary, _COMMON_TOKENS))

    def row(self, text: np.ndarray, weights: np.ndarray, length: int) -> list[np.ndarray]:
        """`length` tokens, and the weights in the two losses of predicting each."""
        rng = self._rng
        least = min(_LEAST_ROOM, length // 2)
        facts = self._facts(text, max(int(length * self._log_uniform(_SHARES)), least))
        pieces = [  # tokens, and their weights in the language loss and in the index loss
            piece
            for statement, question, answer in facts
            for piece in (
                (statement, 0, 1),
                (question, 0, _QUESTION_WEIGHT),
                (answer, _ANSWER_WEIGHT, _ANSWER_WEIGHT),
            )
        ]
        sizes = [len(tokens) for tokens, _, _ in pieces]
        room = length - sum(sizes)
        tokens, weights = np.resize(text, room), np.resize(weights, room)
        if rng.random() < _FILLER_ROWS:
            tokens[1:], weights[:] = np.resize(self._filler(text), room - 1), 0

        # Every distance between a statement and its question is equally likely. Each depth then
        # moves to one of a few spots, where pieces stay in their order.
        distances = rng.random(len(facts))
        starts = rng.random(len(facts)) * (1 - distances)
        depths = np.stack([starts, starts + distances, starts + distances], axis=1).ravel()
        spots = int(self._log_uniform(_SPOTS))
        edges = (np.arange(spots) + rng.random(spots)) / spots
        places = 1 + (edges[(depths * spots).astype(int)] * (room - 1)).astype(int)
        columns = tokens.astype(np.int32), weights.astype(np.float32), np.ones(room, np.float32)
        return [
            np.insert(
                column,
                np.repeat(places, np.array(sizes, int)),
                [x for piece in pieces for x in np.broadcast_to(piece[n], len(piece[0]))],
            )
            for n, column in enumerate(columns)
        ]

    def _facts(self, text: np.ndarray, room: int) -> list[_Fact]:
        """As many as fit in `room` tokens."""
        wordings = zip(range(room // _LEAST_FACT_TOKENS + 1), self._wordings(), strict=False)
        encoded = iter(self._tokenizer.encode_texts([x for _, texts in wordings for x in texts]))
        facts = []
        for statement, question, answered in zip(encoded, encoded, encoded, strict=True):
            if self._rng.random() < 0.15:  # a quotation, which its first tokens ask for
                passage = self._passage(text, 10, 24)
                facts.append(_Fact(passage, passage[:4], passage[4:]))
            facts.append(_Fact(statement, question, answered[len(question) :]))
        ends = np.cumsum([sum(map(len, fact)) for fact in facts])
        return facts[: (ends <= room).sum()]

    def _wordings(self) -> Iterator[tuple[str, str, str]]:
        """Endless statements, each with its question, and that again with the answer."""
        rng = self._rng
        while True:
            statement, question = _WORDINGS[rng.integers(len(_WORDINGS))]
            kind, topic = rng.integers(len(_ALPHABETS) + 3), self._phrase(2)
            for _ in range(rng.integers(1, _LARGEST_FAMILY + 1)):
                value = self._code(_ALPHABETS[kind]) if kind < len(_ALPHABETS) else self._phrase(3)
                fields = {"topic": topic, "name": self._phrase(2), "value": value}
                asked = question.format(**fields)
                yield statement.format(**fields), asked, f"{asked} {value}"

    def _filler(self, text: np.ndarray) -> np.ndarray:
        """A passage of the text, or a few made-up sentences."""
        if self._rng.random() < 0.5:
            return self._passage(text, 12, 60)
        sentences = (f" {self._phrase(7).capitalize()}." for _ in range(self._rng.integers(2, 7)))
        return self._tokenizer.encode_texts(["".join(sentences)])[0]

    def _passage(self, text: np.ndarray, least: int, most: int) -> np.ndarray:
        start = self._rng.integers(max(len(text) - most, 1))
        return text[start : start + self._rng.integers(least, most + 1)]

    def _phrase(self, most_words: int) -> str:
        # Tokenizers list common words first, and the square favours them.
        ranks = len(self._words) * self._rng.random(self._rng.integers(1, most_words + 1)) ** 2
        return " ".join(self._words[int(rank)] for rank in ranks)

    def _code(self, alphabet: str) -> str:
        letters = self._rng.integers(len(alphabet), size=self._rng.integers(4, 11))
        return "".join(alphabet[letter] for letter in letters)

    def _log_uniform(self, bounds: tuple[float, float]) -> float:
        return float(np.exp(self._rng.uniform(*np.log(bounds))))


@functools.lru_cache(maxsize=1)
def _words(tokenizer: Tokenizer, count: int) -> list[str]:
    """Those of the first `count` tokens that are made of letters."""
    texts = [tokenizer.decode([token]).strip() for token in range(count)]
    if not (words := [text for text in texts if text.isalpha()]):
        raise ValueError(f"with_lookups needs words, and none of the first {count} tokens is one")
    return words

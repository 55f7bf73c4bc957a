"""Tokenised documents on disk, packed into batches whose documents stay apart."""

import bisect
import functools
import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from jax_msa.models.batch import Batch

_CHUNK = 2**20  # tokens that are searched at a time
_OPEN_ROWS = 64  # rows that may still take a conversation while a corpus is packed

# Makes a step's batch from its number alone, so that all hosts and a resumed run get the same one.
BatchMaker = Callable[[int], Batch]


class Piece(NamedTuple):
    """A document's tokens, or a stretch of them."""

    tokens: np.ndarray
    is_first: bool = True  # whether they begin the document
    is_answer: np.ndarray | None = None  # in a conversation, the tokens that the model must learn


class Corpus(NamedTuple):
    """Documents end to end: either plain texts, or conversations."""

    stored: np.ndarray  # int32. A document's first token is stored as `~token`, which is negative.
    is_answer: np.ndarray | None = None  # for each token; `None` for plain texts
    begin_tokens: tuple[int, ...] = ()  # take the first places of a window that cuts into a text

    @staticmethod
    def write(folder: Path, pieces: Iterable[Piece]) -> None:
        """Store the pieces, one at a time, in a new folder that appears once it is complete."""
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        try:
            with (partial / "tokens").open("wb") as file, (partial / "answers").open("wb") as marks:
                _write(pieces, file, marks)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    @classmethod
    def open(cls, folder: Path, begin_tokens: tuple[int, ...] = ()) -> Self:
        """Map what `write` stored into memory."""

        def mapped(name: str, dtype: str) -> np.ndarray:
            path = folder / name
            return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)

        is_answer = mapped("answers", "?")
        return cls(mapped("tokens", "<i4"), is_answer if is_answer.size else None, begin_tokens)

    def split(self, fraction: float) -> tuple[Self, Self]:
        """All but the last `fraction` of the tokens, and those. No conversation is cut."""
        cut = len(self.stored) - int(len(self.stored) * fraction)
        if self.is_answer is not None:
            if len(starts := self.starts()) < 2:
                raise ValueError("one conversation cannot be split in two parts")
            cut = starts[np.searchsorted(starts, cut).clip(1, len(starts) - 1)]
        first, last = (
            self._replace(
                stored=self.stored[part],
                is_answer=None if self.is_answer is None else self.is_answer[part],
            )
            for part in (slice(cut), slice(cut, None))
        )
        return first, last

    def digest(self) -> str:
        """Tells corpora apart by their content."""
        content = hashlib.sha256(self.stored.data)
        content.update(b"" if self.is_answer is None else self.is_answer.data)
        return content.hexdigest()[:16]

    def starts(self) -> np.ndarray:
        """The place of each document's first token."""
        places = range(0, len(self.stored), _CHUNK)
        return np.concatenate([np.flatnonzero(self.stored[i : i + _CHUNK] < 0) + i for i in places])

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Batch:
        """Windows from random places. One that passes the corpus's end goes on from its start."""
        starts = rng.integers(len(self.stored), size=(batch, 1))
        places = (starts + np.arange(length + 1)) % len(self.stored)
        stored = np.asarray(self.stored[places])
        tokens, is_first = np.where(stored < 0, ~stored, stored), (stored < 0) | (places == 0)
        is_first[:, 0] = True
        segment_ids = np.cumsum(is_first, axis=1, dtype=np.int32)
        # A model that has a begin token attends to it throughout, and is far worse without it.
        for row, place in np.argwhere(is_first & ((stored >= 0) | (np.arange(length + 1) == 0))):
            for at, token in enumerate(self.begin_tokens, start=int(place)):
                if at <= length and segment_ids[row, at] == segment_ids[row, place]:
                    tokens[row, at] = token
        return Batch(tokens[:, :-1], tokens[:, 1:], segment_ids[:, :-1], ~is_first[:, 1:])

    def batches(self, batch: int, length: int, seed: int = 0) -> BatchMaker:
        """Random windows of plain texts, or `Epochs` of conversations in the order of `seed`."""
        if self.is_answer is None:
            return lambda step: self.sample(np.random.default_rng([seed, step]), batch, length)
        return Epochs(self, batch, length, seed)

    def first_batches(self, count: int, batch: int, length: int) -> list[Batch]:
        """The same batches in every run, to measure on. Fewer if that many cover an epoch."""
        if self.is_answer is None:
            rng = np.random.default_rng(0)
            return [self.sample(rng, batch, length) for _ in range(count)]
        epochs = Epochs(self, batch, length)
        return [epochs(step) for step in range(min(count, epochs.steps(1)))]


class Epochs:
    """Whole conversations packed in rows, which come in a new order in each epoch.

    A batch's `mask` is true where the target is part of an answer, and its `index_mask` on all but
    the padding. A conversation that is longer than a row loses its end.

    Attributes:
        rows: How many an epoch has.
        shortened: How many conversations lose their end.
    """

    def __init__(self, corpus: Corpus, batch: int, length: int, seed: int = 0) -> None:
        if corpus.is_answer is None:
            raise ValueError("the corpus holds no conversations")
        self._stored, self._is_answer = corpus.stored, corpus.is_answer
        self._shape, self._seed = (batch, length), seed
        starts = corpus.starts()
        sizes = np.diff(starts, append=len(corpus.stored))
        spans = np.column_stack([starts, np.minimum(sizes, length)])
        spans = np.random.default_rng(seed).permutation(spans)
        row_of = _best_fit(spans[:, 1], length)
        self._spans = spans[np.argsort(row_of, kind="stable")]
        self._bounds = np.cumsum([0, *np.bincount(row_of)])
        self.rows, self.shortened = len(self._bounds) - 1, int((sizes > length).sum())

    def steps(self, epochs: int) -> int:
        """The fewest steps that go through all rows so many times."""
        return -(-epochs * self.rows // self._shape[0])

    def __call__(self, step: int) -> Batch:
        """The batch of `step`, which depends on nothing else."""
        tokens, segment_ids = np.zeros((2, *self._shape), np.int32)
        mask = np.zeros(self._shape, bool)
        for n in range(len(tokens)):
            epoch, place = divmod(step * len(tokens) + n, self.rows)
            row, end = _order(self._seed, epoch, self.rows)[place], 0
            for start, size in self._spans[self._bounds[row] : self._bounds[row + 1]]:
                at, end = end, end + size
                tokens[n, at:end] = self._stored[start : start + size]
                tokens[n, at], segment_ids[n, at:end] = ~tokens[n, at], at + 1
                mask[n, at : end - 1] = self._is_answer[start + 1 : start + size]
        return Batch(tokens, np.roll(tokens, -1, axis=1), segment_ids, mask, segment_ids > 0)


def _write(pieces: Iterable[Piece], tokens: BinaryIO, answers: BinaryIO) -> None:
    begins, kinds = False, set()
    for piece in pieces:
        stored, begins = piece.tokens.astype("<i4"), begins or piece.is_first
        if begins and stored.size:
            stored[0], begins = ~stored[0], False
        tokens.write(stored.data)
        if piece.is_answer is not None:
            answers.write(piece.is_answer.astype(bool).data)
        kinds.add(piece.is_answer is None)
        if len(kinds) > 1:
            raise ValueError("it mixes conversations and plain texts")


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, rows]).permutation(rows)


def _best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """A row for each size: the fullest open one that has room for it, or else a new one."""
    row_of, rows = np.empty(len(sizes), np.int64), 0
    open_rows: list[tuple[int, int]] = []  # the room and the number of each, sorted
    for n, size in enumerate(map(int, sizes)):
        if (place := bisect.bisect_left(open_rows, (size, 0))) < len(open_rows):
            room, row = open_rows.pop(place)
        else:
            room, row, rows = length, rows, rows + 1
        row_of[n] = row
        bisect.insort(open_rows, (room - size, row))
        del open_rows[:-_OPEN_ROWS]
    return row_of

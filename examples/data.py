"""Documents as tokens on disk, packed into training sequences."""

import argparse
import hashlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import documents
from command_line import InputError, tokenizer_of
from jax_msa import models

HELD_OUT_FRACTION = 0.1
FEWEST_TOKENS = 100
TOKENS_PER_REPEAT = 80


class Corpus(NamedTuple):
    """Documents end to end. A document's first token is stored as `~token`, which is negative."""

    stored: np.ndarray

    def sample(
        self, rng: np.random.Generator, batch: int, length: int, *, repeats: bool = False
    ) -> models.Batch:
        """Windows from random places. One that passes the corpus's end goes on from its start."""
        starts = rng.integers(len(self.stored), size=(batch, 1))
        places = (starts + np.arange(length + 1)) % len(self.stored)
        stored = np.asarray(self.stored[places])
        tokens, is_first = np.where(stored < 0, ~stored, stored), (stored < 0) | (places == 0)
        segment_ids = np.cumsum(is_first, axis=1, dtype=np.int32)
        if repeats:
            for row, ids in zip(tokens, segment_ids, strict=True):
                _repeat_spans(rng, row, ids)
        return models.Batch(tokens[:, :-1], tokens[:, 1:], segment_ids[:, :-1], ~is_first[:, 1:])

    def first_batches(self, count: int, batch: int, length: int) -> list[models.Batch]:
        """The same batches in every run, to measure on."""
        rng = np.random.default_rng(0)
        return [self.sample(rng, batch, length) for _ in range(count)]

    def digest(self) -> str:
        return hashlib.sha256(self.stored.data).hexdigest()


def load(arguments: argparse.Namespace, model: models.Decoder) -> tuple[Corpus, Corpus]:
    """The training and the held-out tokens of `--data`, mapped from a nameless file in `--output`.

    At most one document has a part in each. A folder's unreadable files are named and left out.
    """

    def skip(path: Path | str, cause: object) -> None:
        if arguments.data is not None and Path(path) == arguments.data:
            raise InputError(f"cannot read {str(path)!r}: {cause}")
        tqdm.write(f"Skipped {str(path)!r}: {cause}", file=sys.stderr)

    paths = documents.find_files(arguments.data, lambda error: skip(error.filename, error.strerror))
    if arguments.data is not None:  # A run's own results are no data.
        own = arguments.output.resolve()
        if own != arguments.data.resolve() and own.is_relative_to(arguments.data.resolve()):
            paths = [path for path in paths if not path.resolve().is_relative_to(own)]
    with tempfile.TemporaryFile(dir=arguments.output) as file:
        for path in tqdm(paths, desc="reading", unit="file", delay=2):
            start = file.tell()
            try:
                pieces = documents.read(path, arguments.text_field, arguments.encoding)
                file.writelines(each.tobytes() for each in _encode(pieces, model))
            except models.CheckpointError:
                raise
            except ValueError as error:
                file.truncate(file.seek(start))
                skip(path, error)
        file.flush()
        if (count := file.tell() // 4) < FEWEST_TOKENS:
            place = "the standard library" if arguments.data is None else repr(str(arguments.data))
            found = f"{count} tokens" if count else "no text"
            raise InputError(f"found {found} in {place}, and at least {FEWEST_TOKENS} are needed")
        stored = np.memmap(file, np.int32, "r")
    cut = count - int(count * HELD_OUT_FRACTION)
    return Corpus(stored[:cut]), Corpus(stored[cut:])


def _encode(pieces: documents.Pieces, model: models.Decoder) -> Iterator[np.ndarray]:
    """The pieces as `Corpus` stores them. A text is followed by the model's end token, if any."""
    known, end = model.config.vocabulary, np.zeros(0, np.int32)
    for piece, is_first in pieces:
        if is_first:
            yield end
        if isinstance(piece, str):
            tokenizer = tokenizer_of(model)
            end = np.array(tokenizer.end_tokens[:1], np.int32)
            piece = tokenizer.encode(piece, special_tokens=is_first)
        for tokens in (piece, end):
            if (unknown := tokens[(tokens < 0) | (tokens >= known)]).size:
                raise InputError(f"it gives token {unknown[0]}, and the model has {known}")
        stored = piece.astype(np.int32)
        if is_first:
            stored[:1] = ~stored[:1]
        yield stored
    yield end


def _repeat_spans(rng: np.random.Generator, tokens: np.ndarray, segment_ids: np.ndarray) -> None:
    """Copy short spans to later places in their documents. Half are made of random tokens first.

    The model predicts a copy by looking up its source. That sets its retrieval heads to work even
    in text that never repeats itself, and the index branch learns only what the attention shows it.
    """
    distinct = np.unique(tokens)
    for _ in range(len(tokens) // TOKENS_PER_REPEAT):
        size = rng.integers(8, 24)
        to = rng.integers(len(tokens) - size)
        start = int(np.searchsorted(segment_ids, segment_ids[to]))
        if to - size > start + 1 and segment_ids[to + size] == segment_ids[to]:
            source = rng.integers(start + 1, to - size)
            if rng.random() < 0.5:
                tokens[source : source + size] = rng.choice(distinct, size)
            tokens[to : to + size] = tokens[source : source + size]

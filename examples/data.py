"""Tokenise --data once, into a corpus on disk that all hosts and a resumed run share."""

import argparse
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from tqdm import tqdm

import hosts
import sources
from command_line import InputError, tokenizer_of
from jax_msa import models
from jax_msa.models import records
from jax_msa.models.packing import Corpus

CACHE = ".tokens"  # in --output, unless --token-cache names another folder
HELD_OUT_FRACTION = 0.1
FEWEST_TOKENS = 100


def load(arguments: argparse.Namespace, model: models.Decoder) -> tuple[Corpus, Corpus]:
    """The training and the held-out tokens. At most one document has a part in each."""
    cache, tokenizer = arguments.token_cache or arguments.output / CACHE, model.tokenizer
    try:
        folder = cache / hosts.on_first(lambda: _tokenise(cache, arguments, model))
        corpus = Corpus.open(folder, tokenizer.begin_tokens if tokenizer else ())
        if (count := len(corpus.stored)) < FEWEST_TOKENS:
            raise ValueError(f"it has {count} tokens, and at least {FEWEST_TOKENS} are needed")
        return corpus.split(HELD_OUT_FRACTION)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        place = repr(str(arguments.data)) if arguments.data else "the standard library"
        raise InputError(f"cannot tokenise {place} into {str(cache)!r}: {error}") from error


def _tokenise(cache: Path, arguments: argparse.Namespace, model: models.Decoder) -> str:
    """The name of the corpus's folder in `cache`, which is written unless it is there."""
    data, output, tokenizer = arguments.data, arguments.output, model.tokenizer
    on_hub, known = isinstance(data, str), model.config.vocabulary
    paths = [] if on_hub else sources.find(data, [output, output / "tensorboard", cache])
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    reading = arguments.text_field, arguments.encoding, known, tokenizer and tokenizer.files
    name = hashlib.sha256(ascii([files, on_hub and data, reading]).encode()).hexdigest()[:32]
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / f"{name}.lock"):  # Another run may share the cache.
        if not (cache / name).exists():
            progress = tqdm([data] if on_hub else paths, desc="tokenising", unit="file", delay=2)
            check = records.Checker(known)
            parts = (part for source in progress for part in _read(source, arguments, model, check))
            Corpus.write(cache / name, map(check, records.encode(tokenizer, parts)))
    return name


def _read(
    source: Path | str, arguments: argparse.Namespace, model: models.Decoder, check: records.Checker
) -> Iterator[records.Part]:
    """The documents of a file, or of a data set on the hub."""
    place, encoding = "", arguments.encoding

    def numbered(rows: Iterable[Any]) -> Iterator[records.Part]:
        nonlocal place
        for number, row in enumerate(rows, start=1):
            if row is not None:
                place = f", record {number}"
                yield from records.record_parts(model.tokenizer, row, arguments.text_field)
                place = f", after record {number}"  # Readers look ahead, so it may be well after.

    try:
        if isinstance(source, str):
            parts = numbered(sources.stream(*source.split(":", 1)))
        elif (suffix := sources.format_of(source)) in sources.LINES + sources.TABLES:
            parts = numbered(sources.records(source, encoding))
        elif suffix == ".npy":
            parts = sources.tokens(source)
        else:
            parts = records.text_parts(tokenizer_of(model), sources.text(source, encoding))
        yield from map(check, parts)
    except Exception as error:  # Each format and compression has errors of its own.
        hint = "; if it is text, name its --encoding" if isinstance(error, UnicodeError) else ""
        hint = "; choose one with --text-field" if type(error) is LookupError else hint
        raise InputError(f"cannot read {str(source)!r}{place}: {error}{hint}") from error

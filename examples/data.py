"""Text files as documents, packed into training sequences."""

import codecs
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

HELD_OUT_SHARE = 0.1
FEWEST_TOKENS = 100
ALPHABET_PAGES = 9  # Unicode's first pages of 256: Latin, Greek, Cyrillic, Hebrew and Arabic
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class InputError(Exception):
    """Something that the user named cannot be used. The scripts print it without a traceback."""


class Batch(NamedTuple):
    """Packed documents. Every field is `[B, T]`."""

    tokens: np.ndarray
    targets: np.ndarray  # the token after each token
    segment_ids: np.ndarray
    mask: np.ndarray  # false where the target begins another document


class Corpus(NamedTuple):
    """Documents end to end."""

    tokens: np.ndarray
    is_first: np.ndarray  # true at each document's first token

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Batch:
        """Windows from random places. One that passes the corpus's end goes on from its start."""
        starts = rng.integers(len(self.tokens), size=(batch, 1))
        places = (starts + np.arange(length + 1)) % len(self.tokens)
        tokens = self.tokens[places].astype(np.int32)
        is_first = self.is_first[places] | (places == 0)
        segment_ids = np.cumsum(is_first[:, :-1], axis=1, dtype=np.int32)
        return Batch(tokens[:, :-1], tokens[:, 1:], segment_ids, ~is_first[:, 1:])


def read_documents(folder: Path | None = None) -> list[str]:
    """The text files below `folder`, or Python's standard library, in a fixed shuffled order."""
    if folder is not None:
        _check_folder(folder)
    documents: list[str] = []
    skipped: list[str] = []

    def skip(error: OSError) -> None:
        skipped.append(f"{Path(error.filename or '').name!r} ({error.strerror})")

    for path in _standard_library(skip) if folder is None else _files(folder, skip):
        try:
            text = decode(path.read_bytes()) if path.is_file() else ""
        except OSError as error:
            skip(error)
            continue
        if text is None:
            skipped.append(f"{path.name!r} (not text)")
        elif text:
            documents.append(text)
    if skipped:
        print(f"Skipped {len(skipped)} file(s), such as {', '.join(skipped[:3])}", file=sys.stderr)
    if not documents:
        place = "the standard library" if folder is None else repr(str(folder))
        raise InputError(f"found no text in {place}; give --data a folder of text files")
    return [documents[i] for i in np.random.default_rng(0).permutation(len(documents))]


def decode(content: bytes) -> str | None:
    """A file's text with Unix line ends, whatever its encoding; `None` if it is not text."""
    text = content.decode(_encoding(content), errors="replace")
    # A tenth of random bytes are control characters; text has a stray one at most.
    if len(CONTROL_CHARACTER.findall(text)) > len(text) / 20:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_bytes(documents: Sequence[str]) -> list[np.ndarray]:
    return [np.frombuffer(document.encode(), np.uint8) for document in documents]


def split(documents: Sequence[np.ndarray]) -> tuple[Corpus, Corpus]:
    """The training and the held-out tokens. At most one document has a part in each."""
    tokens = np.concatenate(documents)
    if len(tokens) < FEWEST_TOKENS:
        raise InputError(f"the text has {len(tokens)} tokens, and training needs {FEWEST_TOKENS}")
    is_first = np.concatenate([np.arange(len(document)) == 0 for document in documents])
    cut = len(tokens) - int(len(tokens) * HELD_OUT_SHARE)
    return Corpus(tokens[:cut], is_first[:cut]), Corpus(tokens[cut:], is_first[cut:])


def _check_folder(folder: Path) -> None:
    try:
        os.scandir(folder).close()
    except OSError as error:
        problem = "cannot be read" if isinstance(error, PermissionError) else "is no folder"
        raise InputError(
            f"--data must be a folder of text files, and {str(folder)!r} {problem}"
        ) from error


def _encoding(content: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    for encoding in ("utf-32-le", "utf-32-be"):
        if _has_words(content, encoding):
            return encoding
    # In UTF-16 without a mark, every other byte is zero for Latin and small for other alphabets.
    for encoding, high_bytes in (("utf-16-le", content[1::2]), ("utf-16-be", content[::2])):
        half, small = len(high_bytes) / 2, sum(map(high_bytes.count, range(ALPHABET_PAGES)))
        if high_bytes.count(0) > half or (small > half and _has_words(content, encoding)):
            return encoding
    as_utf8 = content.decode(errors="replace")
    errors = as_utf8.count("\N{REPLACEMENT CHARACTER}")
    others = len(as_utf8) - len(as_utf8.encode("ascii", errors="ignore")) - errors
    return "utf-8" if errors <= others else "cp1252"


def _has_words(content: bytes, encoding: str) -> bool:
    """An array of integers may decode too, but has few spaces and line ends."""
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        return False
    return text.count(" ") + text.count("\n") > len(text) / 100


def _files(
    folder: Path, on_error: Callable[[OSError], None], skipped_folders: Sequence[str] = ()
) -> Iterator[Path]:
    """All but folders, leaving out hidden ones such as `.git`. Each folder is read once."""
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        if (place := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(place)
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in skipped_folders)
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _standard_library(on_error: Callable[[OSError], None]) -> Iterator[Path]:
    # Some Pythons ship without their tests, and the encodings are near copies of one table.
    others = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings")
    files = _files(Path(sysconfig.get_path("stdlib")), on_error, others)
    return (path for path in files if path.suffix == ".py")

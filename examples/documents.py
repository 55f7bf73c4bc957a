"""Read files of text, JSONL, Parquet and tokens as documents, a piece at a time."""

import contextlib
import gzip
import io
import json
import os
import shutil
import sysconfig
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from command_line import InputError

PIECE = 2**18  # characters or tokens

# A document's pieces, each with whether it begins the document.
Pieces = Iterator[tuple[str | np.ndarray, bool]]


def find_files(path: Path | None, on_error: Callable[[OSError], None]) -> list[Path]:
    """The file `path`, the files below it, or Python's library, in a fixed random order."""
    if path is None:
        # Some Pythons ship without their tests, and the encodings are near copies of one table.
        others = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings")
        library = _walk(Path(sysconfig.get_path("stdlib")), on_error, others)
        files = [file for file in library if file.suffix == ".py" and file.stat().st_size]
    elif os.path.isdir(path):
        files = list(_walk(path, on_error))
    else:
        files = [path]
    return [files[i] for i in np.random.default_rng(0).permutation(len(files))]


def read(path: Path, text_field: str, encoding: str) -> Pieces:
    """The file's documents, in the format that its name says. An `InputError` gives the cause."""
    is_gzipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if is_gzipped else path).suffix.lower()
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as file:
            if suffix in (".csv", ".tsv"):
                raise InputError("a table is not read as text; convert it to JSONL or Parquet")
            if suffix in (".parquet", ".npy"):
                with _unpacked(file) if is_gzipped else contextlib.nullcontext(path) as plain:
                    yield from _tokens(plain) if suffix == ".npy" else _parquet(plain, text_field)
            elif suffix in (".jsonl", ".ndjson", ".json"):
                yield from _json_lines(io.TextIOWrapper(file, encoding), text_field)
            else:
                yield from _text(io.TextIOWrapper(file, encoding), text_field)
    except UnicodeError as error:
        raise InputError(f"{error}; if it is text, name its --encoding") from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(getattr(error, "strerror", None) or str(error)) from error


def _text(file: io.TextIOWrapper, field: str) -> Pieces:
    """One document, cut at line ends."""
    is_first = True
    while text := file.read(PIECE) + file.readline(PIECE):
        if "\0" in text:
            raise InputError("it holds NUL characters; if it is text, name its --encoding")
        if is_first and _is_record(text.lstrip().partition("\n")[0], field):
            raise InputError("it holds JSON lines, so its name must end in .jsonl")
        yield text, is_first
        is_first = False


def _is_record(line: str, field: str) -> bool:
    try:
        return line.startswith("{") and field in json.loads(line)
    except ValueError:
        return False


def _json_lines(file: io.TextIOWrapper, field: str) -> Pieces:
    for number, line in enumerate(file, start=1):
        if line.strip():
            try:
                record = json.loads(line)
            except ValueError as error:
                raise InputError(f"line {number} is not a JSON object, as JSONL needs") from error
            if not isinstance(record, dict):
                raise InputError(f"line {number} is not a JSON object, as JSONL needs")
            if field not in record:
                raise InputError(
                    f"line {number} has {list(record)}, and no {field!r}; choose with --text-field"
                )
            yield from _field(record[field], field, f"line {number}")


def _parquet(path: Path, field: str) -> Pieces:
    import pyarrow.parquet  # Only those who read Parquet wait for it.

    with pyarrow.parquet.ParquetFile(path) as file:
        if field not in (columns := file.schema_arrow.names):
            raise InputError(f"it has the columns {columns}; choose with --text-field")
        batches = file.iter_batches(batch_size=256, columns=[field])
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        for number, value in enumerate(values, start=1):
            yield from _field(value, field, f"row {number}")


def _field(value: Any, field: str, place: str) -> Pieces:
    if not isinstance(value, str | None):
        raise InputError(f"{place} has a {type(value).__name__} for {field!r}, and no text")
    if value:
        yield value, True


def _tokens(path: Path) -> Pieces:
    """One document, or one for each row."""
    array = np.lib.format.open_memmap(path, mode="r")
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise InputError(
            f"tokens are integers on 1 or 2 axes, not {array.dtype}{list(array.shape)}"
        )
    for row in np.atleast_2d(array):
        for start in range(0, len(row), PIECE):
            yield row[start : start + PIECE], start == 0


@contextlib.contextmanager
def _unpacked(file: Any) -> Iterator[Path]:
    """A copy on disk, for the formats that are not read from start to end."""
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield Path(copy.name)


def _walk(
    folder: Path, on_error: Callable[[OSError], None], skipped_folders: Sequence[str] = ()
) -> Iterator[Path]:
    """Regular files, leaving out hidden ones such as those in `.git`. Each folder is read once."""
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        if (place := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(place)
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in skipped_folders)
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
            if os.path.isfile(path) or not os.path.exists(path):  # Reading names a broken link.
                yield path

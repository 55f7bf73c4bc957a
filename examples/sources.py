"""Find the files of --data, and read them as texts, records or tokens."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jax_msa.models.packing import Piece

PIECE = 2**18  # characters or tokens

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Arrow's reader reports a file that is cut short, and zstandard's does not.
OPENERS[".zst"] = OPENERS[".zstd"] = lambda path: pa.input_stream(path, compression="zstd")
LINES = (".jsonl", ".ndjson")
TABLES = (".json", ".csv", ".tsv", ".parquet", ".arrow")

# What lies beside a data set's shards: its card, and what `datasets` writes about it.
_CARD = r"(readme|licen[cs]e)(\.md|\.txt)?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow"
_NO_LIBRARY = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings")


def find(data: Path | None, results: Collection[Path]) -> list[Path]:
    """The file `data`, the files below it or Python's library, in a fixed random order."""
    if data is None:
        # Some Pythons ship without their tests, and the encodings are near copies of one table.
        library = _walk(Path(sysconfig.get_path("stdlib")), set(), _NO_LIBRARY)
        files = [file for file in library if file.suffix == ".py" and file.stat().st_size]
    elif data.is_dir():
        files = list(_walk(data, {each.resolve() for each in results} - {data.resolve()}))
        words = {f: set(re.split("[^a-z]", str(f.relative_to(data)).lower())) for f in files}
        shards = [file for file in files if format_of(file) in (*LINES, *TABLES, ".txt", ".npy")]
        left_out = {file for file in files if re.fullmatch(_CARD, file.name.lower())}
        if any("train" in words[file] for file in shards):
            others = {"test", "validation", "valid", "val", "dev", "eval"}
            left_out |= {f for f in shards if words[f] & others and "train" not in words[f]}
        if names := sorted(str(file.relative_to(data)) for file in left_out):
            print(f"Left out, as a data set's card or other splits: {names}", file=sys.stderr)
        files = [file for file in files if file not in left_out]
    else:
        files = [data]
    return [files[i] for i in np.random.default_rng(0).permutation(len(files))]


def format_of(path: Path) -> str:
    """The suffix before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def text(path: Path, encoding: str) -> Iterator[str]:
    """One document, in stretches that are cut at line ends."""
    if format_of(path) in (".bin", ".zip", ".tar"):
        raise ValueError("an archive must be unpacked, and raw tokens saved as .npy")
    with io.TextIOWrapper(_open(path), encoding) as file:
        stretches = iter(lambda: file.read(PIECE) + file.readline(PIECE), "")
        for number, stretch in enumerate(stretches):
            if "\0" in stretch:
                raise UnicodeError("it holds NUL characters")
            if number == 0 and re.match(r'\s*\{\s*"[^"\n]*"\s*:.*\}\s*$', stretch, re.MULTILINE):
                raise ValueError("it holds JSON lines, so its name must end in .jsonl")
            yield stretch


def records(path: Path, encoding: str) -> Iterator[Any]:
    """Each line or row. A blank line gives `None`, so that the numbers are those in an editor."""
    # `datasets` cannot name a bad line, guesses at a ragged table, and retypes JSON's values.
    with io.TextIOWrapper(_open(path), encoding, newline="") as file:
        first = next(filter(str.strip, file), "") if (suffix := format_of(path)) == ".json" else ""
        if suffix in (".csv", ".tsv"):
            csv.field_size_limit(2**31 - 1)
            rows = csv.reader(file, delimiter="," if suffix == ".csv" else "\t", strict=True)
            filled = (row for row in rows if "".join(row).strip())
            header = [name.strip() for name in next(filled, [])]
            for row in filled:
                if len(row) != len(header):
                    raise ValueError(f"line {rows.line_num} has other columns than {header}")
                yield {name: cell or None for name, cell in zip(header, row, strict=True)}
        elif suffix in (".parquet", ".arrow"):
            with tempfile.TemporaryDirectory() as folder:
                yield from stream(suffix[1:], data_files=_unpack(path, folder), cache_dir=folder)
        elif re.fullmatch(r"(\{.*\})?", first.strip()):
            for number, line in enumerate(itertools.chain([first] if first else [], file), start=1):
                try:
                    yield json.loads(line) if line.strip() else None
                except json.JSONDecodeError as error:
                    raise ValueError(f"line {number} is not JSON: {error.msg}") from error
        else:
            whole = json.loads(first + file.read())
            for record in whole if isinstance(whole, list) else [whole]:
                yield {"text": record} if isinstance(record, str) else record


def stream(*names: str, **options: Any) -> Iterator[Any]:
    """The rows that `datasets` reads for training."""
    import datasets  # The other formats need none of it.

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each local file to a server
    yield from datasets.load_dataset(*names, split="train", streaming=True, **options)


def tokens(path: Path) -> Iterator[Piece]:
    """An .npy file's one document, or one for each row."""
    with tempfile.TemporaryDirectory() as folder:
        array = np.lib.format.open_memmap(_unpack(path, folder), mode="r")
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise ValueError(f"tokens are integers on 1 or 2 axes, not {array.dtype}{[*array.shape]}")
    for row in np.atleast_2d(array):
        yield from (Piece(row[at : at + PIECE], at == 0) for at in range(0, len(row), PIECE))


def _open(path: Path) -> Any:
    return OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))(path)


def _unpack(path: Path, folder: str) -> str:
    """The content, uncompressed and under a name that `datasets` cannot take for a pattern."""
    plain = Path(folder, f"data{format_of(path)}")
    if path.suffix.lower() in OPENERS:
        with _open(path) as packed, plain.open("wb") as copy:
            shutil.copyfileobj(packed, copy)
    else:
        plain.symlink_to(path.resolve())
    return str(plain)


def _walk(folder: Path, seen: set[Path], skipped: Collection[str] = ()) -> Iterator[Path]:
    """Files, but not hidden ones or those in `seen` folders. Reading names a broken link."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_dir(), path.name)):
        if path.name[0] != "." and path.name not in skipped:
            if not path.is_dir():
                yield from [path] if path.is_file() or not path.exists() else []
            elif path.resolve() not in seen:
                yield from _walk(path, seen, skipped)

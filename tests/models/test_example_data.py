"""How the examples read text and draw a selection."""

import argparse
import bz2
import csv
import errno
import gzip
import io
import json
import lzma
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import command_line
import data
import plots
import sources
from command_line import InputError
from jax_msa import models
from jax_msa.models import records

TEXTS = ['naïve, "café"\n\N{REPLACEMENT CHARACTER}\u2028€\n' * 6, "second " * 9]
BYTES = models.Tokenizer.of_bytes()


def corpora(path, output, *options, tokenizer=BYTES):
    command_line.add_data_options(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([f"--data={path}", *options], argparse.Namespace(output=output))
    model = SimpleNamespace(tokenizer=tokenizer, config=SimpleNamespace(vocabulary=256))
    return data.load(arguments, model)


@pytest.fixture
def load(tmp_path_factory):
    """The documents that the examples find at a path, with a token for each byte."""

    def load(path, *options, output=None, **keywords):
        parts = corpora(path, output or tmp_path_factory.mktemp("output"), *options, **keywords)
        stored = np.concatenate([part.stored for part in parts])
        tokens = np.where(stored < 0, ~stored, stored).astype(np.uint8)
        return [
            each.tobytes().decode() for each in np.split(tokens, np.flatnonzero(stored < 0))[1:]
        ]

    return load


def json_lines(texts, field="text"):
    lines = (json.dumps({"id": 1, field: text}, ensure_ascii=False) for text in texts)
    return "\n".join(lines).encode()


def delimited(texts, delimiter=","):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    return file.getvalue().encode()


def parquet(texts, field="text"):
    pyarrow.parquet.write_table(pa.table({field: texts}), file := io.BytesIO())
    return file.getvalue()


def arrow(texts):
    table, file = pa.table({"text": texts}), io.BytesIO()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


BOM = b"\xef\xbb\xbf"
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False).encode()
FILES = {
    "a.txt": (TEXTS[0].encode(), TEXTS[:1]),
    "windows.TXT": (BOM + TEXTS[0].replace("\n", "\r\n").encode(), TEXTS[:1]),
    "a.jsonl": (json_lines([TEXTS[0], None, "", TEXTS[1]]), TEXTS),
    "windows.JSON": (BOM + json_lines(TEXTS).replace(b"\n", b"\r\n\r\n"), TEXTS),
    "array.json": (BOM + ARRAY, TEXTS),
    "strings.json": (b"\n" + json.dumps(TEXTS).encode(), TEXTS),
    "a.csv": (BOM + delimited([*TEXTS, "", "null", "007"]) + b",\r\n", [*TEXTS, "null", "007"]),
    "a.tsv": (delimited(TEXTS, "\t").replace(b"text", b" text ") + b"  \n", TEXTS),
    "[a]*.parquet": (parquet([TEXTS[0], None, TEXTS[1]]), TEXTS),
    "ids.parquet": (parquet([list(text.encode()) for text in TEXTS], "input_ids"), TEXTS),
    "a.arrow": (arrow(TEXTS), TEXTS),
    "a.npy": (npy(np.array(list(TEXTS[0].encode()), ">u2")), TEXTS[:1]),
    "rows.npy": (npy(np.array([[97] * 60, [98] * 60])), ["a" * 60, "b" * 60]),
}
COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
COMPRESSIONS[".zst"] = zstd


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(name, load, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE", 7)
    content, expected = FILES[name]
    for suffix, compress in COMPRESSIONS.items():
        (path := tmp_path / f"{name}{suffix}").write_bytes(compress(content))
        assert load(path) == expected, suffix
    assert load(tmp_path) == expected * len(COMPRESSIONS)


def test_options_name_the_encoding_and_the_field(load, tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(json_lines(TEXTS, "body").decode().encode("utf-16"))
    assert load(path, "--encoding=utf-16", "--text-field=body") == TEXTS


def test_a_json_array_gives_its_records_as_they_are_written(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"arguments": {"x": 0.1234567890123}}]}
    rows = [
        {"messages": [{"role": "user", "content": "é"}, call], "tools": [{"takes": {name: {}}}]}
        | {"completion": "2020-01-01"}
        for name in "xy"
    ]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, ensure_ascii=False), "cp1252")
    assert list(sources.records(path, "cp1252")) == rows


def test_a_hub_name_streams_its_training_split(load, monkeypatch):
    def load_dataset(*names, split, streaming):
        assert (names, split, streaming) == (("owner/name", "subset"), "train", True)
        return [{"text": text} for text in TEXTS]

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert load("owner/name:subset") == TEXTS


CHAT = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café".encode("cp1252"), "can't decode .* --encoding"),
        ("a.txt", "plain".encode("utf-16-le"), "NUL .* --encoding"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "ended before"),
        ("a.txt.gz", b"text", "Not a gzipped file"),
        ("a.txt.zst", zstd(TEXTS[0].encode())[:-9], "Truncated"),
        ("part-0", json_lines(TEXTS, "body"), r"JSON lines, so its name must end in \.jsonl"),
        ("a.bin", bytes(range(200)), r"raw tokens saved as \.npy$"),
        ("a.csv", b"text\nOne, and two\n", "line 2 has other columns"),
        ("a.csv", b'text\nOne\n"Never closed\n', "after record 1: unexpected end of data"),
        ("a.csv", b"id;text\n1;One\n", r"\['id;text'\].*--text-field"),
        ("a.jsonl", json_lines(TEXTS)[:-5], "line 2 is not JSON"),
        ("a.jsonl", json_lines(TEXTS) + b'\n\n{"id": 3}', r"record 4: .*\['id'\].*--text-field"),
        ("a.jsonl", json_lines([["one"]]), "record 1: .* no text, messages or token ids"),
        ("a.jsonl", b'{"text": "\\ud800"}', "record 1: .* not valid UTF-8"),
        ("a.jsonl", CHAT, "record 1: the model has no chat template"),
        ("a.jsonl", json_lines(TEXTS) + b'\n{"prompt": "a", "completion": "b"}', "3: .* be mixed"),
        ("a.json", ARRAY[:-9], "line 6"),
        ("a.json", b'[{"text": "One"}, {"id": 2}]', r"record 2: .*\['id'\]"),
        ("a.parquet", parquet(TEXTS, "body"), r"\['body'\].*--text-field"),
        ("a.parquet", parquet(TEXTS)[:-9], "Parquet"),
        ("a.parquet", parquet([[1], [256]], "input_ids"), "record 2: it gives token 256"),
        ("a.npy", npy(np.zeros(200)), "integers .* not float64"),
        ("a.npy", npy(np.arange(300)), "token 256, and the model has 256"),
        ("a.npy", npy(np.arange(-1, 200)), "token -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_stops_the_run(name, content, cause, load, tmp_path):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "good").write_bytes(TEXTS[0].encode())
    with pytest.raises(InputError, match=f"cannot read .*{name}.*{cause}"):
        load(tmp_path)


def test_a_data_set_gives_neither_its_card_nor_its_test_split(load, tmp_path, capsys):
    (tmp_path / "README.md").write_text("# A card\n" * 30)
    (tmp_path / "train-0.jsonl.zst").write_bytes(zstd(json_lines(TEXTS)))
    (tmp_path / "Test-0.jsonl").write_bytes(json_lines(["unseen"]))
    assert load(tmp_path) == TEXTS
    assert "['README.md', 'Test-0.jsonl']" in capsys.readouterr().err


def test_a_folder_that_datasets_saved_is_read(load, tmp_path):
    import datasets  # A GPU's machine may lack it, and still collects this file.

    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path)
    assert load(tmp_path) == TEXTS


def test_a_folder_is_read_once_without_hidden_files_and_results(load, tmp_path):
    files = {"given/deep/er/a": "a", "elsewhere/b": "b", "given/.git/c": "c", "given/run/d": "d"}
    for name, letter in (files | {"given/empty": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(letter * 60)
    given = tmp_path / "given"
    for link, target in {"link": "elsewhere", "again": "elsewhere", "loop": "given"}.items():
        (given / link).symlink_to(tmp_path / target)
    assert sorted(load(given, output=given / "run")) == ["a" * 60, "b" * 60]
    (given / "broken").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match=r"No such file.*broken"):
        load(given)


def test_a_folder_that_may_not_be_read_is_named(load, tmp_path, monkeypatch):
    """Permissions are mocked, since they do not bind the superuser."""

    def iterdir(path, allowed=Path.iterdir):
        if path.name == "private":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return allowed(path)

    (tmp_path / "a.txt").write_bytes(TEXTS[0].encode())
    (tmp_path / "private").mkdir()
    monkeypatch.setattr(Path, "iterdir", iterdir)
    with pytest.raises(InputError, match=r"Permission denied: .*private"):
        load(tmp_path)


def test_too_little_text_is_named(load, tmp_path):
    with pytest.raises(InputError, match="it has 0 tokens"):
        load(tmp_path)
    (tmp_path / "a").write_text("short")
    with pytest.raises(InputError, match="it has 5 tokens"):
        load(tmp_path)


def test_a_corpus_is_tokenised_again_only_if_it_would_differ(load, tmp_path, model, monkeypatch):
    calls, encode = [], records.encode
    monkeypatch.setattr(records, "encode", lambda *given: calls.append(1) or encode(*given))
    (path := tmp_path / "a.jsonl").write_bytes(json_lines(TEXTS))
    cache = f"--token-cache={tmp_path / 'cache'}"
    assert load(path, cache) == load(path, cache) == TEXTS
    assert len(calls) == 1
    assert load(path, cache, tokenizer=model.tokenizer) == [f"{text}$" for text in TEXTS]
    path.write_bytes(json_lines(TEXTS[:1]))
    assert load(path, cache) == TEXTS[:1]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz"])
def test_the_corpus_is_not_held_in_memory(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE", 2**11)
    monkeypatch.setattr(records, "BATCH", 2**11)
    texts = ["some words\n" * 50] * 1000
    content = "".join(texts).encode() if name == "a.txt" else gzip.compress(json_lines(texts))
    (tmp_path / name).write_bytes(content)
    BYTES.encode("")  # which imports transformers
    tracemalloc.start()
    corpus, _ = corpora(tmp_path / name, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < corpus.stored.nbytes / 5


def test_the_picture_places_blocks_from_each_documents_start():
    blocks = np.array([[0, -1]] * 4 + [[0, 1], [1, -1]])[:, None]
    picture = plots.selection_picture(blocks, np.array([0, 0, 1, 1, 1, 1]), 2)
    np.testing.assert_array_equal(picture, [[1, 0, 0], [0, 1, 0], [0, 0.5, 1]])


def test_the_picture_of_a_long_text_is_no_larger():
    length, block_size = 2**16, 8
    blocks = (np.arange(length) // block_size)[:, None, None]
    picture = plots.selection_picture(blocks, np.zeros(length, int), block_size)
    np.testing.assert_array_equal(picture, np.eye(plots.CELLS) / 16)

"""How the examples read and pack text, hide a passkey, and draw a selection."""

import argparse
import errno
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest

import data
import documents
import passkey
import plots
from command_line import InputError
from jax_msa import models

TEXTS = ["naïve café\n\N{REPLACEMENT CHARACTER}\u2028€\n" * 6, "second " * 9]
BYTES = models.Tokenizer.of_bytes()


@pytest.fixture
def load(tmp_path_factory):
    """The documents that the examples find at a path, as bytes."""

    def load(path, tokenizer=BYTES, **options):
        output = tmp_path_factory.mktemp("output")
        options = {"text_field": "text", "encoding": "utf-8-sig", "output": output} | options
        model = SimpleNamespace(tokenizer=tokenizer, config=SimpleNamespace(vocabulary=256))
        parts = data.load(argparse.Namespace(data=path, **options), model)
        stored = np.concatenate([part.stored for part in parts])
        tokens = np.where(stored < 0, ~stored, stored).astype(np.uint8)
        return [
            each.tobytes().decode() for each in np.split(tokens, np.flatnonzero(stored < 0))[1:]
        ]

    return load


def json_lines(texts, field="text"):
    lines = (json.dumps({"id": 1, field: text}, ensure_ascii=False) for text in texts)
    return "\n".join(lines).encode()


def parquet(texts, field="text"):
    pyarrow.parquet.write_table(pyarrow.table({field: texts}), file := io.BytesIO())
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


FILES = {
    "a.txt": (TEXTS[0].encode(), TEXTS[:1]),
    "windows.TXT": (TEXTS[0].replace("\n", "\r\n").encode("utf-8-sig"), TEXTS[:1]),
    "a.jsonl": (json_lines([TEXTS[0], None, "", TEXTS[1]]), TEXTS),
    "windows.JSON": (b"\xef\xbb\xbf" + json_lines(TEXTS).replace(b"\n", b"\r\n\r\n"), TEXTS),
    "a.parquet": (parquet([TEXTS[0], None, TEXTS[1]]), TEXTS),
    "a.npy": (npy(np.array(list(TEXTS[0].encode()), ">u2")), TEXTS[:1]),
    "rows.npy": (npy(np.array([[97] * 60, [98] * 60])), ["a" * 60, "b" * 60]),
}


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(name, gzipped, load, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 7)
    content, expected = FILES[name]
    path = tmp_path / (f"{name}.gz" if gzipped else name)
    path.write_bytes(gzip.compress(content) if gzipped else content)
    assert load(path) == load(tmp_path) == expected


def test_options_name_the_encoding_and_the_field(load, tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(json_lines(TEXTS, "body").decode().encode("utf-16"))
    assert load(path, encoding="utf-16", text_field="body") == TEXTS


def test_each_text_ends_with_the_model_s_end_token(load, tmp_path, model):
    (path := tmp_path / "a.jsonl").write_bytes(json_lines(TEXTS))
    assert load(path, model.tokenizer) == [f"{text}$" for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café".encode("cp1252"), "can't decode .* --encoding"),
        ("a.txt", "plain".encode("utf-16-le"), "NUL .* --encoding"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "ended before"),
        ("a.txt.gz", b"text", "Not a gzipped file"),
        ("a.jsonl.txt", json_lines(TEXTS), r"JSON lines, so its name must end in \.jsonl"),
        ("a.csv", b"id,text\n1,one\n", "table"),
        ("a.jsonl", json_lines(TEXTS)[:-5], "line 2 is not a JSON object"),
        ("a.json", b'[{"text": "one"}]', "line 1 is not a JSON object"),
        ("a.jsonl", json_lines(TEXTS, "body"), r"line 1 has \['id', 'body'\].*--text-field"),
        ("a.jsonl", json_lines([["one"]]), "line 1 has a list"),
        ("a.jsonl", b'{"text": "\\ud800"}', "not valid UTF-8"),
        ("a.parquet", parquet(TEXTS, "body"), r"columns \['body'\].*--text-field"),
        ("a.parquet", parquet(TEXTS)[:-9], "Parquet"),
        ("a.npy", npy(np.zeros(200)), "integers .* not float64"),
        ("a.npy", npy(np.arange(300)), "token 256, and the model has 256"),
        ("a.npy", npy(np.arange(-1, 200)), "token -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(
    name, content, cause, load, tmp_path, capsys
):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"cannot read .*{name}.*{cause}"):
        load(tmp_path / name)
    (tmp_path / "good").write_bytes(TEXTS[0].encode())
    assert load(tmp_path) == TEXTS[:1]
    assert f"Skipped '{tmp_path / name}'" in capsys.readouterr().err


def test_a_folder_is_read_once_without_hidden_files_and_results(load, tmp_path):
    files = {"given/deep/er/a": "a", "elsewhere/b": "b", "given/.git/c": "c", "given/run/d": "d"}
    for name, letter in (files | {"given/empty": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(letter * 60)
    links = {"link": "elsewhere", "again": "elsewhere", "loop": "given", "broken": "nowhere"}
    for link, target in links.items():
        (tmp_path / "given" / link).symlink_to(tmp_path / target)
    assert sorted(load(tmp_path / "given", output=tmp_path / "given/run")) == ["a" * 60, "b" * 60]


def test_a_folder_that_may_not_be_read_is_named(load, tmp_path, monkeypatch, capsys):
    """Permissions are mocked, since they do not bind the superuser."""

    def scandir(path, allowed=os.scandir):
        if Path(path).name == "private":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return allowed(path)

    (tmp_path / "a.txt").write_bytes(TEXTS[0].encode())
    (tmp_path / "private").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert load(tmp_path) == TEXTS[:1]
    assert "private': Permission denied" in capsys.readouterr().err
    with pytest.raises(InputError, match="private': Permission denied"):
        load(tmp_path / "private")


def test_too_little_text_is_named(load, tmp_path):
    with pytest.raises(InputError, match="found no text in"):
        load(tmp_path)
    with pytest.raises(InputError, match=r"missing.*No such file"):
        load(tmp_path / "missing")
    (tmp_path / "a").write_text("short")
    with pytest.raises(InputError, match="found 5 tokens"):
        load(tmp_path)


def test_the_corpus_is_not_held_in_memory(tmp_path, model, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 2**12)
    (tmp_path / "a.txt").write_text("some words\n" * 100_000)
    options = {"text_field": "text", "encoding": "utf-8", "output": tmp_path}
    tracemalloc.start()
    corpus, _ = data.load(argparse.Namespace(data=tmp_path / "a.txt", **options), model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < corpus.stored.nbytes / 8


def counting_corpus(sizes):
    """Tokens count up within a document, and jump between documents."""
    stored = [[~(10_000 * n), *(10_000 * n + np.arange(1, size))] for n, size in enumerate(sizes)]
    return data.Corpus(np.concatenate(stored).astype(np.int32))


@pytest.mark.parametrize("sizes", [[200], [1, 30, 69, 1, 99]])
def test_batches_keep_documents_apart(sizes):
    batch = counting_corpus(sizes).sample(np.random.default_rng(0), 4, 500)
    np.testing.assert_array_equal(batch.mask, batch.targets == batch.tokens + 1)
    np.testing.assert_array_equal(np.diff(batch.segment_ids) == 0, batch.mask[:, :-1])


def test_repeated_spans_have_their_source_in_the_same_document():
    corpus = counting_corpus([300] * 9)
    batch = corpus.sample(np.random.default_rng(0), 1, 2000, repeats=True)
    np.testing.assert_array_equal(batch.tokens[:, 1:], batch.targets[:, :-1])
    windows = np.lib.stride_tricks.sliding_window_view
    spans = np.column_stack([windows(batch.tokens[0], 8), batch.segment_ids[0, :-7]])
    assert len(spans) - len(np.unique(spans, axis=0)) > 50


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_passkey_trial_has_its_length_and_its_depth(depth):
    tokens, count = passkey.make_trial(BYTES, 12345, 4000, depth)
    text = BYTES.decode(tokens)
    assert (len(tokens), text[-count:], text.count("12345")) == (4001, " 12345", 2)
    assert text.index("12345") / 4000 == pytest.approx(depth, abs=0.03)
    with pytest.raises(InputError, match="passkey test needs"):
        passkey.make_trial(BYTES, 12345, 100, depth)


def test_the_picture_places_blocks_from_each_documents_start():
    blocks = np.array([[0, -1]] * 4 + [[0, 1], [1, -1]])[:, None]
    picture = plots.selection_picture(blocks, np.array([0, 0, 1, 1, 1, 1]), 2)
    np.testing.assert_array_equal(picture, [[1, 0, 0], [0, 1, 0], [0, 0.5, 1]])

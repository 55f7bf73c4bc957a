"""How the examples read and pack text, and draw a selection."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import data
import plots

TEXT = "naïve café\nsecond line €\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends_give_the_same_text(encoding, line_end):
    assert data.decode(TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["plain text\n", "Привет, мир!\n", "שלום עולם\n"])
def test_wide_encodings_need_no_mark(text, encoding):
    assert data.decode(text.encode(encoding)) == text


@pytest.mark.parametrize(("vocabulary", "dtype"), [(50_257, "<i4"), (4096, "<u2"), (50_257, "<u2")])
def test_token_ids_are_not_text(vocabulary, dtype):
    ids = np.random.default_rng(0).integers(vocabulary, size=20_000)
    assert data.decode(ids.astype(dtype).tobytes()) is None


def test_one_bad_byte_spoils_one_character():
    assert data.decode(TEXT.encode() + b"\xff") == TEXT + "\N{REPLACEMENT CHARACTER}"


def test_a_stray_zero_is_text_and_random_bytes_are_not():
    assert data.decode(TEXT.encode() + b"\0") == TEXT + "\0"
    assert data.decode(np.random.default_rng(0).bytes(2000)) is None


def test_a_folder_gives_a_document_for_each_text_file(tmp_path, capsys):
    files = {
        "a.txt": b"one",
        "deep/er/b": b"two",
        "empty.txt": b"",
        "image.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        ".git/config": b"hidden",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "broken link").symlink_to("nowhere")
    assert sorted(data.read_documents(tmp_path)) == ["one", "two"]
    assert "Skipped 1 file(s), such as 'image.png' (not text)" in capsys.readouterr().err


def test_what_may_not_be_read_is_named(tmp_path, monkeypatch, capsys):
    """Permissions are mocked, since they do not bind the superuser."""

    def guarded(function):
        def call(path):
            if "private" in Path(path).name:
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return function(path)

        return call

    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "private.txt").write_text("two")
    (tmp_path / "private").mkdir()
    monkeypatch.setattr(os, "scandir", guarded(os.scandir))
    monkeypatch.setattr(Path, "is_file", guarded(Path.is_file))
    assert data.read_documents(tmp_path) == ["one"]
    names = "'private.txt' (Permission denied), 'private' (Permission denied)"
    assert names in capsys.readouterr().err
    with pytest.raises(data.InputError, match="private' cannot be read"):
        data.read_documents(tmp_path / "private")


def test_linked_folders_are_read_once(tmp_path):
    for name in ("given", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.txt").write_text("one")
    for link, target in [("link", "elsewhere"), ("again", "elsewhere"), ("loop", "given")]:
        (tmp_path / "given" / link).symlink_to(tmp_path / target)
    assert data.read_documents(tmp_path / "given") == ["one"]


def test_too_little_text_is_named(tmp_path):
    with pytest.raises(data.InputError, match="found no text in"):
        data.read_documents(tmp_path)
    with pytest.raises(data.InputError, match="is no folder"):
        data.read_documents(tmp_path / "missing")
    with pytest.raises(data.InputError, match="has 5 tokens"):
        data.split(data.as_bytes(["short"]))


@pytest.mark.parametrize("sizes", [[200], [1, 30, 69, 1, 99]])
def test_batches_keep_documents_and_held_out_tokens_apart(sizes):
    # Tokens count up within a document, and jump between documents.
    documents = [1000 * n + np.arange(size) for n, size in enumerate(sizes)]
    corpus, held_out = data.split(documents)
    batch = corpus.sample(np.random.default_rng(0), 4, 500)
    assert len(held_out.tokens) == 20
    assert not np.isin([batch.tokens, batch.targets], held_out.tokens).any()
    np.testing.assert_array_equal(batch.mask, batch.targets == batch.tokens + 1)
    np.testing.assert_array_equal(np.diff(batch.segment_ids) == 0, batch.mask[:, :-1])


def test_the_picture_places_blocks_from_each_documents_start():
    blocks = np.array([[0, -1]] * 4 + [[0, 1], [1, -1]])[:, None]
    picture = plots.selection_picture(blocks, np.array([0, 0, 1, 1, 1, 1]), 2)
    np.testing.assert_array_equal(picture, [[1, 0, 0], [0, 1, 0], [0, 0.5, 1]])

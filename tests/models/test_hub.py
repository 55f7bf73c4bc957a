"""Downloads, from a mirror of the test's own that serves files and no listing."""

import hashlib
import http.server
import threading
import time

import huggingface_hub.constants
import pytest

from jax_msa import models
from tests.models.checkpoints import LLAMA, write_checkpoint

NAME, COMMIT = "owner/model", "c" * 40


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, _, name = self.path.removeprefix(f"/{NAME}/resolve/").partition("/")
        self.server.requests.append((revision, name))
        path = self.server.folder / name
        body = path.read_bytes() if path.is_file() else b""
        self.send_response(self.server.statuses.get(name, 200 if body else 404))
        self.send_header("Content-Length", str(len(body)))
        if body:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        return b"" if name == self.server.broken else body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Mirror)
    server.folder, server.requests = write_checkpoint(tmp_path / "served"), []
    server.broken, server.statuses = None, {}
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's attempts
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_revision_is_read_from_one_commit_and_then_works_offline(mirror, model, monkeypatch):
    models.save_pretrained(model, mirror.folder)
    assert models.is_converted(NAME, revision="v2")
    assert {name for _, name in mirror.requests} == {"config.json"}
    folder = models.locate(NAME, revision="v2")
    assert {revision for revision, name in mirror.requests if name != "config.json"} == {COMMIT}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for found in (models.from_pretrained(folder), models.from_pretrained(NAME, revision="v2")):
        assert found.index_is_trained
        assert found.tokenizer == model.tokenizer


@pytest.mark.parametrize("load", [models.locate, models.from_pretrained])
def test_a_refused_model_is_not_downloaded(load, mirror):
    write_checkpoint(mirror.folder, LLAMA | {"model_type": "qwen3_moe"})
    with pytest.raises(models.CheckpointError, match="model_type"):
        load(NAME)
    assert {name for _, name in mirror.requests} == {"config.json"}


def test_a_broken_download_is_named(mirror):
    mirror.broken = "model.safetensors"
    with pytest.raises(models.CheckpointError, match=r"cannot download model\.safetensors"):
        models.from_pretrained(NAME)


def test_a_file_that_the_server_refuses_is_not_taken_for_absent(mirror):
    mirror.statuses["chat_template.jinja"] = 403
    with pytest.raises(models.CheckpointError, match=r"cannot download chat_template\.jinja"):
        models.from_pretrained(NAME)

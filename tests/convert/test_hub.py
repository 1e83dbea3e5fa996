"""Import by Hugging Face name, against a mock server on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import run_cli

import ernie_mt
from ernie_mt.config.schema import TrainSettings

COMMIT = "0123456789" * 4


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        files, path = self.server.files, self.path.partition("?")[0]
        if path.startswith("/api/models/owner/name/tree/"):
            entries = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/models/owner/name"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith("/owner/name/resolve/"):
            body = files[path.split("/", 5)[5]]
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture(scope="module")
def repository_files(trained_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    ernie_mt.export(trained_run, directory, to="transformers")
    paths = filter(Path.is_file, directory.rglob("*"))
    files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
    return files | {"pytorch_model.bin": b"a second format"}


@pytest.fixture
def hub(repository_files, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requested_paths = repository_files, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


def test_import_with_two_weight_formats_downloads_one(hub, tmp_path):
    result = run_cli("import", "owner/name", "--out", "imported", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not [path for path in hub.requested_paths if path.endswith(".bin")]


def test_import_by_name_logs_the_request_first(hub, tmp_path):
    result = run_cli("import", "owner/missing", "--out", "imported", cwd=tmp_path)
    assert result.returncode == 2
    assert hub.requested_paths
    assert "requesting it from Hugging Face (http://127.0.0.1" in result.stderr.splitlines()[0]


def test_import_when_offline_uses_the_cache(hub, tmp_path, monkeypatch):
    run_cli("import", "owner/name", "--out", "first", cwd=tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = run_cli("import", "owner/name", "--out", "second", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "name", ["runz/base", "experimnets/a", "./x", "x/", "a/step_9", "a/b/c", "model.safetensors"]
)
def test_import_of_missing_local_path_makes_no_request(name, hub, tmp_path):
    (tmp_path / "experiments").mkdir()
    result = run_cli("import", name, "--out", "imported", cwd=tmp_path)
    assert result.returncode == 2
    assert "does not exist" in result.stderr
    assert hub.requested_paths == []


def test_init_checkpoint_near_similar_directory_stays_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owners").mkdir()
    assert TrainSettings(init_checkpoint="owner/name").init_checkpoint == Path("owner/name")


def test_init_checkpoint_with_leading_dot_is_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert TrainSettings(init_checkpoint="./base").init_checkpoint == tmp_path / "base"

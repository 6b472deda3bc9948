"""The real hub client, in a process of its own, against a small hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest

import plait
from plait.loading.hub import Address, parse_address
from tests.models import model, noise

CLIENT = """
import json, sys
from plait import PlaitError
from plait.loading import hub
try:
    found = hub.open_model(sys.argv[1])
    sides = [found.side_file(name) for name in sys.argv[2:]]
    print(json.dumps({"path": str(found.path), "sides": [p and p.read_text() for p in sides]}))
except PlaitError as error:
    print(json.dumps({"error": str(error)}))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.fault == "silence":
            hub.finished.wait()
        elif hub.fault:
            self.answer(*hub.fault)
        elif path.startswith("/api/models/org/repo/revision/"):
            if commit := hub.commit(unquote(path.rpartition("/")[2])):
                siblings = [{"rfilename": name} for name in hub.commits[commit]]
                info = {"id": "org/repo", "sha": commit, "siblings": siblings}
                self.answer(200, {}, json.dumps(info).encode())
            else:
                self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/org/repo/resolve/"):
            revision, name = map(unquote, path.split("/", 5)[4:])
            commit = hub.commit(revision)
            if (content := hub.commits[commit][name]) is None:
                self.answer(403, {})
            else:
                etag = hashlib.sha1(content).hexdigest()
                self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, content)
        else:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.fault, self.finished = home, None, threading.Event()
        self.commits, self.branches, self.requests = {}, {}, []

    def push(self, files, branch="main"):
        """A file whose content is None is listed, but cannot be downloaded."""
        commit = self.branches[branch] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files
        return commit

    def commit(self, revision):
        return revision if revision in self.commits else self.branches.get(revision)

    def open(self, address, *sides, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            **variables,
        }
        command = [sys.executable, "-c", CLIENT, address, *sides]
        done = subprocess.run(command, env=environment, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    def content(self, address, **variables):
        return Path(self.open(address, **variables)["path"]).read_bytes()

    def stop(self):
        self.finished.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path / "home")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.stop()


@pytest.mark.parametrize(
    ("text", "revision", "file"),
    [
        ("hf://org/repo", "main", None),
        ("hf://org/repo/", "main", None),
        ("hf://org/repo@v1.0", "v1.0", None),
        ("hf://org/repo/onnx/a@b.onnx", "main", "onnx/a@b.onnx"),
        ("hf://org/repo@refs/pr/3/a.onnx", "refs/pr/3", "a.onnx"),
        ("hf://org/repo@refs/convert/onnx/a.onnx", "refs/convert/onnx", "a.onnx"),
        ("hf://models/org/repo/a.onnx", "main", "a.onnx"),
        ("hf://org/repo@fix%2Fit/a.onnx", "fix/it", "a.onnx"),
    ],
)
def test_addresses(text, revision, file):
    address = Address("org/repo", revision, file)
    assert parse_address(text) == parse_address(str(address)) == address


@pytest.mark.parametrize("text", ["hf://", "hf://repo", "hf://org/repo@", "hf://org//file"])
def test_malformed_addresses(text):
    with pytest.raises(plait.ModelError, match="expected an address like"):
        parse_address(text)


def test_the_default_file_a_named_file_and_revisions(hub):
    first = hub.push({"onnx/model.onnx": b"old"})
    hub.push({"onnx/model.onnx": b"default", "other.onnx": b"other"})
    hub.push({"deep/only.ONNX": b"only", "README.md": b""}, "small")
    assert hub.content("hf://org/repo") == b"default"
    assert hub.content("hf://org/repo/other.onnx") == b"other"
    assert hub.content("hf://org/repo@small") == b"only"
    assert hub.content(f"hf://org/repo@{first}") == b"old"


def test_a_tflite_file_is_the_default_where_there_is_no_onnx_file(hub):
    hub.push({"only.tflite": b"lite", "README.md": b""})
    hub.push({"a.tflite": b"lite", "b.onnx": b"onnx"}, "both")
    hub.push({"a.tflite": b"", "b.tflite": b""}, "two")
    assert hub.content("hf://org/repo") == b"lite"
    assert hub.content("hf://org/repo@both") == b"onnx"
    assert hub.open("hf://org/repo@two")["error"].endswith("hf://org/repo@two/b.tflite")


def test_candidates_are_listed_as_addresses(hub):
    hub.push({"a.onnx": b"a", "onnx/b.onnx": b"b"})
    for address in ("hf://org/repo", "hf://org/repo/c.onnx"):
        assert hub.open(address)["error"].endswith("repo/a.onnx\n  hf://org/repo/onnx/b.onnx")


@pytest.mark.parametrize(
    ("address", "fault", "message"),
    [
        ("hf://org/repo", None, "has no .onnx file"),
        ("hf://org/repo@v9", None, "has no revision 'v9'"),
        ("hf://org/other", None, "there is no such repository"),
        ("hf://org/a b", None, "does not name a repository"),
        ("hf://org/repo//a.onnx", None, "or a file"),
        ("hf://org/repo", (403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ("hf://org/repo", (503, {}), "HTTP 503"),
        ("hf://org/repo", (200, {}, b"<html>Sign in to the Wi-Fi"), "cannot be reached"),
    ],
)
def test_failures(hub, address, fault, message):
    hub.push({"model.safetensors": b""})
    hub.fault = fault
    assert message in hub.open(address)["error"]


def test_external_data_lands_beside_the_model(hub, tmp_path):
    weights = noise(3, 4)
    source = model("y = x @ W", x="float32[1, 3]", W=weights)
    onnx.save(source, tmp_path / "m", save_as_external_data=True, location="w", size_threshold=0)
    graph, data = (tmp_path / "m").read_bytes(), (tmp_path / "w").read_bytes()
    hub.push({"onnx/model.onnx": graph}, "broken")
    assert "'onnx/w', which the repository lacks" in hub.open("hf://org/repo@broken")["error"]

    hub.push({"onnx/model.onnx": graph, "onnx/w": data, "onnx/unrelated": None})
    x = noise(1, 3)
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        loaded = plait.load(hub.open("hf://org/repo", **variables)["path"], backends=["reference"])
        np.testing.assert_allclose(loaded(x), x @ weights, rtol=1e-5)


def test_side_files_are_the_nearest_and_come_on_demand(hub):
    hub.push({"a/b/m.onnx": b"m", "a/b/one": b"beside", "one": b"far", "two": b"top", "c/x": b"x"})
    hub.open("hf://org/repo")
    assert not any(path.endswith(("one", "two")) for path in hub.requests)
    assert hub.open("hf://org/repo", "one", "two", "x")["sides"] == ["beside", "top", None]


@pytest.mark.parametrize("outage", ["offline", "refused", "silence", "error"])
def test_a_download_serves_through_an_outage(hub, outage):
    hub.push({"only.onnx": b"m", "fetched": b"yes", "unfetched": b"no"})
    online = hub.open("hf://org/repo", "fetched", "absent")
    hub.requests.clear()
    hub.fault = {"silence": "silence", "error": (503, {})}.get(outage)
    if outage == "refused":
        hub.stop()
    variables = {"HF_HUB_OFFLINE": "1"} if outage == "offline" else {}
    assert hub.open("hf://org/repo", "fetched", "absent", **variables) == online
    assert sum("org/repo" in path for path in hub.requests) <= (outage != "offline")
    # A file that exists is never passed off as absent, which could change the results.
    assert "not in the cache" in hub.open("hf://org/repo", "unfetched", **variables)["error"]


def test_the_only_cached_model_is_not_taken_for_the_default(hub):
    hub.push({"onnx/model.onnx": b"full", "onnx/model_quantized.onnx": b"quantized"})
    hub.open("hf://org/repo/onnx/model_quantized.onnx")
    assert "HF_HUB_OFFLINE" in hub.open("hf://org/repo", HF_HUB_OFFLINE="1")["error"]


def test_a_cache_that_another_program_filled_serves_offline(hub):
    hub.push({"onnx/model.onnx": b"m", "tokenizer.json": b"t"})
    online = hub.open("hf://org/repo", "tokenizer.json")
    shutil.rmtree(hub.home / "assets")
    assert hub.open("hf://org/repo", "tokenizer.json", HF_HUB_OFFLINE="1") == online


def test_a_branch_is_followed_and_a_failed_update_loses_nothing(hub):
    hub.push({"model.onnx": b"first"})
    assert hub.content("hf://org/repo") == b"first"
    hub.push({"model.onnx": b"second"})
    assert hub.content("hf://org/repo") == b"second"
    hub.push({"model.onnx": None})
    assert "HTTP 403" in hub.open("hf://org/repo")["error"]
    assert hub.content("hf://org/repo", HF_HUB_OFFLINE="1") == b"second"

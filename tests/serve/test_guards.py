"""Keys, web pages, limits on bodies and on slow clients, and what is kept out of logs."""

import codecs
import gzip
import json
import socket
import zlib

import numpy as np
import pytest

import plait
from plait.serve.access import Access, read_key
from tests.models import model, noise
from tests.serve.servers import SECONDS, answer, result, tensors, until

INFER, X = "/v2/models/linear/infer", noise(2, 4)
BODY = json.dumps(tensors(x=X)).encode()


def connect(server):
    host, port = server.address.split(":")
    return socket.create_connection((host, int(port)), SECONDS)


def rest_of(connection):
    with connection, connection.makefile("rb") as file:
        try:
            return file.read()
        except ConnectionResetError:
            return b""


def test_every_route_but_health_needs_the_key(serve):
    server = serve("linear", access=Access("secret"))
    paths = server("/openapi.json", authorization="bearer secret").json["paths"]
    statuses = {
        path: server(
            path.format(model="linear", version=1), BODY if "post" in methods else None
        ).status
        for path, methods in (paths | {"/openapi.json": {}}).items()
    }
    open_to_all = {path for path, status in statuses.items() if status != 401}
    assert open_to_all == {"/health", "/v2/health/live", "/v2/health/ready"}
    for wrong in "secret", "Basic secret", "Bearer ", "Bearer secrets", "Bearer sécret":
        assert server(INFER, BODY, authorization=wrong).status == 401
    assert server(INFER, BODY, authorization="Bearer secret", host="behind.proxy").status == 200


@pytest.mark.parametrize(
    "saved", [b"k3y", b"k3y\n", b"k3y\r\n", codecs.BOM_UTF8 + b" k3y \r\n\r\n"]
)
def test_a_key_file_as_editors_save_it(tmp_path, saved, monkeypatch):
    monkeypatch.setenv("PLAIT_API_KEY", "other")
    (tmp_path / "key").write_bytes(saved)
    assert (read_key(tmp_path / "key"), read_key(None)) == ("k3y", "other")


@pytest.mark.parametrize("saved", [b"", b"\n", b"one\ntwo\n", "k3y".encode("utf-16")])
def test_a_doubtful_key_never_opens_the_server(tmp_path, saved, monkeypatch):
    (tmp_path / "key").write_bytes(saved)
    monkeypatch.setenv("PLAIT_API_KEY", "")
    for file in tmp_path / "key", tmp_path / "absent", None:
        with pytest.raises(plait.InputError, match="key"):
            read_key(file)


def test_web_pages_are_refused_unless_they_are_allowed(serve):
    server = serve("linear", access=Access(None, ["Plait.internal"], ["https://app.example/"]))
    refused = [
        {"origin": "https://other.example"},
        {"origin": "http://localhost:1"},
        {"origin": "null"},
        {"sec_fetch_site": "cross-site"},
        {"host": "rebound.example:8000"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"host": "127.0.0.1.rebound.example"},
        {"host": "localhost@rebound.example"},
    ]
    for headers in refused:
        reply = server(INFER, BODY, **headers)
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (403, None), headers
    hosts = "localhost", "LOCALHOST:1", "[::1]:8000", "plait.internal:80"
    for headers in {"origin": server.url}, *({"host": host} for host in hosts):
        assert server(INFER, BODY, **headers).status == 200, headers
    page = {"origin": "https://app.example"}
    asking = {"method": "OPTIONS", "access_control_request_method": "POST"}
    for reply in server(INFER, BODY, **page), server(INFER, **page, **asking):
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, page["origin"])


def test_a_body_is_limited_as_sent_and_decompressed(serve, loaded):
    server = serve("linear", body_bytes=3_000_000)
    padded = BODY + b" " * 2_900_000
    for body, encoding in (codecs.BOM_UTF8 + BODY, "identity"), (gzip.compress(padded), "gzip"):
        found = result(server(INFER, body, content_encoding=encoding))
        np.testing.assert_array_equal(found, loaded("linear")(X))
    assert server(INFER, b"", content_length=str(10**12)).status == 413
    bomb = server(INFER, zlib.compress(bytes(10**8), 1), content_encoding="deflate")
    assert (bomb.status, "once it is decompressed" in bomb.error) == (413, True)
    assert server(INFER, gzip.compress(BODY)[:-3], content_encoding="gzip").status == 400
    assert server(INFER, BODY, content_encoding="gzip").status == 400
    assert server(INFER, BODY, content_encoding="br").status == 415
    chunked = server.send("/health")
    chunked.getresponse().read()
    chunked.request("POST", INFER, iter([padded, padded]))
    assert answer(chunked).status == 413


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\xff",
        b'{"input": "\\ud800"}',
        b'{"input": "\xff"}',
        b'{"input": ' + b"[" * 99999,
    ],
    ids=range(6),
)
def test_malformed_json_is_a_400(serve, body):
    server = serve("embed", "linear")
    for path in "/v1/embeddings", "/embed", INFER:
        assert server(path, body).status == 400


def test_too_many_texts_are_refused(serve):
    reply = serve("embed", texts=3)("/v1/embeddings", {"input": list("abcd")})
    assert (reply.status, reply.error) == (413, "the request has 4 texts, but the limit is 3")


def test_slow_clients_are_dropped(serve):
    server = serve("linear", client_seconds=1)
    silent, in_head, in_body = (connect(server) for _ in range(3))
    in_head.sendall(b"POST /health HTTP/1.1\r\nhost: loc")
    in_body.sendall(
        f"POST {INFER} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{{".encode()
    )
    assert rest_of(silent) == rest_of(in_head) == b""
    assert rest_of(in_body).startswith(b"HTTP/1.1 408")


def test_a_client_that_does_not_read_gives_its_memory_back(serve):
    wide = plait.load(model("y = x * W", x="float32[n, 1]", W=noise(100_000)))
    server = serve({"m": wide}, client_seconds=1)
    asked = tensors(x=noise(100, 1)) | {"parameters": {"binary_data_output": True}}
    connection = server.send("/v2/models/m/infer", asked)
    until(lambda: server.metric("plait_requests_total", model="m", status="499"))
    until(lambda: server.catalogue.memory.used == 0)
    connection.close()


def test_a_head_and_trailers_are_limited(serve):
    server = serve("linear")
    trailing, head = connect(server), f"POST {INFER} HTTP/1.1\r\nhost: localhost\r\n"
    trailing.sendall(f"{head}transfer-encoding: chunked\r\n\r\n0\r\n".encode())
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            trailing.sendall(b"a: b\r\n" * 10_000)
    trailing.close()
    connection = connect(server)
    connection.sendall(b"GET /health HTTP/1.1\r\nlong: " + b"a" * 65_520)
    assert rest_of(connection).startswith(b"HTTP/1.1 431")


def test_a_clients_text_reaches_no_log_or_label_and_is_no_markup(
    serve, loaded, monkeypatch, caplog
):
    server, secret = serve("embed"), '<script>"SECRET\x1b[2J'
    unknown = server("/v1/embeddings", {"input": "a", "model": secret})
    assert unknown.headers["content-type"] == "application/json"
    assert unknown.headers["x-content-type-options"] == "nosniff"
    assert "SECRET" in unknown.error and "\x1b" not in unknown.error
    assert server("/SECRET").status == server("/v2/models/SECRET").status == 404

    def failing(*_, **__):
        raise KeyError(secret)

    monkeypatch.setattr(loaded("embed").model, "run", failing)
    fault = server("/v1/embeddings", {"input": secret})
    assert (fault.status, "KeyError" in caplog.text) == (500, True)
    assert "SECRET" not in caplog.text + fault.error + server("/metrics").body.decode()
    monkeypatch.undo()
    assert server("/v1/embeddings", {"input": secret}).status == 200

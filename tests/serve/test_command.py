"""`plait serve` as a process, and the application inside a user's own."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.grpc
import uvicorn
from fastapi import FastAPI

import plait
from plait.cli import main
from plait.serve import create_app
from plait.serve.sources import parse_source
from tests import manual
from tests.models import model, noise
from tests.serve.servers import SECONDS, Client, answer, command, result, tensors, until

W = noise(4, 3)


@pytest.fixture
def linear(tmp_path):
    onnx.save(model("y = x @ W", x="float32[n, 4]", W=W), path := tmp_path / "my linear.onnx")
    return path


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("hf://org/Repo-1.5@main/onnx/model.onnx", "Repo-1.5"),
        ("models/my résumé.v2.onnx", "my-r-sum-.v2"),
        ("runs/lr=0.1/best.onnx", "best"),
    ],
)
def test_a_model_is_named_after_its_source(argument, expected):
    assert parse_source(argument) == (expected, argument)
    assert parse_source(f"own={argument}") == ("own", argument)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--host", "0.0.0.0"],
            "give it a key in PLAIT_API_KEY or with --api-key-file, or pass --no-auth",
        ),
        (["--host", "0"], "other machines could use"),
        (["my-linear=other.onnx"], "2 models are called 'my-linear'"),
        (["--task", "other=embed"], "--task names 'other'"),
        (["--precision", "f8"], "--precision takes f32"),
        (["--max-wait", "0"], "must be positive"),
        (["--allow-origin", "example.com"], "an origin is like"),
        (["--port", "0", "absent.onnx"], "absent.onnx"),
    ],
)
def test_what_cannot_be_served_ends_the_command(linear, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(["serve", str(linear), *arguments])
    assert stop.value.code == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_named(linear, capsys, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit):
        port = str(taken.getsockname()[1])
        flags = {"--port": "0", flag: port}
        main(["serve", str(linear), *(word for pair in flags.items() for word in pair)])
    assert f"port {port}" in capsys.readouterr().err


def test_without_the_extra_the_error_names_the_command():
    hiding = "import sys; sys.modules['msgspec'] = None; from plait.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", hiding, "serve", "m"], capture_output=True, text=True
    )
    assert done.stderr == 'error: serving needs msgspec: run `pip install "plait[serve]"`\n'


def test_it_can_be_mounted_in_a_users_own_application(linear, loaded):
    outer, x = FastAPI(), noise(2, 4)
    with create_app({"m": linear, "e": loaded("embed")}, strict=True) as inner:
        outer.mount("/ml", inner)
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(outer, log_config=None))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}/ml")
            found = result(client("/v2/models/m/infer", tensors(x=x)))
            assert client("/openapi.json").json["servers"] == [{"url": "/ml"}]
        finally:
            server.should_exit = True
            thread.join()
    np.testing.assert_allclose(found, x @ W, atol=1e-5)
    assert loaded("embed").encode("a").shape == (32,)  # It has not closed what it did not load.
    with pytest.raises(plait.InputError, match="no option 'port'"):
        create_app([linear], port=1)


@pytest.mark.posix
def test_sigterm_finishes_what_was_accepted(folders, loaded, linear):
    asked = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "n": 8, "stream": True}
    sources = f"chat={folders('chat')}", f"embed={folders('embed')}", linear
    with command(*sources, "--precision", "my-linear=f32") as server:
        assert (
            "chat: generate\nembed: embed\nmy-linear: tensors\nReady on http://127.0.0.1"
            in server.log
        )
        listening = {x.laddr.ip for x in psutil.Process(server.process.pid).net_connections()}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        idle = tritonclient.grpc.InferenceServerClient(server.grpc)
        idle.start_stream(lambda result, error: None)
        response = server.send("/v1/completions", asked).getresponse()
        server.process.send_signal(signal.SIGTERM)
        *events, done = response.read().removeprefix(b"data: ").split(b"\n\ndata: ")
        assert server.process.wait(SECONDS) == 0
        assert server.process.stderr.read() == ""
        idle.close()
    choices = [json.loads(event)["choices"][0] for event in events]
    expected = loaded("chat").generate("Once", max_tokens=500, ignore_eos=True).text
    assert "".join(x["text"] for x in choices if x["index"] == 7) == expected
    assert done == b"[DONE]\n\n"


@pytest.mark.long
@pytest.mark.posix
def test_a_killed_worker_loses_no_request(linear, folders):
    with command(linear, f"chat={folders('chat')}", "--workers", "2") as server:
        workers, done = psutil.Process(server.process.pid).children(), []
        assert len(workers) == 2

        def call(seed):
            x = noise(200, 4, seed=seed)
            found = result(server("/v2/models/my-linear/infer", tensors(x=x)))
            np.testing.assert_allclose(found, x @ W, atol=1e-5)
            done.append(seed)

        with ThreadPoolExecutor(8) as pool:
            calls = [pool.submit(call, seed) for seed in range(600)]
            chat = server.send("/v1/completions", {"prompt": "Once", "max_tokens": 99})
            until(lambda: len(done) > 100)
            workers[0].kill()
            for each in calls:
                each.result()
        assert answer(chat).status == 200
        replaced = psutil.Process(server.process.pid).children()
        assert len(replaced) == 2 and workers[0] not in replaced
        server.process.terminate()
        assert server.process.wait(SECONDS) == 0
        assert not psutil.wait_procs(replaced, SECONDS)[1]


@pytest.mark.long
def test_the_manuals_examples(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = model("y = x @ W", x="float32[n, 4]", W=W)
    source.graph.node[0].output[0] = source.graph.output[0].name = "logits"
    onnx.save(source, "model.onnx")
    *calling, mounting = manual.blocks("serving.md")
    embed = manual.blocks("serving.md", "sh")[0].split()[2]
    with command(embed, f"chat={folders('chat')}", "model.onnx") as server:
        text = "".join(calling).replace("127.0.0.1:8000", server.address)
        names = manual.run(text.replace("127.0.0.1:8001", server.grpc))
        assert server("/v1/models/sentence-transformers/all-MiniLM-L6-v2").json["id"] == "embed"
    assert [len(each.embedding) for each in names["vectors"]] == [384, 384]
    assert names["reply"].choices[0].message.content
    np.testing.assert_allclose(names["logits"], np.ones((2, 4)) @ W, atol=1e-5)
    manual.run(mounting)["app"].routes[-1].app.close()


@pytest.mark.long
def test_schemathesis_finds_no_fault(serve, tmp_path):
    server = serve("embed", "rerank", "classify", "chat", "linear")
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    line = [
        sys.executable,
        "-c",
        "from schemathesis.cli import schemathesis; schemathesis()",
        "run",
    ]
    line += [
        f"{server.url}/openapi.json",
        "--checks",
        checks,
        "--max-examples",
        "25",
        "--seed",
        "0",
    ]
    line += ["--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
    assert not server.metric("plait_requests_total", status="500")
    for route in "/v1/embeddings", "/rerank", "/predict", "/v1/completions", "/v1/chat/completions":
        assert server.metric("plait_requests_total", route=route, status="200"), route

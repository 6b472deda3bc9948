"""`plait.serve.deployment`, on a real Ray."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

import plait
from plait.serve import deployment
from plait.tasks.batch_job.ray_connection import CLUSTER_SWITCH, local_ray
from tests import manual
from tests.serve.servers import Client, until


@pytest.fixture(scope="module")
def ray_serve():
    """Gives the module, and a client of its proxy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    class OnLoopback(plait.serve.ray._Replica):
        """Ray has no setting for the port on which its replicas call each other."""

        def __init__(self, *arguments):
            from ray.serve._private import replica

            add = replica.add_port_to_grpc_server
            replica.add_port_to_grpc_server = lambda server, _: add(server, "127.0.0.1:0")
            super().__init__(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plait.serve.ray, "_Replica", OnLoopback)
        patch.setenv(CLUSTER_SWITCH, "0")
        with local_ray(cpus=2):
            from ray import serve

            serve.start(http_options={"host": "127.0.0.1", "port": port})
            yield serve, Client(f"http://127.0.0.1:{port}")
            serve.shutdown()


def replicas():
    from ray.serve.context import _get_global_client

    (application,) = _get_global_client().get_serve_details()["applications"].values()
    return {
        x["pid"] for x in application["deployments"]["plait"]["replicas"] if x["state"] == "RUNNING"
    }


def test_replicas_keep_to_their_cores_and_a_killed_one_is_replaced(ray_serve, folders, loaded):
    (serve, client), texts = ray_serve, [f"{'in ' * n}the" for n in range(40)]
    expected = loaded("embed").encode(texts)
    serve.run(deployment({"embed": loaded("embed"), "chat": folders("chat")}, replicas=2))
    first = replicas()
    for process in psutil.Process().children(recursive=True):
        listening = (x for x in process.net_connections() if x.status == psutil.CONN_LISTEN)
        assert {x.laddr.ip for x in listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}, (
            process.cmdline()
        )
    assert client.metric("plait_threads", model="embed") == 1
    assert client.metric("plait_threads", model="chat") == 1

    # With its own defaults, the client repeats a request that the killed replica has lost.
    stock, done, stop = (
        openai.OpenAI(base_url=f"{client.url}/v1", api_key="-"),
        [],
        threading.Event(),
    )

    def call(number):
        while not stop.is_set():
            (found,) = stock.embeddings.create(model="embed", input=texts[number]).data
            np.testing.assert_allclose(found.embedding, expected[number], atol=2e-6)
            done.append(number := (number + 8) % len(texts))

    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(call, number) for number in range(8)]
        try:
            until(lambda: len(done) > 100)
            os.kill(killed := min(first), signal.SIGKILL)
            count = len(done)
            until(lambda: len(done) > count + 100)
        finally:
            stop.set()
        for each in calls:
            each.result()
    until(lambda: len(replicas() - {killed}) == 2)
    pieces = stock.completions.create(model="chat", prompt="Once", max_tokens=9, stream=True)
    own = loaded("chat").generate("Once", max_tokens=9).text
    assert "".join(each.choices[0].text for each in pieces) == own
    assert client("/embed", {"inputs": "a"}, origin="https://other.example").status == 403


def test_the_manuals_example(ray_serve):
    serve, client = ray_serve
    serve.delete("default")
    manual.run(*manual.blocks("operations.md"))
    assert len(client("/embed", {"inputs": "a"}).json[0]) == 384
    assert client.metric("plait_threads") == 2


def test_arguments_are_checked_before_ray_is_asked(ray_serve):
    with pytest.raises(plait.InputError, match="pass cores instead"):
        deployment(["model.onnx"], threads=2)
    with pytest.raises(plait.InputError, match="2 models are called"):
        deployment(["a/model.onnx", "b/model.onnx"], replicas=(1, 4))

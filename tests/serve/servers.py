"""Real servers on loopback, in this process or in their own, and plain ways to call them."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from plait.model import Model, program_of
from plait.serve import Limits
from plait.serve.access import Access
from plait.serve.catalogue import Catalogue
from plait.serve.server import Listening, Server
from plait.serve.sources import sources_of
from plait.support.options import Options

SECONDS = 30  # Nothing takes so long, unless it hangs.


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        error = self.json["error"]
        return error["message"] if isinstance(error, dict) else error


class Client:
    def __init__(self, url, grpc=None):
        self.url, self.grpc, self.address = url, grpc, urlsplit(url).netloc

    def send(self, path, body=None, **headers):
        """Gives the connection, on which the answer has yet to be read."""
        connection = http.client.HTTPConnection(self.address, timeout=SECONDS)
        spelt = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        method = headers.pop("method", "GET" if body is None else "POST")
        connection.request(method, urlsplit(self.url).path + path, spelt, headers)
        return connection

    def __call__(self, path, body=None, **headers):
        return answer(self.send(path, body, **headers))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self("/metrics").body.decode())
        samples = (each for family in families for each in family.samples if each.name == name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


def answer(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def tensors(**feeds):
    """A request of the Open Inference Protocol, in JSON."""
    types = {"f": "FP32", "i": "INT64", "U": "BYTES"}
    arrays = ((name, np.asarray(given)) for name, given in feeds.items())
    return {
        "inputs": [
            {
                "name": n,
                "datatype": types[x.dtype.kind],
                "shape": x.shape,
                "data": x.ravel().tolist(),
            }
            for n, x in arrays
        ]
    }


def result(reply):
    """Its first output."""
    assert reply.status == 200, reply.body
    output = reply.json["outputs"][0]
    return np.reshape(output["data"], output["shape"])


def until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(models, access=None, loads=True, **limits):
    catalogue = Catalogue(sources_of(models, Options.of(strict=True)), Limits(**limits))
    try:
        with Server(catalogue, access or Access(None), Listening(port=0)) as server:
            if loads:
                catalogue.load()
            client = Client(server.url, server.grpc_address)
            client.catalogue = catalogue
            yield client
    finally:
        catalogue.close()


@contextmanager
def command(*arguments, **environment):
    """`plait serve`, once it is ready. The client has its `process`, and its `log` so far."""
    line = [sys.executable, "-c", "from plait.cli import main; main()", "serve", "--port", "0"]
    with subprocess.Popen(
        [*line, *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    ) as process:
        try:
            log = ""
            while not (found := re.search(r"Ready on ([^,\s]+)(?:, with gRPC on (\S+))?", log)):
                said = process.stderr.readline()
                assert said, log
                log += said
            client = Client(*found.groups())
            client.process, client.log = process, log
            yield client
        finally:
            process.kill()


class Gate:
    """Holds each call of a model until it is let through, and records its inputs."""

    def __init__(self, model, monkeypatch):
        self.calls, self.stopped, self._passes = [], [], threading.Semaphore(0)
        self.threads, run, routine = [], Model.run, program_of(model).routine

        def gated(called, feeds, cancelled=None):
            if program_of(called).routine is not routine:
                return run(called, feeds, cancelled=cancelled)
            self.threads.append(program_of(called).sharding.options.threads)
            self.calls.append(feeds)
            deadline = time.monotonic() + SECONDS
            while not self._passes.acquire(timeout=0.005):
                assert time.monotonic() < deadline
                if cancelled and cancelled():
                    self.stopped.append(feeds)
                    break
            return run(called, feeds, cancelled=cancelled)

        monkeypatch.setattr(Model, "run", gated)

    def rows(self, name="x"):
        return [len(feeds[name]) for feeds in self.calls]

    def wait_for(self, calls):
        until(lambda: len(self.calls) >= calls)

    def let(self, calls=100_000):
        self._passes.release(calls)

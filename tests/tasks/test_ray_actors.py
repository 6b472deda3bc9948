"""`mapped_on_ray`, on a real Ray."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import count, islice

import numpy as np
import onnx
import psutil
import pytest

import plait
from plait.loading.model_source import ModelSource
from plait.support.options import Options
from plait.tasks.batch_job import ray_actors, ray_connection
from plait.tasks.batch_job.ray_actors import mapped_on_ray
from tests.models import model, noise

ACTORS = 2
X, W = noise(30, 1, 4), noise(4, 3)
PRODUCT = model("y = MatMul(x, w)", x="float32[batch, 4]", w=W)


def mapped(function, items, address):
    origin = ModelSource.of(PRODUCT, Options.of())
    return mapped_on_ray(lambda _, item: function(item), origin, items, address)


@pytest.fixture(autouse=True)
def _two_cpus_on_loopback(monkeypatch):
    monkeypatch.setattr(ray_connection, "allowed_threads", lambda: ACTORS)
    monkeypatch.setenv(ray_connection.CLUSTER_SWITCH, "0")


@contextmanager
def leaving_no_process():
    """Gives a function to call while Ray runs, which notes and returns its processes."""
    descendants = psutil.Process().children
    before, started = set(descendants(recursive=True)), set()

    def note():
        started.update(set(descendants(recursive=True)) - before)
        return started

    yield note
    assert started
    _, lingering = psutil.wait_procs(started, timeout=5)
    assert [each for each in lingering if each.status() != psutil.STATUS_ZOMBIE] == []


def test_results_stay_in_order_when_an_actor_is_killed_and_the_items_fail(tmp_path, capfd):
    fuse, failure = tmp_path / "fuse", OSError("the disk is gone")
    origin = ModelSource.of(PRODUCT, Options.of(threads=5))
    fuse.touch()

    def run(loaded, number):
        print("chatter")
        if number == 15 and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return loaded(X[number]), loaded.threads, (os.getpid(), id(loaded))

    def items():
        yield from range(len(X))
        raise failure

    with leaving_no_process() as note:
        stream = mapped_on_ray(run, origin, items(), None)
        results, threads, loads = zip(*islice(stream, len(X)), strict=True)
        note()
        with pytest.raises(OSError) as raised:
            next(stream)
    assert raised.value is failure
    np.testing.assert_allclose(results, X @ W, atol=1e-5)
    assert set(threads) == {1}
    assert not fuse.exists()
    assert len(dict(loads)) == len(set(loads)) <= ACTORS + 1
    assert capfd.readouterr().out == ""


def slow_threads_at_shutdown(monkeypatch):
    """Delays other threads' calls of Ray. The set will hold those that live when it shuts down."""
    import ray

    get, shutdown, alive = ray.get, ray.shutdown, set()

    def slow_get(*args, **options):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.5)
        return get(*args, **options)

    monkeypatch.setattr(ray, "get", slow_get)
    monkeypatch.setattr(ray, "shutdown", lambda: (alive.update(threading.enumerate()), shutdown()))
    return alive


def test_an_endless_stream_is_read_lazily_on_loopback_and_can_be_closed(monkeypatch):
    numbers, before = count(), set(threading.enumerate())
    with leaving_no_process() as note:
        stream = mapped(lambda n: (n, os.environ["HOME"]), numbers, None)
        assert list(islice(stream, 20)) == [(n, os.environ["HOME"]) for n in range(20)]
        processes = {each.pid for each in note()}
        hosts = {
            each.laddr.ip.removeprefix("::ffff:")
            for each in psutil.net_connections()
            if each.pid in processes and each.status == psutil.CONN_LISTEN
        }
        at_shutdown = slow_threads_at_shutdown(monkeypatch)
        next(stream)
        stream.close()
    # These two are the connection's own. Any other may call Ray, which would end this process.
    assert {t.name for t in at_shutdown - before} == {"PythonGCThread", "ray_listen_error_messages"}
    assert next(numbers) <= 21 + ray_actors.ITEMS_PER_ACTOR * ACTORS
    assert hosts
    assert all(ip_address(host).is_loopback for host in hosts)


@pytest.fixture
def address(monkeypatch):
    """Of a Ray that another process holds until its input ends."""
    program = f"""if True:
        import sys, ray
        from plait.tasks.batch_job import ray_connection
        ray_connection._LOCAL_TOKEN = {ray_connection._LOCAL_TOKEN!r}
        with ray_connection.local_ray(cpus=1):
            print(ray.get_runtime_context().gcs_address, flush=True)
            sys.stdin.read()
    """
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray_connection._LOCAL_TOKEN)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as holder:
        yield holder.stdout.readline().strip()


def test_a_cluster_gets_the_models_file_and_gives_a_plait_error_in_its_turn(address, tmp_path):
    onnx.save(PRODUCT, path := tmp_path / "model.onnx")

    def check(loaded, number):
        if number >= 3:
            raise plait.InputError(f"item {number} is wrong")
        return loaded(X[number])

    def items():
        path.unlink()  # As on a machine that lacks it.
        yield from range(9)

    stream = mapped_on_ray(check, ModelSource.of(path, Options.of()), items(), address)
    np.testing.assert_allclose(list(islice(stream, 3)), X[:3] @ W, atol=1e-5)
    with pytest.raises(plait.InputError, match=r"^item 3 is wrong$"):
        next(stream)


def test_an_address_that_does_not_answer():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(plait.BackendError, match=f"cannot connect to Ray at '{address}'"):
            next(mapped(abs, [1], address))


@pytest.mark.parametrize("malformed", ["127.0.0.1", "127.0.0.1:port", "ray://127.0.0.1:10001"])
def test_a_malformed_address(malformed):
    with pytest.raises(plait.InputError, match="must be HOST:PORT"):
        next(mapped(abs, [1], malformed))


def test_no_local_ray_starts_if_it_is_too_late_to_keep_it_on_loopback(monkeypatch):
    import ray

    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.delenv(ray_connection.CLUSTER_SWITCH)
    with pytest.raises(plait.BackendError, match="before importing ray"):
        next(mapped(abs, [1], None))

"""`mapped_on_ray`, on a real Ray."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import count, islice

import numpy as np
import psutil
import pytest

import plait
from plait.cli.inference import cluster
from plait.cli.inference.cluster import mapped_on_ray
from tests.models import model, noise

ACTORS = 2


@pytest.fixture(autouse=True)
def _two_cpus(monkeypatch):
    monkeypatch.setattr(cluster, "allowed_threads", lambda: ACTORS)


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
    x, w = noise(30, 1, 4), noise(4, 3)
    loaded = plait.load(model("y = MatMul(x, w)", x="float32[batch, 4]", w=w), threads=5)
    starts, fuse, failure = tmp_path / "starts", tmp_path / "fuse", OSError("the disk is gone")
    fuse.touch()

    def start():
        with starts.open("a") as file:
            print(os.getpid(), file=file)

        def run(number):
            print("chatter")
            if number == 15 and fuse.exists():
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return loaded(x[number]), loaded.threads

        return run

    def items():
        yield from range(len(x))
        raise failure

    with leaving_no_process() as note:
        stream = mapped_on_ray(start, items(), None)
        results, threads = zip(*islice(stream, len(x)), strict=True)
        note()
        with pytest.raises(OSError) as raised:
            next(stream)
    assert raised.value is failure
    np.testing.assert_allclose(results, x @ w, atol=1e-5)
    assert set(threads) == {1}
    assert not fuse.exists()
    processes = starts.read_text().split()
    assert 2 <= len(set(processes)) == len(processes) <= ACTORS + 1
    assert capfd.readouterr().out == ""


def test_an_endless_stream_is_read_lazily_on_loopback_and_can_be_closed():
    numbers = count()
    with leaving_no_process() as note:
        stream = mapped_on_ray(lambda: lambda n: (n, os.environ["HOME"]), numbers, None)
        assert list(islice(stream, 20)) == [(n, os.environ["HOME"]) for n in range(20)]
        processes = {each.pid for each in note()}
        hosts = {
            each.laddr.ip.removeprefix("::ffff:")
            for each in psutil.net_connections()
            if each.pid in processes and each.status == psutil.CONN_LISTEN
        }
        stream.close()
    assert next(numbers) <= 20 + cluster.ITEMS_PER_ACTOR * ACTORS
    assert hosts
    assert all(ip_address(host).is_loopback for host in hosts)


@pytest.fixture
def address(monkeypatch):
    """Of a Ray that another process holds until its input ends."""
    program = f"""if True:
        import sys, ray
        from plait.cli.inference import cluster
        cluster._LOCAL_TOKEN = {cluster._LOCAL_TOKEN!r}
        with cluster.local_ray(cpus=1):
            print(ray.get_runtime_context().gcs_address, flush=True)
            sys.stdin.read()
    """
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster._LOCAL_TOKEN)
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as holder:
        yield holder.stdout.readline().strip()


def test_a_plait_error_arrives_from_a_cluster_as_itself_in_its_turn(address):
    def check(number):
        if number >= 3:
            raise plait.InputError(f"item {number} is wrong")
        return number

    stream = mapped_on_ray(lambda: check, range(9), address)
    assert list(islice(stream, 3)) == [0, 1, 2]
    with pytest.raises(plait.InputError, match=r"^item 3 is wrong$"):
        next(stream)


def test_an_address_that_does_not_answer():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(plait.BackendError, match=f"cannot connect to Ray at '{address}'"):
            next(mapped_on_ray(lambda: abs, [1], address))


@pytest.mark.parametrize("malformed", ["127.0.0.1", "127.0.0.1:port", "ray://127.0.0.1:10001"])
def test_a_malformed_address(malformed):
    with pytest.raises(plait.InputError, match="must be HOST:PORT"):
        next(mapped_on_ray(lambda: abs, [1], malformed))

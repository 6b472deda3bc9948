"""Starts a local Ray or joins a cluster, for as long as `plait run --ray` needs it."""

from __future__ import annotations

import logging
import os
import secrets
import site
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from plait.ray import _require_ray
from plait.support.errors import BackendError, InputError
from plait.support.resources import allowed_threads

CONNECT_SECONDS = 5
# Despite its name, this works on every system: at 0, Ray uses loopback, and does not look for its
# own address by a route to 8.8.8.8. Ray reads it once, when it is imported.
CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

_LOCAL_TOKEN = secrets.token_hex(32)  # Ray reads only one in each process.
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_RAY_DATA_THREADS = "iter_threaded", "StreamingExecutor", "ray-data"
_LEAVE_SECONDS = 10


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Without an address, to a local Ray that ends with the block."""
    if address == "auto":
        # Ray would do the same, but would take `local` to mean a new one, on every interface.
        address = os.environ.get("RAY_ADDRESS") or address
    with (
        # Ray's core would log a false alarm about each of Ray Data's own actors.
        _environment(RAY_BACKEND_LOG_LEVEL=os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")),
        # Otherwise Ray Data describes the job to a cluster's usage reports.
        _environment(RAY_USAGE_STATS_ENABLED="0"),
        # Ray prints its notices, such as a worker's death, on standard output.
        redirect_stdout(sys.stderr),
        local_ray() if address is None or address == "local" else _joined(address),
    ):
        yield


@contextmanager
def local_ray(cpus: int | None = None) -> Iterator[None]:
    """A Ray of our own, which listens on loopback and contacts no other host."""
    if "ray" in sys.modules and os.environ.get(CLUSTER_SWITCH) != "0":
        raise BackendError(
            f"cannot keep a local Ray on loopback: set {CLUSTER_SWITCH}=0 before importing ray"
        )
    private = _environment(
        **{CLUSTER_SWITCH: "0"},
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_TOKEN=_LOCAL_TOKEN,  # Otherwise Ray keeps one in the home folder.
        # Under `uv run`, Ray would copy the working directory, and have uv install packages there.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    )
    with private, TemporaryDirectory(prefix="plait-ray-") as home:
        _require_ray()
        import ray

        if ray.is_initialized():
            raise BackendError("cannot start a local Ray: this process is already connected to one")
        # Even with reports off, Ray asks the clouds' metadata servers where it is running, unless
        # this file is in its home folder. The workers get the real folder back.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variable = "USERPROFILE" if sys.platform == "win32" else "HOME"
        for_workers = {"env_vars": {variable: str(Path.home())}}
        try:
            with _environment(**{variable: home}, PYTHONUSERBASE=site.getuserbase()):
                ray.init(
                    "local",
                    num_cpus=cpus or allowed_threads(),
                    resources={"TPU": 0},  # Finding one leads to a metadata server too.
                    include_dashboard=False,
                    runtime_env=for_workers,
                    **_QUIET,
                )
            yield
        finally:
            _leave()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    _require_ray()
    import ray

    try:
        if address != "auto":
            # Ray itself would keep trying for many minutes.
            socket.create_connection(_host_and_port(address), CONNECT_SECONDS).close()
        ray.init(address, **_QUIET)
    except (OSError, RuntimeError) as error:
        raise BackendError(f"cannot connect to Ray at {address!r}: {error}") from None
    try:
        yield
    finally:
        _leave()


def _leave() -> None:
    """Ray Data does not wait for its own threads when an iteration ends early.

    If one calls Ray during the shutdown, Ray ends the process. After it, another Ray starts.
    """
    import ray

    for thread in threading.enumerate():
        if thread.name.startswith(_RAY_DATA_THREADS):
            thread.join(_LEAVE_SECONDS)
    ray.shutdown()


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise InputError(f"Ray's address must be HOST:PORT or 'auto', found {address!r}")


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)

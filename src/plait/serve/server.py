"""Runs an application on uvicorn, with gRPC beside it, until a signal ends it.

The ports answer from the start, so that a probe can tell a slow load from a dead process. They are
served on a thread of their own, which leaves the main one to load the models and to take signals.
"""

from __future__ import annotations

import asyncio
import ipaddress
import signal
import socket
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import uvicorn

from plait.serve.access import KEY_VARIABLE, Access
from plait.serve.app import Application
from plait.serve.catalogue import Catalogue
from plait.serve.http.connection import Connection
from plait.serve.protocols.inference.rpc import RpcServer
from plait.serve.refusals import logger
from plait.support.errors import InputError

_SIGNALS = signal.SIGINT, signal.SIGTERM


@dataclass(frozen=True)
class Listening:
    host: str = "127.0.0.1"
    port: int = 8000  # Zero takes any that is free, as it does for gRPC.
    grpc_port: int | None = None  # By default the next one, as Triton has it.
    has_grpc: bool = True
    without_key: bool = False  # Whether it may listen beyond loopback so.


class Server(uvicorn.Server):
    """It listens once it is made, and answers within a `with`."""

    def __init__(self, catalogue: Catalogue, access: Access, listening: Listening) -> None:
        seconds = catalogue.limits.client_seconds
        connection: Any = partial(Connection, seconds)
        super().__init__(
            uvicorn.Config(
                Application(catalogue, access),
                http=connection,
                ws="none",
                lifespan="off",
                # Its log would have each request's path, and its other notices are of no use here.
                log_config=None,
                log_level="critical",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=max(int(seconds), 1),
            )
        )
        self._catalogue, self._access, self._listening = catalogue, access, listening
        self._socket = _bound(listening, access.has_key)
        host, self.port = self._socket.getsockname()[:2]
        self._host = f"[{host}]" if ":" in host else host
        self.url, self.grpc_address = f"http://{self._host}:{self.port}", ""
        self._rpc: RpcServer | None = None
        self._is_up: Future[None] = Future()
        self.ended: Future[None] = Future()

    def __enter__(self) -> Server:
        threading.Thread(target=self._run, name="plait-server", daemon=True).start()
        wait([self._is_up, self.ended], return_when="FIRST_COMPLETED")
        if self.ended.done():
            self.ended.result()
        return self

    def __exit__(self, *exception: object) -> None:
        """Return once all that was accepted has been answered."""
        self.should_exit = True
        self.ended.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._listening.has_grpc:
            await self._start_rpc()
        await super().startup(sockets)
        self._is_up.set_result(None)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        rpc = [self._rpc.stop(lambda: self.force_exit)] if self._rpc else []
        await asyncio.gather(super().shutdown(sockets), *rpc)

    def _run(self) -> None:
        try:
            self.run([self._socket])
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
        finally:
            self._socket.close()

    async def _start_rpc(self) -> None:
        named, usual = self._listening.grpc_port, self._listening.port and self.port + 1
        port, rpc = usual if named is None else named, RpcServer(self._catalogue, self._access)
        try:
            # gRPC would log its own failure, and take a port past the last for another.
            socket.create_server((self._host.strip("[]"), port), family=self._socket.family).close()
            self.grpc_address = f"{self._host}:{await rpc.start(f'{self._host}:{port}')}"
        except (OSError, OverflowError, RuntimeError):
            problem = f"port {port} is not free for gRPC: name another with `grpc_port=`"
            if named is not None:
                raise InputError(problem) from None
            logger.warning("warning: only HTTP is served, since %s", problem)
        else:
            self._rpc = rpc


def serve(catalogue: Catalogue, access: Access, listening: Listening) -> None:
    """The first SIGTERM or Ctrl-C finishes what was accepted, and a second does not."""
    _allow_many_connections()
    before = {number: signal.signal(number, signal.default_int_handler) for number in _SIGNALS}
    try:
        with suppress(KeyboardInterrupt), Server(catalogue, access, listening) as server:
            logger.info("Loading %s.", ", ".join(catalogue.names))
            catalogue.load()
            for number in _SIGNALS:
                signal.signal(number, partial(_stop, server))
            for name, served in catalogue.models.items():
                logger.info("%s: %s", name, served.task.replace("none", "tensors"))
            rpc = server.grpc_address and f", with gRPC on {server.grpc_address}"
            logger.info("Ready on %s%s", server.url, rpc)
            # On Windows, a wait without a timeout takes no signal.
            while not wait([server.ended], timeout=0.5).done:
                pass
    finally:
        catalogue.close()
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(server: Server, *received: object) -> None:
    server.force_exit, server.should_exit = server.should_exit, True


def _bound(listening: Listening, has_key: bool) -> socket.socket:
    host, port = listening.host, listening.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (ipaddress.ip_address(address[0]).is_loopback or has_key or listening.without_key):
            raise InputError(
                f"other machines could use a server on {host}: give it a key in {KEY_VARIABLE} "
                "or with `api_key_file=`, or pass `no_auth=`"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_connections() -> None:
    """Each waiting request has one, and the usual limit of 1,024 would come before any 429."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))

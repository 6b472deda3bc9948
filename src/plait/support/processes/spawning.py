"""How a child is started and gets its end of the socket, and how its death is told."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence

_SIZE_BYTES = 8
_NTSTATUS_ERROR = 0xC0000000


def spawn(
    arguments: Sequence[str], pipe: socket.socket, descriptors: Collection[int]
) -> subprocess.Popen[bytes]:
    """A Python with a pipe as its standard input, and which Ctrl-C does not reach.

    It takes the socket with `adopt`, and on POSIX inherits the descriptors. Raises `OSError`.
    """
    if sys.platform != "win32":
        return subprocess.Popen(
            [sys.executable, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds={pipe.fileno(), *descriptors},
            start_new_session=True,
        )
    # A virtual environment's python.exe only starts the real one, whose id is needed here. This
    # variable is how it passes the environment on.
    program = getattr(sys, "_base_executable", None) or sys.executable
    launcher = {"__PYVENV_LAUNCHER__": sys.executable} if program != sys.executable else {}
    child = subprocess.Popen(
        [program, *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        env=os.environ | launcher,
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
    )
    assert child.stdin
    try:
        shared = pipe.share(child.pid)
        child.stdin.write(len(shared).to_bytes(_SIZE_BYTES, "little") + shared)
    except OSError:
        child.kill()
        child.communicate()
        raise
    return child


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """The parent's end, which does not block, and the child's."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    theirs.setblocking(True)
    if sys.platform == "win32":
        # There it is TCP on loopback, which would hold small messages back.
        for end in (ours, theirs):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return ours, theirs


def adopt(descriptor: int) -> socket.socket:
    """In the child, the socket that had this descriptor in the parent."""
    if sys.platform != "win32":
        return socket.socket(fileno=descriptor)
    if not (size := int.from_bytes(os.read(0, _SIZE_BYTES), "little")):
        os._exit(0)  # The parent has died.
    pipe = socket.fromshare(os.read(0, size))
    pipe.setblocking(True)
    return pipe


def cause_of_exit(status: int | None) -> str:
    if status and status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    # Windows tells a crash by a code that is known only in hexadecimal.
    is_crash = status and status >= _NTSTATUS_ERROR
    return f"exit status 0x{status:X}" if is_crash else f"exit status {status}"

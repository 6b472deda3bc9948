"""Runs checks in a child process, so that a crash or a hang is a finding like any other."""

import faulthandler
import gc
import multiprocessing
import resource
import traceback

MOST_BYTES = 4 << 30


class Sandbox:
    def __init__(self, seconds=60):
        self._seconds, self._child, self._pipe = seconds, None, None

    def run(self, check, *arguments):
        """What the check returns, or else a complaint that starts with its kind and a colon."""
        if not self._child:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._child = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._child.start()
            theirs.close()
            self._pipe.recv()
        self._pipe.send((check, arguments))
        if not self._pipe.poll(self._seconds):
            self.close()
            return f"hang: no answer in {self._seconds} s"
        try:
            return self._pipe.recv()
        except EOFError:
            self._child.join()
            return f"crash: exit code {self.close()}"

    def close(self):
        child, self._child = self._child, None
        if not child:
            return None
        child.kill()
        child.join()
        self._pipe.close()
        return child.exitcode


def _serve(pipe):
    faulthandler.enable()
    # A damaged size must not take the machine down with it.
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    # Compiling makes many objects that live briefly, among many that live for ever.
    gc.set_threshold(50_000)
    pipe.send("ready")
    while True:
        check, arguments = pipe.recv()
        try:
            pipe.send(check(*arguments))
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}\n{traceback.format_exc(-2)}")

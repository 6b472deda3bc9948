"""Simulated time for a real pipeline, so that the machine's speed and load reach no measurement."""

import sys
import threading
import time
from types import SimpleNamespace

from plait.data import background, iterator, node
from plait.data.tuning import tuner


class _OfThread(threading.local):
    wall = cpu = 0.0


class Clocks:
    """Time passes only where it is spent. The process has two cores, and keeps at most one busy."""

    def __init__(self, monkeypatch):
        self._own, self._spent = _OfThread(), []
        self.is_gil_busy = False
        simulated = SimpleNamespace(
            perf_counter=lambda: self._own.wall,
            thread_time=lambda: self._own.cpu,
            sleep=lambda seconds: self._pass(seconds + self.is_gil_busy * sys.getswitchinterval()),
            monotonic=time.monotonic,
        )
        clocks = self

        class Alarm(background.Alarm):
            def wait(self):
                clocks._pass(1)
                return super().wait()

        monkeypatch.setattr(background, "Alarm", Alarm)
        monkeypatch.setattr(background, "perf_counter", simulated.perf_counter)
        monkeypatch.setattr(node, "perf_counter", simulated.perf_counter)
        monkeypatch.setattr(node, "thread_time", simulated.thread_time)
        monkeypatch.setattr(iterator, "time", simulated)
        monkeypatch.setattr(tuner, "time", simulated)
        monkeypatch.setattr(tuner, "_clocks", self._of_process)
        monkeypatch.setattr(tuner, "allowed_threads", lambda: 2)

    def wait(self, seconds):
        self._pass(seconds)
        self._spent.append((seconds, 0))

    def compute(self, seconds):
        self._pass(seconds)
        self._own.cpu += seconds
        self._spent.append((seconds, seconds))

    def _pass(self, seconds):
        self._own.wall += seconds

    def _of_process(self, remote):
        self._spent.append((1e-6, 0))  # No round takes no time.
        wall, cpu = map(sum, zip(*self._spent.copy(), strict=True))
        return wall, cpu, remote, wall - cpu / 2

"""The thread that keeps one iterator's settings in step with its workload."""

from __future__ import annotations

import statistics
import sys
import threading
import time
from collections import defaultdict

import psutil

from plait.data.node import StageNode
from plait.data.settings import Settings
from plait.data.stage import Run
from plait.data.tuning.estimates import Estimate, consumed
from plait.data.tuning.model import Costs, Limits, Parameter, PerformanceModel
from plait.data.tuning.optimisers import OPTIMISERS
from plait.support.errors import warn
from plait.support.resources import allowed_threads

# Seconds between rounds: at first, at least once it has settled or been woken, and at most.
_FIRST_PERIOD, _BRIEF_PERIOD, _LONGEST_PERIOD = 0.01, 0.08, 5.0
_MOST_BUFFER = 1024
# How many times the threads that its waits would need on average a stage may have.
_SLACK = 1.5
_SATURATED = 0.85
# A process in which the GIL is the limit keeps about one core busy.
_ABOUT_ONE_CORE = 0.3, 1.3
_VERDICT_SECONDS = 5.0


class Tuner(threading.Thread):
    def __init__(self, run: Run, root: StageNode, consumer: StageNode, settings: Settings) -> None:
        super().__init__(name="plait-tuner", daemon=True)
        self._run, self._root, self._consumer = run, root, consumer
        self._optimise, cores = OPTIMISERS[settings.algorithm], allowed_threads()
        self._limits = Limits(cores, settings.cpu_budget or cores, run.ram_budget)
        self._estimates: dict[StageNode, Estimate] = defaultdict(Estimate)
        self._held_until: dict[StageNode, float] = defaultdict(float)
        self._clocks = _clocks(0)
        self.is_dismissed = threading.Event()

    def run(self) -> None:
        period = _FIRST_PERIOD
        try:
            while not self.is_dismissed.wait(least := min(period, _BRIEF_PERIOD)):
                was_woken = self._run.alarm.wait(period - least)
                if self.is_dismissed.is_set():
                    return
                self._measure()
                has_moved = self._retune()
                period = min(
                    2 * period, _BRIEF_PERIOD if has_moved or was_woken else _LONGEST_PERIOD
                )
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        warn(f"the pipeline's tuner failed, and leaves its settings as they are: {error!r}")

    def _measure(self) -> None:
        nodes = list(self._root.tree())
        remote = sum(
            node.wall * node.knobs.cores if node.knobs.cores else node.remote_cpu
            for node in nodes
            if node.knobs and node.knobs.is_remote
        )
        before, self._clocks = self._clocks, _clocks(remote)
        seconds, here, elsewhere, rested = (
            b - a for a, b in zip(before, self._clocks, strict=True)
        )
        used, idle = (here + elsewhere) / seconds / self._limits.cores, rested / seconds
        # Other processes, or a hypervisor, may be taking the rest.
        is_saturated = used >= _SATURATED or (used > 0.5 and idle < 1 - _SATURATED)
        is_contended = is_saturated or any(node.is_held_by_gil for node in nodes)
        for node in nodes:
            self._estimates[node].update(node, seconds, is_contended)
        self._estimates[self._consumer].update(self._consumer, seconds, False)
        self._find_gil_holder(nodes, here / seconds)

    def _find_gil_holder(self, nodes: list[StageNode], cores: float) -> None:
        """Long holds show in how late this thread wakes. Short ones, in what more threads do."""
        now, (low, high) = time.perf_counter(), _ABOUT_ONE_CORE
        for node in nodes:
            estimate, knobs = self._estimates[node], node.knobs
            is_python = not (knobs and (knobs.is_remote or knobs.cores))
            is_suspect = is_python and low < cores < 2 * estimate.cores and self._limits.cores > 1
            is_due = self._held_until[node] < now + 1
            if cores > high:
                self._held_until[node] = 0
            elif is_suspect and (estimate.slowdown > 0.7 or (is_due and _is_gil_busy())):
                self._held_until[node] = now + _VERDICT_SECONDS
            node.is_held_by_gil = self._held_until[node] > now

    def _retune(self) -> bool:
        """Whether anything has changed by more than a little."""
        tunable: list[StageNode] = []
        parameters: list[Parameter] = []

        def costs(node: StageNode) -> Costs:
            estimate, knobs, slot = self._estimates[node], node.knobs, None
            seconds, cpu = estimate.cpu + estimate.idle, estimate.cpu
            if knobs:
                if knobs.cores:
                    seconds, cpu = estimate.wall, estimate.wall * knobs.cores
                slot = len(parameters)
                tunable.append(node)
                parameters.extend(self._parameters(node))
            fed = {child: (consumed(node, child), costs(child)) for child in node.children()}
            inputs = [fed.pop(node.input)] if node.input else []
            gil = cpu * node.is_held_by_gil
            return Costs(seconds, cpu, gil, node.footprint, inputs, list(fed.values()), slot)

        model = PerformanceModel(costs(self._root), costs(self._consumer), parameters, self._limits)
        before = [value for node in tunable for value in (node.threads, node.buffer)]
        choice = self._optimise(model, before)
        with self._run.lock:
            for node, threads, buffer in zip(tunable, choice[::2], choice[1::2], strict=True):
                # Its first element shows if it calls a stateful model, which pins it.
                if node.made and node.knobs and node.knobs.threads is None:
                    node.threads = threads
                node.buffer = buffer
            for background in list(self._run.backgrounds):
                background.recruit()
        return any(
            abs(a - b) > min(a, b) / 4 for a, b in zip(before[::2], choice[::2], strict=True)
        )

    def _parameters(self, node: StageNode) -> tuple[Parameter, Parameter]:
        """A stage may have the threads that it takes to keep its cores busy through its waits."""
        knobs, estimate = node.knobs, self._estimates[node]
        assert knobs
        cores = 1 if node.is_held_by_gil else min(self._limits.cores, self._limits.cpu_budget)
        useful = cores * (1 + _SLACK * estimate.idle / max(estimate.cpu, 1e-6))
        most = (
            knobs.most_threads
            if knobs.cores or node.inner
            else min(knobs.most_threads, round(useful))
        )
        threads = (0, max(most, 1)) if knobs.threads is None else (knobs.threads,) * 2
        buffer = (1, _MOST_BUFFER) if knobs.buffer is None else (knobs.buffer,) * 2
        return Parameter(*threads), Parameter(*buffer)


def _clocks(remote: float) -> tuple[float, ...]:
    """The time, the CPU time here and in other processes, and how long the mean core was idle."""
    times = psutil.cpu_times()
    idle = (times.idle + getattr(times, "iowait", 0)) / (psutil.cpu_count() or 1)
    return time.perf_counter(), time.process_time(), remote, idle


def _is_gil_busy() -> bool:
    """A thread that wakes gets the GIL at once, or else only after Python's switch interval."""
    delays = []
    for _ in range(5):
        start = time.perf_counter()
        time.sleep(1e-4)
        delays.append(time.perf_counter() - start)
    return statistics.median(delays) > 0.8 * sys.getswitchinterval()

"""A pytest plug-in under which the CPU backend's one target is NEON, whatever the host.

Tests, their oracles and LLVM run on the host, which is many times faster than emulating them. Each
compiled cluster goes to `guest.py` in the cache's format, and is linked and run there.
"""

import os
import pickle
import subprocess
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from plait.backends import cpu
from plait.backends.cpu import generate, jit, target
from plait.backends.cpu.thread_pool import ThreadPool
from plait.backends.protocol import Executable
from plait.loading.serialisation import Encoder
from plait.support.host_memory import Blocks

PROJECT = Path(__file__).parents[2]
ROOT = PROJECT / "build/arm64"  # `scripts/fetch_arm64.sh` fills it.


class Guest:
    """A Python on an emulated CPU. It starts at the first call, and again after a crash."""

    def __init__(self, cpu_name):
        self._command = ["qemu-aarch64", "-cpu", cpu_name, "-L", ROOT, ROOT / "usr/bin/python3.11"]
        self._lock, self._process = threading.Lock(), None

    def call(self, name, *arguments):
        with self._lock:
            process = self._process = self._process or subprocess.Popen(
                [*self._command, "-m", "tests.neon.guest"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=PROJECT,
                env={"PATH": os.environ["PATH"], "PYTHONPATH": f"src:{ROOT / 'site'}"},
            )
            try:
                pickle.dump((name, arguments), process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                self.stop()
                raise AssertionError(f"the emulator ended with {process.returncode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


# By the features that code may use. The older CPU traps on `sdot`.
GUESTS = {"+dotprod": Guest("neoverse-n1"), "": Guest("cortex-a53")}


@dataclass
class _Unlinked:
    objects: list[bytes]
    names: list[str]

    def recipe(self):
        return jit.Library, self.objects, self.names


class _Emulated(Executable):
    def __init__(self, schedule):
        encoder = Encoder(dict.fromkeys([ThreadPool, Blocks]))
        encoder.encode(generate.generate(schedule, Blocks(bytes)))
        records = pickle.dumps((encoder.rows, encoder.arrays))
        self._call = partial(GUESTS[schedule.target.features].call, "run_cluster", records)

    def bind(self, sizes):
        def run(inputs, outputs, context):
            results = self._call(dict(sizes.values), inputs, [(y.shape, y.dtype) for y in outputs])
            for output, result in zip(outputs, results, strict=True):
                output[...] = result

        return run


def pytest_load_initial_conftests():
    target.host_targets = lambda: (target.TARGETS["neon"],)
    generate.Library = _Unlinked
    cpu.CpuBackend.compile = staticmethod(_Emulated)
    cpu.CpuBackend.is_storable = False


def pytest_unconfigure():
    for guest in GUESTS.values():
        guest.stop()

"""The native call and the thread pool."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import plait
from plait.backends.cpu import jit, thread_pool
from plait.backends.cpu.dsl import Function
from tests.models import model, noise

W = noise(96, 96) / 10
SOURCE = model("y = Tanh(Tanh(Tanh(x @ W) @ W) @ W)", x="float32[n, 96]", W=W)


def expected(x):
    return np.tanh(np.tanh(np.tanh(x @ W) @ W) @ W)


def run_script(body):
    head = "from tests.backends.cpu.test_calls import *\nm = plait.load(SOURCE, threads=3)\n"
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", head + body], check=True, timeout=120, cwd=root)


def test_a_new_shape_generates_no_code(monkeypatch):
    loaded = plait.load(SOURCE)
    monkeypatch.setattr(jit, "llvm", None)
    monkeypatch.setattr(Function, "__init__", None)
    for rows in (1, 50, 333):
        np.testing.assert_allclose(loaded(noise(rows, 96)), expected(noise(rows, 96)), atol=1e-5)


def test_a_run_is_one_native_call(monkeypatch):
    loaded, calls, native = plait.load(SOURCE), [], thread_pool.shared_pool()._run
    monkeypatch.setattr(thread_pool.shared_pool(), "_run", lambda *a: calls.append(a) or native(*a))
    loaded(noise(500, 96))
    assert len(calls) == 1


def test_results_do_not_depend_on_the_thread_count():
    x = noise(777, 96)
    one, *others = (plait.load(SOURCE, threads=threads)(x) for threads in (1, 2, 7))
    for other in others:
        np.testing.assert_array_equal(other, one)


def test_concurrent_callers_with_mixed_shapes():
    loaded = plait.load(SOURCE, threads=3)
    inputs = [noise(rows, 96) for rows in (0, 1, 30, 200, 901)]
    alone = [loaded(x) for x in inputs]

    def agrees(call):
        return np.array_equal(loaded(inputs[call % 5]), alone[call % 5])

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(agrees, range(3000)))


def test_python_runs_during_a_call():
    loaded, x = plait.load(SOURCE, threads=1), noise(50_000, 96)
    loaded(x)
    finished, interval = [], sys.getswitchinterval()
    caller = threading.Thread(target=lambda: finished.append([loaded(x) for _ in range(5)]))
    # With this interval a thread gets the GIL only when its holder gives it up.
    sys.setswitchinterval(1000)
    try:
        caller.start()
        overlapped = not finished
        caller.join()
    finally:
        sys.setswitchinterval(interval)
    assert overlapped


def worker_states():
    tasks = (Path(f"/proc/self/task/{thread.id}/stat") for thread in psutil.Process().threads())
    return [task.read_text().rpartition(")")[2].split()[0] for task in tasks]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' states from /proc")
def test_idle_workers_fall_asleep_and_wake_again():
    run_script("""
import time
x = noise(2000, 96)
wanted = expected(x)
for _ in range(3):
    assert np.allclose(m(x), wanted, atol=1e-5)
    while worker_states().count("R") > 1:
        time.sleep(0.01)
""")


@pytest.mark.posix
def test_a_forked_child_starts_workers_of_its_own():
    run_script("""
import os
x = noise(2000, 96)
before = m(x)
if os.fork() == 0:
    os._exit(not (np.array_equal(m(x), before) and psutil.Process().num_threads() == 3))
assert os.wait()[1] == 0
assert np.array_equal(m(x), before)
""")


def test_closing_frees_the_code_at_once(monkeypatch):
    libraries, init = [], jit.Library.__init__
    thread_pool.shared_pool()
    monkeypatch.setattr(
        jit.Library, "__init__", lambda s, *a: libraries.append(weakref.ref(s)) or init(s, *a)
    )
    loaded = plait.load(SOURCE)
    loaded(noise(3, 96))
    gc.disable()
    try:
        loaded.close()
        assert [library() for library in libraries] == [None]
    finally:
        gc.enable()


@pytest.mark.posix
def test_a_fork_while_another_thread_compiles():
    run_script("""
import os
loader = threading.Thread(target=lambda: [plait.load(SOURCE) for _ in range(6)])
loader.start()
while loader.is_alive():
    if os.fork() == 0:
        os._exit(plait.load(SOURCE)(noise(5, 96)).shape != (5, 96))
    assert os.wait()[1] == 0
""")

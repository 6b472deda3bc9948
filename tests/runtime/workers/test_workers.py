"""Models in worker processes, which die, hang and are orphaned."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

import plait
from plait.runtime.batching import shard_sizes
from plait.support.processes import channel, process, shared
from tests.models import assert_agree, model, noise
from tests.ops.test_control_flow import ENDLESS, parse

W = noise(8, 8)
PRODUCT = model("y = x @ W", x="float32[n,8]", W=W)


def workers():
    children = psutil.Process().children()
    return [child for child in children if "plait.loading.replica" in " ".join(child.cmdline())]


def resources():
    if sys.platform == "win32":
        return len(workers()), len(shared._all)
    maps = Path("/proc/self/maps").read_text()
    return len(workers()), psutil.Process().num_fds(), maps.count("memfd:plait")


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def check(loaded, rows=3, **options):
    x = noise(rows, 8)
    assert_agree(loaded.run({"x": x}, **options).values(), [x @ W])


@pytest.fixture(autouse=True)
def nothing_leaks():
    plait.load(PRODUCT, cache_dir=False)
    before = resources()
    yield
    gc.collect()
    assert resources() == before


@pytest.fixture
def loaded():
    with plait.load(PRODUCT, workers=1) as loaded:
        yield loaded


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the messages that go through the pipe."""
    sizes, dumps = [], pickle.dumps
    monkeypatch.setattr(
        pickle, "dumps", lambda *all: sizes.append(len(body := dumps(*all))) or body
    )
    return sizes


def test_results_belong_to_the_caller(loaded):
    x, other = noise(3, 8), noise(8, 3).T
    first, second = loaded(x), loaded(other)
    assert_agree([first, second], [x @ W, other @ W])
    assert first.flags.owndata and loaded.inputs == plait.load(PRODUCT).inputs
    assert loaded(x[:0]).shape == (0, 8)


def test_strings_sequences_narrow_types_and_warnings():
    text = "y = StringConcat(x, x); y1 = SequenceConstruct(z, z); y2 = Cast(z, to=BFLOAT16)"
    source = model(f"{text}; y3 = Det(w)", x="object[1]", z="float32[2]", w="float32[1,1]")
    with pytest.warns(UserWarning, match="slow reference backend") as caught:
        loaded = plait.load(source, workers=2)
    y, y1, y2, _ = loaded(["é"], [1, 2], [[3]])
    assert (y.tolist(), np.stack(y1).tolist(), y2.tolist()) == (["éé"], [[1, 2]] * 2, [1, 2])
    assert y2.dtype == ml_dtypes.bfloat16 and len(caught) == 1


def test_errors_keep_their_type_and_the_worker_lives_on(tmp_path):
    with pytest.raises(plait.ModelError, match="cannot read the model"):
        plait.load(tmp_path / "absent.onnx", workers=2)
    with plait.load(model("y = Gather(W, i)", i="int64[n]", W=W), workers=1) as loaded:
        before = workers()
        with pytest.raises(plait.InputError, match="index 9 is out of range"):
            loaded([9])
        assert_agree([loaded([1])], [W[[1]]])
        assert workers() == before


def test_tensors_travel_through_shared_memory(loaded, sent):
    check(loaded, 3_000_000)  # More than a window.
    assert max(sent) < 300


@pytest.mark.parametrize("lack", ["missing", "too small"])
def test_or_else_through_the_pipe(monkeypatch, sent, lack):
    if lack == "missing":
        monkeypatch.setattr(shared, "_new_handle", lambda size: os.close(-1))
    else:
        monkeypatch.setattr(channel, "WINDOW", 1000)
    with plait.load(PRODUCT, workers=1) as loaded:
        check(loaded, 100_000)
        assert not loaded(loaded.buffer((2, 8), "float32")).any()
    assert max(sent) > 3_200_000


@pytest.mark.posix
def test_a_buffer_is_not_copied_and_its_memory_comes_back(loaded, sent, monkeypatch):
    monkeypatch.setattr(channel, "WINDOW", 0)
    memory = loaded._workers._memory
    first, second = (loaded.buffer((100_000, 8), np.float32) for _ in range(2))
    first[:], second[:] = noise(100_000, 8), 1
    assert_agree([loaded(first[5:])], [first[5:] @ W])
    assert max(sent) < 300
    used, part = os.fstat(memory.handle).st_blocks, second[:2]
    del first, second
    assert (used - os.fstat(memory.handle).st_blocks) * 512 == pytest.approx(3.2e6, rel=0.01)
    assert part.all() and not loaded.buffer(100, "i8").any()
    with pytest.raises(plait.InputError, match="cannot make a buffer"):
        loaded.buffer((-1, 2), "f4")


@pytest.mark.parametrize("declared", ["n", 1, 3])
def test_one_batch_is_spread_over_the_workers(monkeypatch, declared):
    monkeypatch.setattr(shard_sizes, "_LEAST_FLOPS", 1)
    asked, ask = [], process.Process.ask
    source = model("y = x @ W", x=f"float32[{declared},8]", W=W)
    with plait.load(source, workers=2, threads=5) as loaded:
        assert [post.load[-1].threads for post in loaded._workers._posts] == [3, 2]
        for rows in range(8):
            check(loaded, rows)
        monkeypatch.setattr(
            process.Process, "ask", lambda *all: asked.append(len(all[2][0])) or ask(*all)
        )
        check(loaded, 12)
        assert asked == [6, 6]


@pytest.mark.posix
def test_a_forked_child_has_buffers_of_its_own(loaded):
    (x := loaded.buffer((2, 8), "f4"))[:] = 1
    if not (child := os.fork()):
        x += 1
        os._exit(int(x.mean()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2 and x.mean() == 1


@pytest.mark.posix
def test_a_buffer_that_has_no_workers_left_is_forked_as_it_was():
    (x := shared.SharedMemory.create(1, 1 << 20).buffer(8))[:] = 1
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(int(x[0]))
    x[:] = 2
    os.write(writer, b".")
    os.close(reader), os.close(writer)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_reports_come_from_the_worker(loaded):
    feeds, seen = {"x": noise(3, 8)}, {}
    loaded.warmup(feeds)
    assert loaded.explain(feeds).placement == {"y": "cpu"}
    (kernel,) = loaded.profile(feeds, on_tensor=seen.__setitem__).to_dict()["kernels"]
    assert kernel["nodes"] == ["y"]
    assert_agree(seen.values(), [feeds["x"] @ W])


def test_a_worker_that_died_idle_is_replaced_even_if_the_file_is_gone(tmp_path):
    onnx.save(PRODUCT, path := tmp_path / "model.onnx")
    with plait.load(path, workers=1) as loaded:
        path.unlink()
        for _ in range(2):
            (worker,) = workers()
            worker.kill()
            check(loaded)


def crash(worker):
    if sys.platform == "win32":
        os.kill(worker.pid, 0xC0000005 - 2**32)  # It ends with the code of an access violation.
    else:
        worker.send_signal(signal.SIGSEGV)


def test_a_second_death_is_an_error_and_the_model_lives_on(loaded, monkeypatch):
    send, kills = channel.Channel.send, []
    cause = "exit status 0xC0000005" if sys.platform == "win32" else "Segmentation fault"

    def fatal(self, message, *rest):
        if message[2] == "run":
            kills.append(crash(workers()[0]))
        send(self, message, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(channel.Channel, "send", fatal)
        with pytest.raises(plait.BackendError, match=f"two workers were lost.*{cause}"):
            check(loaded, 100_000)
    assert len(kills) == 2
    check(loaded)


def test_a_worker_that_hangs_past_the_timeout_is_replaced(loaded):
    (worker,) = workers()
    worker.suspend()
    check(loaded, timeout=1)
    assert not worker.is_running()


def endless(**options):
    loaded = plait.load(parse(ENDLESS), workers=1, **options)
    return loaded, {"x": noise(8, 8)}


def test_a_timeout_and_ctrl_c_stop_an_endless_loop():
    loaded, feeds = endless()
    (worker,) = workers()
    with pytest.raises(plait.DeadlineError, match=r"timeout of 0\.1 s"):
        loaded.run(feeds, timeout=0.1)
    assert worker.is_running()
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        loaded.run(feeds)
    assert not worker.is_running()


@pytest.mark.long
@pytest.mark.posix
def test_fifty_kills_under_load_lose_no_request_that_meets_only_one(monkeypatch):
    losses, ask, stop = threading.local(), process.Process.ask, threading.Event()

    def counting(*arguments):
        try:
            return ask(*arguments)
        except process.Lost:
            losses.count += 1
            raise

    def load(seed):
        retried = 0
        while not stop.is_set():
            losses.count, x = 0, noise(20_000 + seed, 8, seed=retried)
            try:
                y = loaded(x)
            except plait.BackendError:
                assert losses.count == 2
                continue
            assert_agree([y[::999]], [x[::999] @ W])
            retried += losses.count
        return retried

    def serving():
        return [w for w in workers() if str(cache) in Path(f"/proc/{w.pid}/maps").read_text()]

    cache = os.environ["PLAIT_CACHE_DIR"]
    with plait.load(PRODUCT, workers=2) as loaded, ThreadPoolExecutor(4) as threads:
        monkeypatch.setattr(process.Process, "ask", counting)
        jobs = [threads.submit(load, seed) for seed in range(4)]
        try:
            for number in range(50):
                until(serving)
                (victim := serving()[-(number % 2)]).kill()
                until(lambda: not victim.is_running())
        finally:
            stop.set()
        assert sum(job.result() for job in jobs) > 0
        assert len(workers()) <= 2


def test_closing_lets_a_call_finish_and_ends_every_worker():
    loaded, feeds = endless()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(loaded.run, feeds, timeout=1)
        until(lambda: loaded._workers._posts[0].lease.locked())
        loaded.close()
        assert len(workers()) == 1
        assert isinstance(call.exception(), plait.DeadlineError)
    assert not workers()


@pytest.mark.posix
def test_workers_go_with_a_parent_that_is_killed(tmp_path):
    """The script has no `__main__` guard, its worker is busy, and a fork of it lives on."""
    (script := tmp_path / "script.py").write_text(
        "import os, sys\n"
        "from tests.runtime.workers.test_workers import endless\n"
        "loaded, feeds = endless()\n"
        "if not os.fork():\n"
        "    os._exit(len(sys.stdin.read()))\n"
        "print(loaded._workers._posts[0].process.pid, flush=True)\n"
        "loaded.run(feeds)\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    segments = set(os.listdir("/dev/shm"))
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        until(lambda: worker.cpu_percent(0.1) > 20)
        parent.kill()
        until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert set(os.listdir("/dev/shm")) <= segments


@pytest.mark.skipif(sys.platform != "win32", reason="the test above covers POSIX")
def test_a_busy_worker_goes_with_a_parent_that_is_terminated():
    script = """if True:
        from tests.runtime.workers.test_workers import endless
        loaded, feeds = endless()
        print(loaded._workers._posts[0].process.pid, flush=True)
        loaded.run(feeds)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        time.sleep(0.3)
        parent.terminate()
        until(lambda: not worker.is_running())

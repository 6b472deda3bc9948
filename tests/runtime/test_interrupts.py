"""An interrupt at any instant of a call reaches the caller as it is, and spoils no later call."""

import signal
import threading
import time
from functools import partial
from itertools import count

import numpy as np
import psutil
import pytest

import plait
from plait.loading.model_source import ModelSource
from plait.runtime.batching import shard_sizes
from plait.runtime.workers.pool import Workers
from plait.support import interrupts
from plait.support.options import Options
from plait.support.processes import channel
from tests.backends.cpu.test_calls import run_script
from tests.interrupting import Overdue, at_each_instant, at_random, on_another_thread
from tests.models import assert_agree, noise
from tests.runtime.vm.test_executors import FORK, fork_of
from tests.runtime.workers.test_workers import PRODUCT, W, until
from tests.tflite_models import FIRST, counter

APART = {"pin": {"Tanh": "reference", "Sin": "reference"}}
CALLS = {
    "kernels on the pool": {"batch_size": 64},
    "shards": {"batch_size": 16},
    "dataflow": {"executor": "dataflow", **APART},
    "parallel": {"executor": "parallel", **APART},
    "parallel in shards": {"executor": "parallel", "batch_size": 32, **APART},
}
every_call = pytest.mark.parametrize("name", CALLS)


_OTHERS = set()


@pytest.fixture(autouse=True)
def _any_shard_is_worth_a_thread(monkeypatch):
    monkeypatch.setattr(shard_sizes, "_LEAST_FLOPS", 1)


@pytest.fixture(autouse=True)
def _note_other_children():
    _OTHERS.update(child.pid for child in psutil.Process().children())


def children():
    """The workers, and any that has ended and has not been waited for."""
    return [child for child in psutil.Process().children() if child.pid not in _OTHERS]


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "plait-helper"]


def call_and_check(name):
    loaded, x = plait.load(FORK, threads=2, **CALLS[name]), noise(64, 256)
    expected = loaded(x)
    assert_agree([expected], [fork_of(x)])
    assert name != "shards" or loaded.explain({"x": x}).to_dict()["batch"]["at_once"] == 2

    def check():
        assert np.array_equal(on_another_thread(lambda: loaded(x)), expected)

    return partial(loaded, x), check


@every_call
def test_a_call_at_each_instant(name):
    call, check = call_and_check(name)
    assert at_each_instant(call, after=check, step=2 if name == "shards" else 4) > 10


@pytest.mark.parametrize("signals", [100, pytest.param(1000, marks=pytest.mark.long)])
@every_call
def test_random_signals_in_calls(name, signals):
    call, check = call_and_check(name)
    before = len(helpers())
    at_random(call, signals, 0.001, after=check)
    assert len(helpers()) <= before + 8  # One that is late is not waited for.


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("delegate", ["onnxruntime", "openvino"])
def test_a_delegates_call(delegate, timeout):
    loaded, x = plait.load(PRODUCT, backends=[delegate]), noise(3, 8)

    def check():
        assert_agree(on_another_thread(lambda: loaded.run({"x": x}, timeout=30)).values(), [x @ W])

    check()
    assert at_each_instant(partial(loaded.run, {"x": x}, timeout=timeout), after=check) > 10
    until(lambda: "plait-sentry" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("signals", [5, pytest.param(60, marks=pytest.mark.long)])
@pytest.mark.parametrize("cached", [False, True])
def test_random_signals_in_loads(cached, signals):
    load, x = partial(plait.load, PRODUCT, cache_dir=None if cached else False), noise(3, 8)

    def check():
        assert_agree([on_another_thread(lambda: load()(x))], [x @ W])

    check()
    # A load reports some of a handler's errors as its own, with the model's name.
    at_random(load, signals, 0.01 if cached else 0.1, after=check, errors=[KeyboardInterrupt])


def test_a_call_with_new_sizes():
    loaded, inputs = plait.load(PRODUCT), []

    def check():
        assert_agree([on_another_thread(lambda: loaded(inputs[-1]))], [inputs[-1] @ W])

    def choose():
        inputs.append(noise(1 + len(inputs), 8))

    assert at_each_instant(lambda: loaded(inputs[-1]), before=choose, after=check, step=11) > 10


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_stateful_model_keeps_its_turn_free_and_its_state_whole(timeout):
    loaded = plait.load(counter())
    feeds = {loaded.inputs[0].name: np.zeros((1, 1), np.int32)}

    def check():
        assert on_another_thread(lambda: loaded(**feeds)).item() - FIRST in (1, 2)
        loaded.reset()

    assert at_each_instant(partial(loaded.run, feeds, timeout=timeout), after=check) > 10


def test_the_native_pool_starts_one_thread_for_each_worker():
    """In a process of its own, whose pool can grow by one at each interrupt."""
    run_script("""
from plait.backends.cpu.thread_pool import shared_pool
from tests.interrupting import at_each_instant

def native():
    return psutil.Process().num_threads() - threading.active_count()

def check():
    pool._grow(wanted := pool._workers + 1 + (len(pool._threads) > pool._workers))
    while native() - others != wanted:  # A thread of Python's may still be leaving.
        pass

pool, x = shared_pool(), noise(2000, 96)
others = psutil.Process().num_threads() - threading.active_count()
assert at_each_instant(lambda: pool._grow(pool._workers + 1), after=check) > 5
assert np.allclose(m(x), expected(x), atol=1e-5)
""")


@pytest.mark.parametrize("step", [23, pytest.param(2, marks=pytest.mark.long)])
def test_a_call_of_a_worker_at_each_instant(step, monkeypatch):
    monkeypatch.setattr(channel, "_SPIN_SECONDS", 0)
    x = noise(3, 8)
    with plait.load(PRODUCT, workers=1) as loaded:

        def check():
            assert_agree([on_another_thread(lambda: loaded(2 * x))], [2 * x @ W])
            assert len(children()) == 1

        check()
        assert at_each_instant(partial(loaded, x), after=check, step=step) > 2
    assert not children()


@pytest.mark.parametrize("signals", [60, pytest.param(500, marks=pytest.mark.long)])
def test_random_signals_in_workers(signals):
    """Most land while a worker is replaced, and the rest in a batch that is spread over both."""
    x, trials = noise(12, 8), count()
    with plait.load(PRODUCT, workers=2) as loaded:

        def check():
            assert len(children()) <= 2
            if next(trials) % 50 == 0:
                assert_agree([on_another_thread(lambda: loaded(2 * x))], [2 * x @ W])

        at_random(partial(loaded, x), signals, 0.003, after=check)
    until(lambda: not children())


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_interrupt_of_a_models_ending_leaves_no_worker(ending):
    origin, pools = ModelSource.of(PRODUCT, Options.of(workers=2)), []

    def start():
        pools.append(Workers("plait.loading.replica:Replica", origin, origin.options))
        for post in pools[0]._posts:
            post.fill(None)

    def check():
        if pools:
            pools[0].close()
        until(lambda: not children())
        pools.clear()

    action = pools.clear if ending == "drop" else lambda: pools[0].close()
    assert at_each_instant(action, before=start, after=check, step=2) > 2


def test_shielded_work_is_done_once_or_not_at_all():
    done = []

    def check():
        assert done in ([], ["begun", "ended"])
        done.clear()

    def work():
        done.append("begun")
        time.sleep(0.001)
        done.append("ended")

    assert at_each_instant(partial(interrupts.shielded, work), after=check) > 5
    assert interrupts.shielded(threading.get_ident) != threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        interrupts.shielded(lambda: 1 / 0)


def _forgets(number, frame):
    del number, frame
    raise Overdue


def _takes_all(*arguments):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    raise Overdue


@pytest.mark.parametrize("handler", [_forgets, _takes_all, partial(_takes_all, "more")])
def test_a_handlers_error_is_told_from_another(handler):
    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(Overdue) as interrupt:
            signal.raise_signal(signal.SIGALRM)
        with pytest.raises(Overdue):
            interrupts.reraise_interrupt(interrupt.value)
    finally:
        signal.signal(signal.SIGALRM, before)
    with pytest.raises(Overdue) as ordinary:
        _forgets(0, None)
    interrupts.reraise_interrupt(ordinary.value)

"""The model, the optimisers over it, and the tuner's thread. Speeds are left to the benchmark."""

import itertools
import math
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from plait import data
from plait.data.tuning import tuner
from plait.data.tuning.model import Costs, Limits, Parameter, PerformanceModel, wait_at_buffer
from plait.data.tuning.optimisers import OPTIMISERS
from plait.data.tuning.tuner import Tuner
from plait.support.resources import available_memory
from tests.data.clocks import Clocks
from tests.data.conftest import pipeline_threads, until

NOBODY = Costs(0, 0, 0, 0)
ENDLESS = data.from_items(range(9)).repeat()
on_both = pytest.mark.parametrize("algorithm", OPTIMISERS)


@pytest.mark.parametrize(("consumer", "capacity"), [(0.5, 1), (1, 3), (1.5, 2), (0.9, 8)])
def test_the_wait_at_a_buffer_is_that_of_a_simulated_queue(consumer, capacity):
    """The producer starts an element only when it has a place, which is free once it is taken."""
    made, used = np.random.default_rng(0).exponential([[1], [consumer]], (2, 60_000))
    taken, ready, free, waited = [0.0] * capacity, 0.0, 0.0, 0.0
    for making, using in zip(made, used, strict=True):
        ready = max(ready, taken[-capacity]) + making
        waited += max(ready - free, 0)
        taken.append(max(ready, free))
        free = taken[-1] + using
    assert wait_at_buffer(1, consumer, capacity) == pytest.approx(waited / len(made), rel=0.06)


def reading_and_decoding(wait, limits, consumer=NOBODY, size=1e5):
    read = Costs(wait + 1e-4, 1e-4, 0, 1e4, slot=2)
    decode = Costs(3e-3, 3e-3, 0, size, [(1, read)], slot=0)
    batch = Costs(1e-3, 1e-3, 0, 32 * size, [(32, decode)])
    return PerformanceModel(batch, consumer, [Parameter(0, 128), Parameter(1, 1024)] * 2, limits)


def test_synchronous_times_add_and_parallel_ones_divide():
    model = reading_and_decoding(0.05, Limits(1000, 1000, math.inf))
    assert model.seconds([0, 1, 0, 1]) == pytest.approx(32 * 0.0531 + 1e-3, rel=0.001)
    assert model.seconds([4, 999, 10, 999]) == pytest.approx(32 * 0.005, rel=0.03)


@on_both
@pytest.mark.parametrize("wait", [0, 0.05])
@pytest.mark.parametrize("consumer", [NOBODY, Costs(0.1, 0, 0, 0)])
def test_an_optimiser_comes_close_to_an_exhaustive_search(algorithm, wait, consumer):
    model = reading_and_decoding(wait, Limits(8, 8, 1e9), consumer)
    threads, buffers = (0, 1, 2, 4, 8, 16, 32, 64, 128), (1, 8, 64, 512)
    best = min(map(model.cost, itertools.product(threads, buffers, threads, buffers)))
    for start in ([0, 1, 0, 1], [128, 1024, 128, 1024]):
        choice = OPTIMISERS[algorithm](model, OPTIMISERS[algorithm](model, start))
        assert model.cost(choice) < best + 0.04


@on_both
def test_the_cpu_budget_limits_time_and_not_threads(algorithm):
    model = reading_and_decoding(0.05, Limits(64, 2, 1e9))
    choice = OPTIMISERS[algorithm](model, [0, 1, 0, 1])
    assert 1.7 < (32 * 3.1e-3 + 1e-3) / model.seconds(choice) < 2.1
    assert choice[2] > 20


@on_both
def test_the_buffers_keep_to_the_ram_budget(algorithm):
    model = reading_and_decoding(0, Limits(8, 8, 1e8), Costs(0.1, 0, 0, 0), size=1e7)
    assert 0 < sum(OPTIMISERS[algorithm](model, [0, 1, 0, 1])[:2]) <= 10


@pytest.fixture
def clocks(monkeypatch):
    """The tuner's thread does not start by itself: a test holds the rounds."""
    monkeypatch.setattr(Tuner, "start", lambda _: None)
    return Clocks(monkeypatch)


def after_rounds(count, iterator, clocks):
    """The last stage's statistics. The consumer spends 0.1 ms on each element."""
    for _ in range(count):
        for _ in itertools.islice(iterator, 100):
            clocks.compute(1e-4)
        iterator._iteration.tuner._measure()
        iterator._iteration.tuner._retune()
    return iterator.stats().stages[-1]


@on_both
def test_threads_follow_the_workload(algorithm, clocks):
    wait = [0.02]
    dataset = ENDLESS.map(lambda _: clocks.wait(wait[0]) or clocks.compute(1e-6))
    with iter(dataset.with_options(algorithm=algorithm)) as iterator:
        assert after_rounds(2, iterator, clocks).parallelism > 16
        wait[0] = 0
        # A round learns nothing while the consumer lives on what was buffered.
        assert any(not after_rounds(1, iterator, clocks).buffer_size for _ in range(30))
        after_rounds(12, iterator, clocks)
        assert iterator.stats().stages[-1].parallelism == 1
        until(lambda: not pipeline_threads())


@pytest.mark.parametrize("stage", ["map", "interleave"])
@pytest.mark.usefixtures("clocks")
def test_idle_threads_leave_when_the_tuner_wants_none(stage):
    barrier = threading.Barrier(8, timeout=30)

    def together(x):
        if x < 8:
            barrier.wait()
        return range(99)

    with iter(getattr(data.from_items(range(99)), stage)(together)) as iterator:
        iterator._iteration.root.threads = 8
        next(iterator)
        (crew,) = iterator._iteration.run.backgrounds
        until(lambda: crew._idle == 8)
        with crew.lock:
            iterator._iteration.root.threads = 0
            crew.recruit()
        until(lambda: not pipeline_threads())
        assert len(list(itertools.islice(iterator, 50))) == 50


def test_a_settled_tuner_sleeps_until_the_workload_changes(monkeypatch, clocks):
    monkeypatch.setattr(tuner, "_BRIEF_PERIOD", 0.001)
    wait, naps = [0], []
    with iter(ENDLESS.map(lambda _: clocks.wait(wait[0]))) as iterator:
        list(itertools.islice(iterator, 100))
        alarm = iterator._iteration.run.alarm
        sleep = alarm.wait
        # Once it would sleep for a second, only the alarm wakes it.
        monkeypatch.setattr(alarm, "wait", lambda s: naps.append(s) or sleep(600 if s > 1 else 0))
        threading.Thread.start(iterator._iteration.tuner)
        until(lambda: naps and naps[-1] > 1)
        assert iterator.stats().stages[-1].parallelism == 1
        wait[0] = 0.1
        next(iterator)
        until(lambda: iterator.stats().stages[-1].parallelism > 1)


@pytest.mark.parametrize("parallelism", [data.AUTOTUNE, 4])
@pytest.mark.parametrize("holds_gil", [True, False])
def test_a_stage_that_holds_the_gil_is_named(parallelism, holds_gil, clocks):
    clocks.is_gil_busy = holds_gil
    with iter(ENDLESS.map(lambda _: clocks.compute(0.01), parallelism=parallelism)) as iterator:
        assert after_rounds(1, iterator, clocks).held_by_gil == holds_gil
        assert ("held by the GIL" in str(iterator.stats())) == holds_gil


def test_a_thread_that_holds_the_gil_makes_another_wake_late():
    done = threading.Event()

    def spin():
        while not done.is_set():
            pass

    threading.Thread(target=spin).start()
    try:
        until(tuner._is_gil_busy)
    finally:
        done.set()


def test_each_stage_has_its_own_costs(clocks):
    dataset = data.from_items(range(40)).map(lambda x: clocks.wait(0.01) or x, parallelism=4)
    dataset = dataset.filter(lambda x: x % 2).map(
        lambda _: clocks.compute(0.004) or np.ones(500), parallelism=1
    )
    with iter(dataset.batch(5)) as iterator:
        list(iterator)
    _, sleeping, halving, computing, batch = stages = iterator.stats().stages
    assert [stage.wall_seconds for stage in stages] == pytest.approx([0, 0.01, 0, 0.004, 0])
    assert [stage.cpu_seconds for stage in stages] == pytest.approx([0, 0, 0, 0.004, 0])
    assert (halving.elements, halving.consumed_per_element) == (20, 2)
    assert (sleeping.parallelism, batch.consumed_per_element) == (4, 5)
    assert (sleeping.name, computing.name) == ("map(<lambda>)", "map(<lambda>) #2")
    assert iterator.stats().bottleneck == sleeping.name
    assert (computing.element_bytes, batch.element_bytes) == (4000, 20_000)


def test_the_real_clocks_tell_waiting_from_computing():
    """Only lower bounds, which no load can break."""

    def compute(_):
        end = time.thread_time() + 0.004
        while time.thread_time() < end:
            pass

    before = tuner._clocks(0)
    with iter(data.from_items([0.01]).map(time.sleep).map(compute)) as iterator:
        list(iterator)
    _, sleeping, computing = iterator.stats().stages
    assert sleeping.wall_seconds >= 0.01 and sleeping.wall_seconds - sleeping.cpu_seconds > 0.009
    assert computing.cpu_seconds >= 0.004
    seconds, cpu, _, _ = np.subtract(tuner._clocks(0), before)
    assert seconds >= 0.014 and cpu >= 0.004


@pytest.mark.parametrize(
    ("buffered", "under_way"),
    [
        (lambda d, make: d.map(make, parallelism=1).prefetch(500), 1),
        (lambda d, make: d.map(lambda x: make(x)[:1], parallelism=1).prefetch(500), 1),
        (
            lambda d, make: d.map(lambda x: SimpleNamespace(x=make(x)), parallelism=1).prefetch(
                500
            ),
            1,
        ),
        (
            lambda d, make: d.map(make, parallelism=1).map(
                lambda _: time.sleep(0.005), parallelism=50
            ),
            1,
        ),
        (lambda d, make: d.map(make, parallelism=3).prefetch(500), 4),
        (lambda d, make: d.interleave(lambda x: map(make, [x]), parallelism=3), 3),
    ],
)
@pytest.mark.parametrize("budget", [0.001, 5])
def test_the_ram_budget_holds_when_elements_suddenly_grow(buffered, under_way, budget):
    """Beside the buffers there are the calls under way, and the element that the consumer has."""
    large, most = weakref.WeakValueDictionary(), []

    def make(x):
        if x < 40:
            return np.zeros(10, np.uint8)
        large[x] = array = np.zeros(1_000_000, np.uint8)
        most.append(len(large))
        return array

    dataset = buffered(data.from_items(range(90)), make).with_options(ram_budget=budget * 1e6)
    assert sum(time.sleep(0.002) or 1 for _ in dataset) == 90
    assert max(most) <= budget + under_way + 2


def test_a_larger_input_foretells_a_larger_result():
    """Each result is 100 times its input, and the inputs suddenly grow 1,000 times."""
    large, most = weakref.WeakValueDictionary(), []

    def decode(encoded):
        decoded = np.zeros(100 * len(encoded), np.uint8)
        if len(encoded) > 100:
            large[id(decoded)] = decoded
            most.append(len(large))
            time.sleep(0.01)
        return decoded

    inputs = data.from_items([100] * 40 + [100_000] * 30).map(np.ones, parallelism=1)
    dataset = inputs.map(decode, parallelism=32).with_options(ram_budget=3e7)
    assert sum(1 for _ in dataset) == 70
    assert max(most) <= 3 + 2


def test_no_call_begins_while_those_under_way_may_fill_the_budget():
    begun, go = [], threading.Event()

    def make(x):
        begun.append(x)
        if x:
            assert go.wait(30)
        else:
            until(lambda: len(begun) == 8)
        return np.zeros(1_000_000, np.uint8)

    dataset = data.from_items(range(20)).map(make, parallelism=8).with_options(ram_budget=5e6)
    with iter(dataset) as iterator:
        next(iterator)
        time.sleep(0.1)
        assert len(begun) == 8
        go.set()
        assert len(list(iterator)) == 19


def test_a_full_buffer_makes_nothing_more():
    made = []
    dataset = ENDLESS.map(lambda x: made.append(x) or np.zeros(1000, np.uint8), parallelism=1)
    with iter(dataset.prefetch(500).with_options(ram_budget=5000)) as iterator:
        next(iterator)
        until(lambda: len(made) == 6)
        time.sleep(0.1)
        assert len(made) == 6


def test_a_shuffle_beyond_the_budget_is_reported():
    with pytest.warns(UserWarning, match="holds more than the ram_budget"):
        assert len(list(ENDLESS.take(50).shuffle(50).with_options(ram_budget=100))) == 50


def test_if_the_tuner_fails_the_data_keep_flowing(monkeypatch):
    monkeypatch.setitem(OPTIMISERS, "hill_climb", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="tuner failed.*ZeroDivisionError"):
        iterator = iter(ENDLESS.map(abs))
        assert not pipeline_threads()
        next(iterator)
        until(lambda: iterator._iteration.tuner.ident and not pipeline_threads())
    assert list(itertools.islice(iterator, 3)) == [1, 2, 3]


def test_available_memory_heeds_the_cgroup(tmp_path):
    files = {
        "memory.max": "9000\n",
        "memory.current": "5000\n",
        "memory.stat": "anon 1\ninactive_file 2000\n",
    }
    files = {f"sys/fs/cgroup/pod/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/pod/app\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 6000

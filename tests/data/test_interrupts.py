"""An interrupt at any instant loses no element, repeats none, and leaves nothing running."""

import signal
import threading
import time
from itertools import islice

import numpy as np
import pytest

import plait
from plait import data
from tests.data.conftest import pipeline_threads, until
from tests.data.test_exits import children
from tests.interrupting import at_each_instant, at_random, on_another_thread


def pair(x):
    return [x, -x]


def nested(x):
    return data.from_items(pair(x)).map(int, parallelism=2)


PIPELINES = {
    "plain": lambda d: d.map(abs, parallelism=1),
    "tuned": lambda d: d.map(lambda x: time.sleep(0) or x).prefetch(),
    "threads": lambda d: d.map(abs, parallelism=3).filter(bool).prefetch(2),
    "unordered": lambda d: d.map(abs, parallelism=3, ordered=False),
    "shuffled": lambda d: d.map(abs, parallelism=2).shuffle(3, seed=0).shard(2, 1),
    "interleaved": lambda d: d.interleave(pair, 2, parallelism=2),
    "interleaved in turn": lambda d: d.prefetch(1).interleave(pair, 2, parallelism=1),
    "nested": lambda d: d.flat_map(nested),
    "cut short": lambda d: d.map(abs, parallelism=2).shuffle(2, seed=0).take(2).repeat(2),
    "bucketed": lambda d: d.bucket_by_length(lambda x: x % 2, [0], 2).unbatch(),
}
every_pipeline = pytest.mark.parametrize("name", PIPELINES)


class Consumer:
    """Reads a pipeline through, and goes on from a checkpoint after each interrupt."""

    def __init__(self, dataset, is_ordered=True):
        self._dataset, self._arranged = dataset, list if is_ordered else sorted
        self._expected = self._arranged(dataset)
        self._found, self._iterator = [], iter(dataset)

    def start_over(self):
        self._iterator.close()
        self._found, self._iterator = [], iter(self._dataset)

    def read(self):
        for element in self._iterator:
            self._found.append(element)

    def read_and_start_over(self):
        self.read()
        assert self._arranged(self._found) == self._expected
        self._iterator, self._found = iter(self._dataset), []

    def resume(self):
        state = self._iterator.state_dict()
        self._iterator.close()
        until(lambda: not pipeline_threads())
        self._iterator.load_state_dict(state)

    def finish(self):
        self.resume()
        self.read()
        assert self._arranged(self._found) == self._expected


def consumer_of(name, length):
    return Consumer(PIPELINES[name](data.from_items(range(length))), name != "unordered")


def at_each_instant_of(name, step):
    consumer = consumer_of(name, 4)
    return at_each_instant(
        consumer.read, before=consumer.start_over, after=consumer.finish, step=step
    )


@every_pipeline
def test_a_checkpoint_is_exact_after_an_interrupt(name):
    assert at_each_instant_of(name, 1 if name == "plain" else 17) > 10


@pytest.mark.long
@every_pipeline
def test_a_checkpoint_is_exact_after_an_interrupt_at_many_more_instants(name):
    assert at_each_instant_of(name, 3) > 50


@pytest.mark.parametrize("signals", [20, pytest.param(300, marks=pytest.mark.long)])
@every_pipeline
def test_random_signals(name, signals):
    consumer = consumer_of(name, 100)
    at_random(consumer.read_and_start_over, signals, 0.003, after=consumer.resume)
    consumer.finish()


@pytest.mark.parametrize("signals", [3, pytest.param(15, marks=pytest.mark.long)])
@pytest.mark.parametrize("parallelism", [1, 2])
def test_random_signals_leave_no_process(parallelism, signals):
    endless = data.from_items(range(10**9)).map(abs, parallelism=parallelism, processes=True)
    found, iterator = [], iter(endless)

    def check():
        iterator.load_state_dict(iterator.state_dict())
        until(lambda: not pipeline_threads() and not children())
        assert found == list(range(len(found)))

    at_random(lambda: found.extend(iterator), signals, 0.6, after=check)


def test_an_interrupted_iteration_never_looks_finished():
    dataset, iterators, found = data.from_items(range(3)).map(abs, parallelism=1), [], []

    def start():
        iterators.append(iter(dataset))
        found.clear()

    def go_on():
        try:
            found.extend(iterators.pop())
        except plait.PlaitError as error:
            assert "go on from a checkpoint" in str(error)
        else:
            assert found == [0, 1, 2]

    at_each_instant(lambda: found.extend(iterators[0]), before=start, after=go_on)


@pytest.mark.parametrize("ending", ["close", "drop", "load"])
def test_an_interrupt_of_the_ending_leaves_no_thread(ending):
    dataset, iterators = data.from_items(range(99)).map(abs, parallelism=2).prefetch(), []
    state = iter(dataset).state_dict()

    def start():
        iterators.append(iter(dataset))
        next(iterators[0])

    def check():
        if ending == "load":
            assert list(iterators[0]) in (list(range(99)), list(range(1, 99)))
        iterators.clear()
        until(lambda: not pipeline_threads())

    actions = {
        "close": lambda: iterators[0].close(),
        "drop": iterators.clear,
        "load": lambda: iterators[0].load_state_dict(state),
    }
    at_each_instant(
        actions[ending],
        before=start,
        after=check,
        step=5 if ending == "load" else 1,
        drops=ending == "drop",
    )


def test_a_handler_may_take_a_checkpoint_and_close_the_iterator():
    dataset = data.from_items(range(10**9)).map(abs, parallelism=2)
    found, seen, iterator = [], [], iter(dataset)

    def handler(number, frame):
        seen.append((iterator.state_dict()["state"] or [0])[0] - len(found))
        if len(seen) == 300:
            signal.setitimer(signal.ITIMER_REAL, 0)
            iterator.close()
        else:
            signal.setitimer(signal.ITIMER_REAL, 1e-4)

    before = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        found.extend(iterator)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert seen == [0] * 300


def test_consumers_on_several_threads_share_one_checkpoint():
    dataset = data.from_items(range(3000)).map(np.int64, parallelism=2)
    iterator, found = iter(dataset), []
    threads = [
        threading.Thread(target=found.extend, args=[islice(iterator, 700)]) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    iterator.load_state_dict(iterator.state_dict())
    assert sorted(found) + on_another_thread(lambda: list(iterator)) == list(range(3000))


def test_a_thread_that_cannot_start_is_an_error(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.warns(UserWarning, match="tuner failed"), pytest.raises(RuntimeError, match="new"):
        list(data.from_items(range(9)).prefetch())

"""The scheduler over a stand-in model, whose logits depend on all that the KV cache holds."""

import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import plait
from plait.ops.kv_cache import PAGE
from plait.tasks.generation.scheduler import Scheduler
from tests.interrupting import at_each_instant

TOKENS = np.random.default_rng(0).integers(1, 1000, 2000).tolist()


class Summing:
    inputs = (SimpleNamespace(name="cache", shape=("pages", PAGE), dtype=np.dtype(np.int64)),)

    def __init__(self):
        self.steps = []

    def run(self, feeds):
        self.steps.append(len(feeds["tokens"]))
        cache = feeds["cache"]
        cache.ravel()[feeds["slots"]] = feeds["tokens"]
        seen = [
            cache[feeds["tables"][feeds["sequences"][at]]].ravel()[: feeds["positions"][at] + 1]
            for at in feeds["wanted"]
        ]
        return {"logits": np.array([[x.sum() % 997] for x in seen])}


def start(scheduler, prompt, count):
    left = iter(range(count - 1, -1, -1))
    return scheduler.run(prompt, lambda x: (token := int(x[0, 0]), token if next(left) else None))


def expected(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(sum(tokens) % 997)
    return tokens[len(prompt) :]


@pytest.fixture
def model():
    return Summing()


def test_streams_join_before_they_are_read_and_a_dropped_one_leaves(model):
    scheduler = Scheduler(model)
    streams = [start(scheduler, TOKENS[n : n + 5], 2) for n in range(9)]
    del streams[8]
    assert list(streams[0]) == expected(TOKENS[:5], 2)
    assert model.steps == [40, 8]
    assert all(stream.is_ready for stream in streams)


def test_prompts_that_arrive_together_share_their_prefix(model):
    scheduler, prompts = Scheduler(model), [[*TOKENS[:700], n, n] for n in range(8)]
    streams = [start(scheduler, prompt, 3) for prompt in prompts]
    assert [list(x) for x in streams] == [expected(prompt, 3) for prompt in prompts]
    assert sum(model.steps) < 700 + 2 * PAGE


def test_short_of_memory_requests_wait_and_only_one_that_cannot_fit_fails(model, monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", str(3.5 * PAGE * 8 / 1e9))
    scheduler = Scheduler(model)
    prompts = [TOKENS[:250], TOKENS[1:251], TOKENS[:900], TOKENS[2:700], TOKENS[:255]]
    streams = [start(scheduler, prompt, 20) for prompt in prompts]
    with pytest.raises(plait.BackendError, match="out of memory: the KV cache"):
        next(streams.pop(2))
    assert [list(x) for x in streams] == [expected(x, 20) for x in prompts if len(x) < 900]


def test_closing_frees_the_cache_and_fails_what_is_unfinished(model):
    scheduler = Scheduler(model)
    next(begun := start(scheduler, [1], 5))
    scheduler.close()
    assert not scheduler.pool.cache.size
    for stream in begun, start(scheduler, [2], 5):
        with pytest.raises(plait.PlaitError, match="closed"):
            next(stream)


def test_an_interrupt_at_any_instant_gives_no_other_request_a_wrong_reply(model):
    scheduler, others, prompt = Scheduler(model), [], TOKENS[:3]

    def check():
        try:
            assert list(others.pop()) == expected(prompt, 3)
        except plait.BackendError as error:
            assert "an interrupt" in str(error)
        assert list(start(scheduler, [*prompt, 7], 2)) == expected([*prompt, 7], 2)
        assert len(scheduler.pool.held()) <= 4

    count = at_each_instant(
        lambda: list(start(scheduler, TOKENS[:4], 1)),
        before=lambda: others.append(start(scheduler, prompt, 3)),
        after=check,
    )
    assert count > 100


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_step_under_way_holds_up_neither_a_forked_child_nor_a_cancellation(model):
    scheduler, run = Scheduler(model), model.run
    entered, leave, found = threading.Event(), threading.Event(), []
    model.run = lambda feeds: (entered.set(), leave.wait(30), run(feeds))[2]
    stream = start(scheduler, [1], 10**6)
    (reader := threading.Thread(target=lambda: found.extend(stream))).start()
    entered.wait(30)
    stream.close()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            model.run = run
            os._exit(list(start(scheduler, [2], 3)) != expected([2], 3))
        finally:
            os._exit(2)
    leave.set()
    reader.join()
    assert (found, os.waitpid(child, 0)[1]) == ([], 0)

"""Errors, and every way in which an iteration can end. Processes too."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter, OrderedDict, UserDict

import numpy as np
import psutil
import pytest

import plait
from plait import data
from tests.data.conftest import pipeline_threads, until

ENDLESS = data.from_items(range(9)).repeat()


def fail_at_seven(x):
    time.sleep(0.002 * (x < 7))
    if x >= 7:
        raise KeyError(x)
    return [x]


def children():
    return [c for c in psutil.Process().children() if "plait.data.remote" in " ".join(c.cmdline())]


@pytest.mark.parametrize(
    "stage",
    [
        lambda d: d.map(fail_at_seven, parallelism=1),
        lambda d: d.map(fail_at_seven, parallelism=8).prefetch(3),
        lambda d: d.map(fail_at_seven, parallelism=8, ordered=False),
        lambda d: d.map(fail_at_seven, parallelism=2, processes=True),
        lambda d: d.filter(fail_at_seven),
        lambda d: d.flat_map(fail_at_seven),
        lambda d: d.interleave(fail_at_seven, 3, parallelism=3),
        lambda d: d.map(fail_at_seven, parallelism=1).interleave(list, 3, parallelism=3),
    ],
)
def test_an_error_comes_in_its_turn_with_its_traceback_and_position(stage):
    found, iterator = [], iter(stage(data.from_items(range(20))))
    with pytest.raises(KeyError, match="7") as caught:
        found.extend(iterator)
    assert sorted(np.ravel(found)) == list(range(7))
    told = "".join(traceback.format_exception(caught.value))
    assert "raise KeyError(x)" in told and "on element 7 of its input" in told
    assert not pipeline_threads() and not children()
    with pytest.raises(plait.PlaitError, match="ended with KeyError"):
        next(iterator)
    again = iter(stage(data.from_items(range(20))))
    again.load_state_dict(iterator.state_dict())
    with pytest.raises(KeyError, match="7"):
        next(again)


@pytest.mark.parametrize("failing", range(9))
@pytest.mark.parametrize(
    "then", [lambda d: d.interleave(lambda x: [x, -x], 4), lambda d: d.shuffle(3, seed=0)]
)
def test_after_a_passing_error_a_checkpoint_loses_and_repeats_nothing(then, failing):
    faults, found = [failing], []
    dataset = then(data.from_items(range(9)).map(lambda x: 1 / 0 if x in faults else x))
    iterator = iter(dataset)
    with pytest.raises(ZeroDivisionError):
        found.extend(iterator)
    assert len(found) >= failing - 3
    faults.clear()
    iterator.load_state_dict(iterator.state_dict())
    assert [*found, *iterator] == list(dataset)


@pytest.mark.parametrize("parallelism", [1, 2])
def test_stop_iteration_from_a_function_is_not_the_end(parallelism):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ENDLESS.map(lambda _: next(iter([])), parallelism=parallelism))


def busy(**options):
    return (
        ENDLESS.map(abs, parallelism=3, **options)
        .interleave(lambda x: [x], 4, parallelism=2)
        .prefetch()
    )


@pytest.mark.parametrize("processes", [False, True])
def test_close_and_break_stop_everything(processes):
    for _ in busy(processes=processes):
        assert len(pipeline_threads()) > 2 and bool(children()) == processes
        break
    until(lambda: not pipeline_threads() and not children())
    iterator = iter(busy(processes=processes))
    next(iterator)
    iterator.close()
    until(lambda: not pipeline_threads() and not children())
    assert not list(iterator)


def test_take_stops_the_stages_before_it():
    iterator = iter(busy().take(2).repeat(20))
    assert len([next(iterator) for _ in range(40)]) == 40
    until(lambda: len(pipeline_threads()) < 8)


@pytest.mark.parametrize("stop", ["close", "ctrl-c"])
@pytest.mark.parametrize("prefetched", [False, True])
def test_a_consumer_that_would_wait_for_ever_is_released(stop, prefetched):
    barren = ENDLESS.filter(lambda x: False)
    iterator = iter(barren.prefetch() if prefetched else barren)
    interrupt = iterator.close if stop == "close" else lambda: os.kill(os.getpid(), signal.SIGINT)
    threading.Timer(0.1, interrupt).start()
    with pytest.raises(StopIteration if stop == "close" else KeyboardInterrupt):
        next(iterator)
    until(lambda: not pipeline_threads())


def test_python_exits_with_calls_under_way_and_needs_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, time, plait\n"
        "def slow(x):\n"
        "    time.sleep(600 * x)\n"
        "    return os.getpid()\n"
        "numbers = plait.data.from_items(range(9))\n"
        "a, b = (iter(numbers.map(slow, parallelism=2, processes=p)) for p in (False, True))\n"
        "next(a), print(next(b))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert not psutil.pid_exists(int(done.stdout))


def test_processes_take_and_give_whole_elements():
    def work(element):
        return {"sum": element[0] + 1, "pid": os.getpid(), "name": (element[1], None)}

    items = [(np.full((300, 300), i, np.float32).T, str(i)) for i in range(8)]
    results = list(data.from_items(items).map(work, processes=True))
    assert [(r["sum"].mean(), r["name"]) for r in results] == [
        (i + 1, (str(i), None)) for i in range(8)
    ]
    assert os.getpid() not in {result["pid"] for result in results}


def test_processes_keep_the_types_of_containers():
    element = UserDict(counts=Counter("aab"), pairs=OrderedDict(x=[np.arange(3)]))
    (result,) = data.from_items([element]).map(lambda e: (type(e).__name__, e), processes=True)
    name, back = result
    assert (name, type(back), type(back["pairs"])) == ("UserDict", UserDict, OrderedDict)
    assert back["counts"].most_common(1) == [("a", 2)]
    assert back["pairs"]["x"][0].tolist() == [0, 1, 2] and back["pairs"]["x"][0].flags.owndata


@pytest.mark.parametrize("stage", ["map", "interleave"])
def test_an_element_that_cannot_be_measured_is_an_error_and_no_hang(stage):
    def circular(x):
        (element := []).append(element)
        return [element]

    with pytest.raises(RecursionError):
        list(getattr(ENDLESS, stage)(circular, parallelism=2))


def test_a_process_that_dies_or_cannot_get_the_function():
    with pytest.raises(plait.BackendError, match="was lost: exit status 3"):
        list(ENDLESS.map(lambda _: os._exit(3), processes=True))
    lock = threading.Lock()
    with pytest.raises(plait.InputError, match="cannot be sent to a process"):
        list(ENDLESS.map(lambda _: lock, processes=True))

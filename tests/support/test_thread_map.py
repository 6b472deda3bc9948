"""Jobs shared among threads."""

import subprocess
import sys
import threading

import pytest

from plait.support.thread_map import thread_map


def test_results_keep_their_order():
    assert thread_map(str, range(50), 4) == list(map(str, range(50)))
    assert thread_map(str, [], 4) == []


def test_the_first_error_is_raised():
    with pytest.raises(ValueError, match="'a'"):
        thread_map(int, "1ab", 3)


def test_a_generator_is_drawn_from_while_its_first_items_are_worked_on():
    begun = threading.Event()

    def items():
        yield 0
        yield begun.wait(60)

    assert thread_map(lambda item: begun.set() or item, items(), 2) == [0, True]


def test_a_generators_error_is_raised():
    with pytest.raises(ValueError, match="'a'"):
        thread_map(str, map(int, "1a2"), 3)


def test_it_needs_no_thread(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert thread_map(int, "123", 3) == [1, 2, 3]


def test_it_works_while_python_exits():
    script = (
        "import atexit; from plait.support.thread_map import thread_map;"
        "atexit.register(lambda: print(thread_map(int, '123', 3)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1, 2, 3]\n"

"""The cache of what depends on a signature."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.runtime.lru import Lru


def test_the_least_recently_used_goes_first():
    cache, made = Lru(2), []
    for key in "abacab":
        cache.get(key, made.append)
    assert made == list("abcb")


def test_one_thread_makes_an_item_and_other_keys_do_not_wait():
    cache, made, started, go_on = Lru(), [], threading.Event(), threading.Event()

    def slowly(key):
        started.set()
        assert go_on.wait(60)
        made.append(key)
        return key.upper()

    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(cache.get, "a", slowly) for _ in range(4)]
        started.wait()
        assert cache.get("b", str.upper) == "B"
        go_on.set()
    assert [each.result() for each in results] == ["A"] * 4 and made == ["a"]


def test_a_failure_is_not_kept():
    cache = Lru()
    with pytest.raises(ValueError):
        cache.get("a", int)
    assert cache.get("a", str.upper) == "A"

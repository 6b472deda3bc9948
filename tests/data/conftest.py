import gc
import threading
import time

import pytest


def pipeline_threads():
    return [each for each in threading.enumerate() if each.name in ("plait-data", "plait-tuner")]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    if pipeline_threads():  # Collecting takes long in a process that has loaded PyTorch.
        gc.collect()
    until(lambda: not pipeline_threads())

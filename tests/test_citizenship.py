"""A model beside the rest of a program: pickled, forked, idle, and given back."""

import multiprocessing
import os
import pickle
import time

import numpy as np
import onnx
import psutil
import pytest

import plait
from plait.support import host_memory
from tests.models import assert_agree, model, noise

W, X = noise(256, 256) / 16, noise(300, 256)
SOURCE = model("y = Tanh(x @ W) @ W", x="float32[n,256]", W=W)
SETTINGS = [{}, {"workers": 1}, {"backends": ["onnxruntime"]}, {"backends": ["openvino"]}]


def check(loaded):
    assert_agree([loaded(X)], [np.tanh(X @ W) @ W])


def in_child(method, function, *arguments):
    child = multiprocessing.get_context(method).Process(target=function, args=arguments)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("options", [*SETTINGS, {"cache_dir": False, "batch_size": 7}])
def test_a_model_pickles(options):
    with plait.load(SOURCE, **options) as loaded, pickle.loads(pickle.dumps(loaded)) as copy:
        loaded.close()
        check(copy)
        assert copy._origin.options == plait.load(SOURCE, **options)._origin.options
    with pytest.raises(plait.PlaitError, match="closed"):
        pickle.dumps(loaded)


def test_a_file_pickles_by_name_and_may_not_change(tmp_path, cache):
    onnx.save(SOURCE, path := tmp_path / "model.onnx")
    pickled = pickle.dumps(plait.load(path))
    assert len(pickled) < 1000
    onnx.save(model("y = Neg(x)", x="float32[n,256]"), path)
    check(pickle.loads(pickled))
    cache.clear()
    with pytest.raises(plait.ModelError, match="has changed since it was loaded"):
        pickle.loads(pickled)


@pytest.mark.parametrize(("threads", "expected"), [(None, 5), (3, 3)])
def test_an_unpickled_model_follows_its_new_process(monkeypatch, threads, expected):
    pickled = pickle.dumps(plait.load(SOURCE, threads=threads))
    monkeypatch.setattr("plait.support.options.allowed_threads", lambda: 5)
    assert pickle.loads(pickled)._origin.options.threads == expected


@pytest.mark.parametrize("options", [*SETTINGS, {"batch_size": 150}])
def test_a_model_works_on_both_sides_of_a_fork(options):
    with plait.load(SOURCE, threads=2, **options) as loaded:
        check(loaded)
        in_child("fork", lambda: (check(loaded), loaded.close()))
        check(loaded)


@pytest.mark.parametrize("options", SETTINGS)
def test_an_idle_model_uses_no_cpu(options):
    def used():
        processes = [psutil.Process(), *psutil.Process().children()]
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    with plait.load(SOURCE, threads=2, **options) as loaded:
        loaded(X)
        time.sleep(0.3)
        before = used()
        time.sleep(0.5)
        assert used() - before < 0.05


def resident():
    return psutil.Process(os.getpid()).memory_info().rss


def test_the_memory_of_one_huge_call_is_returned():
    source = model("y = ReduceMax(Softmax(x @ W, axis=0))", x="float32[n,256]", W=W)
    loaded, huge = plait.load(source), np.ones((100_000, 256), np.float32)
    loaded(X)
    before = resident()
    loaded(huge)
    assert resident() - before > 90e6
    for _ in range(2 * host_memory.REVIEW_PERIOD + 2):
        loaded(X[:2])
    assert resident() - before < 20e6

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait.runtime.program import Program
from tests.models import model
from tests.tflite_models import FIRST, counter

ONE = {"index": np.zeros((1, 1), np.int32)}


def count(loaded, **choices):
    """How many calls the model has seen, this one included."""
    return loaded.run(ONE, **choices)["total"].item() - FIRST


@pytest.fixture(params=[0, 2], ids=["here", "workers"])
def loaded(request):
    with plait.load(counter(), workers=request.param, strict=True) as loaded:
        yield loaded


@pytest.fixture
def held_up(monkeypatch):
    """A model whose turn another thread has, until the event is set."""
    loaded, run = plait.load(counter()), Program.run
    has_begun, may_end = threading.Event(), threading.Event()

    def slowly(*arguments):
        has_begun.set()
        may_end.wait(60)
        return run(*arguments)

    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(Program, "run", slowly)
            pool.submit(count, loaded)
            assert has_begun.wait(60)
        yield loaded, may_end
        may_end.set()


def test_only_a_call_that_succeeds_moves_the_state(loaded):
    assert loaded.stateful
    assert [spec.name for spec in loaded.inputs + loaded.outputs] == ["index", "total"]
    assert count(loaded) == 1
    loaded([[0]])[...] = -1  # The result is the next state too, but must not share its memory.
    with pytest.raises(plait.InputError, match="99"):
        loaded([[99]])
    with pytest.raises(plait.DeadlineError):
        count(loaded, timeout=0)
    assert count(loaded, timeout=60) == 3
    loaded.reset()
    assert count(loaded) == 1


def test_reports_see_the_present_state_and_leave_it(loaded):
    count(loaded)
    loaded.warmup(ONE)
    assert "never split, since the model keeps state" in str(loaded.explain(ONE))
    for expected in [{"step": 1, "total": FIRST + 2}, {"step": 1}]:
        seen = {}
        loaded.profile(ONE, on_tensor=seen.__setitem__, tensors=list(expected))
        assert {name: seen[name].item() for name in expected} == expected
    assert count(loaded) == 2


def test_every_tensor_but_the_handles_can_be_watched(loaded):
    seen = {}
    loaded.profile(ONE, on_tensor=seen.__setitem__)
    assert [tensor.item() for tensor in seen.values()] == [FIRST, 1, FIRST + 1]


def test_measured_placement_leaves_the_state():
    loaded = plait.load(counter(), backends=["cpu", "reference"], placement="measured")
    assert count(loaded) == 1
    loaded.warmup(ONE)
    assert count(loaded) == 2


def test_threads_take_turns(loaded):
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda n: count(loaded, timeout=60 if n % 2 else None), range(400))
        assert sorted(counts) == list(range(1, 401))


def test_the_wait_for_a_turn_can_time_out(held_up):
    loaded, may_end = held_up
    with pytest.raises(plait.DeadlineError):
        count(loaded, timeout=0.02)
    may_end.set()
    assert count(loaded) == 2


def test_a_call_under_way_does_not_undo_a_reset(held_up):
    loaded, may_end = held_up
    threading.Timer(0.05, may_end.set).start()
    loaded.reset()
    assert count(loaded) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_the_parents_thread(held_up):
    loaded, _ = held_up
    if not (child := os.fork()):
        try:
            os._exit(int(count(loaded, timeout=20)))
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_the_state_outlives_a_worker():
    with plait.load(counter(), workers=1) as loaded:
        count(loaded)
        process = loaded._workers._posts[0].process
        os.kill(process.pid, signal.SIGKILL)
        assert count(loaded) == 2
        assert loaded._workers._posts[0].process is not process


def test_a_copy_goes_its_own_way_from_the_present_state():
    loaded = plait.load(counter())
    count(loaded)
    copy = pickle.loads(pickle.dumps(loaded))
    assert [count(copy), count(copy), count(loaded)] == [2, 3, 2]
    copy.reset()
    assert count(copy) == 1


def test_a_start_from_the_cache_has_the_first_state(monkeypatch):
    first = plait.load(counter())
    count(first)
    monkeypatch.delattr("plait.compiler.pipeline.compile_module")
    second = plait.load(counter())
    assert [count(second), count(second), count(first)] == [1, 2, 2]


def test_there_is_no_other_batch():
    with pytest.raises(plait.InputError, match="no other batch, since the model keeps state"):
        plait.load(counter())([[0], [0]])
    with pytest.raises(plait.InputError, match="batch_axes cannot be used"):
        plait.load(counter(), batch_axes=0)
    with pytest.warns(match="batch_size has no effect, since the model keeps state"):
        plait.load(counter(), batch_size=4)


def test_reset_is_harmless_without_state():
    loaded = plait.load(model("y = Neg(x)", x="float32[1]"))
    loaded.reset()
    assert (loaded.stateful, loaded([1.0]).item()) == (False, -1)

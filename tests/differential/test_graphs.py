"""A few hundred of the seeds, and proof that the comparison would notice a fault."""

import os
import signal
import time
from contextlib import closing

import numpy as np
import pytest

import plait
from plait import ops
from plait.backends.cpu.executable import CpuExecutable
from plait.backends.cpu.kernels.elementwise import LOWERINGS
from tests.differential import comparison, damage
from tests.differential.case import Case, Settings, Step, Tensor
from tests.differential.comparison import compare, compare_seed
from tests.differential.generator import generate
from tests.differential.sandbox import Sandbox
from tests.differential.shrinking import shrunk
from tests.models import noise


@pytest.fixture(scope="module")
def sandbox():
    with closing(Sandbox()) as started:
        yield started


def failures(sandbox, check, seeds):
    return {seed: complaint for seed in seeds if (complaint := sandbox.run(check, seed))}


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 200, 25))
def test_random_graphs(sandbox, first):
    assert not failures(sandbox, compare_seed, range(first, first + 25))


@pytest.mark.long
@pytest.mark.parametrize(
    ("check", "count"),
    [(damage.damaged_tflite, 40), (damage.damaged_cache, 3), (damage.damaged_checkpoint, 40)],
)
def test_damaged_files(sandbox, check, count):
    assert not failures(sandbox, check, range(count))


def test_damaged_files_reach_the_kernels_and_a_fault_there_is_noticed(monkeypatch):
    monkeypatch.setattr(CpuExecutable, "_run", lambda *_: 1 / 0)
    with pytest.raises(plait.BackendError, match="ZeroDivisionError"):
        for seed in range(3):
            damage.damaged_tflite(seed)


def chain(*expressions):
    """Each step may read the input v0, the weights W0 and the earlier steps' results."""
    values = [Tensor(f"v{i}", "float32", (9, 40)) for i in range(len(expressions) + 1)]
    steps = (Step(f"{y} = {text}", (y,)) for y, text in zip(values[1:], expressions, strict=True))
    weights = {"W0": noise(40, 40) / 6}
    return Case((values[0],), weights, tuple(steps), (values[-1],), Settings(threads=2))


@pytest.mark.parametrize(
    ("expression", "fault"),
    [
        ("Transpose(v0)", lambda y: np.nextafter(y, np.inf)),
        ("Exp(v0)", lambda y: y * (1 + 5e-6)),
        ("v0 @ W0", lambda y: y + 2e-5),
        ("Softmax(v0 @ W0)", lambda y: y * (1 + 5e-5)),
        ("Log(-1.0 * Abs(v0))", lambda y: np.inf),
        ("Tanh(v0)", lambda y: np.nan),
        ("ArgMax(v0 @ W0)", lambda y: y + 1),
        ("MatMulInteger(Cast(v0 * 9.0, to=INT8), Cast(W0 * 99.0, to=INT8))", lambda y: y + 1),
    ],
)
def test_a_small_fault_in_one_element_is_noticed(monkeypatch, expression, fault):
    run_guarded = comparison.run_guarded

    def run_faultily(*arguments):
        results = run_guarded(*arguments)
        results["v1"][0, 3] = fault(results["v1"][0, 3])
        return results

    assert compare(chain(expression)) is None
    monkeypatch.setattr(comparison, "run_guarded", run_faultily)
    assert "1 of " in compare(chain(expression))


def test_rounding_that_is_magnified_is_no_fault():
    assert compare(chain("v0 @ W0", "Floor(v1 * 1e6)", "Sin(v2) / (Tanh(v1) - 1.0)")) is None


def test_a_faulty_kernel_is_found_and_its_case_is_shrunk(monkeypatch):
    monkeypatch.setitem(LOWERINGS, ops.Tanh, LOWERINGS[ops.Erf])
    case = shrunk(chain("v0 @ W0", "Tanh(v1)", "Softmax(v2)", "v3 + v0"), compare)
    assert [step.text for step in case.steps] == ["v2 = Tanh(v1)"]
    assert (case.weights, case.settings) == ({}, Settings(calls=(0,)))


def test_a_seed_gives_the_same_model_in_any_process(sandbox):
    assert all(sandbox.run(generate, seed).model() == generate(seed).model() for seed in range(9))


def test_the_run_goes_on_after_a_crash_or_a_hang():
    with closing(Sandbox(seconds=1)) as sandbox:
        assert sandbox.run(signal.raise_signal, signal.SIGKILL) == "crash: exit code -9"
        assert sandbox.run(time.sleep, 9).startswith("hang:")
        assert sandbox.run(os.getppid) == os.getpid()

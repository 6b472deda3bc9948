from types import SimpleNamespace

import numpy as np
import pytest

from plait.backends.cpu import CpuBackend
from tests import conformance
from tests.conformance import Level, Outcome
from tests.models import model, noise

X = noise(3)


@pytest.mark.long
def test_onnx_node_cases(each_text_compiled_once):
    """One test, so that the cases are generated once and the counts are of them all."""
    summary, problems = conformance.run_all()
    assert not problems, "\n".join([summary, *problems])


def level(source, given, expected):
    sets = [([given], [expected])]
    case = SimpleNamespace(name="case", model=source, data_sets=sets, rtol=1e-3, atol=1e-7)
    return conformance.judge(case).level


@pytest.mark.parametrize("wrong", [-X * 1.01, -X[None], -X.astype("f8"), X * np.nan, [-X], None])
def test_a_wrong_result_fails(wrong):
    assert level(model("y = Neg(x)", x="float32[3]"), X, wrong) == Level.FAILS


def test_the_levels_are_told_apart(monkeypatch):
    negation = model("y = Neg(x)", x="float32[3]")
    assert level(negation, X, -X) == Level.COMPILED
    monkeypatch.setattr(CpuBackend, "supports", lambda self, node: "it refuses")
    assert level(negation, X, -X) == Level.LOWERED
    determinant = model("y = Det(x)", x="float32[1, 1]")
    assert level(determinant, np.float32([[2]]), np.array(2, np.float32)) == Level.PASSES


def test_the_list_of_failures_must_be_exact():
    passes, fails = Outcome(Level.PASSES), Outcome(Level.FAILS, "wrong")
    outcomes = {"fine": passes, "known": fails, "new": fails, "mended": passes}
    problems = conformance.surprises(outcomes, dict.fromkeys(["known", "mended", "gone"], "why"))
    assert [problem.split()[0] for problem in problems] == ["new", "mended", "gone"]
    assert len(list(conformance.shortfalls(outcomes))) == 3

"""Runs ONNX's own node cases through `plait.load(...).run`, and counts how each one passes."""

import sys
import warnings
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import plait
from tests.expected_failures import EXPECTED_FAILURES, RANDOM

FALLBACK_WARNING = "reference backend"


class Level(IntEnum):
    """Each includes those before it."""

    FAILS = 0
    PASSES = 1
    LOWERED = 2
    COMPILED = 3


GOALS = {
    Level.PASSES: ("pass", 2184),  # 98% of 2,228
    Level.LOWERED: ("pass without onnx.reference", 1900),
    Level.COMPILED: ('pass with backends=["cpu"], strict=True', 1500),
}


@dataclass(frozen=True)
class Outcome:
    level: Level
    failure: str = ""


def node_cases():
    # ONNX computes them as they are imported, overflows and all.
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def judge(case):
    """One compilation tells all three levels, since `strict` refuses just what otherwise warns."""
    spy = mock.patch.object(
        ReferenceEvaluator, "run", autospec=True, side_effect=ReferenceEvaluator.run
    )
    with spy as evaluator, warnings.catch_warnings(record=True, action="always") as caught:
        try:
            _check(case)
        except Exception as error:
            return Outcome(Level.FAILS, f"{type(error).__name__}: {' '.join(str(error).split())}")
    if evaluator.called:
        return Outcome(Level.PASSES)
    fell_back = any(FALLBACK_WARNING in str(warning.message) for warning in caught)
    return Outcome(Level.LOWERED if fell_back else Level.COMPILED)


def _check(case):
    with TemporaryDirectory() as folder:
        # The second comes from the cache.
        models = [plait.load(case.model, backends=["cpu"], cache_dir=folder) for _ in range(2)]
        assert any(Path(folder, "programs").iterdir()), "it was not cached"
    for model in models:
        for inputs, outputs in case.data_sets:
            names = (spec.name for spec in model.inputs)
            results = model.run(dict(zip(names, _plain(inputs), strict=True)))
            _assert_match(list(results.values()), _plain(outputs), case)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _assert_match(found, expected, case):
    if expected is None:
        assert found is None, "expected no value"
    elif isinstance(expected, list):
        assert isinstance(found, list), "expected a sequence"
        for pair in zip(found, expected, strict=True):
            _assert_match(*pair, case)
    else:
        _assert_close(found, np.asarray(expected), case)


def _assert_close(found, expected, case):
    expected = expected.astype(object) if expected.dtype.kind == "U" else expected
    form, wanted = ((array.dtype, array.shape) for array in (found, expected))
    assert form == wanted, f"expected {wanted}, found {form}"
    if case.name in RANDOM:
        return
    if expected.dtype.kind in "biuO":
        np.testing.assert_array_equal(found, expected)
        return
    # ONNX's own runner allows bfloat16 the same two units in the last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(found.astype(wide), expected.astype(wide), rtol, case.atol)


def counts(outcomes):
    """A random case counts as a failure, since only its types and shapes can be checked."""
    levels = [outcome.level for name, outcome in outcomes.items() if name not in RANDOM]
    return {goal: sum(level >= goal for level in levels) for goal in GOALS}


def summary(outcomes):
    total = len(outcomes)
    return "\n".join(
        f"{count:,} of {total:,} ({count / total:.1%}) {GOALS[level][0]}"
        for level, count in counts(outcomes).items()
    )


def surprises(outcomes, expected_failures):
    for name, outcome in outcomes.items():
        if outcome.failure and name not in expected_failures:
            yield f"{name} fails: {outcome.failure[:300]}"
        if not outcome.failure and name in expected_failures:
            yield f"{name} passes, but is listed as failing"
    for name in expected_failures.keys() - outcomes.keys():
        yield f"{name} is listed as failing, but there is no such case"


def shortfalls(outcomes):
    for level, count in counts(outcomes).items():
        title, goal = GOALS[level]
        if count < goal:
            yield f"only {count:,} {title}, and {goal:,} must"


def run_all():
    """A summary, and all that is wrong."""
    outcomes = {case.name: judge(case) for case in node_cases()}
    return summary(outcomes), [*surprises(outcomes, EXPECTED_FAILURES), *shortfalls(outcomes)]


if __name__ == "__main__":
    report, problems = run_all()
    print(report)
    sys.exit("\n".join(problems) or None)

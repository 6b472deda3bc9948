"""The cache's key covers the code that shapes a program, and a program names no other."""

import pkgutil
from pathlib import Path

import pytest

import plait
from plait.loading.serialisation import Encoder, Unstorable, decode
from plait.support import code_digest

ROOT = Path(plait.__file__).parent
HASHED = {file.relative_to(ROOT).parts[0] for file in code_digest._sources()}
OTHERS = sorted({each.name for each in pkgutil.iter_modules([str(ROOT)])} - HASHED)


def test_every_part_that_is_left_out_of_the_key_is_known():
    above = ["__main__", "cli", "data", "model", "onnx_backend", "ort", "ray", "tasks", "tools"]
    assert [*above, "torch"] == OTHERS


@pytest.mark.parametrize("module", ["plait", *(f"plait.{name}" for name in OTHERS)])
def test_nothing_outside_the_key_can_be_named(module):
    with pytest.raises(Unstorable):
        Encoder({}).encode(type("Model", (), {"__module__": module})())
    with pytest.raises(ValueError, match="not among the code"):
        decode([["name", module, "Model"]], [], {})


def test_public_classes_that_programs_hold_can_be_named():
    held, encoder = [plait.InputError, plait.TensorSpec("x", None, (1, "n"))], Encoder({})
    encoder.encode(held)
    assert decode(encoder.rows, [], {}) == held

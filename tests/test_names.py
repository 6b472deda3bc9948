"""Names from a model stay text, wherever they are shown or compiled."""

import numpy as np
import pytest

import plait
from tests.models import AWKWARD_NAME, assert_agree, awkwardly_named, model, noise


def test_no_name_reaches_the_generated_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_DUMP", str(tmp_path))
    x = noise(3, 5)
    assert_agree([plait.load(awkwardly_named(), strict=True)(x)], [-np.abs(x)])
    code = [file.read_text() for file in tmp_path.iterdir() if file.suffix != ".txt"]
    assert code
    assert not any("awkward" in text for text in code)


def test_errors_show_escape_sequences_as_text():
    source = model("y = Neg(x)", x="float32[2]")
    source.graph.node[0].op_type = AWKWARD_NAME
    with pytest.raises(plait.UnsupportedError, match=r"awkward\\x1b\[2J\\x9b.*\\r\\n; "):
        plait.load(source)


def test_the_name_of_a_size_starts_no_line():
    source = model("y = x + z", x="float32[n]", z="float32[n]")
    for each in source.graph.input:
        each.type.tensor_type.shape.dim[0].dim_param = AWKWARD_NAME
    with pytest.raises(plait.InputError, match="awkward") as raised:
        plait.load(source)(noise(2), noise(3))
    assert "\n" not in str(raised.value)

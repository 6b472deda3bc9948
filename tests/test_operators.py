"""Runs the table of op cases on every backend."""

import pytest

import plait
from plait.formats.onnx.operators import operator_names
from tests.cases import CASES, DECLARATIONS
from tests.models import assert_agree


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:these nodes run on")
@pytest.mark.parametrize("declaration", DECLARATIONS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, declaration, backend):
    model = plait.load(case.model(declaration), backends=[backend], strict=not case.falls_back)
    feeds = {name: array.copy() for name, array in case.feeds.items()}
    assert_agree(model.run(feeds).values(), case.expected())
    assert all(feeds[name].tobytes() == array.tobytes() for name, array in case.feeds.items())


def test_every_imported_operator_has_a_case():
    covered = {node.op_type for case in CASES for node in case.model().graph.node}
    assert covered == set(operator_names())

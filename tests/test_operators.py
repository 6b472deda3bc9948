"""Runs the table of op cases on every backend."""

import pytest

import plait
from plait.backends.cpu.target import host_targets
from plait.formats.onnx.catalogue import full_name
from plait.formats.onnx.operators import operator_names
from tests.cases import CASES, DECLARATIONS
from tests.models import assert_agree

# Symbolic sizes reach the most code, so they run on every instruction set.
BEST, *LOWER = (f"cpu-{target.name}" for target in host_targets())
SETTINGS = [
    *((declaration, backend) for declaration in DECLARATIONS for backend in ("reference", BEST)),
    *(("symbolic", backend) for backend in LOWER),
]


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:these nodes run on")
@pytest.mark.parametrize(("declaration", "backend"), SETTINGS, indirect=["backend"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, declaration, backend):
    model = plait.load(case.model(declaration), backends=[backend], strict=not case.falls_back)
    feeds = {name: array.copy() for name, array in case.feeds.items()}
    assert_agree(model.run(feeds).values(), case.expected())
    assert all(feeds[name].tobytes() == array.tobytes() for name, array in case.feeds.items())


# These take subgraphs or boxes, or are random, and have tests of their own.
APART = ("If", "Loop", "Scan", "Sequence", "Optional", "ZipMap", "Random", "Multinomial")


def test_every_imported_operator_has_a_case():
    covered = {full_name(node) for case in CASES for node in case.model().graph.node}
    untested = set(operator_names()) - covered
    assert not {name for name in untested if not any(word in name for word in APART)}

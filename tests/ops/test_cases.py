"""Runs the table of op cases on every backend."""

import re
from pathlib import Path

import onnx
import pytest

import plait
from plait.backends.cpu.target import host_targets
from plait.frontends.onnx.catalogue import full_name
from plait.frontends.onnx.operators import operator_names
from tests.cases import CASES, DECLARATIONS
from tests.differential.moves import classical
from tests.frontends.onnx import test_microsoft_quantised as quantised
from tests.models import assert_agree

# Symbolic sizes reach the most code, so they run on every instruction set.
BEST, *LOWER = (f"cpu-{target.name}" for target in host_targets())
SETTINGS = [
    *((declaration, "reference") for declaration in DECLARATIONS),
    ("static", BEST),
    ("symbolic", BEST),
    pytest.param("shared", BEST, marks=pytest.mark.long),
    *(pytest.param("symbolic", backend, marks=pytest.mark.long) for backend in LOWER),
]


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:these nodes run on")
@pytest.mark.parametrize(("declaration", "backend"), SETTINGS, indirect=["backend"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, declaration, backend):
    if case.opset > onnx.defs.onnx_opset_version():
        pytest.skip("the installed onnx is older than this opset")
    model = plait.load(
        case.model(declaration), backends=[backend], strict=not case.falls_back, cache_dir=False
    )
    feeds = {name: array.copy() for name, array in case.feeds.items()}
    assert_agree(model.run(feeds).values(), case.expected())
    assert all(feeds[name].tobytes() == array.tobytes() for name, array in case.feeds.items())


# These take subgraphs or boxes, or are random, and have tests of their own.
APART = ("If", "Loop", "Scan", "Sequence", "Optional", "ZipMap", "Random", "Multinomial")
IMPORTER_TESTS = Path(__file__).parents[1] / "frontends" / "onnx"
OTHER_KINDS = ("strings", "maps", "ml_operators", "long_tail", "contrib", "saved_graphs")


def test_every_imported_operator_has_a_case():
    covered = {full_name(node) for case in CASES for node in case.model().graph.node}
    # These may be a step from ONNX Runtime's kernels, which the table does not allow.
    calls = " ".join([*quantised.BYTES, *(call for call, _ in quantised.FLOATS)])
    covered |= {f"com.microsoft.{name}" for name in re.findall(r"(\w+)\(", calls)}
    # Text, maps and the like do not fit the table.
    files = [IMPORTER_TESTS / f"test_{name}.py" for name in OTHER_KINDS] + [
        Path(classical.__file__)
    ]
    words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    untested = {
        name for name in set(operator_names()) - covered if name.split(".")[-1] not in words
    }
    assert not {name for name in untested if not any(word in name for word in APART)}

"""The table of op cases, against the reference backend."""

import pytest

import plait
from tests.cases import CASES
from tests.models import assert_agree


@pytest.mark.filterwarnings("ignore:these nodes run on")
@pytest.mark.parametrize("number", range(len(CASES)), ids=lambda number: str(CASES[number]))
def test_case(gpu, number):
    case = CASES[number]
    source = case.model(("symbolic", "static")[number % 2])
    expected = plait.load(source, backends=["reference"], cache_dir=False).run(case.feeds)
    model = plait.load(source, backends=["cuda"], cache_dir=False)
    assert_agree(model.run(case.feeds).values(), expected.values())

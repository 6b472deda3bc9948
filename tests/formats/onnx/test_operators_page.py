"""The table of operators in the docs matches the importer."""

from plait.formats.onnx.operators import operator_names
from scripts import list_operators


def test_the_page_is_current():
    found = list_operators.PAGE.read_text(encoding="utf-8")
    assert found == list_operators.render(), "run `python scripts/list_operators.py`"


def test_every_note_is_about_an_imported_operator():
    assert set(list_operators.NOTES) <= set(operator_names())

"""The table of operators in the docs matches the importer."""

from scripts import list_operators


def test_the_page_is_current():
    found = list_operators.PAGE.read_text(encoding="utf-8")
    assert found == list_operators.render(), "run `python scripts/list_operators.py`"

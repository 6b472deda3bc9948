"""Columns that are carried over from the input, and cells that are empty."""

import csv
import datetime
import json
import tracemalloc
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plait.tasks.batch_job import kept
from plait.tasks.text import text_job
from tests.cli.text_models import save_embedding, save_tokenizer

RUN = "run model.onnx --pool mean --column body --overwrite"
FORMATS = ["parquet", "jsonl", "csv", "tsv", "npz"]


@pytest.fixture(autouse=True)
def files(plait):
    """A text's vector is the mean of its digits."""
    save_tokenizer(list("0123456789"), "0")
    save_embedding(np.arange(10, dtype=np.float32)[:, None])


def written(suffix):
    path = Path(f"out.{suffix}")
    if suffix == "parquet":
        return pq.read_table(path).to_pydict()
    if suffix == "npz":
        return {name: array.tolist() for name, array in np.load(path).items()}
    with path.open(encoding="utf-8-sig", newline="") as file:
        dialect = "excel" if suffix == "csv" else "excel-tab"
        rows = list(
            map(json.loads, file) if suffix == "jsonl" else csv.DictReader(file, dialect=dialect)
        )
    return {name: [row[name] for row in rows] for name in rows[0]}


def save_json(*rows):
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("suffix", FORMATS)
def test_cells_stay_with_their_rows_across_windows_and_a_resume(plait, monkeypatch, suffix):
    monkeypatch.setattr(text_job, "WINDOW_ROWS", 4)
    monkeypatch.setattr(kept, "CHUNK_ROWS", 3)
    lines = [f"{n:03},{f'{n} ' * (1 + n % 3)}, x{n} " for n in range(10)]
    lines[2], lines[9] = "002,, x2 ", "009,9,x,surplus"
    Path("in.csv").write_text("\n".join(["ID,body,note", *lines]))
    command = f"{RUN} in.csv -o out.{suffix} --keep id"
    assert "line 11 has 4 cells" in plait.error(command)
    assert "Resuming after 8" in plait(f"{command} --keep note --resume --skip-errors").err
    table = written(suffix)
    assert list(table) == ["ID", "note", "line", "text", "error", "y"]
    mark = "'" if suffix in ("csv", "tsv") else ""
    assert table["ID"][:9] == [f"{mark}{n:03}" for n in range(9)]
    assert table["note"][:9] == [f" x{n} " for n in range(9)]
    assert not table["ID"][9]
    found = [np.nan if y in (None, "") else float(np.ravel(y)[0]) for y in table["y"]]
    np.testing.assert_allclose(found, [0, 1, np.nan, 3, 4, 5, 6, 7, 8, np.nan])


def test_parquet_keeps_its_types(plait, monkeypatch):
    monkeypatch.setattr(kept, "CHUNK_ROWS", 1)
    columns = {
        "id": pa.array([2**63 + 1, None], pa.uint64()),
        "at": pa.array([10**18 + 1, None], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2024, 2, 3), None],
        "price": [Decimal("3.50"), None],
        "share": pa.array([0.1, None], pa.float32()),
        "raw": [b"\xff", None],
        "tags": [[{"k": 1}], None],
        "body": ["1", None],
    }
    source = pa.table(columns | {"kind": pa.array(["a", "b"]).dictionary_encode()})
    pq.write_table(source, "in.parquet", row_group_size=1)
    for suffix in FORMATS:
        plait(f"{RUN} in.parquet --keep all -o out.{suffix}")
    assert pq.read_table("out.parquet", columns=[*columns]) == pq.read_table(
        "in.parquet", columns=[*columns]
    )
    assert written("parquet")["kind"] == ["a", "b"]
    first = [cells[0] for cells in written("jsonl").values()][:7]
    at = "2001-09-09 01:46:40.000000001Z"
    assert first == [2**63 + 1, at, "2024-02-03", "3.50", 0.1, "/w==", [{"k": 1}]]
    assert written("csv")["id"] == [f"'{2**63 + 1}", ""]
    assert written("npz")["id"] == [str(2**63 + 1), ""]


def test_parquet_files_whose_columns_differ(plait):
    for name, value in {"a": pa.array([1], pa.int8()), "b": [2**40], "c": ["x"]}.items():
        pq.write_table(pa.table({"id": value, "body": ["1"], name: [True]}), f"{name}.parquet")
    plait(f"{RUN} a.parquet b.parquet --keep * -o out.parquet")
    assert [written("parquet")[n] for n in ("id", "a")] == [[1, 2**40], [True, None]]
    assert "string in 'c.parquet'" in plait.error(f"{RUN} a.parquet c.parquet --keep id -o o.csv")


def test_json_keeps_its_types(plait, monkeypatch):
    monkeypatch.setattr(kept, "CHUNK_ROWS", 1)
    columns = {
        "id": [2**60 + 1, 2],
        "n": [1, 2.5],
        "meta": [{"a": [], "b": None}, {"a": [1], "b": "x"}],
        "late": [None, True],
        "mixed": ["007", 7],
        "huge": [2**60 + 1, 0.5],
        "bare": [{}, {}],
    }
    rows = [{k: v[i] for k, v in columns.items() if v[i] is not None} for i in (0, 1)]
    save_json(*(row | {"body": "1"} for row in rows))
    plait(f"{RUN} in.jsonl --keep all -o out.jsonl")
    assert {name: written("jsonl")[name] for name in columns} == columns
    assert "Kept 'mixed' as text" in plait(f"{RUN} in.jsonl --keep all -o out.parquet").err
    as_text = {"mixed": ["007", "7"], "huge": [str(2**60 + 1), "0.5"], "bare": ["{}", "{}"]}
    assert {name: written("parquet")[name] for name in columns} == columns | as_text
    plait(f"{RUN} in.jsonl --keep id --keep late -o out.npz")
    assert [written("npz")[name] for name in ("id", "late")] == [columns["id"], ["", "true"]]
    assert "no column 'di' among" in plait.error(f"{RUN} in.jsonl --keep di -o out.csv")


@pytest.mark.parametrize("value", ['"\\ud800"', "[" * 600 + "]" * 600])
def test_a_value_that_no_format_holds_spoils_only_its_row(plait, value):
    Path("in.jsonl").write_text(f'{{"body": "1", "id": {value}}}\n{{"body": "2", "id": "b"}}')
    plait(f"{RUN} in.jsonl --keep id --skip-errors -o out.parquet")
    assert (written("parquet")["id"], written("parquet")["y"]) == ([None, "b"], [None, [2]])


def test_names_that_clash(plait):
    Path("in.csv").write_text(",y,input_y,line,text,body,all,body2,body2,\n0,a,b,c,d,1,e,f,g,\n")
    assert "Kept 'line' as 'input_line'" in plait(f"{RUN} in.csv --keep * -o out.jsonl").err
    names = (
        "column_1 input_input_y input_y input_line input_text body all body2 body2_9 line text y"
    )
    assert list(written("jsonl")) == names.split()
    assert [cells[0] for cells in written("jsonl").values()] == [*"0abcd1efg", 2, "1", [1]]
    plait(f"{RUN} in.csv --keep all -o out.jsonl")
    assert list(written("jsonl")) == ["all", "line", "text", "y"]
    plait(f"{RUN.replace('body', 'text')} in.csv --keep text -o out.jsonl")
    assert list(written("jsonl")) == ["line", "text", "y"]
    assert "no column 'id'" in plait.error(f"{RUN} in.csv --keep id -o out.jsonl")


def test_kept_cells_do_not_gather_in_memory(plait):
    Path("in.csv").write_text("body,page\n" + f"1,{'x' * 100_000}\n" * 150)
    plait(f"{RUN} in.csv -o out.jsonl")
    tracemalloc.start()
    try:
        plait(f"{RUN} in.csv --keep page -o out.jsonl")
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()
    assert Path("out.jsonl").stat().st_size > 15e6


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_column_of_only_empty_cells_is_written_with_its_types(plait, suffix):
    save_json({"id": 1, "body": None}, {"id": 2, "body": " "})
    printed = plait(f"{RUN} in.jsonl --keep id -o out.{suffix}").err
    assert "2 of 2 rows with an empty cell" in printed and "check --column" in printed
    assert list(written(suffix)) == ["id", "line", "text", "y"]
    assert all(not y or np.isnan(y) for y in written(suffix)["y"])


def test_an_empty_cell_of_a_lone_column_is_a_row_but_a_blank_line_is_not(plait):
    Path("in.csv").write_text('body\n1\n""\n\n2\n')
    assert "1 of 3 rows with an empty cell" in plait(f"{RUN} in.csv -o out.jsonl").err
    assert written("jsonl") == {"line": [2, 3, 5], "text": ["1", "", "2"], "y": [[1], None, [2]]}


def test_an_object_without_its_first_text_does_not_cost_a_kept_column(plait):
    save_json({"body": "1", "text": "2"}, {"text": "3"})
    plait(f"{RUN} --column text in.jsonl --keep text --skip-errors -o out.jsonl")
    assert written("jsonl")["input_text"] == ["2", "3"]

"""Files as spreadsheets save them, and files for spreadsheets to open."""

import csv
import datetime
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import openpyxl
import pytest

from tests.cli.text_models import save_embedding, save_tokenizer
from tests.models import model, noise

RUN = "run model.onnx --pool mean --column body --keep id --overwrite"
TABLE = noise(3, 2)
ROWS = [["id", "body"], ["007", "a, b"], ["8", 'b; "a"\nb']]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(autouse=True)
def files(plait):
    save_tokenizer(["?", "a", "b"], "?")
    save_embedding(TABLE)


def save_csv(name, rows, delimiter=",", above=""):
    with open(name, "w", encoding="utf-8-sig", newline="") as file:
        file.write(above)
        csv.writer(file, delimiter=delimiter).writerows(rows)


def save_book(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("in.xlsx")
    return book


def edit_sheet(old, new):
    with zipfile.ZipFile("in.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members[SHEET]
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new) if name == SHEET else content)


def read(plait, arguments):
    plait(f"{RUN} {arguments} -o out.jsonl")
    rows = map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines())
    return [[row["id"], row["text"]] for row in rows]


def cells(name="out.csv"):
    assert Path(name).read_bytes().startswith(b"\xef\xbb\xbf")
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="," if name.endswith("csv") else "\t"))


@pytest.mark.parametrize(
    ("name", "delimiter", "above"),
    [
        ("in.csv", ";", ""),
        ("in.csv", "\t", ""),
        ("in.txt", "\t", ""),
        ("in.tsv", ",", ""),
        ("in.csv", ":", "sep=:\r\n"),
        ("in.csv", ",", '"sep=,"\r\n'),
        ("in.csv", ";", 'Reviews, "May";\r\n;\r\n\r\n'),
        ("in.csv", ";", "Body\r\n"),
        ("in.csv", ",", "Body,\r\n"),
        ("in.csv", ";", 'sep=;\r\n"Two\r\nlines";\r\n'),
    ],
)
def test_csv_as_spreadsheets_save_it(plait, name, delimiter, above):
    save_csv(name, ROWS, delimiter, above)
    assert read(plait, name) == ROWS[1:]
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert first["line"] == above.count("\n") + 2


@pytest.mark.parametrize("texts", [["a, b", 'b; "a"\nb'], ["a", "mind, body", "a;body", "b"]])
def test_a_lone_column_whose_commas_are_not_quoted(plait, texts):
    save_csv("in.csv", [[text] for text in ("body", *texts)], ";")
    plait("run model.onnx in.csv --column body --pool mean -o out.csv")
    assert [row[1] for row in cells()[1:]] == texts


def test_what_is_ambiguous_is_named(plait):
    save_csv("in.csv", [["Made by", "Ann"], *ROWS])
    save_book(one=[["Made by", "Ann"], *ROWS])
    for name in "in.csv", "in.xlsx":
        assert "line 1 may as well be its header" in plait.error(f"{RUN} {name} -o out.csv")
        assert read(plait, f"{name} --header-line 2") == ROWS[1:]
    Path("in.csv").write_text("id;body;x|body|y\n1;a;b\n")
    assert "both ';' and '|'" in plait.error(f"{RUN} in.csv -o out.csv")
    save_csv("in.csv", [["Title"], ["id", "review"], ["1", "a, b, a"]], ";")
    assert "among ['id', 'review']" in plait.error(f"{RUN} in.csv -o out.csv")


def test_cells_of_a_workbook_are_as_it_shows_them(plait):
    shown = [
        (42, "00000", "00042"),
        (1234567, "00000", "1234567"),
        (2134, "00000\\-0000", "00000-2134"),
        (7, '"ID-"000', "ID-007"),
        (3.0, "General", "3"),
        (1e15, "General", "1000000000000000"),
        (0.1 + 0.2, "General", "0.3"),
        (3.5, "0.00", "3.50"),
        (3.14159, "0.00", "3.14159"),
        (1200, "#,##0", "1200"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 3), "mm-dd-yy", "2024-02-03"),
        (datetime.datetime(2024, 2, 3), "d/m/yy h:mm", "2024-02-03 00:00:00"),
        (datetime.timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
        ("x_x000D_\ny", "@", "x\ny"),
    ]
    book = save_book(one=[["Title"], [], ROWS[0], *([value, "a"] for value, _, _ in shown)])
    for number, (_, number_format, _) in enumerate(shown, 4):
        book["one"].cell(number, 1).number_format = number_format
    book.save("in.xlsx")
    assert read(plait, "in.xlsx") == [[text, "a"] for *_, text in shown]


def test_the_sheet_is_the_one_with_the_column(plait):
    save_book(notes=[["Read me"]], blank=[], data=ROWS)
    assert read(plait, "in.xlsx") == ROWS[1:]
    book = save_book(May=ROWS, June=ROWS[:2])
    assert "['May', 'June']: choose one with --sheet" in plait.error(f"{RUN} in.xlsx -o out.csv")
    assert "no sheet 'July'" in plait.error(f"{RUN} in.xlsx --sheet July -o out.csv")
    book["June"].sheet_state = "hidden"
    book.save("in.xlsx")
    assert read(plait, "in.xlsx") == ROWS[1:]
    assert read(plait, "in.xlsx --sheet june") == ROWS[1:2]


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (b't="str"><f>A1</f><v>b</v>', [["1", "b"]]),
        (b't="str"><f>A1</f><v></v>', [["1", ""]]),
        (b's="0">', [["1", ""]]),
        (b"><f>A1</f>", "formula without a saved value in cell B2"),
        (b't="e"><f>A1</f><v>#N/A</v>', "the error #N/A in cell B2"),
    ],
)
def test_formulas(plait, saved, expected):
    save_book(one=[ROWS[0], [1, 99, "=A1"]])
    edit_sheet(b't="n"><v>99</v>', saved)
    if isinstance(expected, str):
        assert expected in plait.error(f"{RUN} in.xlsx -o out.csv")
    else:
        assert read(plait, "in.xlsx") == expected


@pytest.mark.parametrize("stated", [b"A1:A1", b"A1:XFD1048576"])
def test_the_size_that_a_sheet_states_is_not_believed(plait, stated):
    save_book(one=ROWS)
    edit_sheet(b"A1:B3", stated)
    assert read(plait, "in.xlsx") == ROWS[1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda: Path("in.xlsx").write_bytes(Path("in.xlsx").read_bytes()[:-40]),
        lambda: zipfile.ZipFile("in.xlsx", "w").close(),
        lambda: edit_sheet(b"</sheetData>", b""),
        lambda: edit_sheet(b'<row r="3"', b'<row r="3000000000"'),
    ],
)
def test_a_damaged_workbook(plait, damage):
    save_book(one=ROWS)
    damage()
    assert "cannot read 'in.xlsx' as an Excel workbook" in plait.error(f"{RUN} in.xlsx -o out.csv")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_text_stays_text_and_is_read_back_as_typed(plait, name):
    risky = ["=1+1", " +a", "-a", "-1+1", "@a", "\ta", "007", "1" * 16, "2E5", "3-4", "'=a", "''01"]
    safe = ["a=b", "-5", "-1.5", "0", "0.5", "42", "'tis", "2024-01-05", 'é, "a"\nb']
    save_csv("in.csv", [["id", "body", "=x"], *([text] * 3 for text in risky + safe)])
    assert "apostrophe before 37 cells" in plait(f"{RUN} in.csv --keep =x -o {name}").err
    header, *rows = cells(name)
    assert header == ["id", "'=x", "line", "text", "y_1", "y_2"]
    expected = [f"'{text}" for text in risky] + safe
    assert [(row[0], row[1], row[3]) for row in rows] == [(text,) * 3 for text in expected]
    np.testing.assert_array_equal(np.float32(rows[0][4:]), TABLE[0])
    plait(f"run model.onnx {name} --column text --keep id -o back.jsonl")
    back = map(json.loads, Path("back.jsonl").read_text("utf-8").splitlines())
    assert [(row["id"], row["text"]) for row in back] == [(text, text) for text in risky + safe]


def test_no_cell_is_longer_than_a_spreadsheet_holds(plait):
    save_csv("in.csv", [ROWS[0], ["x" + "😀" * 20_000, "a " * 20_000]])
    assert "Shortened 2 cells" in plait(f"{RUN} in.csv -o out.csv").err
    assert cells()[1][:3] == ["x" + "😀" * 16_382 + "…", "2", "a " * 16_383 + "…"]
    tokens = "run model.onnx in.csv --column body -o tokens"
    assert "rename the .partial folder" in plait.error(f"{tokens}.csv")
    Path("tokens.csv.partial").rename("tokens.parquet.partial")
    assert "Resuming after 1 row" in plait(f"{tokens}.parquet --resume").err


def test_outputs_of_other_shapes(plait):
    Path("in.txt").write_text("a\nb a")
    plait("run model.onnx in.txt -o out.csv")
    np.testing.assert_array_equal(json.loads(cells()[2][3]), TABLE[[2, 1]])
    onnx.save(model("y = Neg(x)", x="float32[batch, size]"), "model.onnx")
    np.save("x.npy", np.float32([[1, np.nan]]))
    plait("run model.onnx x.npy -o out.tsv")
    assert cells("out.tsv") == [["row", "y_1", "y_2"], ["0", "-1.0", ""]]
    np.save("x.npy", np.zeros((1, 20_000), np.float32))
    assert "20,001 columns" in plait.error("run model.onnx x.npy -o wide.csv")

"""Columns of CSV, JSON Lines and Parquet, bad rows, and the forms of the output."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plait.tasks.text import text_job
from tests.cli.text_models import save_embedding, save_tokenizer
from tests.models import noise

WORDS = ["[UNK]", "a", "b,", "é", "beyond"]
TABLE = noise(4, 3)
TEXTS = ["a é", "b, a\na", "007"]
CSV = 'id,text\n1,a é\n2,"b, a\na"\n3,007\n'
JSON_LINES = "".join(json.dumps({"id": 1, "text": cell}) + "\n" for cell in TEXTS)
RUN = "run model.onnx --pool mean -o out.jsonl"


def vector(line):
    return TABLE[[WORDS.index(word) if word in WORDS else 0 for word in line.split()]].mean(0)


def result():
    lines = Path("out.jsonl").read_text("utf-8").splitlines()
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return {name: [record[name] for record in records] for name in records[0]}


def assert_texts(texts):
    assert result()["text"] == texts
    np.testing.assert_allclose(result()["y"], list(map(vector, texts)), atol=1e-6)


@pytest.fixture(autouse=True)
def files(plait):
    save_tokenizer(WORDS, "[UNK]")
    save_embedding(TABLE)


@pytest.mark.parametrize(
    ("name", "content", "flags", "lines"),
    [
        ("in.csv", CSV.encode(), "", [2, 3, 5]),
        ("in.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig"), "", [2, 3, 5]),
        ("in.csv", ("\n" + CSV.replace("text", " Text\n,")).encode(), "", [4, 5, 7]),
        ("in.csv", CSV.encode("cp1252"), "--encoding cp1252", [2, 3, 5]),
        ("in.csv", 'id;text\n1;a é\n2;"b, a\na"\n3;007'.encode(), "--delimiter ;", [2, 3, 5]),
        ("in.tsv", 'text\tid\na é\t1\n"b, a\na"\t2\n007\t3'.encode("utf-8-sig"), "", [2, 3, 5]),
        ("in.jsonl", JSON_LINES.encode(), "", [1, 2, 3]),
        ("in.jsonl", JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"), "", [1, 3, 5]),
        ("in.ndjson", JSON_LINES.replace("text", "TEXT").encode(), "", [1, 2, 3]),
    ],
)
def test_tables_as_people_save_them(plait, name, content, flags, lines):
    Path(name).write_bytes(content)
    plait(f"{RUN} {name} --column text {flags}")
    assert result()["line"] == lines
    assert_texts(TEXTS)


def test_parquet(plait):
    pq.write_table(pa.table({"id": [7, 8, 9], "Text": TEXTS}), "in.parquet", row_group_size=2)
    assert "row 0 has 7 in column 'id', which is not" in plait.error(
        f"{RUN} in.parquet --column id"
    )
    plait(f"{RUN} in.parquet --column text")
    assert result()["row"] == [0, 1, 2]
    assert_texts(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("in.csv", CSV, "", "['id', 'text']: choose one with --column"),
        ("in.csv", "id:text\n1:a\n", "--column text", "--delimiter ';'"),
        ("in.csv", "text,text\na,a\n", "--column text", "more than one column"),
        ("in.csv", "id,text\n1,b, a\n", "--column text", "line 2 has 3 cells"),
        ("in.csv", 'text\na\n"a\na\n', "--column text --skip-errors", "line 3 is not valid CSV"),
        ("in.csv", '"id" ,text\n1,a\n', "--column text", "line 1 is not valid CSV"),
        ("in.csv", "id,text\n", "--column text", "holds no text"),
        ("in.csv", CSV, "--column text --delimiter ;;", "one character"),
        ("in.jsonl", '{"text": "a"}\n{"text": "a', "--column text", "line 2 is not one JSON"),
        ("in.jsonl", '{"text": "\\ud800"}', "--column text", "surrogate"),
        ("in.jsonl", JSON_LINES, "--column body --skip-errors", "every row is bad"),
        ("in.parquet", CSV, "--column text", "as Parquet"),
        ("in.txt", "a", "--keep id", "--keep is for tables"),
        ("in.txt", "a", "--resize 3", "--resize is for images"),
        ("in.txt", "a", "tokenizer.json", "run them apart"),
        ("in.txt", "a\na\nbeyond\na", "", "'in.txt', line 3 is refused by the model"),
    ],
)
def test_refusals_name_the_cause_and_leave_nothing(plait, name, content, flags, message):
    Path(name).write_text(content, "utf-8")
    assert message in plait.error(f"{RUN} {name} {flags}")
    assert not list(Path().glob("out*"))


def test_several_files_in_a_folder_that_takes_the_output(plait):
    Path("texts").mkdir()
    Path("texts/2.txt").write_text("a a")
    Path("texts/1.txt").write_text("a\n007")
    plait("run model.onnx texts -o texts/out.parquet")
    table = pq.read_table("texts/out.parquet").to_pydict()
    assert table["path"] == ["texts/1.txt", "texts/1.txt", "texts/2.txt"]
    assert (table["line"], table["tokens"]) == ([1, 2, 1], [1, 1, 2])


def test_order_is_kept_across_windows(plait, monkeypatch):
    monkeypatch.setattr(text_job, "WINDOW_ROWS", 16)
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(WORDS[:4], rng.integers(1, 40))) for _ in range(100)]
    Path("in.txt").write_text("\n".join(lines), "utf-8")
    plait(f"{RUN} in.txt")
    assert_texts(lines)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "npz"])
def test_skipped_rows_keep_their_places(plait, monkeypatch, suffix):
    # The first window holds no good row, so nothing tells the outputs' types.
    monkeypatch.setattr(text_job, "WINDOW_ROWS", 2)
    Path("in.csv").write_bytes(b"id,text\n1,\n2,\xff\n3,a\n4,beyond\n5,a 007\n")
    printed = plait(
        f"run model.onnx in.csv --column text --pool mean --skip-errors -o out.{suffix}"
    )
    assert "Recorded 2 bad rows" in printed.err
    assert "Wrote nulls for 1 of 5 rows" in printed.err
    if suffix == "npz":
        table = {name: column.tolist() for name, column in np.load("out.npz").items()}
        assert np.isnan([table["y"][i] for i in (0, 1, 3)]).all()
    else:
        table = result() if suffix == "jsonl" else pq.read_table("out.parquet").to_pydict()
        assert [table["y"][i] for i in (0, 1, 3)] == [None] * 3
    assert table["line"] == [2, 3, 4, 5, 6]
    assert [bool(error) for error in table["error"]] == [True, True, False, True, False]
    assert "byte 0xff on line 3" in table["error"][1]
    np.testing.assert_allclose(table["y"][2::2], [vector("a"), vector("a 007")], atol=1e-6)


def test_json_has_null_for_what_is_not_finite(plait):
    save_embedding(TABLE, "y = Gather(E, input_ids) * [nan, inf, 1.0]")
    Path("in.txt").write_text("a")
    plait(f"{RUN} in.txt")
    assert result()["y"] == [[None, None, TABLE[1, 2]]]


@pytest.mark.parametrize(
    ("config", "flags", "squash"),
    [
        ({}, "", lambda x: np.exp(x) / np.exp(x).sum()),
        ({"problem_type": "multi_label_classification"}, "", lambda x: 1 / (1 + np.exp(-x))),
        ({"id2label": {"0": "other"}}, "--labels labels.txt --scores raw", lambda x: x),
    ],
)
def test_top(plait, config, flags, squash):
    labels = ["007", "é", "c"]
    Path("config.json").write_text(json.dumps({"id2label": dict(enumerate(labels))} | config))
    Path("labels.txt").write_bytes("007\r\né\r\nc\r\n\r\n".encode("utf-8-sig"))
    Path("in.txt").write_text("a\n007")
    plait(f"{RUN} in.txt --top 2 {flags}")
    table = result()
    assert list(table) == ["line", "text", "labels", "scores"]
    for line, found, scores in zip(table["text"], table["labels"], table["scores"], strict=True):
        best = np.argsort(-vector(line))[:2]
        assert found == [labels[index] for index in best]
        np.testing.assert_allclose(scores, squash(vector(line))[best], rtol=1e-5)


def test_top_refuses_what_would_mislead(plait):
    Path("in.txt").write_text("a")
    assert "--labels" in plait.error(f"{RUN} in.txt --top 1")
    run = f"{RUN} in.txt --top 1 --labels labels.json"
    Path("labels.json").write_text('["x", "y"]')
    assert "3 classes, but there are 2 labels" in plait.error(run)
    Path("labels.json").write_text('{"1": "x", "2": "y", "3": "z"}')
    assert "each number from 0" in plait.error(run)
    Path("labels.json").write_text('["x", "y", "z"]')
    assert "[batch, classes]" in plait.error(run.replace("--pool mean", ""))
    save_embedding(TABLE, "y = Softmax(Gather(E, input_ids))")
    assert "--scores raw" in plait.error(run)


@pytest.mark.parametrize("given", [".", "*.jsonl", "./out.jsonl"])
def test_an_output_is_not_read_as_input(plait, given):
    Path("in.jsonl").write_text(JSON_LINES)
    plait(f"{RUN} in.jsonl --column text")
    assert "is among the inputs" in plait.error(f"{RUN} {given} --column text --overwrite")
    assert_texts(TEXTS)


@pytest.mark.parametrize(
    ("header", "line", "delimiter"),
    [
        ("id\ttext", "1\t{}", ""),
        ("text\tid", "{}\t1", ""),
        ("text", "{}", ""),
        ("a\ttext\tb", "1\t{}\t2", "tab"),
    ],
)
def test_a_quote_in_a_tsv_swallows_no_rows(plait, header, line, delimiter):
    texts, name = ['"a é', "a", 'a 6"', '"a"', '"a" é'], "in.csv" if delimiter else "in.tsv"
    Path(name).write_text("\n".join([header, *map(line.format, texts)]), "utf-8")
    run = f"{RUN} {name} --column text --skip-errors {delimiter and '--delimiter tab'}"
    assert "line 2 has a quote that closes only on line 4" in plait.error(run)
    plait(f"{run} --quoting none")
    assert_texts(texts)


@pytest.mark.parametrize("first", ['1\t"a\tx', '1\ta\t"x'])
def test_a_short_row_does_not_hide_what_a_quote_swallows(plait, first):
    Path("in.tsv").write_text(f'id\ttext\tlabel\n{first}\n2\ta"\n3\ta\tx\n')
    assert "--quoting none" in plait.error(f"{RUN} in.tsv --column text --skip-errors")


def test_quoted_cells_of_a_tsv_may_look_like_rows(plait):
    Path("in.tsv").write_text('id\ttext\n1\t"a\n2\ta ""a"""\n')
    plait(f"{RUN} in.tsv --column text --quoting csv")
    assert_texts(['a\n2\ta "a"'])

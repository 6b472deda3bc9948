"""Every later release must finish the runs in `unfinished_v1`. Never write those files again."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from plait.tasks.batch_job.readers import Reader
from plait.tasks.batch_job.request import Request

TEXT = "run text.onnx in.csv --column text --delimiter ; --max-length 3 -o text.jsonl --resume"
IMAGES = "run images.onnx photos --resize 1 --std 0.5 --top 1 --labels labels.txt -o images.jsonl"


@pytest.fixture(autouse=True)
def files(plait):
    shutil.copytree(Path(__file__).with_name("unfinished_v1"), ".", dirs_exist_ok=True)
    for photo in Path("photos").iterdir():
        os.utime(photo, (10**9, 10**9))  # Git keeps no times.


def written(name):
    assert not Path(f"{name}.partial").exists()
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_text_is_finished_with_each_row_once(plait):
    printed = plait(TEXT).err
    assert "Resuming after 4 rows" in printed
    assert "Cut 1 of 6 lines at 3 tokens; the first is line 6" in printed
    assert [tuple(row.values()) for row in written("text.jsonl")] == [
        (2, "1", 1, None, [[1, -1]]),
        (3, "2 2", 2, None, [[2, -2]] * 2),
        (5, "", 0, "'in.csv', line 5 has no text in column 'text'", None),
        (6, "4 4 4 4", 3, None, [[4, -4]] * 3),
        (7, "5", 1, None, [[5, -5]]),
        (8, "6 6", 2, None, [[6, -6]] * 2),
    ]


# The command may ask for `--scores softmax` midway, which must not cost the work so far.
@pytest.mark.parametrize("flags", ["", "--scores softmax"])
def test_images_are_finished_with_each_row_once(plait, flags):
    assert "Resuming after 2 rows" in plait(f"{IMAGES} --resume {flags}").err
    best = pytest.approx([np.e**2 / (np.e**2 + 2)])
    assert written("images.jsonl") == [
        {"path": f"photos/{name}.png", "labels": [label], "scores": best}
        for name, label in zip("abc", ["red", "green", "blue"], strict=True)
    ]


def test_a_flag_of_a_later_release_matters_only_if_it_is_used(plait, monkeypatch):
    settings, later = Request._settings, {"--later": True}
    monkeypatch.setattr(Request, "_settings", lambda *given: settings(*given) | later)
    assert "--later was not set" in plait.error(TEXT)
    later["--later"] = False
    plait(TEXT)


def test_a_fingerprint_that_was_not_taken_is_not_compared(plait):
    Path("config.json").write_text('{"pad_token_id": 1}')
    assert "Resuming after 4 rows" in plait(TEXT).err


def test_a_release_that_finds_other_rows_does_not_lose_or_repeat_any(plait, monkeypatch):
    rows = Reader.rows
    monkeypatch.setattr(Reader, "rows", lambda *given: (r for r in rows(*given) if not r.error))
    assert "Resuming after 2 rows" in plait(TEXT).err
    assert [row["line"] for row in written("text.jsonl")] == [2, 3, 6, 7, 8]

"""Folders of earlier versions, whose rows a correction may change. Never write those files again.

The release of version 1 stopped at an empty cell after four rows. It read none of the side files
that these tests add, so it would have written the same with them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from plait import InputError
from plait.tasks.batch_job.destination import Destination
from plait.tasks.batch_job.journal import Journal
from tests.cli.text_models import configure, save_modules

TOKENS = "run model.onnx in.csv --column text -o tokens.jsonl --resume"
POOLED = "run model.onnx in.csv --column text --pool mean -o pooled.jsonl --resume"
QUOTES = "run model.onnx in.tsv --column text --pool mean -o quotes.jsonl --resume"
# The model's vector for a token is its id.
IDS = [[1, 2], [4], [2, 3, 3], [3], [4, 2]]
MEANS = [[np.mean(ids)] for ids in IDS]


@pytest.fixture(autouse=True)
def files(plait):
    shutil.copytree(Path(__file__).with_name("unfinished_v1_corrected"), ".", dirs_exist_ok=True)


def finished(plait, command, *flags):
    printed = plait(command, "--skip-errors", *flags).err
    (output,) = Path().glob("*.jsonl")
    rows = map(json.loads, output.read_text().splitlines())
    return printed, [np.ravel(row["y"]).tolist() for row in rows if not row["error"]]


def stored(name):
    return {path.name: path.read_bytes() for path in Path(f"{name}.jsonl.partial").iterdir()}


@pytest.mark.parametrize(
    ("change", "command", "expected"),
    [
        (lambda: None, TOKENS, IDS),
        (lambda: save_modules({}, "Normalize"), f"{TOKENS} --pool none", IDS),
        (lambda: save_modules({"pooling_mode": "mean"}), POOLED, MEANS),
        (lambda: configure("tokenizer_config", do_lower_case=False), TOKENS, IDS),
    ],
)
def test_rows_that_were_right_are_kept(plait, change, command, expected):
    change()
    printed, found = finished(plait, command)
    assert "Resuming after 4 rows" in printed
    assert found == [pytest.approx(row) for row in expected]


LOWER = [[1, 2], [1], [2, 3, 3], [3], [1, 2]]
PROMPTS = {"prompts": {"query": "c "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    ("change", "command", "expected"),
    [
        (lambda: save_modules({}), TOKENS, MEANS),
        (lambda: save_modules({}, "Normalize"), POOLED, [[1]] * 5),
        (lambda: configure("sentence_bert_config", do_lower_case=True), TOKENS, LOWER),
        (lambda: configure("tokenizer_config", do_lower_case=True), TOKENS, LOWER),
        (lambda: configure("tokenizer_config", max_len=1), TOKENS, [ids[:1] for ids in IDS]),
        (
            lambda: configure("config_sentence_transformers", **PROMPTS),
            TOKENS,
            [[3, *ids] for ids in IDS],
        ),
        (
            lambda: None,
            TOKENS.replace("--column", "--column query --column"),
            [[3, *ids] for ids in IDS],
        ),
    ],
)
def test_rows_that_a_correction_changes_are_computed_again(plait, change, command, expected):
    change()
    printed, found = finished(plait, command)
    assert "Computing the saved rows again" in printed
    assert found == [pytest.approx(row) for row in expected]


def test_rows_that_a_quote_swallowed_come_back(plait):
    assert "--quoting none" in plait.error(QUOTES)
    printed, found = finished(plait, QUOTES, "--quoting", "none")
    assert "Resuming after 2 rows" in printed
    assert found == [[1], [2], [0.5], [1], [3], [1]]


@pytest.mark.parametrize("flag", ["--max-length 2", "--normalize", "--pool cls"])
def test_a_changed_flag_is_still_refused(plait, flag):
    save_modules({}, "Normalize")
    before = stored("tokens")
    assert f"{flag.split()[0]} was not set" in plait.error(f"{TOKENS} {flag}")
    assert stored("tokens") == before


def interrupted(plait, monkeypatch, command):
    """Stops a run when all its rows are saved."""

    def refuse(*_):
        raise InputError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Destination, "write", refuse)
        assert "the disk is full" in plait(command, status=1).err


def test_a_migrated_folder_is_held_to_the_new_settings(plait, monkeypatch):
    interrupted(plait, monkeypatch, TOKENS)
    assert json.loads(stored("tokens")["run.json"])["version"] == 3
    save_modules({})
    assert "modules.json has changed" in plait.error(TOKENS)


@pytest.mark.parametrize(("name", "column"), [("outputs", "y"), ("task", "embedding")])
def test_version_2_keeps_its_columns_however_often_it_is_stopped(plait, monkeypatch, name, column):
    """The folder `outputs` was saved before `plait run` picked tasks, and `task` after."""
    shutil.copytree(Path(__file__).with_name("unfinished_v2"), ".", dirs_exist_ok=True)
    command = f"run model.onnx in.csv --column text --skip-errors -o {name}.jsonl --resume"
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", lambda *_: None)
        interrupted(plait, patch, command)
    assert "Resuming after 3 rows" in plait(f"{command} --keep id").err
    rows = list(map(json.loads, Path(f"{name}.jsonl").read_text().splitlines()))
    assert list(rows[0]) == ["id", "line", "text", "error", column]
    assert [row["id"] for row in rows] == ["01", "02", "03", "04", None, "06"]
    assert [row[column] for row in rows] == [[1.5], None, [pytest.approx(8 / 3)], [3], None, [2]]


def test_version_2_is_computed_again_if_its_texts_are_now_tokenised_otherwise(plait):
    """As XLM-RoBERTa's are. Its fingerprint cannot tell that from a setting that has changed."""
    shutil.copytree(Path(__file__).with_name("unfinished_v2"), ".", dirs_exist_ok=True)
    configure("tokenizer_config", do_lower_case=True)
    command = "run model.onnx in.csv --column text -o outputs.jsonl --resume"
    before = stored("outputs")
    assert "--max-length was not set" in plait.error(f"{command} --max-length 2")
    assert stored("outputs") == before
    printed, found = finished(plait, command)
    assert "Computing the saved rows again" in printed
    assert found == [[1.5], [pytest.approx(8 / 3)], [3], [2]]


def test_a_run_that_predates_tasks_keeps_its_export_beside_weights(plait):
    shutil.copytree(Path(__file__).with_name("unfinished_v2"), ".", dirs_exist_ok=True)
    configure("config", model_type="bert")
    Path("model.safetensors").write_text("never read")
    printed, _ = finished(plait, "run . in.csv --column text -o outputs.jsonl --resume")
    assert "Resuming after 3 rows" in printed

"""Runs that are killed, stopped, or spread over Ray."""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from plait.tasks.text import text_job
from tests.cli.text_models import configure, save_embedding, save_tokenizer
from tests.models import noise

# The package gives this name to the command itself.
run = import_module("plait.cli.run")

TABLE = noise(50, 4)
RUN = "run model.onnx in.txt --pool mean -o out.parquet"
PARTIAL = Path("out.parquet.partial")


def save_lines(count):
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, len(TABLE), rng.integers(1, 20)) for _ in range(count)]
    Path("in.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in ids))
    return [TABLE[line].mean(0) for line in ids]


def assert_finished(expected):
    table = pq.read_table("out.parquet").to_pydict()
    assert table["line"] == list(range(1, len(expected) + 1))
    np.testing.assert_allclose(table["y"], expected, atol=1e-5)
    assert not PARTIAL.exists()


def stored():
    return {path.name: path.read_bytes() for path in PARTIAL.iterdir()}


@pytest.fixture(autouse=True)
def files(plait):
    save_tokenizer(list(map(str, range(len(TABLE)))), "0")
    save_embedding(TABLE)


@pytest.fixture
def stopped(plait, monkeypatch):
    """A run that a bad row has stopped, after two windows."""
    monkeypatch.setattr(text_job, "WINDOW_ROWS", 4)
    Path("in.txt").write_bytes(b"1 2 3\n" * 9 + b"\xff\n4\n")
    assert "line 10" in plait.error(RUN)


def test_a_killed_run_is_resumed(plait):
    expected = save_lines(30_000)
    with subprocess.Popen([sys.executable, "-m", "plait", *RUN.split()]) as process:
        try:
            while not (PARTIAL / "1.part").exists():
                assert process.poll() is None
                time.sleep(0.002)
            psutil.Process(process.pid).suspend()
            assert "another run is writing" in plait.error(f"{RUN} --resume")
            assert "another run is writing" in plait.error(f"{RUN} --overwrite")
        finally:
            process.kill()
    assert not Path("out.parquet").exists()
    assert "--resume" in plait.error(RUN)
    assert "Resuming after" in plait(f"{RUN} --resume").err
    assert_finished(expected)


def test_a_stopped_run_goes_on_past_its_bad_row(plait, stopped):
    assert "Resuming after 8 rows" in plait(f"{RUN} --resume --skip-errors").err
    table = pq.read_table("out.parquet").to_pydict()
    assert table["line"] == list(range(1, 12))
    assert [vector is None for vector in table["y"]] == [False] * 9 + [True, False]


def test_overwrite_starts_again(plait, stopped):
    before, expected = stored(), save_lines(3)
    plait.error(f"{RUN} --overwrite --tokenizer missing.json")
    assert stored() == before
    plait(f"{RUN} --overwrite")
    assert_finished(expected)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda: save_lines(11), "", "the input has changed"),
        (lambda: save_embedding(-TABLE), "", "the model has changed"),
        (lambda: configure("config", pad_token_id=1), "", "the padding token has changed"),
        (lambda: configure("tokenizer_config", truncation_side="left"), "", "is cut has changed"),
        (lambda: None, "--normalize", "--normalize was not set, and is now True"),
        (lambda: None, "--prompt 1", "the prompt has changed"),
        (
            lambda: configure("sentence_bert_config", do_lower_case=True),
            "",
            "configuration has changed",
        ),
        (lambda: None, "--max-length 2", "--max-length was not set, and is now 2"),
        (lambda: os.truncate(PARTIAL / "1.part", 99), "", "1.part is damaged"),
        (lambda: (PARTIAL / "0.part").unlink(), "", "0.part is damaged"),
        (lambda: (PARTIAL / "run.json").write_text(json.dumps({"version": 9})), "", "format is 9"),
    ],
)
def test_what_does_not_match_is_refused_and_kept(plait, stopped, change, flags, message):
    change()
    before = stored()
    assert message in plait.error(f"{RUN} --resume --skip-errors {flags}")
    assert stored() == before


def test_resume_does_not_replace_an_output(plait):
    expected = save_lines(3)
    plait(f"{RUN} --resume")
    assert "--overwrite" in plait.error(f"{RUN} --resume")
    assert_finished(expected)


@pytest.mark.parametrize(
    ("line", "address"),
    [
        (f"{RUN} --ray", None),
        (RUN.replace("in.txt", "--ray in.txt"), None),
        (RUN.replace("in.txt", "--ray head:6379 in.txt"), "head:6379"),
        (f"{RUN} --ray=auto", "auto"),
    ],
)
def test_the_address_of_ray_may_be_left_out(plait, monkeypatch, line, address):
    seen = []

    def run_on_ray(address, *arguments):
        seen.append(address)
        return run.run_here(*arguments)

    monkeypatch.setattr(run, "run_on_ray", run_on_ray)
    save_lines(1)
    plait(line)
    assert seen == [address]


@pytest.mark.long
def test_a_local_ray():
    expected = save_lines(300)
    ids = [f"{number:05}" for number in range(301)]
    rows = zip(ids, [*Path("in.txt").read_text().splitlines(), ""], strict=True)
    Path("in.txt").write_text("\n".join(map("\t".join, [("id", "body"), *rows])))
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command = [sys.executable, "-m", "plait", *f"{RUN} --column body --keep id --ray".split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    table = pq.read_table("out.parquet").to_pydict()
    assert (table["id"], table["y"][-1]) == (ids, None)
    np.testing.assert_allclose(table["y"][:-1], expected, atol=1e-5)
    assert not PARTIAL.exists()

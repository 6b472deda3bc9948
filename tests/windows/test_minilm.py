"""MiniLM from the hub, wholly in generated code, against ONNX Runtime."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import plait
from plait.tools.bench.agreement import relative_error
from tests.loading.conftest import compilations  # noqa: F401
from tests.models import run_onnxruntime

PUBLISHED, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
REVIEWS = Path(__file__).parents[2] / "examples/reviews.csv"


@pytest.fixture(scope="module")
def feeds():
    tokenizer = Tokenizer.from_file(hf_hub_download(EXPORTED, "tokenizer.json"))
    tokenizer.enable_padding()
    with REVIEWS.open(encoding="utf-8", newline="") as file:
        rows = tokenizer.encode_batch([row["body"] for row in csv.DictReader(file)])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(x, field) for x in rows]) for name, field in fields.items()}


@pytest.fixture(scope="module")
def expected(feeds):
    (states,) = run_onnxruntime(hf_hub_download(EXPORTED, "onnx/model.onnx"), feeds)
    return states


def test_compiled_then_cached_and_in_workers(feeds, expected, compilations):  # noqa: F811
    for workers in (0, 0, 2):
        with plait.load(f"hf://{EXPORTED}", strict=True, workers=workers) as model:
            assert relative_error(model(**feeds), expected) < 1e-5
            assert set(model.explain(feeds).placement.values()) == {"cpu"}
    assert len(compilations) == 1


def test_the_command_of_the_readme(feeds, expected, tmp_path):
    command = f"-m plait run hf://{PUBLISHED} --strict --column body --keep id -o vectors.parquet"
    done = subprocess.run(
        [sys.executable, *command.split(), REVIEWS], capture_output=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    sums = (expected * feeds["attention_mask"][..., None]).sum(1)
    vectors = np.array(pq.read_table(tmp_path / "vectors.parquet")["embedding"].to_pylist())
    assert relative_error(vectors, sums / np.linalg.norm(sums, axis=1, keepdims=True)) < 1e-5
    assert [path.name for path in tmp_path.iterdir()] == ["vectors.parquet"]

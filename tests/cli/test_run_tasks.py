"""The task that the command picks, on safetensors and on ONNX, against transformers."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from plait.tasks.text import text_job
from tests.cli.text_models import configure, save_embedding, save_tokenizer
from tests.tasks.tiny_models import ENTITIES, export, save_model

TEXTS = ["Tom and Ann in Rome", "the москва cat", "a"]
HEADS = {
    "embed": ("", ["no", "yes"]),
    "rerank": ("ForSequenceClassification", ["score"]),
    "classify": ("ForSequenceClassification", ["no", "yes", "maybe"]),
    "tag": ("ForTokenClassification", ENTITIES),
}
EXPORT = "onnx/model.onnx"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, the model and the tokenizer of each task."""
    found = {}
    for task, (head, labels) in HEADS.items():
        folder = tmp_path_factory.mktemp(task)
        model = save_model(folder, head=head, labels=labels)
        if task != "rerank":
            export(model, folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.save_pretrained(folder)
        found[task] = folder, model, tokenizer
    return found


@pytest.fixture(autouse=True)
def table(plait):
    """Its last row is empty."""
    rows = [f"0{number},the cat,{text}" for number, text in enumerate([*TEXTS, ""])]
    Path("in.csv").write_text("\n".join(["id,query,body", *rows]), "utf-8")


def run(plait, source, flags=""):
    plait(f"run {source} in.csv {flags} --column body --keep id -o out.parquet --overwrite")
    table = pq.read_table("out.parquet").to_pydict()
    assert table.pop("id") == ["00", "01", "02", "03"]
    results = {n: x for n, x in table.items() if n not in ("line", "text", "text_pair", "tokens")}
    assert all(cells.pop() is None for cells in results.values())
    return results


@torch.no_grad()
def outputs(saved, *first):
    _, model, tokenizer = saved
    return [model(**tokenizer(*first, text, return_tensors="pt"))[0][0] for text in TEXTS]


def test_an_encoder_embeds_unless_it_is_a_bare_export(plait, saved):
    folder, expected = saved["embed"][0], [x.mean(0) for x in outputs(saved["embed"])]
    np.testing.assert_allclose(run(plait, folder)["embedding"], expected, atol=1e-4)
    assert list(run(plait, folder / EXPORT)) == ["last_hidden_state"]
    found = run(plait, folder / EXPORT, "--task embed --pool cls --normalize")["embedding"]
    first = [x[0] / x[0].norm() for x in outputs(saved["embed"])]
    np.testing.assert_allclose(found, first, atol=1e-4)


def test_a_reranker_scores_pairs(plait, saved):
    source, logits = saved["rerank"][0], torch.cat(outputs(saved["rerank"], "the cat"))
    found = run(plait, source, "--column query")
    np.testing.assert_allclose(found["score"], logits.sigmoid(), atol=1e-4)
    found = run(plait, source, "--column query --task none")
    np.testing.assert_allclose(found["logits"], logits[:, None], atol=1e-4)


@pytest.mark.parametrize(
    ("file", "flags", "top", "function"),
    [("", "", 1, None), ("", "--top 2", 2, None), (EXPORT, "--scores raw", 1, "none")],
)
def test_a_classifier_gives_its_best_labels(plait, saved, file, flags, top, function):
    folder, model, tokenizer = saved["classify"]
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer)
    found = run(plait, folder / file, flags)
    expected = pipeline(TEXTS, top_k=top, function_to_apply=function)
    assert found["labels"] == [[each["label"] for each in row] for row in expected]
    scores = [[each["score"] for each in row] for row in expected]
    np.testing.assert_allclose(found["scores"], scores, atol=1e-4)


@pytest.mark.parametrize(("file", "aggregation"), [("", "none"), (EXPORT, "simple")])
def test_a_tagger_gives_spans(plait, saved, file, aggregation):
    folder, model, tokenizer = saved["tag"]
    pipeline = transformers.pipeline("token-classification", model, tokenizer=tokenizer)
    expected = [
        [
            {
                "label": each.get("entity") or each["entity_group"],
                "start": each["start"],
                "end": each["end"],
                "score": pytest.approx(each["score"], abs=1e-4),
                "text": text[each["start"] : each["end"]],
            }
            for each in pipeline(text, aggregation_strategy=aggregation)
        ]
        for text in TEXTS
    ]
    assert any(expected)
    flags = "" if aggregation == "none" else f"--aggregation {aggregation}"
    assert run(plait, folder / file, flags) == {"entities": expected}


def test_entities_in_every_format_and_after_a_resume(plait, monkeypatch):
    """The model's logits for a word are a row of a table."""
    save_tokenizer(["a", "Tom", "москва"], "a")
    save_embedding(np.log(np.float32([[8, 1, 1], [1, 2, 1], [1, 1, 6]])))
    source = onnx.load("model.onnx")
    source.graph.output[0].name = source.graph.node[-1].output[0] = "logits"
    onnx.save(source, "model.onnx")
    labels = dict(enumerate(["O", "B-PER", "B-LOC"]))
    configure("config", architectures=["BertForTokenClassification"], id2label=labels)
    expected = [
        [{"label": "B-PER", "start": 0, "end": 3, "score": 0.5, "text": "Tom"}],
        [{"label": "B-LOC", "start": 4, "end": 10, "score": 0.75, "text": "москва"}],
        [],
        None,
    ]
    monkeypatch.setattr(text_job, "WINDOW_ROWS", 2)
    with open("in.csv", "a") as file:
        file.write("\nshort")
    command = "run model.onnx in.csv --column body --skip-errors -o"
    plait.error(command.replace("--skip-errors", ""), "out.jsonl")
    assert "--aggregation was not set" in plait.error(
        f"{command} out.jsonl --resume --aggregation max"
    )
    assert "Resuming after 4 rows" in plait(f"{command} out.jsonl --resume").err
    plait(command, "out.csv")
    plait(command, "out.npz")
    plait(command, "out.parquet")
    in_parquet = pq.read_table("out.parquet")["entities"].to_pylist()
    with open("out.jsonl", encoding="utf-8") as lines, open("out.csv", encoding="utf-8") as sheet:
        in_json = [json.loads(line)["entities"] for line in lines]
        in_csv = [json.loads(row["entities"] or "null") for row in csv.DictReader(sheet)]
    array = np.load("out.npz")["entities"]
    in_npz = [
        [dict(zip(array.dtype.names, x, strict=True)) for x in row if x[0]]
        for row in array.tolist()
    ]
    close = [row and [pytest.approx(x, abs=1e-5) for x in row] for row in expected]
    assert in_json == in_csv == in_parquet == [*close, None]
    assert in_npz == [*close[:3], [], []]


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("embed", "--task tag", "ForTokenClassification"),
        ("embed", "--task embed --top 1", "--top is for --task classify"),
        ("embed", "--task embed --pool none", "needs --task none"),
        ("embed", "--scores raw", "--scores is for --task classify, but this run's task is embed"),
        ("rerank", "--task rerank", "name two columns"),
        ("tag", "--top 1 --aggregation max", "--aggregation is for --task tag"),
        ("tag", "--task none --labels x.txt", "--labels needs --top"),
    ],
)
def test_flags_that_do_not_fit_the_task(plait, saved, task, flags, message):
    assert message in plait.error(f"run {saved[task][0]} in.csv --column body {flags} -o out.csv")

"""The tasks as stages of `plait.data`."""

from dataclasses import asdict

import numpy as np
import pytest

from plait import InputError
from plait.data import from_items
from plait.tasks import Classifier, Embedder, Reranker, Tagger
from tests.tasks.references import many_texts

TEXTS = many_texts(7)
ROWS = from_items([{"id": n, "title": "in", "body": text} for n, text in enumerate(TEXTS)])


def test_a_task_maps_batches(loaded):
    embedder = loaded(Embedder)
    found = from_items(TEXTS).batch(3).map(embedder).unbatch()
    np.testing.assert_array_equal(list(found), embedder(TEXTS))
    for call in loaded(Classifier), loaded(Tagger):
        assert list(from_items(TEXTS).batch(3).map(call).unbatch()) == call(TEXTS)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_batched_pairs_stay_pairs(size, loaded):
    pairs = [("in", text) for text in TEXTS]
    for call in loaded(Reranker), loaded(Classifier):
        assert list(from_items(pairs).batch(size).map(call).unbatch()) == list(call(pairs))


def test_stages_add_columns(loaded):
    embedder, reranker, classifier, tagger = map(loaded, [Embedder, Reranker, Classifier, Tagger])
    batches = ROWS.batch(3).map(embedder.stage("body")).map(reranker.stage("title", "body"))
    batches = batches.map(classifier.stage("body", top=2))
    rows = list(batches.map(tagger.stage("body", aggregation="first")).unbatch())
    assert [row["id"] for row in rows] == list(range(len(TEXTS)))
    for row, text in zip(rows, TEXTS, strict=True):
        labels = classifier(text, top=2)
        assert row["embedding"].tolist() == embedder(text).tolist()
        assert row["score"] == reranker([("in", text)])[0]
        assert list(row["labels"]) == [each.label for each in labels]
        assert row["scores"].tolist() == [each.score for each in labels]
        assert row["entities"] == list(map(asdict, tagger(text, aggregation="first")))


def test_in_processes(saved):
    tagger = Tagger(saved(Tagger), backends=["reference"])
    stage = tagger.stage("body")
    found = ROWS.batch(3).map(stage, parallelism=1, processes=True).unbatch()
    assert list(found) == list(ROWS.batch(3).map(stage).unbatch())


def test_mistakes(loaded):
    embedder, reranker = loaded(Embedder), loaded(Reranker)
    for mistake, message in [
        (lambda: embedder.stage(), "the name of one column"),
        (lambda: embedder.stage("body", top=2), "no argument 'top'"),
        (lambda: embedder.stage("text")({"body": ["a"]}), r"found \['body'\]"),
        (lambda: embedder.stage("body")({"body": "a"}), "column 'body' must be a list"),
        (lambda: embedder.stage("a")({"a": ["b"], "embedding": [1]}), "would overwrite"),
        (lambda: reranker.stage("a", "b")({"a": ["c"], "b": []}), "have 1 and 0 rows"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()

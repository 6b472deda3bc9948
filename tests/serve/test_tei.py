"""The routes of text-embeddings-inference, against the tasks and transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.tasks.tiny_models import configure

TEXTS = ["the cat", "a hat in Rome", "and", "One more."]


def logits(folder, *texts):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return model(**tokens).logits[0].numpy()


def test_rerank(serve, loaded, folders):
    server, asked = serve("rerank", "embed"), {"query": "cat", "texts": TEXTS}
    hits = loaded("rerank").rank("cat", TEXTS)
    assert server("/rerank", asked | {"return_text": True}).json == [
        {"index": x.index, "score": pytest.approx(x.score, abs=1e-6), "text": x.text} for x in hits
    ]
    best = server("/models/rerank/rerank", asked | {"raw_scores": True}).json[0]
    raw = logits(folders("rerank"), "cat", hits[0].text)[0]
    assert best == {"index": hits[0].index, "score": pytest.approx(raw, abs=1e-5)}
    (label,) = server("/predict", {"inputs": ["cat", hits[0].text]}).json
    assert label["score"] == pytest.approx(hits[0].score, abs=1e-6)


def test_predict_takes_a_text_a_pair_or_a_batch(serve, loaded, folders):
    server = serve("classify")

    def expected(item):
        labels = loaded("classify").classify([item], top=3)[0]
        return [{"label": x.label, "score": pytest.approx(x.score, abs=1e-6)} for x in labels]

    assert server("/predict", {"inputs": "a"}).json == expected("a")
    assert server("/predict", {"inputs": ["a", "b"]}).json == expected(("a", "b"))
    mixed = server("/predict", {"inputs": [["a"], ["b", "c"]]}).json
    assert mixed == [expected("a"), expected(("b", "c"))]
    assert "a batch such as" in server("/predict", {"inputs": ["a", "b", "c"]}).error
    raw = [x["score"] for x in server("/predict", {"inputs": "a", "raw_scores": True}).json]
    np.testing.assert_allclose(raw, np.sort(logits(folders("classify"), "a"))[::-1], atol=1e-5)
    info = server("/info").json
    assert info["model_type"]["classifier"]["id2label"] == {"0": "bad", "1": "fair", "2": "good"}
    assert info["max_input_length"] == 48


def test_a_long_text_is_cut_only_as_asked(serve):
    server, long = serve("classify"), {"inputs": "in " * 99}
    assert server("/predict", long).headers["plait-truncated-texts"] == "1"
    for asked in {"truncate": False}, {"truncation_direction": "Left"}:
        reply = server("/predict", long | asked)
        assert (reply.status, reply.json["error_type"]) == (413, "Validation")
        assert server("/predict", {"inputs": "in"} | asked).status == 200


def test_embed_normalises_as_asked_and_takes_the_models_prompts(serve, loaded, folders, tmp_path):
    folder = shutil.copytree(folders("embed"), tmp_path / "model")
    kinds = enumerate(["Transformer", "Pooling", "Normalize"])
    modules = [
        {"path": str(n or ""), "type": f"sentence_transformers.models.{x}"} for n, x in kinds
    ]
    (folder / "modules.json").write_text(str(modules).replace("'", '"'))
    configure(folder / "1/config.json", pooling_mode_mean_tokens=True)
    configure(folder / "config_sentence_transformers.json", prompts={"query": "in "})
    server, pooled = serve({"m": folder}), loaded("embed").encode(TEXTS)

    def embedded(**asked):
        return server("/embed", {"inputs": TEXTS} | asked).json

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    np.testing.assert_allclose(embedded(), unit(pooled), atol=2e-6)
    np.testing.assert_allclose(embedded(normalize=False), pooled, atol=2e-6)
    np.testing.assert_allclose(embedded(dimensions=4), unit(pooled[:, :4]), atol=1e-5)
    prompted = unit(loaded("embed").encode(TEXTS, "in "))
    np.testing.assert_allclose(embedded(prompt_name="query"), prompted, atol=2e-6)
    assert server("/embed", {"inputs": "a", "prompt_name": "other"}).status == 400
    short = server("/v1/embeddings", {"input": TEXTS, "dimensions": 4}).json["data"]
    np.testing.assert_allclose([x["embedding"] for x in short], unit(pooled[:, :4]), atol=1e-5)


def test_a_request_must_name_one_of_two_models(serve, loaded):
    server, asked = (
        serve({"a": loaded("rerank"), "b": loaded("rerank")}),
        {"query": "", "texts": ["a"]},
    )
    assert "one of ['a', 'b']" in server("/rerank", asked).error
    assert server("/rerank", asked | {"model": "b"}).status == 200
    assert server("/embed", {"inputs": "a"}).status == 404

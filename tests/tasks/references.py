"""How far a task's results lie from its own library's. Labels and spans must be equal."""

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from plait.tasks import Classifier, Embedder, Reranker, Tagger

AGGREGATIONS = ["none", "simple", "first", "average", "max"]
TEXTS = [
    "The ferry from Oslo reached Copenhagen before the United Nations met.",
    "",
    " \t\n",
    "  It was dull,  and FAR too long. \n",
    "東京は日本の首都です。 Москва — столица России. القاهرة في مصر 🙂",
    "Zu\u0308rich, São Paulo and İzmir\u00a0aren't\u200b near Ouagadougou\x00!",
    "[SEP] and </s> or <mask> [MASK] <pad> [PAD] <unk> [UNK] in Kenya",
    "Trains leave Lisbon for Madrid, and NATO meets in Brussels. " * 60,
]
PAIRS = [
    *((TEXTS[0], text) for text in TEXTS),
    *((text, "Boats sail to Denmark.") for text in TEXTS[1:5]),
    ("", ""),
    # No longer than this: the library keeps what it cuts from a pair, in every combination.
    (TEXTS[-1][:400], TEXTS[-1][7:300]),
]


def distance(found, expected):
    assert np.shape(found) == np.shape(expected)
    return float(np.abs(np.subtract(found, expected)).max(initial=0))


def embedding_error(embedder, source, texts=TEXTS, **arguments):
    # One at a time, since padding every text to the longest would take most of the time.
    library = SentenceTransformer(str(source), device="cpu")
    expected = library.encode(texts, batch_size=1, **arguments)
    found = embedder.encode(texts, **arguments)
    assert found.dtype == np.float32
    return distance(found, expected)


def reranking_error(reranker, source, pairs=PAIRS):
    expected = CrossEncoder(str(source), device="cpu").predict(pairs, batch_size=1)
    found = reranker.score(pairs)
    assert found.dtype == np.float32
    return distance(found, expected)


def classifying_error(classifier, source, inputs=TEXTS):
    """The pipeline fails at a long text unless it is told to cut it."""
    classify = pipeline("text-classification", str(source), device="cpu")
    given = [x if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in inputs]
    expected = [each for row in classify(given, top_k=2, truncation=True) for each in row]
    found = [each for row in classifier.classify(inputs, top=2) for each in row]
    assert [each.label for each in found] == [each["label"] for each in expected]
    return distance([each.score for each in found], [each["score"] for each in expected])


def tagging_error(tagger, source, texts=TEXTS):
    tag, errors = pipeline("token-classification", str(source), device="cpu"), []
    for aggregation in AGGREGATIONS:
        key = "entity" if aggregation == "none" else "entity_group"
        rows = tag(texts, aggregation_strategy=aggregation)
        assert any(rows)
        found = tagger.tag(texts, aggregation=aggregation)
        for text, spans, row in zip(texts, found, rows, strict=True):
            expected = [(x[key], x["start"], x["end"], text[x["start"] : x["end"]]) for x in row]
            assert [(x.label, x.start, x.end, x.text) for x in spans] == expected, aggregation
            errors.append(distance([x.score for x in spans], [x["score"] for x in row]))
    return float(np.max(errors))


ERRORS = {
    Embedder: embedding_error,
    Reranker: reranking_error,
    Classifier: classifying_error,
    Tagger: tagging_error,
}


def many_texts(count=40):
    """Of all lengths up to a few dozen tokens, many of which share a batch."""
    return [TEXTS[0][number % 7 :][: number * 5 % 43] for number in range(count)]

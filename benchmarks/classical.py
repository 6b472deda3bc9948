"""Times exports of scikit-learn, XGBoost and LightGBM beside ONNX Runtime, in Markdown tables."""

from __future__ import annotations

import os
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.cases import THREADS
from benchmarks.measures import check_agreement, print_tables
from benchmarks.zoo import FOLDER
from plait.frontends.onnx import import_model
from plait.ir import Array
from plait.support.options import Options
from plait.tools.bench.engines import PLAIT, Job
from plait.tools.bench.rounds import Comparison, take_turns
from plait.tools.bench.worker import Worker
from plait.tools.sample_inputs import named_sizes

# Gives the ONNX model for so many classes.
Train = Callable[[int], Any]

PEER = "onnxruntime"
FEATURES, TRAINED, TIMED = 30, 5000, 1000
TIE = 1e-5  # Between two probabilities.


@cache
def table(classes: int) -> tuple[Array, Array]:
    """Rows and their classes. The timed rows come after those that are trained on."""
    from sklearn.datasets import make_classification

    x, y = make_classification(
        TRAINED + TIMED, FEATURES, n_informative=20, n_classes=classes, random_state=0
    )
    return x.astype(np.float32), y


@cache
def documents() -> tuple[Array, Array]:
    """Texts of about 60 made-up words with Zipf's frequencies, and random classes."""
    chance = np.random.default_rng(0)
    letters = np.array(list(string.ascii_lowercase))
    words = np.array(["".join(chance.choice(letters, chance.integers(2, 10))) for _ in range(5000)])
    shares = 1 / np.arange(1, len(words) + 1)
    sentences = chance.choice(words, (TRAINED + TIMED, 9, 12), p=shares / shares.sum()).tolist()
    texts = [
        " ".join(f"{' '.join(each).capitalize()}." for each in text[: chance.integers(1, 10)])
        for text in sentences
    ]
    return np.array(texts, object), chance.integers(0, 2, len(texts))


def _fitted(estimator: Any, classes: int) -> Any:
    x, y = table(classes)
    return estimator.fit(x[:TRAINED], y[:TRAINED])


def _scikit_learn(estimator: Any, classes: int) -> Any:
    from skl2onnx import to_onnx

    return to_onnx(_fitted(estimator, classes), table(classes)[0][:1])


def _boosted(convert: Callable[..., Any], estimator: Any, classes: int) -> Any:
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("X", FloatTensorType([None, FEATURES]))]
    return convert(_fitted(estimator, classes), initial_types=types)


def random_forest(classes: int) -> Any:
    from sklearn.ensemble import RandomForestClassifier

    return _scikit_learn(RandomForestClassifier(random_state=0), classes)


def logistic_regression(classes: int) -> Any:
    from sklearn.linear_model import LogisticRegression

    return _scikit_learn(LogisticRegression(), classes)


def xgboost(classes: int) -> Any:
    from onnxmltools import convert_xgboost
    from xgboost import XGBClassifier

    return _boosted(convert_xgboost, XGBClassifier(), classes)


def lightgbm(classes: int) -> Any:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm

    return _boosted(convert_lightgbm, LGBMClassifier(verbose=-1), classes)


def tf_idf(classes: int) -> Any:
    from skl2onnx import to_onnx
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts, y = documents()
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    # ONNX Runtime needs the locale to be installed, and its default often is not.
    options = {TfidfVectorizer: {"locale": "C"}}
    return to_onnx(pipeline.fit(texts[:TRAINED], y[:TRAINED]), texts[:1], options=options)


# Each has its library's default settings: for the ensembles, 100 trees or rounds.
MODELS = {
    "Random forest": random_forest,
    "XGBoost": xgboost,
    "LightGBM": lightgbm,
    "Logistic regression": logistic_regression,
}


def exported(train: Train, classes: int) -> dict[str, Path]:
    """The converter's default file, by what it gives. If that is dicts, also one without them."""
    folder = FOLDER / f"{train.__name__}-{classes}"
    if not folder.exists():
        (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        model = train(classes)
        if zip_map := next((node for node in model.graph.node if node.op_type == "ZipMap"), None):
            onnx.save(model, partial / "ZipMap.onnx")
            scores = onnx.helper.make_tensor_value_info(zip_map.input[0], 1, [None, classes])
            model.graph.output[1].CopyFrom(scores)
            model.graph.node.remove(zip_map)
        onnx.save(model, partial / "tensor.onnx")
        os.rename(partial, folder)
    return {path.stem: path for path in sorted(folder.iterdir())}


def check_outputs(expected: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    """A forest's votes can tie. ONNX Runtime's label then depends on how its threads round."""
    (labels, scores), (our_labels, our_scores) = (each.values() for each in (expected, found))
    if isinstance(scores, list):
        keys = list(scores[0])
        scores, our_scores = (
            np.array([[row[key] for key in keys] for row in rows]) for rows in (scores, our_scores)
        )
    second, best = np.sort(scores)[:, -2:].T
    is_clear = best - second > TIE
    if not np.array_equal(labels[is_clear], our_labels[is_clear]):
        raise SystemExit("the labels differ, so nothing was timed")
    check_agreement([{"scores": scores}, {"scores": our_scores}])


def measure(path: Path, x: Array) -> Comparison:
    feeds = {"X": x}
    sizes = named_sizes(import_model(path).graph, feeds)
    job = Job(path, feeds, sizes, Options(strict=True, threads=THREADS))
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(name)) for name in (PEER, PLAIT)]
        check_outputs(*(worker.load(job) for worker in workers))
        return Comparison(PEER, {}, take_turns({worker.name: worker.time for worker in workers}))


def _rows(models: Mapping[str, Train], classes: int, x: Array) -> Iterator[Sequence[object]]:
    # Exports print as they go, which would break up the table.
    files = {title: exported(train, classes) for title, train in models.items()}
    yield f"{classes} classes", "Scores", "Rows", "Plait, µs", "ONNX Runtime, µs", "Speed-up"
    for title, forms in files.items():
        for form, path in forms.items():
            for rows in (TIMED, 1):
                result = measure(path, x[-rows:])
                times = (f"{1000 * result.milliseconds(name):.1f}" for name in (PLAIT, PEER))
                yield title, form, rows, *times, f"{result.speedup(PEER):.2f}×"


def binary() -> Iterator[Sequence[object]]:
    return _rows(MODELS, 2, table(2)[0])


def multiclass() -> Iterator[Sequence[object]]:
    return _rows(MODELS, 5, table(5)[0])


def text() -> Iterator[Sequence[object]]:
    return _rows({"TF-IDF and logistic regression": tf_idf}, 2, documents()[0])


if __name__ == "__main__":
    print_tables([binary, multiclass, text], __doc__)

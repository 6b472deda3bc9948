"""Times exports of scikit-learn, XGBoost and LightGBM beside ONNX Runtime, in Markdown tables."""

from __future__ import annotations

import os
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

PEER = "onnxruntime"
FEATURES, TRAINED, TIMED = 30, 5000, 1000


@cache
def table(classes: int) -> tuple[Array, Array]:
    """Rows and their classes. The timed rows come after those that are trained on."""
    from sklearn.datasets import make_classification

    x, y = make_classification(
        TRAINED + TIMED, FEATURES, n_informative=20, n_classes=classes, random_state=0
    )
    return x.astype(np.float32), y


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


# Each has its library's default settings: for the ensembles, 100 trees or rounds.
MODELS = {
    "Random forest": random_forest,
    "XGBoost": xgboost,
    "LightGBM": lightgbm,
    "Logistic regression": logistic_regression,
}


def exported(train: Callable[[int], Any], classes: int) -> dict[str, Path]:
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


def _as_tensors(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A list of dicts becomes its rows, each of which holds its keys and its values."""
    return {
        name: np.array([sorted(row.items()) for row in y]) if isinstance(y, list) else y
        for name, y in outputs.items()
    }


def measure(path: Path, x: Array) -> Comparison:
    feeds = {"X": x}
    sizes = named_sizes(import_model(path).graph, feeds)
    job = Job(path, feeds, sizes, Options(strict=True, threads=THREADS))
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(name)) for name in (PEER, PLAIT)]
        check_agreement(_as_tensors(worker.load(job)) for worker in workers)
        return Comparison(PEER, {}, take_turns({worker.name: worker.time for worker in workers}))


def _rows(classes: int) -> Iterator[Sequence[object]]:
    # Exports print as they go, which would break up the table.
    files = {title: exported(train, classes) for title, train in MODELS.items()}
    yield f"{classes} classes", "Scores", "Rows", "Plait, µs", "ONNX Runtime, µs", "Speed-up"
    for title, forms in files.items():
        for form, path in forms.items():
            for rows in (TIMED, 1):
                result = measure(path, table(classes)[0][-rows:])
                times = (f"{1000 * result.milliseconds(name):.1f}" for name in (PLAIT, PEER))
                yield title, form, rows, *times, f"{result.speedup(PEER):.2f}×"


def binary() -> Iterator[Sequence[object]]:
    return _rows(2)


def multiclass() -> Iterator[Sequence[object]]:
    return _rows(5)


if __name__ == "__main__":
    print_tables([binary, multiclass], __doc__)

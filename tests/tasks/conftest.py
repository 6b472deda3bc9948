"""Each tiny model is saved once and loaded once, since compiling is most of these tests' time."""

import shutil
from contextlib import ExitStack
from functools import cache

import pytest

from plait.tasks import Classifier, Embedder, Reranker, Tagger


@pytest.fixture(scope="package")
def saved(tmp_path_factory):
    """Gives the folder of a model for a task. A BERT's has an ONNX export too."""
    from tests.tasks import tiny_models

    heads = {
        Embedder: (),
        Reranker: ("ForSequenceClassification", ["score"]),
        Classifier: ("ForSequenceClassification", ["bad", "fair", "good"]),
        Tagger: ("ForTokenClassification", tiny_models.ENTITIES),
    }

    @cache
    def folder_for(task, family="bert"):
        folder = tmp_path_factory.mktemp(family)
        model = tiny_models.save_model(folder, family, *heads[task])
        if family == "bert":
            tiny_models.export(model, folder)
        return folder

    return folder_for


@pytest.fixture(scope="package")
def loaded(saved):
    """Gives a task on the CPU backend, which tests share and must not close."""
    with ExitStack() as stack:
        yield cache(lambda task: stack.enter_context(task(saved(task), strict=True)))


@pytest.fixture
def copied(saved, tmp_path):
    """Gives a folder that the test may change."""
    return lambda *arguments: shutil.copytree(saved(*arguments), tmp_path / "model")

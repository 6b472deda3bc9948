"""Tiny models of each kind, loaded once. Each test serves those that it needs."""

from contextlib import ExitStack
from functools import cache

import pytest

import plait
from plait.tasks import Classifier, Embedder, Generator, Reranker
from tests.models import model, noise
from tests.serve.servers import serving


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    from tests.tasks import tiny_models
    from tests.tasks.generation.language_models import save_tiny

    heads = {
        "embed": (),
        "rerank": ("ForSequenceClassification", ["score"]),
        "classify": ("ForSequenceClassification", ["bad", "fair", "good"]),
    }

    @cache
    def folder_for(name):
        folder = tmp_path_factory.mktemp(name)
        save_tiny(folder) if name == "chat" else tiny_models.save_model(
            folder, "bert", *heads[name]
        )
        return folder

    return folder_for


@pytest.fixture(scope="package")
def loaded(folders):
    tasks = {"embed": Embedder, "rerank": Reranker, "classify": Classifier, "chat": Generator}

    @cache
    def load(name, threads=1):
        """On one thread, one batch runs at a time."""
        options = {"strict": True, "threads": threads}
        if name == "linear":
            return plait.load(model("y = x @ W", x="float32[n, 4]", W=noise(4, 3)), **options)
        return tasks[name](folders(name), **options)

    return load


@pytest.fixture
def serve(loaded):
    """Takes the names of the shared models, or a dict of others, and then those of `serving`."""

    def start(*names, **settings):
        models = names[0] if isinstance(names[0], dict) else {name: loaded(name) for name in names}
        return stack.enter_context(serving(models, **settings))

    with ExitStack() as stack:
        yield start

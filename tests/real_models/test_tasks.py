"""The tasks on the hub's models, against sentence-transformers and transformers' pipelines."""

import pytest

from plait.tasks import Classifier, Embedder, Reranker, Tagger
from tests.tasks.references import ERRORS

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:cut ")]
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": Embedder,
    "intfloat/e5-small-v2": Embedder,
    "FacebookAI/roberta-base": Embedder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": Reranker,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": Classifier,
    "dslim/bert-base-NER": Tagger,
}


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_what_the_models_own_library_gives(name):
    with MODELS[name](f"hf://{name}", strict=True) as task:
        assert ERRORS[type(task)](task, name) < 1e-4

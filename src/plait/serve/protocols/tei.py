"""Reranking, classifying and embedding, as Hugging Face's text-embeddings-inference has them.

That server has one model. So that its clients can choose among several, each route also lies under
`/models/NAME`.
"""

from __future__ import annotations

from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from plait.serve.http.answers import Answer, require_finite
from plait.serve.http.body import decode
from plait.serve.http.operations import ErrorForm, Exchange, Operation
from plait.serve.protocols.vectors import notices, texts_of, vectors_of
from plait.serve.refusals import Refusal
from plait.serve.services.texts import Asked, TextResults, TextService
from plait.support.errors import InputError
from plait.tasks.postprocessing.pooling import normalized
from plait.tasks.recipe import Task

Sequence = Annotated[list[str], Meta(min_length=1, max_length=2)]


class _Request(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None


class RerankRequest(_Request):
    query: str
    texts: list[str]
    raw_scores: bool | None = False
    return_text: bool | None = False


class PredictRequest(_Request):
    """`inputs` is a text, a pair, or a list of lists that each hold a text or a pair."""

    inputs: str | list[str | Sequence]
    raw_scores: bool | None = False


class EmbedRequest(_Request):
    inputs: str | list[str | int | list[int]]
    normalize: bool | None = True
    prompt_name: str | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None


class Rank(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


class Prediction(Struct):
    label: str
    score: float


class Info(Struct):
    model_id: str
    model_type: dict[str, Any]
    max_input_length: int | None
    max_client_batch_size: int
    auto_truncate: bool
    version: str


class TeiError(Struct):
    error: str
    error_type: str


def _error(refusal: Refusal) -> TeiError:
    kinds = {
        HTTPStatus.TOO_MANY_REQUESTS: "Overloaded",
        HTTPStatus.SERVICE_UNAVAILABLE: "Unhealthy",
    }
    usual = "Validation" if refusal.status < 500 else "Backend"
    return TeiError(str(refusal), kinds.get(refusal.status, usual))


def _service(exchange: Exchange, name: str | None, *tasks: Task) -> TextService:
    service = exchange.find(exchange.path.get("model", name), *tasks).texts
    assert service
    return service


async def _computed(
    exchange: Exchange, service: TextService, request: _Request, rows: Any, asked: Asked
) -> TextResults:
    """A text is cut only at the end that its model has learnt to do without."""
    side = (request.truncation_direction or service.cut_side).lower()
    may_cut = request.truncate is not False and side == service.cut_side
    return await service.compute(rows, asked, exchange.claim, may_cut)


async def rerank(exchange: Exchange) -> Answer:
    """Scores each text against the query, and lists the best first."""
    request: RerankRequest = decode(exchange.body, RerankRequest, exchange.claim)
    service, texts = _service(exchange, request.model, Task.RERANK), request.texts
    pairs, asked = (
        [(request.query, text) for text in texts],
        Asked(2, None, bool(request.raw_scores)),
    )
    results = await _computed(exchange, service, request, pairs, asked)
    scores = np.array([outputs["score"] for outputs in results.outputs])
    require_finite([scores], "a score")

    def rank(_: int, index: int) -> Rank:
        return Rank(index, float(scores[index]), texts[index] if request.return_text else None)

    order = np.argsort(-scores, kind="stable").tolist()
    return Answer.of_list(order, rank, headers=notices(results))


async def predict(exchange: Exchange) -> Answer:
    """Gives all labels of a text or a pair with their scores, the best first."""
    request: PredictRequest = decode(exchange.body, PredictRequest, exchange.claim)
    service = _service(exchange, request.model, Task.CLASSIFY, Task.RERANK)
    given = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    is_alone = bool(given) and all(isinstance(each, str) for each in given)
    rows: Any = [given] if is_alone else given
    if any(isinstance(row, str) or len(row) > 2 for row in rows):
        raise InputError('inputs must be a text, a pair, or a batch such as [["a"], ["b"], ["c"]]')
    # A classifier takes an empty second text for none, which is how a batch mixes the two.
    if len(widths := set(map(len, rows))) > 1 and service.task is Task.RERANK:
        raise InputError("a reranker's batch cannot mix texts and pairs")
    asked = Asked(max(widths, default=1), None, bool(request.raw_scores))
    results = await _computed(exchange, service, request, rows, asked)
    key = "score" if service.task is Task.RERANK else "scores"
    require_finite((outputs[key] for outputs in results.outputs), "a score")

    def predictions(_: int, outputs: Any) -> list[Prediction]:
        labels = outputs["labels"].tolist() if "labels" in outputs else ["LABEL_0"]
        return list(map(Prediction, labels, outputs[key].ravel().tolist()))

    if is_alone:
        return Answer.of(predictions(0, results.outputs[0]), notices(results))
    return Answer.of_list(results.outputs, predictions, headers=notices(results))


async def embed(exchange: Exchange) -> Answer:
    """Gives a vector for each text."""
    request: EmbedRequest = decode(exchange.body, EmbedRequest, exchange.claim)
    service, is_raw = _service(exchange, request.model, Task.EMBED), request.normalize is False
    asked = Asked(1, request.prompt_name, is_raw)
    results = await _computed(exchange, service, request, texts_of(request.inputs), asked)
    vectors = vectors_of(results, request.dimensions)
    require_finite([vectors := vectors if is_raw else normalized(vectors)], "an embedding")
    return Answer.of_list(list(vectors), lambda _, x: x.tolist(), headers=notices(results))


async def info(exchange: Exchange) -> Answer:
    """Describes the model."""
    service = _service(exchange, None, Task.EMBED, Task.RERANK, Task.CLASSIFY)
    labels = dict(enumerate(service.labels or ["LABEL_0"]))
    classes = {"id2label": labels, "label2id": {label: n for n, label in labels.items()}}
    kinds = {Task.RERANK: {"reranker": classes}, Task.CLASSIFY: {"classifier": classes}}
    kind, most = kinds.get(service.task, {"embedding": {}}), exchange.catalogue.limits.texts
    return Answer.of(Info(exchange.model, kind, service.limit, most, True, version("plait")))


def _paths(route: str) -> list[str]:
    return [f"/{route}", f"/models/{{model}}/{route}"]


_ERRORS = ErrorForm(TeiError, _error)
OPERATIONS = (
    Operation(_paths("rerank"), rerank, _ERRORS, list[Rank], RerankRequest),
    Operation(
        _paths("predict"), predict, _ERRORS, list[Prediction | list[Prediction]], PredictRequest
    ),
    # Hugging Face's client posts to the base URL itself.
    Operation(
        [*_paths("embed"), "/", "/models/{model}"], embed, _ERRORS, list[list[float]], EmbedRequest
    ),
    Operation(_paths("info"), info, _ERRORS, Info),
)

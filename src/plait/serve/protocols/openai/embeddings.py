"""`/v1/embeddings` and `/v1/models`."""

from __future__ import annotations

from base64 import b64encode
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from plait.ir import Array
from plait.serve.http.answers import Answer, require_finite
from plait.serve.http.operations import Exchange, Operation
from plait.serve.protocols.openai.common import ERRORS, read
from plait.serve.protocols.vectors import notices, texts_of, vectors_of
from plait.serve.services.texts import Asked
from plait.tasks.postprocessing.pooling import normalized
from plait.tasks.recipe import Task


class EmbeddingRequest(Struct):
    input: str | list[str | int | list[int]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    prompt_name: str | None = None
    truncate: bool = True


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: str = "embedding"


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Struct):
    data: list[Embedding]
    model: str
    usage: EmbeddingUsage
    object: str = "list"


class ModelCard(Struct):
    id: str
    created: int
    owned_by: str = "plait"
    object: str = "model"


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


async def embeddings(exchange: Exchange) -> Answer:
    """Gives a vector for each text."""
    request = read(exchange, EmbeddingRequest)
    service, asked = exchange.find(request.model, Task.EMBED).texts, Asked(1, request.prompt_name)
    assert service
    results = await service.compute(
        texts_of(request.input), asked, exchange.claim, request.truncate
    )
    vectors, whole = vectors_of(results, request.dimensions), results.outputs[0]["embedding"]
    if vectors.shape[1] < len(whole) and np.isclose(np.linalg.norm(whole), 1, atol=1e-3):
        vectors = normalized(vectors)
    if not (is_packed := request.encoding_format == "base64"):
        require_finite([vectors], "an embedding")

    def item(index: int, x: Array) -> Embedding:
        return Embedding(index, b64encode(x.tobytes()).decode() if is_packed else x.tolist())

    def around(data: Any) -> Embeddings:
        return Embeddings(data, exchange.model, EmbeddingUsage(results.tokens, results.tokens))

    return Answer.of_list(list(vectors), item, around, notices(results))


async def models(exchange: Exchange) -> Answer:
    """Lists the models."""
    catalogue = exchange.catalogue
    catalogue.require_ready()
    return Answer.of(ModelList([ModelCard(name, catalogue.created) for name in catalogue.names]))


async def model(exchange: Exchange) -> Answer:
    """Describes one model."""
    name = exchange.find(exchange.path["model"]).name
    return Answer.of(ModelCard(name, exchange.catalogue.created))


OPERATIONS = (
    Operation(["/v1/embeddings"], embeddings, ERRORS, Embeddings, EmbeddingRequest),
    Operation(["/v1/models"], models, ERRORS, ModelList),
    Operation(["/v1/models/{model:path}"], model, ERRORS, ModelCard),
)

"""The ASGI application: every protocol's routes, over one catalogue of models."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, Self

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from plait.serve.access import Access, read_key
from plait.serve.catalogue import Catalogue
from plait.serve.http.answers import Answer
from plait.serve.http.openapi import document
from plait.serve.http.operations import Endpoint, Exchange, Operation
from plait.serve.limits import Limits
from plait.serve.protocols import status, tei
from plait.serve.protocols.inference import rest
from plait.serve.protocols.openai import completions, embeddings
from plait.serve.sources import Given, sources_of
from plait.support.errors import InputError
from plait.support.options import LOAD_OPTIONS, Options

OPERATIONS = tuple(
    operation
    for protocol in (embeddings, completions, rest, tei, status)
    for operation in protocol.OPERATIONS
)


def create_app(
    models: Mapping[str, Given] | Sequence[str | os.PathLike[str]],
    *,
    api_key_file: str | os.PathLike[str] | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    limits: Limits | None = None,
    **options: Any,
) -> Application:
    """Load and warm up the models, and give an application to run or to mount.

    Args:
        models: Hub addresses and paths, or a dict of them by name. A dict may also hold a `Model`,
            an `Embedder`, a `Reranker`, a `Classifier` or a `Generator`.
        api_key_file: By default the key is `PLAIT_API_KEY`, if that is set.
        allowed_hosts: Without a key, the names that it answers to beside localhost, or `"*"`.
        allowed_origins: The web pages that may call it, such as `"https://example.com"`.
        options: Those of `plait.load`, for the models that are not loaded yet.
    """
    access = Access(read_key(api_key_file), allowed_hosts, allowed_origins)
    catalogue = Catalogue(sources_of(models, checked_options(options)), limits or Limits())
    catalogue.load()
    return Application(catalogue, access)


def checked_options(options: Mapping[str, Any]) -> Options:
    if unknown := sorted(options.keys() - LOAD_OPTIONS):
        raise InputError(f"there is no option {unknown[0]!r}")
    return Options.of(**options)


class Application(Starlette):
    """It needs no lifespan events, which a mounted application does not get."""

    def __init__(self, catalogue: Catalogue, access: Access) -> None:
        self._catalogue = catalogue

        async def openapi(exchange: Exchange) -> Answer:
            root = exchange.scope.get("root_path", "")
            return Answer.of(document(OPERATIONS, catalogue.names, access.has_key, root))

        routes = [
            Route(path, Endpoint(operation, catalogue, access), methods=[operation.method])
            for operation in (*OPERATIONS, Operation(["/openapi.json"], openapi, status.ERRORS))
            for path in operation.paths
        ]
        sharing = Middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
        super().__init__(
            routes=routes,
            middleware=[sharing] if access.origins else [],
            exception_handlers={HTTPException: _no_such_route},
        )
        # The redirection would be to whatever host the request has named.
        self.router.redirect_slashes = False

    def close(self) -> None:
        """Finish what is queued, and release the models that it has loaded."""
        self._catalogue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


async def _no_such_route(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    message = f"{HTTPStatus(error.status_code).phrase}: /openapi.json lists the routes"
    return JSONResponse({"error": message}, error.status_code, error.headers)

"""Health and metrics."""

from __future__ import annotations

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from plait.serve.http.answers import Answer
from plait.serve.http.operations import ErrorForm, Exchange, Operation


class Error(Struct):
    error: str


class Live(Struct):
    live: bool = True


class Ready(Struct):
    ready: bool = True


ERRORS = ErrorForm(Error, lambda refusal: Error(str(refusal)))


async def live(exchange: Exchange) -> Answer:
    """Succeeds while the process answers."""
    return Answer.of(Live())


async def ready(exchange: Exchange) -> Answer:
    """Succeeds once all models are warm."""
    exchange.catalogue.require_ready()
    return Answer.of(Ready())


async def metrics(exchange: Exchange) -> Answer:
    """Metrics in Prometheus's text format."""
    return Answer([generate_latest(exchange.catalogue.metrics.registry)], CONTENT_TYPE_LATEST)


OPERATIONS = (
    Operation(["/v2/health/live"], live, ERRORS, Live, needs_key=False),
    Operation(["/v2/health/ready", "/health"], ready, ERRORS, Ready, needs_key=False),
    Operation(["/metrics"], metrics, ERRORS, other_media=["text/plain"]),
)

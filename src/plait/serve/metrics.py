"""What Prometheus reads. A label is a model's name or a route's pattern, and never a client's."""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0001, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTS = tuple(2**power for power in range(13))


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("model", *labels), "plait", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, ["model"], "plait", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, ["model"], "plait", registry=registry, buckets=buckets)

        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.tokens = counter("tokens", "Tokens read and written.", "kind")
        self.truncated = counter("truncated_texts", "Texts that were cut at the model's limit.")
        self.threads = gauge("threads", "The CPU threads that a batch may use.")
        self.queued = gauge("queue_requests", "Requests with work that has not begun.")
        self.backlog = gauge("queue_backlog_seconds", "The estimated time of that work.")
        self.waits = histogram("queue_seconds", "A request's wait for its first turn.", _SECONDS)
        self.turns = histogram("compute_seconds", "The time of a batch.", _SECONDS)
        self.rows = histogram("batch_rows", "The rows, texts or replies in a batch.", _COUNTS)
        self.merged = histogram("batch_requests", "The requests that share a batch.", _COUNTS)


class ModelMetrics:
    def __init__(self, metrics: Metrics, name: str, threads: int) -> None:
        self._metrics, self._name = metrics, name
        metrics.threads.labels(name).set(threads)
        self.read, self.written = (metrics.tokens.labels(name, x) for x in ("input", "output"))
        self.truncated, self.waits = metrics.truncated.labels(name), metrics.waits.labels(name)
        self._batch = [x.labels(name) for x in (metrics.turns, metrics.rows, metrics.merged)]

    def watch(self, requests: Callable[[], float], backlog: Callable[[], float]) -> None:
        self._metrics.queued.labels(self._name).set_function(requests)
        self._metrics.backlog.labels(self._name).set_function(backlog)

    def batch(self, seconds: float, rows: int, requests: int) -> None:
        for histogram, value in zip(self._batch, (seconds, rows, requests), strict=True):
            histogram.observe(value)

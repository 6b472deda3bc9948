"""Times engines in short alternating rounds, so that a machine's drift falls on all alike."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

import numpy as np

from plait.support.errors import BackendError
from plait.tools.bench.agreement import relative_error
from plait.tools.bench.engines import PLAIT, Job, Tensors, check_peers
from plait.tools.bench.standards import TOLERANCE, Standard
from plait.tools.bench.worker import Worker

ROUNDS = 12
# Seconds: of one engine's turn, and of the pause in which its threads stop spinning.
TURN, PAUSE = 0.25, 0.15

Progress = Callable[[int, str], AbstractContextManager[Callable[[int], None]]]
_SILENT = nullcontext(lambda count: None)


@dataclass(frozen=True)
class Comparison:
    """For each engine, its seconds in every round, and its error against the reference."""

    reference: str | None  # None if there was no peer.
    errors: Mapping[str, float]
    times: Mapping[str, list[float]]

    def milliseconds(self, engine: str) -> float:
        return 1000 * statistics.median(self.times[engine])

    def speedup(self, peer: str) -> float:
        """How many times faster Plait is: the median of the rounds' ratios."""
        return median_ratio(self.times[peer], self.times[PLAIT])

    @property
    def fastest_peer(self) -> str:
        return min((name for name in self.times if name != PLAIT), key=self.speedup)


def compare(
    job: Job,
    peers: tuple[str, ...],
    standard: Standard | None = None,
    dispensable: Collection[str] = (),
    progress: Progress | None = None,
) -> Comparison:
    """Check the outputs, by default against those of the first peer, and only then time them.

    A peer that is `dispensable` is left out if it cannot run the model.
    """
    check_peers(peers)
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(name)) for name in (PLAIT, *peers)]
        outputs: dict[str, Tensors] = {}
        for worker in workers:
            try:
                outputs[worker.name] = worker.load(job)
            except BackendError as error:
                _leave_out(worker.name, error, dispensable)
        reference, errors = None, {}
        if standard:
            reference, errors = standard.reference, _judged(outputs, job, standard)
            for name in [name for name in outputs if math.isinf(errors[name])]:
                problem = f"its outputs' names, shapes or NaNs are not those of {reference}"
                _leave_out(name, BackendError(f"{name} failed: {problem}"), dispensable)
                del outputs[name]
        elif peers:
            reference = peers[0]
            errors = {name: _checked_error(outputs, name, reference) for name in outputs}
        timers = {worker.name: worker.time for worker in workers if worker.name in outputs}
        return Comparison(reference, errors, take_turns(timers, progress))


def take_turns(
    timers: Mapping[str, Callable[[float], float]], progress: Progress | None = None
) -> dict[str, list[float]]:
    """Each one's seconds in every round. A timer is given the length of its turn."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    order = deque(timers)
    with progress(ROUNDS, "rounds") if progress else _SILENT as advance:
        for _ in range(ROUNDS):
            for name in order:
                time.sleep(PAUSE)
                times[name].append(timers[name](TURN))
            order.rotate(-1)
            advance(1)
    return times


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def _leave_out(engine: str, error: BackendError, dispensable: Collection[str]) -> None:
    if engine not in dispensable:
        raise error
    reason = " ".join(str(error).split())
    logging.getLogger("plait.tools").warning(f"Going on without {engine}, since {reason}")


def _judged(outputs: Mapping[str, Tensors], job: Job, standard: Standard) -> dict[str, float]:
    if standard.yardstick not in outputs:
        outputs = {**outputs, standard.yardstick: _run_once(standard.yardstick, job)}
    return standard.errors(outputs, _run_once(standard.oracle, standard.job))


def _run_once(engine: str, job: Job) -> Tensors:
    with Worker(engine) as worker:
        return worker.load(job)


def _checked_error(outputs: Mapping[str, Tensors], engine: str, reference: str) -> float:
    found, expected = outputs[engine], outputs[reference]
    worst = 0.0
    for name in outputs[PLAIT]:
        ours, theirs = found.get(name), expected.get(name)
        if ours is None and theirs is None and name in found:
            continue  # An optional output without a value.
        both = isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)
        error = relative_error(found[name], expected[name]) if both else math.inf
        if error > TOLERANCE:
            raise BackendError(
                f"{engine} and {reference} disagree on output {name!r}: the relative L2 error is "
                f"{error:.1e}, above {TOLERANCE:.0e}, so nothing was timed. If generated inputs "
                "do not suit the model, give real ones with `inputs=`"
            )
        worst = max(worst, error)
    return worst

"""Plait as a backend of torch.compile, against eager PyTorch and Inductor with freezing.

Each engine's process imports this module. So only functions import Plait, or its first result would
be spared that time.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.tools.bench.engines import Tensors

# The arguments of torch.compile for each engine.
ENGINES: dict[str, dict[str, Any]] = {
    "eager": {},
    "inductor": {"backend": "inductor"},
    "plait": {"backend": "plait"},
    "freezing": {"backend": "plait", "options": {"freezing": True}},
}
# The class in transformers that loads each, and its repository.
MODELS = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "bert": ("AutoModel", "google-bert/bert-base-uncased"),
}
WARM_UP_SECONDS = 1.0

# In an engine's process: one call of its model.
_call: Callable[[], Any]


def _start(
    engine: str, name: str, feeds: Tensors, threads: int, scratch: str
) -> tuple[float, Tensors]:
    """In the engine's process. The seconds from torch.compile to its first result, and that."""
    global _call
    # Inductor keeps its precompiled headers under TMPDIR, wherever its other caches are.
    os.environ.update(
        TMPDIR=scratch,
        TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor",
        TORCHINDUCTOR_FREEZING=str(int(engine == "inductor")),
        PLAIT_CACHE_DIR=f"{scratch}/plait",
    )
    tempfile.tempdir = scratch
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    loader, repository = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(repository).eval()
    tensors = {key: torch.from_numpy(array) for key, array in feeds.items()}

    started = time.perf_counter()
    compiled = torch.compile(model, fullgraph=True, **how) if (how := ENGINES[engine]) else model
    _call = torch.no_grad()(lambda: compiled(**tensors))
    results = _call()
    seconds = time.perf_counter() - started
    _time(WARM_UP_SECONDS)
    return seconds, {key: tensor.numpy() for key, tensor in results.items()}


def _time(duration: float) -> float:
    from plait.tools.bench.engines import median_time

    return median_time(_call, duration)


def _turn(process: ProcessPoolExecutor, duration: float) -> float:
    return process.submit(_time, duration).result()


def measure(name: str) -> dict[str, str]:
    from benchmarks import inputs
    from benchmarks.cases import THREADS
    from benchmarks.measures import check_agreement
    from plait.tools.bench import rounds
    from plait.tools.bench.agreement import relative_error

    feeds = inputs.text(1, 128) if name == "bert" else inputs.images(1)
    context = multiprocessing.get_context("spawn")
    cold, outputs, timers = {}, {}, {}
    with ExitStack() as stack:
        # One at a time, so that each compiles with the machine to itself.
        for engine in ENGINES:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            process = stack.enter_context(ProcessPoolExecutor(1, context))
            started = process.submit(_start, engine, name, feeds, THREADS, scratch)
            cold[engine], outputs[engine] = started.result()
            timers[engine] = partial(_turn, process)
        check_agreement(outputs.values())
        times = rounds.take_turns(timers)
    error = max(relative_error(outputs["plait"][key], x) for key, x in outputs["eager"].items())
    return {
        "Model": name,
        **{f"{e.title()}, ms": f"{1000 * statistics.median(times[e]):.1f}" for e in ENGINES},
        **{
            f"{ours.title()} over {peer}": f"{rounds.median_ratio(times[peer], times[ours]):.2f}×"
            for ours in ("plait", "freezing")
            for peer in ("eager", "inductor")
        },
        "Error": f"{error:.0e}",
        **{f"{e.title()}'s first result, s": f"{cold[e]:.1f}" for e in ("inductor", "plait")},
    }


def main() -> None:
    from benchmarks.cases import THREADS
    from plait.support.hardware import cpu_name
    from plait.tools.bench import rounds

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=rounds.ROUNDS)
    arguments = parser.parse_args()
    if unknown := set(arguments.models).difference(MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    rounds.ROUNDS = arguments.rounds
    for number, name in enumerate(arguments.models or MODELS):
        row = measure(name)
        if number == 0:
            print(f"| {' | '.join(row)} |\n|---|" + "--:|" * (len(row) - 1))
        print(f"| {' | '.join(row.values())} |", flush=True)
    print(f"\n{cpu_name()}, {THREADS} threads, f32, batch 1, torch {version('torch')}.")
    print("First results are timed from torch.compile, with empty caches.")


if __name__ == "__main__":
    main()

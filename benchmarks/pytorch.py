"""Plait as a backend of torch.compile.

The table "speed" compares it with eager PyTorch and Inductor with freezing. The table "stalls" has
the time that compiling takes, with an empty and with a warm cache, beside PyTorch's own capture.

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
from collections.abc import Callable, Iterator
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
# The programs whose stalls are timed, and their repositories.
PIPELINES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}

# In an engine's process: one call of its model.
_call: Callable[[], Any]


def _set_up(engine: str, threads: int, scratch: str) -> None:
    """In the engine's process, which keeps all its caches in `scratch`."""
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


def _start(
    engine: str, name: str, feeds: Tensors, threads: int, scratch: str
) -> tuple[float, Tensors]:
    """In the engine's process. The seconds from torch.compile to its first result, and that."""
    global _call
    _set_up(engine, threads, scratch)
    import torch
    import transformers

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


def speed(name: str) -> Iterator[dict[str, str]]:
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
    yield {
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


def _encoding(repository: str, backend: str) -> dict[str, Callable[[], Any]]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(repository, device="cpu")
    model.compile(backend=backend)
    texts = ["A text.", "A second text, which is longer.", "A third, of yet another length."]
    batches = {"a text": texts[:1], "a longer one": texts[1:2], "a batch": texts}
    return {step: partial(model.encode, batch) for step, batch in batches.items()}


def _generating(repository: str, backend: str) -> dict[str, Callable[[], Any]]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    model.forward = torch.compile(model.forward, backend=backend)

    def generate(prompt: str) -> Any:
        tokens = tokenizer(prompt, return_tensors="pt")
        return model.generate(**tokens, do_sample=False, min_new_tokens=4, max_new_tokens=4).numpy()

    prompts = {"a prompt": "The capital of France", "a longer one": "Once upon a time there was a"}
    return {step: partial(generate, prompt) for step, prompt in prompts.items()}


def _stalls(name: str, backend: str, threads: int, scratch: str) -> dict[str, tuple[float, Any]]:
    """In a fresh process. By how many seconds each step outlasts its repeat, and its result."""
    _set_up(backend, threads, scratch)
    make = _generating if name == "smollm2" else _encoding
    found = {}
    for step, call in make(PIPELINES[name], backend).items():
        start, result, middle = time.perf_counter(), call(), time.perf_counter()
        call()
        found[step] = (middle - start) - (time.perf_counter() - middle), result
    return found


def stalls(name: str) -> Iterator[dict[str, str]]:
    import numpy as np

    from benchmarks.cases import THREADS

    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        # The backend "eager" runs each graph as it was captured.
        for backend in ("eager", "plait", "plait"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs.append(process.submit(_stalls, name, backend, THREADS, scratch).result())
    for run in runs[1:]:
        for step, (_, result) in run.items():
            np.testing.assert_allclose(result, runs[0][step][1], atol=1e-5)
    seconds = {step: [run[step][0] for run in runs] for step in runs[0]}
    seconds["in all"] = list(map(sum, zip(*seconds.values(), strict=True)))
    for step, (capture, cold, warm) in seconds.items():
        yield {
            "Stall": f"{name}, {step}",
            "PyTorch's capture, s": f"{capture:.1f}",
            "Cold, s": f"{cold:.1f}",
            "Warm, s": f"{warm:.1f}",
            "Warm over the capture": f"{warm / capture:.2f}×",
        }


# What measures each table's rows, its models, and a note.
TABLES = {
    "speed": (speed, MODELS, "At batch 1. First results are timed with empty caches."),
    "stalls": (stalls, PIPELINES, "A stall is a first call's time less that of its repeat."),
}


def main() -> None:
    from benchmarks.cases import THREADS
    from plait.support.hardware import cpu_name
    from plait.tools.bench import rounds

    known = [*TABLES, *MODELS, *PIPELINES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"tables or their models: {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=rounds.ROUNDS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(known):
        parser.error(f"there is no table or model {min(unknown)!r}")
    rounds.ROUNDS, wanted = arguments.rounds, arguments.names or TABLES
    for table, (measure, models, note) in TABLES.items():
        names = [name for name in models if table in wanted or name in wanted]
        for number, row in enumerate(row for name in names for row in measure(name)):
            if number == 0:
                print(f"| {' | '.join(row)} |\n|---|" + "--:|" * (len(row) - 1))
            print(f"| {' | '.join(row.values())} |", flush=True)
        if names:
            print(f"\n{cpu_name()}, {THREADS} threads, f32, torch {version('torch')}. {note}\n")


if __name__ == "__main__":
    main()

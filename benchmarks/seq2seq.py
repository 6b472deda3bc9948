"""Optimum's Whisper and T5, unmodified, on `plait.ort` and on ONNX Runtime."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import plait.ort
from benchmarks import optimum_models
from benchmarks.cases import THREADS
from benchmarks.measures import Call, print_tables, race_apart
from plait.runtime import lru
from plait.tools.bench.engines import median_time
from plait.tools.bench.rounds import median_ratio

WHISPER, T5 = "whisper-tiny, a sentence", "t5-small, four beams"
JOBS = {WHISPER: optimum_models.transcription, T5: optimum_models.translation}


def _generation(engine: str, job: str, is_tuned: bool) -> Call:
    """Between tokens PyTorch works on the logits, and its idle threads spin against the engine's.

    So tuning tries PyTorch on one thread, and ONNX Runtime without its own spinning.
    """
    if engine == "plait":
        plait.ort.install()
        if job == T5:
            # Texts differ in length, so in real use no token finds the plan of an earlier text's.
            lru.SIGNATURES = 4
    import onnxruntime
    import torch
    import transformers

    transformers.logging.set_verbosity_error()

    def loaded(spinning: str) -> Call:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.add_session_config_entry("session.intra_op.allow_spinning", spinning)
        generate, tokenizer = JOBS[job](session_options=options)
        return lambda: np.array(tokenizer.batch_decode(generate()), object)

    def on_threads(count: int, call: Call) -> np.ndarray:
        torch.set_num_threads(count)
        return call()

    models = map(loaded, "10" if is_tuned and engine != "plait" else "1")
    counts = (THREADS, 1) if is_tuned else (THREADS,)
    calls = [partial(on_threads, count, model) for model in models for count in counts]
    if len(calls) == 1:
        return calls[0]
    return min(calls, key=lambda call: min(median_time(call, 0) for _ in range(4)))


def generating() -> Iterator[Sequence[object]]:
    yield "Optimum's `generate`", "Plait, ms", "ONNX Runtime, ms", "Speed-up"
    for job in JOBS:
        for label, is_tuned in ("as it comes", False), ("each at its best settings", True):
            # The peer goes first, so that it is the one to make what the other then reads.
            engines = {e: partial(_generation, e, job, is_tuned) for e in ("onnxruntime", "plait")}
            theirs, ours = race_apart(engines).values()
            times = (f"{1000 * statistics.median(each):.0f}" for each in (ours, theirs))
            yield f"{job}, {label}", *times, f"{median_ratio(theirs, ours):.2f}×"


if __name__ == "__main__":
    print_tables([generating], __doc__)

"""One model timed in Plait and in the other engines that read it, from its file to a report."""

import os
from pathlib import Path
from typing import Any

from plait.frontends import import_model, is_pt2, is_tflite
from plait.frontends.common.detection import is_gguf
from plait.frontends.weights.safetensors import is_safetensors
from plait.loading.model_files import locate
from plait.support.errors import InputError
from plait.support.hardware import cpu_name
from plait.support.options import Options
from plait.tools import sample_inputs
from plait.tools.bench import engines
from plait.tools.bench.rounds import Progress, compare
from plait.tools.bench.standards import standard_for


def benchmark(
    model: str,
    options: Options,
    shape: list[str] | None,
    inputs: Path | None,
    against: tuple[str, ...] = (),
    original: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    path = locate(model).path
    if os.path.exists(path) and path.is_fifo():
        raise InputError("each engine reads the model for itself, so it cannot be a pipe")
    if is_pt2(path) or is_safetensors(path) or is_gguf(path):
        kind = "a .pt2 file" if is_pt2(path) else "GGUF" if is_gguf(path) else "safetensors"
        raise InputError(f"no other engine here reads {kind}: `plait profile` times Plait alone")
    peers = _peers(path, against)
    module = import_model(path, signature=options.signature)
    sample_inputs.check_comparable(module)
    tensors = sample_inputs.feeds_for(module, shape, inputs)
    job = engines.Job(path, tensors, sample_inputs.named_sizes(module.graph, tensors), options)
    standard = standard_for(job, module, peers, locate(original).path if original else None)
    # OpenVINO reads only some TFLite files.
    dispensable = peers[1:] if is_tflite(path) and not against else ()
    result = compare(job, peers, standard, dispensable, progress)
    return {
        "model": model,
        "shapes": {name: array.shape for name, array in job.feeds.items()},
        "cpu": cpu_name(),
        "threads": job.options.threads,
        "precision": job.options.precision,
        "reference": result.reference,
        "engines": {
            name: {
                "version": version,
                "ms": result.milliseconds(name),
                "error": result.errors[name],
                "speedup": result.speedup(name),
                "rounds_ms": [1000 * seconds for seconds in result.times[name]],
            }
            for name, version in engines.versions(result.times).items()
        },
    }


def _peers(path: Path, named: tuple[str, ...]) -> tuple[str, ...]:
    readers = engines.readers_of(path)
    installed = tuple(name for name in readers if name in engines.installed_peers())
    # With none installed, asking for all of them gives the message that says how to get them.
    engines.check_peers(peers := named or installed or readers)
    if unable := [name for name in peers if name not in readers]:
        raise InputError(f"{unable[0]} cannot read this format: choose from {', '.join(readers)}")
    return peers

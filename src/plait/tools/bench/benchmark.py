"""One model timed in Plait and in the other engines that read it, from its file to a report."""

import logging
import os
from pathlib import Path
from typing import Any

from plait.frontends import import_model, is_tflite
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
    peers = _peers(path, options.signature, against)
    module = import_model(path, signature=options.signature, precision=options.precision)
    sample_inputs.check_comparable(module)
    tensors = sample_inputs.feeds_for(module, shape, inputs)
    if (variant := sample_inputs.variant_for(module, tensors)).renamed:
        module = import_model(path, precision=options.precision, variant=variant)
    sizes = sample_inputs.named_sizes(module.graph, tensors)
    # A peer cannot be told one size for a name that stands for several.
    job = engines.Job(path, tensors, {} if variant.renamed else sizes, options)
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
                "error": result.errors.get(name),
                "speedup": result.speedup(name),
                "rounds_ms": [1000 * seconds for seconds in result.times[name]],
            }
            for name, version in engines.versions(result.times).items()
        },
    }


def _peers(path: Path, signature: str | None, named: tuple[str, ...]) -> tuple[str, ...]:
    readers = engines.readers_of(path, signature)
    peers = named or tuple(name for name in readers if name in engines.installed_peers())
    if not peers and set(readers) <= set(engines.EAGER):
        remedy = ": for one, run `pip install torch transformers`" * bool(readers)
        logging.getLogger("plait.tools").warning(
            f"No other engine here runs this model, so its results are not checked{remedy}"
        )
        return ()
    # With none installed, asking for all of them gives the message that says how to get them.
    engines.check_peers(peers := peers or readers)
    if unable := [name for name in peers if name not in readers]:
        remedy = f"choose from {', '.join(readers)}" if readers else "leave out `against=`"
        raise InputError(f"{unable[0]} cannot read this format: {remedy}")
    return peers

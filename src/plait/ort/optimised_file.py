"""`optimized_model_filepath`, by which ONNX Runtime's optimiser and quantisers get their graphs.

The file is in terms of that runtime's own fusions, so only the real package can write it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from plait.ort.options import SessionOptions
from plait.ort.providers import CPU
from plait.support import real_onnxruntime
from plait.support.errors import BackendError, warn


def write_optimised_file(
    source: str | os.PathLike[str] | bytes, options: SessionOptions, tuning: Mapping[str, Any]
) -> None:
    if not real_onnxruntime.is_installed():
        warn("optimized_model_filepath is ignored without the real onnxruntime: no file is written")
        return
    ort, edits = real_onnxruntime.load(), options._edits
    ort.disable_telemetry_events()
    real = ort.SessionOptions()
    real.optimized_model_filepath = os.fspath(options.optimized_model_filepath)
    real.graph_optimization_level = ort.GraphOptimizationLevel(options.graph_optimization_level)
    real.log_severity_level = options.log_severity_level
    for key, entry in options._entries.items():
        real.add_session_config_entry(key, entry)
    for name, size in edits.sizes_by_name.items():
        real.add_free_dimension_override_by_name(name, size)
    for denotation, size in edits.sizes_by_denotation.items():
        real.add_free_dimension_override_by_denotation(denotation, size)
    # The options only borrow these.
    weights = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in edits.weights.items()}
    for name, weight in weights.items():
        if name in edits.external:
            real.add_external_initializers([name], [weight])
        else:
            real.add_initializer(name, weight)
    try:
        ort.InferenceSession(source, real, [CPU], **tuning)
    except Exception as error:
        failure = f"ONNX Runtime could not write {real.optimized_model_filepath!r}: {error}"
        raise BackendError(failure) from error

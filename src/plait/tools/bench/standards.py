"""How near the expected outputs Plait must come, before its speed counts.

In f32 every engine must be within one small tolerance. Results in integers or in half precision
differ by far more between sound engines, so there a peer's own error sets the limit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from plait.ir import Array, Module
from plait.runtime.inputs import TensorSpec
from plait.runtime.interface import output_specs
from plait.support.errors import BackendError, InputError
from plait.tools.bench.agreement import relative_error
from plait.tools.bench.engines import EAGER, PEERS, PLAIT, Job, Tensors, check_peers, readers_of

# Well above what the order of f32 sums explains, and below what bf16 or a wrong kernel gives.
TOLERANCE = 1e-3
# A quantised output may always be this many integers off.
STEPS = 2
# No peer rounds as `precision="int8"` does. Transformers' outputs move by a few hundredths.
INT8_TOLERANCE = 0.15
# However far a peer drifts, more would admit results that are unrelated: zeros have an error of 1.
MOST_ERROR = 0.5


@dataclass(frozen=True)
class Standard:
    """Plait's error may be `factor` times the `yardstick`'s, against `oracle`'s run of `job`."""

    reference: str  # In words.
    oracle: str
    job: Job
    yardstick: str
    factor: float
    specs: Mapping[str, TensorSpec]
    advice: str = ""
    tolerance: float = TOLERANCE  # Whatever the yardstick's error.

    def errors(self, outputs: Mapping[str, Tensors], expected: Tensors) -> dict[str, float]:
        """Each engine's worst. It raises if Plait's is too large in any output."""
        worst = dict.fromkeys(outputs, 0.0)
        for name, spec in self.specs.items():
            wanted = expected.get(name)
            errors = {key: _error(spec, found.get(name), wanted) for key, found in outputs.items()}
            # A yardstick that is wholly wrong excuses nothing.
            drift = errors[self.yardstick] if math.isfinite(errors[self.yardstick]) else 0.0
            allowed = min(max(self.factor * drift, self.tolerance), MOST_ERROR)
            if errors[PLAIT] > allowed and not _is_near(spec, outputs[PLAIT][name], wanted):
                raise BackendError(
                    f"plait and {self.reference} disagree on output {name!r}: the error is "
                    f"{errors[PLAIT]:.1e}, where {self.yardstick}'s is {drift:.1e} and "
                    f"{allowed:.1e} is allowed, so nothing was timed. If generated inputs do not "
                    f"suit the model, give real ones with `inputs=`{self.advice}"
                )
            worst = {key: max(error, errors[key]) for key, error in worst.items()}
        return worst


def standard_for(
    job: Job, module: Module, peers: tuple[str, ...], original: Path | None = None
) -> Standard | None:
    """None stands for the one tolerance of f32. `original` is a quantised model's f32 source."""
    specs = {spec.name: spec for spec in output_specs(module)}
    own = next(iter(readers_of(job.path)), "")
    is_lowered = job.options.precision != "f32"
    exact = replace(job, options=replace(job.options, precision="f32"))
    if original:
        if not readers_of(job.path) == readers_of(original) == PEERS:
            raise InputError("`original=` is for a quantised ONNX model, and names an ONNX file")
        source = replace(exact, path=original, sizes={})
        standard = Standard("the f32 original", own, source, own, 1.5, specs)
    elif not peers:
        return None
    elif (_is_quantised(module) and own not in EAGER) or "litert" in peers:
        plain = replace(exact, is_plain=True)
        standard = Standard("LiteRT's reference kernels", own, plain, own, 2, specs)
        if own == "onnxruntime":
            advice = ". To judge by the model's f32 source instead, name it with `original=`"
            standard = replace(standard, reference="unoptimised onnxruntime", advice=advice)
    elif is_lowered:
        standard = Standard(f"{peers[0]} in f32", peers[0], exact, peers[0], 2, specs)
    else:
        return None
    if job.options.precision == "int8":
        standard = replace(standard, tolerance=INT8_TOLERANCE)
    elif is_lowered and own not in EAGER:
        standard = replace(standard, yardstick="openvino", factor=2)
    check_peers(tuple(dict.fromkeys([standard.oracle, standard.yardstick])))
    return standard


def _is_quantised(module: Module) -> bool:
    marks = ("quantize", "qlinear", "integer")
    if any(mark in source.op_type.lower() for source in module.sources for mark in marks):
        return True
    return any(declared.scale is not None for declared in module.declared.values())


def _error(spec: TensorSpec, found: Array | None, expected: Array | None) -> float:
    """The relative L2 distance of the real values. For labels, it is the share that differ."""
    if found is None or expected is None or found.shape != expected.shape:
        return 0.0 if found is expected else math.inf
    if spec.scale is not None:
        zero = float(spec.zero_point or 0)
        return relative_error(np.asarray(found - zero), np.asarray(expected - zero))
    if expected.dtype.kind in "iub" and expected.size:
        return float(np.mean(found != expected))
    return relative_error(found, expected)


def _is_near(spec: TensorSpec, found: Array, expected: Array | None) -> bool:
    if spec.scale is None or expected is None or found.shape != expected.shape:
        return False
    return bool(np.all(np.abs(found.astype(np.int64) - expected) <= STEPS))

"""One quantisation, from a float model and samples to a file and a report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plait.frontends.formats import format_of
from plait.model import Model
from plait.support.errors import PlaitError, UnsupportedError
from plait.support.hardware import cpu_name
from plait.support.options import Options
from plait.tools.quantize.calibration import calibrate
from plait.tools.quantize.equalising import equalise
from plait.tools.quantize.layers import layers_of
from plait.tools.quantize.network import Network
from plait.tools.quantize.output import Output
from plait.tools.quantize.qdq import quantised
from plait.tools.quantize.quality import Judge, Quality
from plait.tools.quantize.samples import Samples, split
from plait.tools.quantize.search import Comparison, int8_layers, logger
from plait.tools.quantize.speed import timed

# A model gains something if it is this much faster, or this much smaller.
_LEAST_GAIN = 1.1


def model_files(path: Path) -> list[Path]:
    return [path, *{path.parent / name for name in format_of(path).data_files(path)}]


def quantize(
    network: Network,
    original: Model,
    float_bytes: int,
    samples: Samples,
    output: Output,
    max_loss: float | None,
    options: Options,
) -> dict[str, Any]:
    """The report of `plait quantize --json`. It raises if nothing is worth writing."""
    if not layers_of(network):
        raise UnsupportedError(
            "there is nothing to gain: outside its branches and loops, the model has no Conv, "
            "Gemm or MatMul with constant float32 weights"
        )
    parts, judge = split(len(samples)), Judge(samples.classifiers, max_loss, samples.rows)
    logger.info(f"Calibrating on {len(parts.calibration)} of {len(samples):,} samples.")
    feeds = list(map(samples.feeds, parts.calibration))
    # On only some, or no channel would ever be seen to pass its peak, as it will on other inputs.
    equalise(network, feeds[::2], options)
    calibration = calibrate(network, feeds, options)
    layers = int8_layers(calibration, Comparison(original, samples, parts.search, judge), options)
    if not layers:
        raise PlaitError(
            "the bound on the loss holds only with every layer in float, so nothing was written. "
            "Raise `max_loss=`"
        )

    result = quantised(calibration, layers)
    with result.compiled(options) as model:
        qualities = Comparison(original, samples, parts.held_out, judge)(model)
        _check_quality(qualities, len(parts.held_out))
        speed = timed(original, model, batch := samples.batch())
    size = result.proto().ByteSize() + sum(x.nbytes for x in result.constants.values())
    if max(speed["speedup"], float_bytes / size) < _LEAST_GAIN:
        raise PlaitError(
            f"there is nothing to gain, so nothing was written: with {len(layers)} of "
            f"{len(calibration.layers)} layers in int8, the model has {speed['speedup']:.2f} "
            f"times the speed and {size / float_bytes:.0%} of the size"
        )
    output.write(result)
    return {
        "output": str(output.path),
        "samples": {name: len(part) for name, part in parts._asdict().items()},
        "int8_layers": [layer.name for layer in layers],
        "float_layers": [layer.name for layer in calibration.layers if layer not in layers],
        "quality": [_reported(each) for each in qualities],
        "float_bytes": float_bytes,
        "int8_bytes": sum(each.stat().st_size for each in model_files(output.path)),
        "shapes": {name: array.shape for name, array in batch.items()},
        "cpu": cpu_name(),
        "threads": options.threads,
        **speed,
    }


def _check_quality(qualities: Sequence[Quality], count: int) -> None:
    """Another search would have seen these samples, so a miss is final."""
    for each in qualities:
        if not each.holds:
            raise PlaitError(
                f"on {count} held-out samples, {each.output!r} has a loss of {each.loss:.2g} "
                f"± {each.standard_error:.1g} in {each.measure}, where {each.bound:g} is allowed, "
                "so nothing was written. Give more samples, or raise `max_loss=`"
            )
        if each.measure == "agreement" and 0 < each.bound * count < 1:
            logger.info(
                f"{count} held-out samples cannot show a loss as small as {each.bound:g}: "
                f"that takes {math.ceil(1 / each.bound)} of them."
            )


def _reported(quality: Quality) -> dict[str, Any]:
    return {
        name: value for name, value in vars(quality).items() if name not in ("forecast", "harm")
    }

"""Finds the fewest layers that must return to float."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from plait.model import Model
from plait.support.options import Options
from plait.tools.quantize.calibration import Calibration
from plait.tools.quantize.layers import Layer
from plait.tools.quantize.qdq import quantised
from plait.tools.quantize.quality import Judge, Quality, Results
from plait.tools.quantize.samples import Samples
from plait.tools.quantize.sensitivity import worst_first

logger = logging.getLogger("plait.tools")

# Each layer is tried on so many samples.
_PROBES = 6


class Comparison:
    """With the float model's results for some of the samples."""

    def __init__(
        self, original: Model, samples: Samples, numbers: Sequence[int], judge: Judge
    ) -> None:
        self._samples, self._numbers, self._judge = samples, numbers, judge
        self._expected = self._results(original, None)

    def __call__(self, model: Model, most: int | None = None) -> list[Quality]:
        return self._judge(self._results(model, most), self._expected[:most])

    def _results(self, model: Model, most: int | None) -> Results:
        return [self._samples.results(model, number) for number in self._numbers[:most]]


def int8_layers(calibration: Calibration, compare: Comparison, options: Options) -> list[Layer]:
    """Those that can be int8 together. There may be none."""
    layers = calibration.layers

    def without(floats: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in layers if layer not in floats]

    def holds(floats: Sequence[Layer]) -> bool:
        with quantised(calibration, without(floats)).compiled(options) as model:
            worst = max(compare(model), key=lambda each: each.forecast - each.bound)
        logger.info(
            f"With {len(floats)} of {len(layers)} layers in float, the loss is {worst.loss:.2g}, "
            f"and may be {worst.forecast:.2g} on other samples."
        )
        return worst.forecast <= worst.bound

    if holds([]):
        return layers
    logger.info("Finding the layers that lose most.")
    ranked = worst_first(
        calibration, lambda model: sum(each.harm for each in compare(model, _PROBES)), options
    )
    too_few, enough = 0, len(layers)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if holds(ranked[:middle]) else (middle, enough)
    return without(ranked[:enough])

"""Images for a model that takes bytes: what its integers stand for, and how pixels become them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait.ir import Array, DType
from plait.loading.tensor_specs import RankedSpec
from plait.support.errors import InputError
from plait.tasks.images.preprocessing import Preparation, Size

# What black and white become under the usual ways of scaling all channels alike.
_USUAL_RANGES = ((0, 1), (-1, 1), (-0.5, 0.5), (0, 255), (-128, 127))
# Of the 255 steps from black to white, a preparation that suits the model keeps more than this.
_FEWEST_STEPS = 64


@dataclass(frozen=True)
class QuantizedInput:
    """An input of uint8 or int8. One without a scale holds plain numbers."""

    name: str
    dtype: DType
    scale: float
    zero_point: int

    @staticmethod
    def of(spec: RankedSpec) -> QuantizedInput | None:
        if spec.dtype not in (np.uint8, np.int8):
            return None
        return QuantizedInput(spec.name, spec.dtype, spec.scale or 1.0, spec.zero_point or 0)

    @property
    def range(self) -> tuple[float, float]:
        """What its least and its greatest integer stand for."""
        lowest = (np.iinfo(self.dtype).min - self.zero_point) * self.scale
        return lowest, lowest + 255 * self.scale

    def raw_pixels(self, size: Size | None) -> Preparation | None:
        """The preparation that makes black the least integer and white the greatest.

        There is none for an unusual range, which tells of a mean and a deviation for each channel.
        """
        if not any(np.allclose(self.range, usual, atol=2 * self.scale) for usual in _USUAL_RANGES):
            return None
        return Preparation(resize=size, rescale=self.scale, mean=(-self.range[0],))

    def check(self, preparation: Preparation) -> None:
        """Refuse a preparation that would flatten or clip most of a picture."""
        ends = np.array([[0], [255]]) * preparation.rescale
        ends = (ends - np.array(preparation.mean)) / np.array(preparation.std)
        kept, whole = (np.ptp(x, axis=0) / self.scale for x in (ends.clip(*self.range), ends))
        if np.any(kept < np.maximum(whole / 2 + 1, _FEWEST_STEPS)):
            raise InputError(
                f"input {self.name!r} holds {self.dtype} for values from {_span(*self.range)}, but "
                f"the prepared pixels run from {_span(ends.min(), ends.max())}: "
                "check `rescale=`, `mean=` and `std=`"
            )

    def quantised(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        steps: Array = np.rint(values / np.float32(self.scale)) + self.zero_point
        return steps.clip(limits.min, limits.max)


def _span(low: float, high: float) -> str:
    return f"{low:.3g} to {high:.3g}"

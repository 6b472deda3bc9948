"""Labels for texts, pairs or images, as the classification pipelines of transformers give them."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.support.errors import InputError
from plait.support.options import whole
from plait.tasks.base import BaseTask, Outputs
from plait.tasks.recipe import Task
from plait.tasks.rows import Row, listed

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Label:
    label: str
    score: float


class Classifier(BaseTask):
    """An image is a path, a file's bytes, an image of Pillow's, or uint8 pixels by row."""

    _task = Task.CLASSIFY

    def classify(
        self, inputs: Any, top: int = 1, *, max_length: int | None = None, progress: bool = False
    ) -> Any:
        """For each input, a list of its `top` best labels. One input alone gives one such list."""
        is_alone = isinstance(inputs, str | bytes | os.PathLike) or hasattr(inputs, "getbands")
        is_alone |= getattr(inputs, "dtype", None) == np.uint8 and inputs.ndim < 4
        items, top = [inputs] if is_alone else listed(inputs, "inputs"), whole("top", top)
        if self._loaded.reads_text:
            first = items[0] if items else ""
            texts = 2 if isinstance(first, tuple | list) or getattr(first, "ndim", 0) == 1 else 1
            results = self._over_texts(items, texts, progress, top=top, max_length=max_length)
        elif max_length is None:
            results = self._over_images(items, top, progress)
        else:
            raise InputError("max_length is for texts, but the model takes images")
        labels = [list(map(Label, x["labels"].tolist(), x["scores"].tolist())) for x in results]
        return labels[0] if is_alone else labels

    __call__ = classify

    def _over_images(self, items: Sequence[Any], top: int, progress: bool) -> list[Outputs]:
        recipe = replace(self._loaded.recipe, top=top)
        job = self._loaded.image_job(recipe, lambda row: _opened(items[row.index]))
        rows = (
            Row(os.fspath(item), index=number)
            if isinstance(item, str | os.PathLike)
            else Row("", "item", number, index=number)
            for number, item in enumerate(items)
        )
        return [x for _, x in self._computed(job.step, job.batches(rows), len(items), progress)]

    def _columns(self, inputs: Sequence[Any], **arguments: Any) -> dict[str, Any]:
        found = self.classify(inputs, **arguments)
        return {
            "labels": [[each.label for each in row] for row in found],
            "scores": np.array([[each.score for each in row] for row in found], np.float32),
        }


def _opened(item: Any) -> Image:
    """An image that may be changed and closed."""
    from PIL import Image

    if isinstance(item, Image.Image):
        return item.copy()
    if isinstance(item, np.ndarray) and item.dtype == np.uint8:
        return Image.fromarray(item)
    if not isinstance(item, str | bytes | os.PathLike):
        raise TypeError(f"it is {getattr(item, 'dtype', type(item).__name__)}")
    return Image.open(io.BytesIO(item) if isinstance(item, bytes) else item)

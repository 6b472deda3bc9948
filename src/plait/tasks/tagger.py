"""Labelled spans of texts, as the token classification pipeline of transformers gives them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from plait.support.errors import InputError
from plait.tasks.base import BaseTask
from plait.tasks.postprocessing.entities import Aggregation
from plait.tasks.recipe import Task
from plait.tasks.rows import listed

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Span:
    label: str
    start: int
    end: int
    score: float
    text: str  # The characters from `start` to `end`.


class Tagger(BaseTask):
    """Tokens that are labelled "O", for outside any entity, are left out."""

    _task = Task.TAG

    def tag(
        self,
        texts: Iterable[str],
        *,
        aggregation: str = "none",
        max_length: int | None = None,
        progress: bool = False,
    ) -> Any:
        """For each text, a list of its spans. One text alone gives one such list.

        Args:
            aggregation: `"none"` gives each token with its own label, such as `B-PER`. `"simple"`
                joins tokens into entities. `"first"`, `"average"` and `"max"` join whole words,
                and say how a word's tokens decide its label.
        """
        if aggregation not in (known := [each.value for each in Aggregation]):
            raise InputError(f"aggregation must be one of {known}, found {aggregation!r}")
        items = [texts] if isinstance(texts, str) else listed(texts, "texts")
        choices = {"aggregation": Aggregation(aggregation), "max_length": max_length}
        results = self._over_texts(items, 1, progress, **choices)
        # The texts are cut again, since NumPy's strings lose the NULs at their ends.
        spans = [
            [
                Span(label, start, end, score, text[start:end])
                for label, start, end, score, _ in outputs["entities"].tolist()
            ]
            for text, outputs in zip(items, results, strict=True)
        ]
        return spans[0] if isinstance(texts, str) else spans

    __call__ = tag

    def _columns(self, inputs: Sequence[Any], **arguments: Any) -> dict[str, Any]:
        return {"entities": [list(map(asdict, spans)) for spans in self.tag(inputs, **arguments)]}

    def _arrow_types(self) -> dict[str, pa.DataType]:
        import pyarrow as pa

        places = {"start": pa.int64(), "end": pa.int64()}
        span = {"label": pa.string(), **places, "score": pa.float32(), "text": pa.string()}
        return {"entities": pa.list_(pa.struct(span))}

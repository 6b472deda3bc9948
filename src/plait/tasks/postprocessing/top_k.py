"""Turns a classifier's output into its best labels and their scores."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from plait.frontends.architectures.config import Head, label_count
from plait.ir import Array
from plait.ir.elements import kind
from plait.runtime.inputs import TensorSpec
from plait.support.errors import InputError


class Scores(StrEnum):
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    RAW = "raw"


_PROBLEMS = {"multi_label_classification": Scores.SIGMOID, "regression": Scores.RAW}


@dataclass(frozen=True)
class Ranking:
    """Where nothing names the `scores`, they are a softmax."""

    top: int
    labels: tuple[str, ...]
    scores: Scores | None
    quantised: tuple[TensorSpec, ...] = ()

    @property
    def row_bytes(self) -> int:
        """The most that a row's labels and scores take."""
        return 4 * min(self.top, len(self.labels)) * (1 + max(map(len, self.labels), default=0))

    def for_outputs(self, outputs: Sequence[TensorSpec], asked: Scores | None) -> Ranking:
        """Rounded probabilities no longer sum to one, but their quantisation gives them away."""
        quantised = tuple(spec for spec in outputs if spec.scale is not None)
        vectors = [spec for spec in outputs if spec.shape and len(spec.shape) == 2]
        ranked = [spec for spec in vectors if spec.name == "logits"] or vectors
        is_squashed = asked is None and any(map(_spans_zero_to_one, ranked))
        return replace(self, quantised=quantised, scores=Scores.RAW if is_squashed else self.scores)

    def read(self, outputs: Mapping[str, object], batch: object = ()) -> dict[str, Array]:
        real = {
            spec.name: (output.astype(np.float64) - (spec.zero_point or 0)) * (spec.scale or 1)
            for spec in self.quantised
            if isinstance(output := outputs[spec.name], np.ndarray)
        }
        values = self._class_scores({**outputs, **real}).astype(np.float64)
        # Ranked before they are squashed, which makes ties of large values.
        order = np.argsort(-values, axis=1, kind="stable")[:, : self.top]
        scores = np.take_along_axis(self._squashed(values), order, axis=1)
        labels = np.array([self.labels[index] for index in order.flat], str).reshape(order.shape)
        return {"labels": labels, "scores": scores.astype(np.float32)}

    def _class_scores(self, outputs: Mapping[str, object]) -> Array:
        vectors = {
            name: output
            for name, output in outputs.items()
            if isinstance(output, np.ndarray) and output.ndim == 2 and kind(output.dtype) == "f"
        }
        if "logits" not in vectors and len(vectors) != 1:
            raise InputError(
                "`top=` needs one output of floats of shape [batch, classes], or one such named "
                f"'logits'; found {len(vectors)} among {list(outputs)}"
            )
        name = "logits" if "logits" in vectors else next(iter(vectors))
        if (classes := vectors[name].shape[1]) != len(self.labels):
            raise InputError(
                f"output {name!r} has {classes} classes, but there are {len(self.labels)} labels"
            )
        return vectors[name]

    def _squashed(self, values: Array) -> Array:
        if self.scores is Scores.RAW:
            return values
        if self.scores is None and _are_probabilities(values):
            raise InputError(
                "the model seems to give probabilities already: pass `scores=raw` to keep them, "
                "or `scores=softmax` if they are logits"
            )
        with np.errstate(all="ignore"):
            if self.scores is Scores.SIGMOID:
                return np.asarray(1 / (1 + np.exp(-values)))
            return softmax(values)


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def load_labels(config: Mapping[str, Any], named: Path | None) -> tuple[str, ...]:
    if named:
        return _read_labels(named)
    if "id2label" in config:
        return _listed(config, "config.json")
    if Head.of(config) in (Head.SEQUENCE, Head.TOKEN, Head.IMAGE):
        return tuple(f"LABEL_{number}" for number in range(label_count(config)))
    raise InputError("found no config.json with id2label: name the classes with `labels=`")


def load_ranking(
    config: Mapping[str, Any], top: int, named: Path | None, scores: Scores | None
) -> Ranking:
    labels = load_labels(config, named)
    # A softmax of one number is always 1.
    usual = Scores.SIGMOID if len(labels) == 1 else None
    return Ranking(top, labels, scores or _PROBLEMS.get(config.get("problem_type", ""), usual))


def _spans_zero_to_one(spec: TensorSpec) -> bool:
    if spec.scale is None or spec.dtype is None:
        return False
    limits = np.iinfo(spec.dtype)
    top = (limits.max - (spec.zero_point or 0)) * spec.scale
    return spec.zero_point == limits.min and abs(top - 1) < 2 * spec.scale


def _are_probabilities(values: Array) -> bool:
    is_bounded = values.size and ((values >= 0) & (values <= 1)).all()
    return bool(is_bounded and np.allclose(values.sum(axis=1), 1, atol=1e-3))


def _read_labels(path: Path) -> tuple[str, ...]:
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":
            return _listed(json.loads(text), str(path))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the labels {str(path)!r}: {error}") from None
    return tuple(line.strip() for line in text.split("\n") if line.strip())


def _listed(content: Any, source: str) -> tuple[str, ...]:
    if isinstance(content, dict):
        by_id = content.get("id2label", content)
        content = isinstance(by_id, dict) and [by_id.get(str(n)) for n in range(len(by_id))]
    if not isinstance(content, list) or not all(isinstance(label, str) for label in content):
        raise InputError(f"{source!r} must give a label for each number from 0, or list the labels")
    return tuple(content)

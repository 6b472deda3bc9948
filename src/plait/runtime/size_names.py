"""Parts the axes that a file gives one name, where a call shows that their sizes differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from plait.ir.variant import Renamed, own_name, renamed_shape
from plait.runtime.inputs import TensorSpec


def parted_names(inputs: Iterable[tuple[TensorSpec, tuple[int, ...]]]) -> Renamed:
    """A name stays with its first size. Axes that agree go on sharing one, which is faster."""
    names: dict[str, dict[int, str]] = defaultdict(dict)
    renamed = []
    for spec, shape in inputs:
        for axis, (name, size) in enumerate(zip(spec.shape or (), shape, strict=False)):
            if isinstance(name, str):
                by_size = names[name]
                new = by_size.setdefault(size, own_name(name, spec.name, axis) if by_size else name)
                if new != name:
                    renamed.append((spec.name, axis, new))
    return tuple(renamed)


def with_names(spec: TensorSpec, renamed: Renamed) -> TensorSpec:
    return replace(spec, shape=renamed_shape(spec.name, spec.shape, renamed))

"""The ways in which a call may depart from the interface that a model's file declares."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

# An input, one of its axes, and the name that this takes in place of the declared one.
Renamed: TypeAlias = tuple[tuple[str, int, str], ...]


@dataclass(frozen=True)
class Variant:
    """Each is imported and compiled anew, so the declared interface pays for none of them."""

    outputs: tuple[str, ...] = ()  # Only these, if there are any.
    fed: tuple[str, ...] = ()  # Inputs whose defaults the call replaces.
    renamed: Renamed = ()  # Axes that share a name but not a size. A later entry overrides.

    def joined(self, other: Variant) -> Variant:
        fed = tuple(sorted({*self.fed, *other.fed}))
        return replace(self, fed=fed, renamed=self.renamed + other.renamed)


DECLARED = Variant()


def own_name(shared: str, input_name: str, axis: int) -> str:
    return f"{shared} of {input_name}[{axis}]"


def renamed_shape(
    input_name: str, shape: tuple[int | str, ...] | None, renamed: Renamed
) -> tuple[int | str, ...] | None:
    names = {axis: name for owner, axis, name in renamed if owner == input_name}
    return shape and tuple(names.get(axis, size) for axis, size in enumerate(shape))

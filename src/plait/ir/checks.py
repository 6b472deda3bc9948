"""What ops require of their inputs: settled at load where possible, else once per signature."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest

from plait.ir import dims, elements
from plait.ir.dims import Dim, Shape, Sizes
from plait.ir.source import Sources, describe
from plait.ir.types import TensorType
from plait.support.errors import ModelError

_KINDS = {"b": "boolean", "i": "signed integer", "u": "unsigned integer", "f": "floating-point"}


class ShapeError(ModelError):
    """Sizes that cannot fit. In a branch, that is an error only if the branch is taken."""


@dataclass(frozen=True)
class Check:
    """A condition on the symbols, which holds when `excess` is zero.

    Checks belong to the graph, so they outlive the nodes that rewrites remove. Generated code
    relies on them to stay inside its buffers.
    """

    excess: Dim
    complaint: str = field(compare=False)
    shown: Shape = field(compare=False)
    sources: Sources = field(compare=False)

    def failure(self, sizes: Sizes) -> str | None:
        try:
            if sizes(self.excess) == 0:
                return None
            return f"{describe(self.sources)}: {self.complaint.format(*sizes.shape(self.shown))}"
        except ZeroDivisionError:
            return f"{describe(self.sources)}: a size is divided by zero"


@dataclass(frozen=True)
class Needs:
    """Takes one node's requirements. Complaints are templates with a `{}` per shown size."""

    sources: Sources
    defer: Callable[[Check], object]

    def that(self, condition: bool, complaint: str) -> None:
        if not condition:
            raise ModelError(f"{describe(self.sources)}: {complaint}")

    def zero(self, excess: Dim, complaint: str, *shown: Dim) -> None:
        verdict = dims.equal(excess, 0)
        if verdict is None:
            self.defer(Check(excess, complaint, shown, self.sources))
        elif not verdict:
            raise ShapeError(f"{describe(self.sources)}: {complaint.format(*shown)}")

    def equal(self, a: Dim, b: Dim, complaint: str) -> Dim:
        """Require two sizes to agree, and return the better known."""
        self.zero(a - b, complaint, a, b)
        return b if isinstance(b, int) else a

    def at_most(self, a: Dim, b: Dim, complaint: str) -> None:
        self.zero(dims.maximum(a - b, 0), complaint, a, b)

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Dim] = []
        for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
            joint = sizes[0]
            for size in sizes[1:]:
                if size in (1, joint):
                    continue
                pair = joint, size
                joint = dims.broadcast(*pair)
                for one in pair:
                    self.zero((one - 1) * (one - joint), "cannot broadcast {} with {}", *pair)
            result.append(joint)
        return tuple(reversed(result))

    def kind(self, kinds: str, *types: TensorType) -> None:
        """Require one shared element type, of one of `kinds`.

        A type without arithmetic passes only where any kind of number would.
        """
        first = types[0].dtype
        # Spelling a type is slow, so messages are made only at need.
        for other in types[1:]:
            if other.dtype != first:
                self.that(False, f"element types differ: {first} and {other.dtype}")
        if elements.kind(first) not in kinds:
            expected = " or ".join(_KINDS[kind] for kind in kinds)
            self.that(False, f"expected {expected} elements, found {first}")
        if elements.is_storage_only(first):
            self.that(set(kinds) >= set("biuf"), f"{first} has no arithmetic: cast it first")

    def axis(self, axis: int, rank: int) -> int:
        """Require an axis to exist, and return it counted from the front."""
        self.zero(int(not -rank <= axis < rank), "axis {} is out of range for rank {}", axis, rank)
        return axis % rank

"""How many bytes a model's inputs and outputs take, which decides how many rows go into a call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from plait.ir import BOX, Batching, Sizes
from plait.model import Model, program_of
from plait.runtime.interface import Interface, Shapes
from plait.runtime.program import Program
from plait.support.errors import InputError


def interface_of(model: Model) -> Interface:
    return program_of(model).interface


def interface_for(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> Interface:
    """That of the program which takes inputs of these shapes. Raises `InputError`."""

    def check(program: Program) -> None:
        program.interface.check(shapes_in_order(program.interface, shapes))

    return model._programs().fitting(check).program.interface


def shapes_in_order(interface: Interface, named: Mapping[str, tuple[int, ...]]) -> Shapes:
    state = (value.shape for value in interface.first_state)
    return (*(named.get(spec.name) for spec in interface.inputs), *state)


def output_bytes(interface: Interface, shapes: Shapes, rows: int | None = None) -> int:
    """Of a call with these shapes, or with so many of their rows. It is 0 if they are refused.

    A size that data decides counts as one.
    """
    batching, calls = interface.batching, 1.0
    if isinstance(batching, Batching) and (whole := interface.rows(shapes)) is not None:
        wanted = whole if rows is None else rows
        rows = batching.fixed or max(wanted, 1)
        calls = wanted / rows
    try:
        sizes = Sizes(defaultdict(lambda: 1, interface.symbols(shapes, rows)))
    except InputError:
        return 0
    types = (each for each in interface.result_types if each != BOX)
    return int(calls * sum(sizes(each.size) * each.dtype.itemsize for each in types))

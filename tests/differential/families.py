"""The kinds of graph that are drawn. A new one is a file of moves, and an entry in `FAMILIES`."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.differential.case import HALVES, OUTLIERS
from tests.differential.draft import largest
from tests.differential.moves import (
    MOVES,
    classical,
    layers,
    microsoft,
    microsoft_quantised,
    movement,
)
from tests.differential.oracles import Float32Twin, OnnxRuntime, Reference

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "int32", "uint32", "int64", "uint64")


@dataclass(frozen=True)
class Family:
    moves: tuple
    # What a new value or a cast may be. "float" stands for the one of `floats` that a graph drew.
    dtypes: tuple = ("float",)
    floats: tuple = ("float32",)
    oracles: tuple = (Reference,)
    # Whether to draw empty tensors, NaN and infinity, on which other runtimes are no oracle.
    edges: bool = False
    outliers: tuple = ()
    # A graph that does not suit is drawn again.
    suits: Callable = lambda case: True

    def draw_float(self, chance):
        return chance.choice(self.floats) if self.floats[1:] else self.floats[0]


def has_operator(prefix):
    return lambda case: any(prefix in step.text for step in case.all_steps())


def _has_halves(case):
    return any(x.dtype in HALVES for step in case.steps for x in step.results)


def _has_room_for_an_outlier(case):
    return any(x.kind == "f" and largest(x.shape) > 8 for x in case.inputs)


FAMILIES = {
    "plain": Family(
        MOVES,
        (*(*["float"] * 6, "float16", "float64") * 3, *INTEGERS, "bool"),
        oracles=(Float32Twin,),
        edges=True,
    ),
    "halves": Family(
        (*MOVES, *microsoft.MOVES),
        (*["float"] * 12, *HALVES, "float32", "float32", "float64", "int32", "int64", "bool"),
        floats=HALVES,
        oracles=(Float32Twin,),
        edges=True,
        suits=_has_halves,
    ),
    "outliers": Family(
        (*MOVES, *layers.MOVES, *[layers.convolve_widely] * 20, *microsoft.MOVES),
        (*["float"] * 9, "float64"),
        outliers=OUTLIERS,
        suits=_has_room_for_an_outlier,
    ),
    "microsoft": Family(
        (*microsoft.MOVES * 2, *microsoft_quantised.MOVES, *microsoft.GLUE, movement.transpose),
        oracles=(Reference, OnnxRuntime),
        suits=has_operator("microsoft."),
    ),
    "classical": Family(
        classical.MOVES,
        ("float", "float", "float", "float64", "int32", "int64"),
        oracles=(Reference, OnnxRuntime),
    ),
}

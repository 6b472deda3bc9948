"""A whole model: its graph, and what the file says beside that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from plait.ir.graph import Graph
from plait.ir.source import Sources, Wiring
from plait.ir.types import Array, Declared


@dataclass(frozen=True)
class Batching:
    """The axis along which each input and output has its rows, of which none affects another."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    fixed: int | None  # The one number of rows that the graph takes, if it takes only one.
    basis: str  # Why that is believed.


@dataclass(frozen=True)
class Module:
    """A whole model: its graph, whose inputs are named, and the names of its outputs."""

    graph: Graph
    output_names: tuple[str, ...]
    declared: Mapping[str, Declared] = field(default_factory=dict)
    sources: Sources = ()  # All the model's nodes, those in regions too.
    wiring: tuple[Wiring, ...] = ()  # Of the nodes that the outputs need, in an order that can run.
    # The first values of what it keeps between calls. The graph takes them after its named inputs,
    # and gives their successors after its named outputs.
    state: tuple[Array, ...] = ()
    batching: Batching | str | None = None  # Or why there is none, if no proof is needed.
    is_quantised: bool = False  # Whether its importer has applied a precision of int8 or int4.
    # For an output, the input whose memory it takes: a call updates that one in place. Only the
    # chain of updates that leads to the output may read it.
    aliases: Mapping[int, int] = field(default_factory=dict)
    context: int | None = None  # If an exported decoder holds for only so many positions.
    # The inputs that a call may replace, which the graph holds as constants.
    defaults: Mapping[str, Declared] = field(default_factory=dict)
    has_loose_names: bool = False  # Whether axes that share a name may yet differ in size.
    warnings: tuple[str, ...] = ()  # Its importer's. They are given when it is compiled.

"""Which operators and subgraphs a model's outputs need, before any is given a meaning."""

from __future__ import annotations

from collections.abc import Sequence

from plait.frontends.common.size_limits import check_extent
from plait.frontends.tflite.contents import Operator, Subgraph, Tensor
from plait.ir.source import Wiring
from plait.support.errors import ModelError


class Structure:
    """The subgraphs that an entry point reaches."""

    def __init__(self, subgraphs: Sequence[Subgraph], entry: Subgraph) -> None:
        self.subgraphs = subgraphs
        self._writes_state: dict[Subgraph, bool] = {}
        check_extent(entry, lambda subgraph: len(subgraph.operators), self._run_by)
        self._visit(entry, ())

    @property
    def reached(self) -> list[Subgraph]:
        return list(self._writes_state)

    def called_by(self, operator: Operator) -> list[Subgraph]:
        return [self.subgraphs[number] for number in operator.subgraphs]

    def writes_state(self, operator: Operator) -> bool:
        return (
            operator.type == "ASSIGN_VARIABLE"
            or any(tensor and tensor.is_variable for tensor in operator.inputs)
            or any(self._writes_state[subgraph] for subgraph in self.called_by(operator))
        )

    def live(self, subgraph: Subgraph, outputs: Sequence[Tensor]) -> list[Operator]:
        """The operators that `outputs` or the next call depend on, in order."""
        needed, found = set(outputs), []
        for operator in reversed(subgraph.operators):
            if self.writes_state(operator) or not needed.isdisjoint(operator.outputs):
                found.append(operator)
                needed.update(filter(None, operator.inputs))
        return found[::-1]

    def _run_by(self, subgraph: Subgraph) -> list[Subgraph]:
        return [inner for operator in subgraph.operators for inner in self.called_by(operator)]

    def _visit(self, subgraph: Subgraph, callers: tuple[Subgraph, ...]) -> None:
        if subgraph in callers:
            raise ModelError("a subgraph runs itself")
        if subgraph not in self._writes_state:
            for inner in self._run_by(subgraph):
                self._visit(inner, (*callers, subgraph))
            self._writes_state[subgraph] = any(map(self.writes_state, subgraph.operators))


def wiring_of(operator: Operator) -> Wiring:
    """Only the tensors that a caller could be shown."""
    reads, writes = (
        tuple(tensor.name for tensor in tensors if tensor and not tensor.is_internal)
        for tensors in (operator.inputs, operator.outputs)
    )
    return Wiring(operator.source, reads, writes)

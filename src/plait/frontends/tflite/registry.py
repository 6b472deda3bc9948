"""Which function lowers an operator, by its type and by which of its tensors are quantised."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, TypeVar

from plait.frontends.tflite.contents import Operator, Subgraph
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.structure import Structure
from plait.ir import Value
from plait.ir.source import by_kind
from plait.support.errors import UnsupportedError

Lowering: TypeAlias = Callable[[Operation], Value | Sequence[Value]]
Form: TypeAlias = Literal["plain", "quantised", "hybrid", "stored", "complex"]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, dict[Form, Lowering]] = {}


def _registers(form: Form, types: Sequence[str]) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        for type_ in types:
            forms = LOWERINGS.setdefault(type_, {})
            assert form not in forms, f"{type_} has two {form} lowerings"
            forms[form] = lowering
        return lowering

    return register


def plain(*types: str) -> Callable[[L], L]:
    """For an operator none of whose tensors is quantised."""
    return _registers("plain", types)


def hybrid(*types: str) -> Callable[[L], L]:
    """For quantised weights under float results: the first input is not quantised."""
    return _registers("hybrid", types)


def quantised(*types: str) -> Callable[[L], L]:
    """For any other operator with a quantised input or output."""
    return _registers("quantised", types)


def on_complex(*types: str) -> Callable[[L], L]:
    """For an operator with a complex input or output."""
    return _registers("complex", types)


def on_stored(*types: str) -> Callable[[L], L]:
    """For an operator that is right on elements as they are stored, as one that moves them is.

    It serves each form that has no lowering of its own.
    """
    return _registers("stored", types)


def form_of(operator: Operator) -> Form:
    inputs, outputs = operator.inputs, operator.outputs
    tensors = [*filter(None, inputs), *outputs]
    if any(tensor.element == "complex64" for tensor in tensors):
        return "complex"
    if not any(tensor.quantisation for tensor in tensors):
        return "plain"
    gives_floats = outputs and all("float" in tensor.element for tensor in outputs)
    return "hybrid" if gives_floats and inputs[0] and not inputs[0].quantisation else "quantised"


def lowering_of(operator: Operator) -> Lowering | None:
    # Built-in names are in capitals, and a custom operator must not pass for one.
    if operator.is_custom and operator.type.isupper():
        return None
    forms = LOWERINGS.get(operator.type, {})
    return forms.get(form_of(operator)) or forms.get("stored")


def refuse_unknown(structure: Structure, operators: Sequence[Operator]) -> None:
    """One error for all that lack a lowering, here or in the subgraphs that they run."""
    unknown: list[tuple[str, str]] = []
    pending, seen = list(operators), set[Subgraph]()
    for operator in pending:
        if lowering_of(operator) is None:
            unknown.append((_described(operator), operator.name))
        for subgraph in structure.called_by(operator):
            if subgraph not in seen:
                seen.add(subgraph)
                pending += structure.live(subgraph, subgraph.outputs)
    if unknown:
        raise UnsupportedError(f"these TFLite operators are not supported:{by_kind(unknown)}")


def _described(operator: Operator) -> str:
    if operator.is_custom:
        return f"{operator.type} ({'TensorFlow' if operator.type.startswith('Flex') else 'custom'})"
    if operator.type not in LOWERINGS:
        return operator.type
    forms = {"plain": "unquantised tensors", "hybrid": "quantised weights under floats"}
    form = form_of(operator)
    return f"{operator.type} on {forms.get(form, f'{form} tensors')}"

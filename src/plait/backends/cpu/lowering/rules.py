"""The table of the ops that the CPU backend runs: for each, when it can, and on what shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from plait.backends.tensor import Tensor
from plait.ir import F32, Node, Op, elements

# Takes a site, the op and a tensor for each input. It adds steps, and gives the result or results.
Lower = TypeVar("Lower", bound=Callable[..., Tensor | Sequence[Tensor]])
# Gives the reason why a node cannot run, if there is one.
Refusal = Callable[[Node], str | None]


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Tensor | Sequence[Tensor]]
    refusal: Refusal
    takes_epilogue: bool
    packs_from: int | None


RULES: dict[type[Op], Rule] = {}


def any_type(node: Node) -> str | None:
    return None


def float32_only(node: Node) -> str | None:
    dtype = node.output.dtype
    return None if dtype == F32 else f"no kernel for {node.op.name} on {dtype}"


def native_types(node: Node) -> str | None:
    for value in node.inputs + node.outputs:
        if not elements.is_native(value.dtype):
            return f"no kernel for {node.op.name} on {value.dtype}"
    return None


def lowers(
    *kinds: type[Op],
    refusal: Refusal = any_type,
    takes_epilogue: bool = False,
    packs_from: int | None = None,
) -> Callable[[Lower], Lower]:
    """A rule that `takes_epilogue` writes through `Site.result`, and not to `Site.new`.

    The inputs from `packs_from` on are constants that it lays out itself. They come as values,
    which spares them a dense copy.
    """

    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(kinds, Rule(lower, refusal, takes_epilogue, packs_from)))
        return lower

    return register

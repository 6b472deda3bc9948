"""What a graph assumes of its symbolic sizes, which Dynamo checks before each call.

Tracing may assume more than capturing did, such as that `n - 1` is not one. A start from the cache
traces nothing, so it must add those guards itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy import functions

from plait.torch.spec import Spec, Unusual

# Both have a Max, a Min and a Mod.
_MODULES = {"sympy": sympy, "torch": functions}


class AddedGuards(NamedTuple):
    conditions: Sequence[Spec]
    outcome: list[list[str]]  # All the assumptions afterwards.


class Guards:
    def __init__(self, shapes: ShapeEnv) -> None:
        self._shapes, self._captured = shapes, len(shapes.guards)

    def assumptions(self) -> list[list[str]]:
        shapes = self._shapes
        facts = (
            (guard.expr for guard in shapes.guards),
            (each.expr for group in shapes.deferred_runtime_asserts.values() for each in group),
            shapes.var_to_range.items(),
            shapes.replacements.items(),
            shapes.divisible,
        )
        return [sorted(set(map(str, each))) for each in facts]

    def added(self) -> AddedGuards:
        """Since the capture. Raises `Unusual`."""
        conditions = [_spec_of(guard.expr) for guard in self._shapes.guards[self._captured :]]
        return AddedGuards(conditions, self.assumptions())

    def adopt(self, added: AddedGuards) -> bool:
        """Whether they hold for the sizes of this call, and are now in force."""
        sizes = self._shapes.backed_var_to_val
        symbols = {symbol.name: symbol for symbol in sizes}
        conditions = [_from_spec(spec, symbols) for spec in added.conditions]
        if not all(condition.xreplace(sizes) is sympy.true for condition in conditions):
            return False
        for condition in conditions:
            self._shapes.evaluate_expr(condition)
        return self.assumptions() == added.outcome


def _spec_of(formula: Any) -> Spec:
    if formula.is_Integer:
        return int(formula)
    if formula.is_Symbol:
        return formula.name
    kind = type(formula)
    modules = (name for name in _MODULES if getattr(_MODULES[name], kind.__name__, None) is kind)
    if not formula.args or not (module := next(modules, None)):
        raise Unusual(f"a guard holds {formula}")
    return module, kind.__name__, *map(_spec_of, formula.args)


def _from_spec(spec: Spec, symbols: dict[str, Any]) -> Any:
    if not isinstance(spec, tuple):
        return symbols[spec] if isinstance(spec, str) else sympy.Integer(spec)
    module, name, *arguments = spec
    return getattr(_MODULES[module], name)(*(_from_spec(each, symbols) for each in arguments))

"""The one rewrite engine.

A sweep rebuilds the graph from its inputs onwards, offering each rebuilt node to the rules.
Rebuilding through a `Builder` merges common subexpressions, and leaves dead code behind. The old
nodes stay intact, so a value with other readers is never harmed: at worst it is computed twice,
which `exclusive` rules prevent.
"""

from __future__ import annotations

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from plait.ir import Graph, Value, describe
from plait.ir.checks import ShapeError
from plait.ir.source import Merger
from plait.ops import Builder
from plait.ops.control import Nested
from plait.passes.patterns import Match, Pattern

logger = logging.getLogger(__name__)

Replace = Callable[..., Value | None]


@dataclass(frozen=True, eq=False)
class Rule:
    pattern: Pattern
    replace: Replace
    parameters: tuple[str, ...]
    exclusive: bool


def rule(pattern: Pattern, *, exclusive: bool = False) -> Callable[[Replace], Rule]:
    """Make a rule from a function that gives the replacement, or None to decline.

    The function takes a builder and then, by name, whatever it needs of the pattern's bindings
    and `root`, the matched value. A name in an alternative that did not match is None. A
    replacement of another type than `root` is declined too, so rules need not reason about
    broadcasts that change the shape. An `exclusive` rule fires only if nothing outside the match
    reads its inner nodes.
    """

    def decorate(function: Replace) -> Rule:
        parameters = tuple(inspect.signature(function).parameters)[1:]
        return Rule(pattern.named("root"), function, parameters, exclusive)

    return decorate


def rewrite(
    graph: Graph, rules: Sequence[Rule], given: Mapping[Value, Value] | None = None
) -> Graph:
    """Apply `rules` until none fires, in regions too. A region is `given` its constant inputs."""
    while True:
        sweep = _Sweep(graph, rules, given)
        with sweep.builder.active():
            result = sweep.run()
        if not sweep.fired and len(result.nodes) == len(graph.nodes):
            return result
        graph = result


@lru_cache(maxsize=16)
def _index(rules: tuple[Rule, ...]) -> Callable[..., list[Rule]]:
    """From the kinds of an op and of its operands to the few rules that could match."""
    return lru_cache(4096)(lambda *kinds: [each for each in rules if each.pattern.admits(*kinds)])


class _Sweep:
    def __init__(
        self, graph: Graph, rules: Sequence[Rule], given: Mapping[Value, Value] | None
    ) -> None:
        self.graph = graph
        self.is_region = given is not None
        self.rules = rules
        self.rules_for = _index(tuple(rules))
        self.builder = Builder(graph.checks)
        self.rebuilt = {value: value for value in graph.inputs} | dict(given or {})
        self.uses: Counter[Value] = Counter()
        self.fired = False

    def run(self) -> Graph:
        old_uses = self.graph.use_counts()
        for old in self.graph.nodes:
            self.builder.sources, self.builder.matched = old.sources, None
            op, inputs = old.op, [self._lookup(value) for value in old.inputs]
            if isinstance(op, Nested):
                op, inputs = self._rewrite_regions(op, inputs)
            node = self.builder.node(op, inputs, (value.type for value in old.outputs))
            for before, after in zip(old.outputs, node.outputs, strict=True):
                self.rebuilt[before] = after = self._improve(after)
                self.uses[after] += old_uses[before]
        self.builder.definitions = [self.rebuilt[value] for value in self.graph.definitions]
        return self.builder.graph(self.graph.inputs, map(self._lookup, self.graph.outputs))

    def _rewrite_regions(self, op: Nested, inputs: list[Value]) -> tuple[Nested, list[Value]]:
        """Captures that have become constants move inside, and unread ones are dropped."""
        regions, kept = [], inputs[: op.operand_count]
        for region, captures in zip(op.regions, op.captures(inputs), strict=True):
            split = len(region.inputs) - len(captures)
            outer = dict(zip(region.inputs[split:], captures, strict=True))
            constants = {inner: value for inner, value in outer.items() if value.data is not None}
            region = rewrite(region, self.rules, constants)
            uses = region.use_counts()
            read = [parameter for parameter in outer if uses[parameter]]
            regions.append(replace(region, inputs=(*region.inputs[:split], *read)))
            kept += (outer[parameter] for parameter in read)
        return replace(op, graphs=tuple(regions)), kept

    def _lookup(self, value: Value) -> Value:
        return self.rebuilt[value] if value.data is None else self.builder.constant(value.data)

    def _improve(self, value: Value) -> Value:
        assert value.node
        operands = tuple([type(each.op) for each in value.node.inputs])
        for candidate in self.rules_for(type(value.op), operands):
            for match in candidate.pattern.matches(value, Match()):
                if candidate.exclusive and not self._is_exclusive(match):
                    continue
                if replacement := self._try(candidate, match, value):
                    self.fired = True
                    return replacement
        return value

    def _is_exclusive(self, match: Match) -> bool:
        reads = Counter(value for node in set(match.nodes) for value in node.inputs)
        return all(self.uses[v] <= reads[v] for node in match.nodes[1:] for v in node.outputs)

    def _try(self, candidate: Rule, match: Match, root: Value) -> Value | None:
        b = self.builder
        b.matched = Merger(*(node.origin for node in reversed(match.nodes)))
        b.sources = b.matched.lead
        checks = len(b.checks)
        try:
            result = candidate.replace(b, *(match.bound.get(name) for name in candidate.parameters))
        except ShapeError:
            if not self.is_region:
                raise
            result = None  # The region may never run. If it does, the node itself fails.
        if result is None or result is root or result.type != root.type:
            while len(b.checks) > checks:
                b.checks.popitem()
            return None
        logger.debug("%s rewrote %s", candidate.replace.__name__, describe(b.sources))
        return result

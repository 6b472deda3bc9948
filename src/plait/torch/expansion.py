"""Turns a captured graph into ATen operators without side effects, tracing a repeated layer once.

AOTAutograd would run every call twice on fake tensors, which takes as long as capturing did. Here
each distinct call is traced into a template, and its repeats are copies that share its examples.
"""

from __future__ import annotations

import operator
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_arg

from plait.frontends.torch.scope import decompositions
from plait.torch.aliases import Bindings
from plait.torch.captured import Captured, example_of
from plait.torch.layouts import dense_order
from plait.torch.spec import SYMBOLIC, Spec, Unusual, spec_of, spec_of_example
from plait.torch.template import Template, trace

# These methods concern autograd or the storage, where no trace sees them.
_UNTRACEABLE = ("requires_grad_", "detach_", "share_memory_", "storage_offset", "data_ptr")
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
# Only custom operators could be added to the table later, and plain graphs have none.
_decompositions = cache(decompositions)


class Expanded(NamedTuple):
    module: fx.GraphModule  # It returns the new values of the updated inputs, and then the results.
    updated: tuple[int, ...]


class _Float(NamedTuple):
    """A float that varies, which Dynamo passes as a tensor."""

    tensor: fx.Node


def expand(captured: Captured) -> Expanded:
    """Raises `Unusual`."""
    expansion = _Expansion(captured)
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as autocasts:
        return expansion.run(autocasts)


class _Expansion:
    def __init__(self, captured: Captured) -> None:
        self._captured, self._graph, self._bound = captured, fx.Graph(), Bindings()
        self._grad_modes: list[Any] = [torch.is_grad_enabled()]
        self._constants: dict[str, torch.Tensor] = {}
        self._templates: dict[str, Template] = {}
        self._specs: dict[int, Spec] = {}  # By the ids of examples, which the nodes keep alive.
        self._numbers: dict[Spec, fx.Node] = {}  # The first node with each formula.

    def run(self, autocasts: ExitStack) -> Expanded:
        for position, node in enumerate(self._captured.inputs):
            given = self._add("placeholder", f"arg{position}_1", (), {}, example_of(node))
            self._bound.bind(node, given)
        entered: dict[Any, ExitStack] = {}
        for node in self._captured.graph.nodes:
            if node.target is _enter_autocast:
                entered[node] = autocasts.enter_context(ExitStack())
                entered[node].enter_context(torch.autocast(*node.args))
            elif node.target is _exit_autocast:
                entered.pop(node.args[0]).close()
            elif node.target is torch._C._set_grad_enabled:  # No result needs gradients anyway.
                self._grad_modes += node.args
            elif node.op.startswith("call") and node.target is not torch._C._log_api_usage_once:
                self._bound.bind(node, self._call(node))
        if entered or self._grad_modes[0] != self._grad_modes[-1]:
            raise Unusual("it leaves autocast or the gradient mode changed")
        return self._finished()

    def _call(self, node: fx.Node) -> Any:
        if node.target == "item" and isinstance(number := example_of(node), torch.SymFloat):
            return self._float(node, number)
        if not _is_traceable(node):
            raise Unusual(f"the effect of {node.target} lies outside ATen")
        args, kwargs = map_arg((node.args, node.kwargs), lambda read: self._read(read, node))
        places: dict[fx.Node, int] = {}
        call = spec_of((node.target, args, kwargs), lambda x: places.setdefault(x, len(places)))
        inputs = list(places)
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = repr((call, list(map(self._spec, inputs)), autocast))

        def run(*given: Any) -> Any:
            first, named = map_arg((args, kwargs), lambda x: given[places[x]])
            if isinstance(node.target, str):
                return getattr(first[0], node.target)(*first[1:], **named)
            return node.target(*first, **named)

        if key not in self._templates:
            examples = [each.meta["val"] for each in inputs]
            self._templates[key] = trace(run, examples, self._captured.fake_mode, _decompositions())
        return self._copied(self._templates[key], inputs, node)

    def _float(self, node: fx.Node, number: torch.SymFloat) -> float | _Float:
        if number.node.expr.is_number:  # A guard has fixed it.
            return float(number.node.expr)
        tensor = self._bound.values[node.all_input_nodes[0]]
        if tensor.op != "placeholder":
            raise Unusual("it takes a float out of a tensor")
        return _Float(tensor)

    def _read(self, read: fx.Node, reader: fx.Node) -> Any:
        if not isinstance(value := self._bound.values[read], _Float):
            return value
        # Beside a tensor of floats with axes, one without any is promoted as a number would be.
        tensors = [
            x for x in map(example_of, reader.all_input_nodes) if isinstance(x, torch.Tensor)
        ]
        if reader.target in _ARITHMETIC and any(x.ndim and x.is_floating_point() for x in tensors):
            return value.tensor
        raise Unusual("it takes a float that varies")

    def _copied(self, template: Template, inputs: list[fx.Node], caller: fx.Node) -> Any:
        copies = dict(zip(template.inputs, inputs, strict=True))
        for step in template.steps:
            example = step.meta.get("val")
            if step.op == "get_attr":
                name = f"_tensor_constant{len(self._constants)}"
                self._constants[name] = getattr(template.module, str(step.target))
                copies[step] = self._add(step.op, name, (), {}, example)
            # A size is taken from where it was first seen, which is seldom inside a cluster.
            elif isinstance(example, SYMBOLIC) and self._spec(step) in self._numbers:
                copies[step] = self._numbers[self._spec(step)]
            else:
                args, kwargs = map_arg((step.args, step.kwargs), copies.__getitem__)
                copies[step] = self._add(step.op, step.target, args, kwargs, example)
        for position, step in template.updates.items():
            copies[step] = self._written(inputs[position], copies[step], caller)
        return map_arg(template.result, copies.__getitem__)

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, example: Any) -> fx.Node:
        packet = getattr(target, "overloadpacket", None)
        node = self._graph.create_node(op, target, args, kwargs, packet and packet.__name__)
        node.meta["val"] = example
        self._bound.note(node)
        if isinstance(example, SYMBOLIC):
            self._numbers.setdefault(self._spec(node), node)
        return node

    def _written(self, old: fx.Node, new: fx.Node, writer: fx.Node) -> fx.Node:
        """The tensor keeps its type and its strides, and its memory is its own."""
        if dense_order(example := old.meta["val"]) is None:
            raise Unusual("it writes to a tensor with gaps or repeats")
        if self._spec(new)[:3] != self._spec(old)[:3] or self._bound.is_held(new):
            new = self._add("call_function", torch.ops.aten.copy.default, (old, new), {}, example)
        self._bound.overwrite(old, new, writer)
        return new

    def _finished(self) -> Expanded:
        given = self._graph.find_nodes(op="placeholder")
        latest = [self._bound.values[node] for node in self._captured.inputs]
        updated = tuple(i for i, node in enumerate(given) if latest[i] is not node)
        originals: dict[fx.Node, fx.Node] = {latest[i]: given[i] for i in updated}

        def returned(node: fx.Node) -> fx.Node:
            if self._bound.base(node) in originals and node not in originals:
                raise Unusual("it returns a view of an input that it updates")
            return originals.get(node, node)

        end = self._captured.graph.output_node()
        results: Any = map_arg(map_arg(end.args[0], lambda read: self._read(read, end)), returned)
        self._graph.output((*originals, *results))
        self._graph.eliminate_dead_code()
        return Expanded(_LazyGraphModule(self._constants, self._graph), updated)

    def _spec(self, node: fx.Node) -> Spec:
        if id(example := node.meta["val"]) not in self._specs:
            self._specs[id(example)] = spec_of_example(example)
        return self._specs[id(example)]


def _is_traceable(node: fx.Node) -> bool:
    """Any other call without a result would change PyTorch's own state, even while it is traced."""
    if node.users or example_of(node) is not None:
        return node.target not in _UNTRACEABLE
    return node.target is operator.setitem or isinstance(node.target, torch._ops.OpOverload)

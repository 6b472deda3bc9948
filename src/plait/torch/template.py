"""One call of a captured graph, traced into ATen operators without side effects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from plait.torch.spec import SYMBOLIC, Unusual

# These depend on where a tensor lies in its storage, or on its values, and stand-ins have neither.
_OPAQUE = ("as_strided", "sym_storage_offset", "_local_scalar_dense")


@dataclass(frozen=True)
class Template:
    """It serves every call with the same target, the same constants and inputs of the same kind."""

    module: fx.GraphModule
    inputs: Sequence[fx.Node]
    steps: Sequence[fx.Node]
    result: Any  # With nodes for its tensors and symbolic numbers.
    updates: Mapping[int, fx.Node]  # The new value of each input that the call writes to.


def trace(
    call: Callable[..., Any],
    examples: Sequence[Any],
    fake_mode: FakeTensorMode,
    decompositions: Mapping[Any, Any],
) -> Template:
    shapes = fake_mode.shape_env
    assert shapes
    with fake_mode, shapes.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
        # Functionalising doubles the time, and few calls need it.
        template = _traced(partial(_as_it_is, call), _stand_ins(examples), decompositions)
        if any(map(_writes, template.steps)):
            inputs = _stand_ins(examples)
            with FunctionalTensorMode():
                template = _traced(partial(_functionalised, call), inputs, decompositions)
    for step in template.steps:
        _check(step)
    return template


def _traced(
    function: Callable[..., Any], inputs: Sequence[Any], decompositions: Mapping[Any, Any]
) -> Template:
    """The `function` gives a template's result and its updates."""
    outcome: list[Any] = []

    def flat(*given: Any) -> list[Any]:
        outcome.extend(function(*given))
        return _traced_leaves(outcome)

    try:
        with _use_lazy_graph_module(True):
            module = make_fx(flat, decompositions)(*inputs)
    # A call may need more than its inputs' kinds. AOTAutograd reports any true error.
    except Exception as error:
        raise Unusual(f"a call cannot be traced alone: {error}") from error
    steps = [node for node in module.graph.nodes if node.op in ("call_function", "get_attr")]
    returned: Any = module.graph.output_node().args[0]
    nodes = iter(returned)
    result, updates = fx.node.map_aggregate(outcome, lambda x: next(nodes) if _is_traced(x) else x)
    return Template(module, module.graph.find_nodes(op="placeholder"), steps, result, updates)


def _as_it_is(call: Callable[..., Any], *inputs: Any) -> tuple[Any, dict[int, Any]]:
    return _as_tuple(call(*inputs)), {}


def _functionalised(call: Callable[..., Any], *inputs: Any) -> tuple[Any, dict[int, Any]]:
    wrapped = list(map(to_fun, inputs))
    result = tree_map(from_fun, _as_tuple(call(*wrapped)))
    return result, {i: from_fun(x) for i, x in enumerate(wrapped) if _is_written(x)}


def _stand_ins(examples: Sequence[Any]) -> list[Any]:
    """Tensors of their own, since tracing tells inputs apart by their identities."""
    return [_like(x) if isinstance(x, torch.Tensor) else x for x in examples]


def _like(example: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="cpu")
    return tensor.requires_grad_(example.requires_grad)


def _as_tuple(result: Any) -> Any:
    """In place of a `torch.Size`, which cannot hold nodes."""
    return tuple(result) if isinstance(result, torch.Size) else result


def _is_written(wrapped: Any) -> bool:
    if not isinstance(wrapped, torch.Tensor):
        return False
    inner = wrapped.elem  # type: ignore[attr-defined]
    if (
        torch._functionalize_has_metadata_mutation(inner)
        or torch._functionalize_was_storage_changed(inner)
        or torch._functionalize_was_inductor_storage_resized(inner)
    ):
        raise Unusual("it changes a tensor's shape or storage in place")
    return bool(torch._functionalize_has_data_mutation(inner))  # type: ignore[attr-defined]


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | SYMBOLIC)


def _traced_leaves(nested: Any) -> list[Any]:
    leaves: list[Any] = []
    fx.node.map_aggregate(nested, leaves.append)
    return list(filter(_is_traced, leaves))


def _writes(step: fx.Node) -> bool:
    return isinstance(step.target, torch._ops.OpOverload) and step.target._schema.is_mutable


def _check(step: fx.Node) -> None:
    if not isinstance(operator := step.target, torch._ops.OperatorBase):
        return
    if not isinstance(operator, torch._ops.OpOverload) or _writes(step):
        raise Unusual(f"{operator} has a side effect or a region")
    if operator.overloadpacket.__name__.startswith(_OPAQUE):
        raise Unusual(f"{operator} needs more than its inputs' kinds")

"""A graph as Dynamo has captured it, and a digest of all that decides what it becomes in ATen."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_float
from torch.utils._sympy.symbol import SymT, symbol_is_type

from plait.support.cache_folder import key_of
from plait.torch.guards import Guards
from plait.torch.layouts import example_size
from plait.torch.spec import SYMBOLIC, Spec, Unusual, check_dense, spec_of, spec_of_example

SHARED_UPDATE = "it updates an input that shares its memory with another"
_DECIDED_BY_DATA = (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)


class Captured:
    """Raises `Unusual` unless it calls only PyTorch's own functions, on dense tensors."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self.graph, self._arguments = module.graph, arguments
        self.inputs = module.graph.find_nodes(op="placeholder")
        fake_mode = torch._guards.TracingContext.get().fake_mode
        assert fake_mode and fake_mode.shape_env
        self.fake_mode, self._shapes = fake_mode, fake_mode.shape_env
        self._check_context()
        for node, argument in zip(self.inputs, arguments, strict=True):
            _check_input(example_of(node), argument)
        if any(map(_needs_gradients, self.graph.output_node().all_input_nodes)):
            raise Unusual("a result needs gradients")
        self._fix_floats()
        self.guards = Guards(self._shapes)
        self.digest = key_of(self._nodes(), self.guards.assumptions(), _settings())

    @property
    def static_inputs(self) -> set[int]:
        """The positions of the parameters and buffers."""
        return {position for position, node in enumerate(self.inputs) if _is_static(node)}

    def check_updates(self, positions: Sequence[int]) -> None:
        """That to update these inputs concerns neither another input nor autograd."""
        if shares_memory(self._arguments, positions):
            raise Unusual(SHARED_UPDATE)
        if any(_needs_gradients(self.inputs[position]) for position in positions):
            raise Unusual("it updates an input that needs gradients")

    def _check_context(self) -> None:
        is_dual = torch.autograd.forward_ad._current_level >= 0
        if is_dual or torch._C._functorch.peek_interpreter_stack() is not None:
            raise Unusual("it is called inside a function transform")
        if any(symbol_is_type(x, _DECIDED_BY_DATA) for x in self._shapes.var_to_range):
            raise Unusual("data decides a size")

    def _fix_floats(self) -> None:
        """With `dynamic=True` even a layer's `eps` may vary, which its operator does not allow."""
        for node in self.graph.find_nodes(op="call_method"):
            if node.target == "item" and isinstance(number := example_of(node), torch.SymFloat):
                modules = (getattr(user.target, "__module__", None) for user in node.users)
                if "torch.nn.functional" in modules:
                    guard_float(number)

    def _nodes(self) -> list[Spec]:
        numbers: dict[fx.Node, int] = {}
        specs = []
        for node in self.graph.nodes:
            numbers[node] = len(numbers)
            if node.op == "placeholder":
                specs.append((spec_of_example(example_of(node)), _is_static(node)))
            elif node.op in ("get_attr", "call_module"):
                raise Unusual(f"it reads the attribute {node.target!r}")
            else:
                call = node.op, node.target, node.args, node.kwargs
                specs.append(spec_of(call, numbers.__getitem__))
                if isinstance(number := example_of(node), torch.SymFloat):
                    specs.append(spec_of_example(number))  # A guard may have fixed it.
        return specs


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def shares_memory(arguments: Sequence[Any], positions: Sequence[int]) -> bool:
    """Whether a tensor at one of these positions has the storage of another argument."""
    owners = Counter([x.untyped_storage()._cdata for x in arguments if isinstance(x, torch.Tensor)])
    return any(owners[arguments[i].untyped_storage()._cdata] > 1 for i in positions)


def storage_groups(arguments: Sequence[Any]) -> list[int]:
    """For each dense tensor, the position of the first one that has its storage."""
    dense = (x for x in arguments if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    firsts: dict[int, int] = {}
    return [firsts.setdefault(x.untyped_storage()._cdata, i) for i, x in enumerate(dense)]


def _is_static(node: fx.Node) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _needs_gradients(node: fx.Node) -> bool:
    return bool(getattr(example_of(node), "requires_grad", False))


def _check_input(example: Any, argument: Any) -> None:
    if isinstance(example, SYMBOLIC):
        return
    if type(argument) not in (torch.Tensor, torch.nn.Parameter):
        raise Unusual(f"it takes a {type(argument).__name__}")
    check_dense(argument)
    # The example is as the graph leaves it.
    traced = tuple(map(example_size, (*example.shape, *example.stride())))
    if traced != (*argument.shape, *argument.stride()):
        raise Unusual("it changes the shape of an input")


def _settings() -> object:
    """The global state by which PyTorch chooses operators, types and layouts."""
    backends = torch.backends
    return (
        (torch.__version__, torch.version.git_version, sys.version_info[:2]),
        (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        (torch.are_deterministic_algorithms_enabled(), torch._C._get_cpu_capability()),
        (backends.mkldnn.is_available(), backends.mkldnn.enabled, torch._C._get_nnpack_enabled()),
        # These govern attention on the CPU too.
        (backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        torch.fx.experimental._config.backed_size_oblivious,
    )

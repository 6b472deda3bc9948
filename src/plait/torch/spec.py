"""The calls and tensors of PyTorch's graphs as plain values, to be compared, hashed and stored.

Equal specs mean equal things. Whatever cannot be named that exactly is `Unusual`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeAlias

import torch
from torch import fx

# A number, a string, None, or a tuple of a kind and its parts. Compare their `repr`s, since Python
# takes 1, 1.0 and True for equal.
Spec: TypeAlias = Any

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_PLAIN = frozenset([type(None), bool, int, float, str])
# The versions of PyTorch and Python settle what the functions of these modules do.
_MODULES = frozenset(
    """
    torch torch.functional torch.nn.functional torch.amp.autocast_mode torch._refs torch._C
    torch._C._nn torch._C._linalg torch._C._special torch._C._autograd _operator math builtins
    """.split()  # noqa: SIM905
)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Unusual(Exception):
    """The graph is not a plain one, so AOTAutograd must trace it. The message says why."""


def spec_of(thing: Any, number_of: Callable[[fx.Node], int]) -> Spec:
    """Of a call's target or arguments."""
    if type(thing) in _PLAIN:
        return thing
    parts: Any
    match thing:
        case fx.Node():
            return "node", number_of(thing)
        case tuple():
            kind, parts = "tuple", thing
        case list():
            kind, parts = "list", thing
        case dict():
            kind, parts = "dict", thing.items()
        case slice():
            kind, parts = "slice", (thing.start, thing.stop, thing.step)
        case torch.device():
            return "device", str(thing)
        case torch.dtype() | torch.layout() | torch.memory_format():
            return "name", str(thing)
        case _ if thing is Ellipsis:
            return "name", "builtins.Ellipsis"
        case _ if callable(thing):
            return "name", _name_of(thing)
        case _:
            raise Unusual(f"it holds a {type(thing).__name__}")
    return kind, *[spec_of(part, number_of) for part in parts]


def from_spec(spec: Spec, node_at: Callable[[int], fx.Node]) -> Any:
    if not isinstance(spec, tuple):
        return spec
    kind, *parts = spec
    makers: dict[str, Callable[..., Any]] = {
        "node": node_at,
        "tuple": lambda *items: items,
        "list": lambda *items: list(items),
        "dict": lambda *items: dict(items),
        "slice": slice,
        "device": torch.device,
        "name": _named,
    }
    return makers[kind](*[from_spec(part, node_at) for part in parts])


def spec_of_example(example: Any) -> Spec:
    """Of a fake tensor or a symbolic number: all that tracing can learn from it."""
    if isinstance(example, SYMBOLIC):
        return type(example).__name__, _formula(example)
    if not isinstance(example, torch.Tensor):
        raise Unusual(f"it takes a {type(example).__name__}")
    check_dense(example)
    sizes, strides = (tuple(map(_formula, each)) for each in (example.shape, example.stride()))
    return str(example.dtype), sizes, strides, example.requires_grad


def check_dense(tensor: torch.Tensor) -> None:
    """That its type, sizes and strides are all there is to it."""
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_strided or tensor.device.type != "cpu" or tensor.is_conj() or tensor.is_neg():
        raise Unusual("a tensor is not a dense one on the CPU")


def _formula(number: Any) -> int | str:
    return number if isinstance(number, int) else _printed(number.node.expr)


@lru_cache(maxsize=4096, typed=True)
def _printed(formula: Any) -> str:
    """SymPy prints slowly, and rounds floats."""
    return str(formula) + "".join(sorted(f" {float(x)!r}" for x in formula.atoms() if x.is_Float))


def _name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = f"torch.ops.{function}"
    elif (module := getattr(function, "__module__", None)) in _MODULES:
        name = f"{module}.{getattr(function, '__name__', '')}"
    else:
        name = ""
    # A library may have put a function of its own under one of PyTorch's names.
    code = getattr(function, "__code__", None)
    is_foreign = code is not None and not code.co_filename.startswith(_TORCH_FOLDER)
    if is_foreign or _named(name) is not function:
        raise Unusual(f"it calls {function!r}")
    return name


@cache
def _named(name: str) -> Any:
    """None unless it is one of PyTorch's or Python's own."""
    is_operator = name.startswith(("torch.ops.aten.", "torch.ops.prims."))
    if not is_operator and name.rpartition(".")[0] not in _MODULES:
        return None
    package, *path = name.split(".")
    found: Any = sys.modules[package]
    for part in path:
        found = getattr(found, part, None)
    return found

"""Plait's own objects as rows of JSON, with their arrays set apart so that they can be mapped.

A row is a kind and its parts. A part is a plain value, or `[n]` for the object of an earlier row.
An object is stored as its attributes, unless it has a `recipe`: a function that makes it anew, and
that function's arguments. Only code that the cache's key covers can be named.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np

from plait.support.code_digest import COVERED

Row: TypeAlias = list[Any]
# Objects of these types are not stored: the reader has its own, such as its options.
Supplied: TypeAlias = Mapping[type, object]

_PLAIN = frozenset([type(None), bool, int, float, str])
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# What dimensions call, beside Plait's own functions.
_OTHER_FUNCTIONS = {function.__name__: function for function in (min, max, operator.floordiv)}


class Unstorable(Exception):
    pass


class Encoder:
    def __init__(self, supplied: Supplied) -> None:
        self.rows: list[Row] = []
        self.arrays: list[np.ndarray[Any, Any]] = []
        self._supplied = list(supplied)
        # It keeps each object, so that no other can take its id.
        self._seen: dict[int, tuple[list[int], object]] = {}

    def encode(self, thing: Any) -> Any:
        if type(thing) in _PLAIN:
            return thing
        if id(thing) not in self._seen:
            kind, *parts = self._taken_apart(thing)
            row = [kind, *map(self.encode, parts)]
            self._seen[id(thing)] = [len(self.rows)], thing
            self.rows.append(row)
        return self._seen[id(thing)][0]

    def _taken_apart(self, thing: Any) -> Sequence[Any]:
        kind = type(thing)
        if kind in _COLLECTIONS.values():
            return kind.__name__, *thing
        if kind is dict:
            return "dict", *_flat(thing)
        match thing:
            case _ if isinstance(thing, tuple(self._supplied)):
                return "supplied", [isinstance(thing, each) for each in self._supplied].index(True)
            case bytes():
                return "bytes", np.frombuffer(thing, np.uint8)
            case range():
                return "range", thing.start, thing.stop, thing.step
            case np.dtype():
                return "dtype", thing.name if thing.isbuiltin == 2 else thing.str
            case np.generic():
                return "scalar", np.asarray(thing)
            case np.ndarray() if thing.dtype.hasobject:
                return "objects", thing.shape, *thing.flat
            case np.ndarray():
                self.arrays.append(np.ascontiguousarray(thing).reshape(-1).view(np.uint8))
                return "array", len(self.arrays) - 1, thing.dtype, thing.shape
            case partial() if not thing.keywords:
                return "partial", thing.func, *thing.args
            case MethodType():
                return "method", thing.__self__, thing.__name__
            case type() | FunctionType() | BuiltinFunctionType():
                return "name", *_name_of(thing)
            case _ if kind.__module__.startswith("onnx."):
                return "proto", kind.__name__, thing.SerializeToString()
            case _ if hasattr(kind, "recipe"):
                return "call", *thing.recipe()
            case tuple():
                return "call", kind, *thing
        return "object", kind, *_flat(getattr(thing, "__dict__", {}))


def decode(rows: Sequence[Row], arrays: Sequence[Any], supplied: Supplied) -> Any:
    """The object of the last row. `arrays` are of bytes."""
    makers: dict[str, Callable[..., Any]] = {
        **_MAKERS,
        "supplied": list(supplied.values()).__getitem__,
        "array": lambda number, dtype, shape: np.ndarray(shape, dtype, arrays[number]),
    }
    made: list[Any] = []
    for kind, *parts in rows:
        parts = [made[part[0]] if type(part) is list else part for part in parts]
        made.append(_COLLECTIONS[kind](parts) if kind in _COLLECTIONS else makers[kind](*parts))
    return made[-1]


def _flat(mapping: Mapping[Any, Any]) -> list[Any]:
    return [part for pair in mapping.items() for part in pair]


def _paired(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _name_of(thing: Any) -> tuple[str, str]:
    if thing in _OTHER_FUNCTIONS.values():
        return "", thing.__name__
    module, name = thing.__module__ or "", thing.__qualname__
    if not _is_covered(module, name) or "<" in name:
        raise Unstorable(f"it holds {module}.{name}")
    return module, name


def _named(module: str, name: str) -> Any:
    if not module:
        return _OTHER_FUNCTIONS[name]
    if _is_covered(module, name):
        found: Any = reduce(getattr, name.split("."), import_module(module))
        if found.__module__ == module:
            return found
    raise ValueError(f"{module}.{name} is not among the code that shapes programs")


def _is_covered(module: str, name: str) -> bool:
    is_public = module == "plait" and (name == "TensorSpec" or name.endswith("Error"))
    return is_public or (module.startswith("plait.") and module.split(".")[1] in COVERED)


def _object(kind: type, *attributes: Any) -> object:
    thing: object = object.__new__(kind)
    thing.__dict__.update(_paired(*attributes))
    return thing


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(import_module("ml_dtypes"), name) if name.isidentifier() else name)


def _objects(shape: tuple[int, ...], *items: object) -> np.ndarray[Any, Any]:
    return np.fromiter(items, object, len(items)).reshape(shape)


_MAKERS: dict[str, Callable[..., Any]] = {
    "dict": _paired,
    "bytes": bytes,
    "range": range,
    "dtype": _dtype,
    "scalar": lambda array: array[()],
    "objects": _objects,
    "partial": partial,
    "method": getattr,
    "name": _named,
    "proto": lambda name, content: getattr(import_module("onnx"), name).FromString(content),
    "call": operator.call,
    "object": _object,
}

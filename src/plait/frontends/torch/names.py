"""Flat, readable names for the nested arguments and results of an exported program."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator, Sequence
from typing import Any, TypeAlias

from torch.export import ExportedProgram

# The keys and positions that lead to a leaf.
Path: TypeAlias = tuple[str | int, ...]


def input_paths(program: ExportedProgram) -> list[Path]:
    """One for each of the user's inputs, constant ones too. It starts with a parameter's name."""
    signature: Any = program.module_call_graph[0].signature
    positional, named = signature.in_spec.children()
    parameters = signature.forward_arg_names or [
        f"input{i}" for i in range(len(positional.children()))
    ]
    return [
        *((parameters[int(place)], *rest) for place, *rest in _paths(positional)),
        *_paths(named),
    ]


def output_paths(program: ExportedProgram) -> list[Path]:
    paths = _paths(program.call_spec.out_spec)
    return [path if path and isinstance(path[0], str) else ("output", *path) for path in paths]


def name_of_path(path: Path, taken: Container[str]) -> str:
    name = ".".join(map(str, path))
    while name in taken:
        name += "_"
    return name


def place_of(source: ast.expr, paths: Sequence[Path]) -> tuple[int, int | None] | None:
    """The input and the axis that PyTorch means by `L['x'].size()[1]`. An integer has no axis."""
    axis: int | None = None
    match source:
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(index))):
            source, axis = tensor, index
    if not (keys := _keys(source)):
        return None
    # `*args` shows as the parameters `args_0` and so on, and `**kwargs` as its keys.
    spellings = [keys, ("_".join(map(str, keys[:2])), *keys[2:]), keys[1:]]
    for spelling in spellings:
        if spelling in paths:
            return paths.index(spelling), axis
    match keys:
        case ("flat_args" | "args", place) if place in range(len(paths)):
            return int(place), axis
    return None


def _keys(source: ast.expr) -> Path | None:
    match source:
        case ast.Name("L"):
            return ()
        case ast.Subscript(base, ast.Constant(str(key) | int(key))) | ast.Attribute(base, key):
            return None if (keys := _keys(base)) is None else (*keys, key)
    return None


def _paths(tree: Any) -> Iterator[Path]:
    if tree.is_leaf():
        yield ()
        return
    children = tree.children()
    for key, child in zip(child_keys(tree.context, len(children)), children, strict=True):
        yield from ((key, *path) for path in _paths(child))


def child_keys(context: Any, count: int) -> Sequence[str | int]:
    """From what a container notes of itself as it is flattened. Positions, failing that."""
    keys = getattr(context, "_fields", context)
    if isinstance(keys, list | tuple) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass: the fields that it has, and those that are None.
    is_usable = isinstance(keys, list | tuple) and len(keys) == count
    return keys if is_usable and all(isinstance(key, str | int) for key in keys) else range(count)

"""Elements: tuples and dicts, nested to any depth, around arrays and other leaves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.errors import InputError

_NUMERIC = (np.ndarray, np.generic, int, float, complex, list)


def combine(function: Callable[[Sequence[Any]], Any], elements: Sequence[Any]) -> Any:
    """An element of their common structure, whose leaves `function` makes from all of theirs."""
    first = elements[0]
    form = _form(first)
    for other in elements:
        if (form is not None or isinstance(other, tuple | dict)) and _form(other) != form:
            raise InputError(
                f"elements differ in structure: {_outline(first)} and {_outline(other)}"
            )
    if isinstance(first, dict):
        return {key: combine(function, [each[key] for each in elements]) for key in first}
    if isinstance(first, tuple):
        parts = [combine(function, column) for column in zip(*elements, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return function(elements)


def map_leaves(function: Callable[[Any], Any], element: Any) -> Any:
    return combine(lambda only: function(only[0]), [element])


def leaves(element: Any) -> list[Any]:
    if isinstance(element, tuple | dict):
        parts = element.values() if isinstance(element, dict) else element
        return [leaf for part in parts for leaf in leaves(part)]
    return [element]


def size_of(element: Any) -> int:
    """In bytes. A view counts as its own elements."""
    if isinstance(element, tuple | list | dict):
        parts = element.values() if isinstance(element, dict) else element
        return sum(map(size_of, parts))
    if isinstance(element, np.ndarray) and element.dtype.hasobject:
        return sum(map(size_of, element.flat))
    if isinstance(size := getattr(element, "nbytes", None), int):
        return size
    if hasattr(element, "getbands"):  # An image of Pillow's, which takes up to four bytes a pixel.
        return int(element.width * element.height * 4)
    return sys.getsizeof(element)


def stacked(column: Sequence[Any]) -> Any:
    """Text, paths and other objects make an array of objects, which changes none of them."""
    if not all(isinstance(x, _NUMERIC) or hasattr(x, "__array__") for x in column):
        return np.fromiter(column, object, len(column))
    try:
        return np.array(column)
    except ValueError:
        shapes = sorted({np.shape(np.array(x, object)) for x in column})
        raise InputError(
            f"cannot stack the shapes {', '.join(map(str, shapes[:4]))}: use padded_batch"
        ) from None


def padded(column: Sequence[Any], fill: Any) -> Any:
    """Each axis is filled at its end, up to the longest."""
    if not all(isinstance(x, list) or getattr(x, "ndim", 0) for x in column):
        return stacked(column)
    arrays = [np.asarray(x) for x in column]
    if len(ranks := {x.ndim for x in arrays}) > 1:
        raise InputError(f"cannot pad arrays of the ranks {sorted(ranks)} to one shape")
    # An empty list has no type of its own.
    typed = (a for a, x in zip(arrays, column, strict=True) if a.size or not isinstance(x, list))
    dtype = np.result_type(*{x.dtype for x in typed} or [float])
    if dtype.kind in "US":
        dtype, fill = np.dtype(object), fill or ""
    elif dtype.kind in "biu" and np.array(fill).astype(dtype) != fill:
        raise InputError(f"cannot pad {dtype} with {fill!r}")
    batch = np.full((len(arrays), *np.max([x.shape for x in arrays], axis=0)), fill, dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch


def _form(element: Any) -> object:
    if isinstance(element, dict):
        return element.keys()
    return len(element) if isinstance(element, tuple) else None


def _outline(element: Any) -> str:
    if isinstance(element, dict):
        return f"a dict of {list(element)}"
    return f"a tuple of {len(element)}" if isinstance(element, tuple) else type(element).__name__

"""Elements: tuples and mappings, nested to any depth, around arrays and other leaves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from plait.support.errors import InputError

_NUMERIC = (np.ndarray, np.generic, int, float, complex, list)
# Asking these spares the slow question whether something is a `Mapping`.
_COMMON_LEAVES = frozenset({np.ndarray, int, float, str, bytes, list})


def combine(function: Callable[[Sequence[Any]], Any], elements: Sequence[Any]) -> Any:
    """An element of their common structure, whose leaves `function` makes from all of theirs.

    Each mapping becomes a dict.
    """
    first = elements[0]
    form = _form(first)
    for other in elements:
        if (form is not None or type(other) is not type(first)) and _form(other) != form:
            raise InputError(
                f"elements differ in structure: {_outline(first)} and {_outline(other)}"
            )
    if form is None:
        return function(elements)
    if not isinstance(first, tuple):
        return {key: combine(function, [each[key] for each in elements]) for key in first}
    parts = [combine(function, column) for column in zip(*elements, strict=True)]
    return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)


def map_leaves(function: Callable[[Any], Any], element: Any) -> Any:
    return combine(lambda only: function(only[0]), [element])


def leaves(element: Any) -> list[Any]:
    if _form(element) is None:
        return [element]
    parts = element if isinstance(element, tuple) else element.values()
    return [leaf for part in parts for leaf in leaves(part)]


def size_of(element: Any, depth: int = 2) -> int:
    """The bytes that it keeps alive, as far as `depth` objects' attributes show."""
    if isinstance(element, np.ndarray):
        if element.dtype.hasobject:
            return sum(size_of(item, depth) for item in element.flat)
        # A view is to blame for its base only if nothing else, but this question, refers to that.
        is_sole = isinstance(element.base, np.ndarray) and sys.getrefcount(element.base) <= 2
        return int(element.base.nbytes if is_sole and element.base is not None else element.nbytes)
    if isinstance(element, int | float | str | bytes):
        return sys.getsizeof(element)
    if isinstance(element, tuple | list):
        return sum(size_of(part, depth) for part in element)
    # An archive holds none of its arrays, and asking for them would read it all.
    if isinstance(element, dict | Mapping) and not isinstance(element, NpzFile):
        return sum(size_of(part, depth) for part in element.values())
    if isinstance(size := getattr(element, "nbytes", None), int):
        return size
    if hasattr(element, "getbands"):  # An image of Pillow's, which takes up to four bytes a pixel.
        return int(element.width * element.height * 4)
    names = [*getattr(element, "__dict__", ()), *getattr(element, "__slots__", ())] if depth else []
    return sys.getsizeof(element) + sum(size_of(getattr(element, n, 0), depth - 1) for n in names)


def stacked(column: Sequence[Any]) -> Any:
    """Text, paths and other objects make an array of objects, which changes none of them."""
    if not all(isinstance(x, _NUMERIC) or hasattr(x, "__array__") for x in column):
        return np.fromiter(column, object, len(column))
    try:
        if any(type(x) is np.ma.MaskedArray for x in column):
            return np.ma.stack(column)
        return np.array(column) if all(type(x) is np.ndarray for x in column) else _exact(column)
    except ValueError:
        shapes = sorted({np.shape(np.array(x, object)) for x in column})
        raise InputError(
            f"cannot stack the shapes {', '.join(map(str, shapes[:4]))}: use padded_batch"
        ) from None


def _exact(values: Sequence[Any]) -> Any:
    """Left alone, NumPy would make text of numbers, trim text, and round huge integers."""
    array = np.array(values)
    is_huge = array.dtype.kind == "f" and (abs(array) > np.float64(2**53)).any()
    if array.dtype.kind in "US" or is_huge:
        objects = np.array(values, object)
        if not is_huge or any(isinstance(item, int) for item in objects.flat):
            return objects
    if array.ndim == 1 and len(values) and len(kinds := set(map(type, values))) > 1:
        # Python's numbers take the type of NumPy's beside them, if they fit it.
        typed = [kind for kind in kinds if issubclass(kind, np.generic)]
        with np.errstate(all="ignore"):
            if typed and ((narrow := array.astype(np.result_type(*typed))) == array).all():
                return narrow
    return array


def padded(column: Sequence[Any], fill: Any) -> Any:
    """Each axis is filled at its end, up to the longest."""
    if not all(isinstance(x, list) or getattr(x, "ndim", 0) for x in column):
        return stacked(column)
    arrays = [_exact(x) if isinstance(x, list) else np.asanyarray(x) for x in column]
    if len(ranks := {x.ndim for x in arrays}) > 1:
        raise InputError(f"cannot pad arrays of the ranks {sorted(ranks)} to one shape")
    # An empty list has no type of its own.
    typed = (a for a, x in zip(arrays, column, strict=True) if a.size or not isinstance(x, list))
    dtype = np.result_type(*{x.dtype for x in typed} or [float])
    if dtype.kind in "US" or any(isinstance(x.flat[0], str) for x in arrays if x.size):
        dtype, fill = np.dtype(object), fill or ""
    elif dtype.kind in "biu" and np.array(fill).astype(dtype) != fill:
        raise InputError(f"cannot pad {dtype} with {fill!r}")
    batch = np.full((len(arrays), *np.max([x.shape for x in arrays], axis=0)), fill, dtype)
    if any(type(x) is np.ma.MaskedArray for x in arrays):
        batch = np.ma.array(batch, mask=False)
    for row, array in enumerate(arrays):
        corner: Any = row, *map(slice, array.shape)
        batch[corner] = array
    return batch


def _form(element: Any) -> object:
    """A mapping's keys, a tuple's length, or None for a leaf."""
    if type(element) in _COMMON_LEAVES:
        return None
    if isinstance(element, dict):
        return element.keys()
    if isinstance(element, tuple):
        return len(element)
    return set(element) if isinstance(element, Mapping) else None


def _outline(element: Any) -> str:
    if isinstance(element, Mapping):
        return f"a mapping of {list(element)}"
    return f"a tuple of {len(element)}" if isinstance(element, tuple) else type(element).__name__

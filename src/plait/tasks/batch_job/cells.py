"""A run of cells that are carried over from the input, in the form that each format needs."""

from __future__ import annotations

import base64
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError

# The type that JSON values share: one of these names, a list of one type, or types by key.
JsonType = str | list["JsonType"] | dict[str, "JsonType"]
NULL, MIXED = "null", "mixed"
# An object with more keys than this is a map, and each key would cost Parquet a column.
_MOST_FIELDS = 1000


def widened(known: JsonType, value: Any) -> JsonType:
    """The type that holds the value too. Arrow would make 1.0 of `true` beside floats."""
    if value is None or known == MIXED:
        return known
    if isinstance(value, list) and (known == NULL or isinstance(known, list)):
        item = known[0] if isinstance(known, list) else NULL
        for each in value:
            item = widened(item, each)
        return MIXED if item == MIXED else [item]
    if isinstance(value, dict) and (known == NULL or isinstance(known, dict)):
        fields = dict(known) if isinstance(known, dict) else {}
        fields |= {key: widened(fields.get(key, NULL), each) for key, each in value.items()}
        return fields if MIXED not in fields.values() and len(fields) <= _MOST_FIELDS else MIXED
    own = {bool: "bool", float: "double", str: "string"}.get(type(value), MIXED)
    if type(value) is int:
        # "exact" is an integer that a double holds too.
        own = "exact" if abs(value) <= 2**53 else "int64" if -(2**63) <= value < 2**63 else MIXED
    if known in (NULL, own):
        return own
    wider = [each for each in (known, own) if each != "exact"]
    return wider[0] if wider in (["int64"], ["double"]) else MIXED


def arrow_type(kind: JsonType) -> Any:
    """None, if Parquet has no such type."""
    import pyarrow as pa

    if isinstance(kind, list):
        return None if (item := arrow_type(kind[0])) is None else pa.list_(item)
    if isinstance(kind, dict):
        fields = {key: arrow_type(each) for key, each in kind.items()}
        is_whole = fields and all(each is not None for each in fields.values())
        return pa.struct(fields) if is_whole else None
    return None if kind == MIXED else pa.type_for_alias("int64" if kind == "exact" else kind)


@dataclass(frozen=True)
class Cells:
    """`values` is a list of JSON's values or an Arrow array. The rest is of the whole column."""

    values: Any
    kind: Any  # A JsonType for a list, and Arrow's type for an array.
    has_nulls: bool

    def plain(self) -> list[Any]:
        """As JSON's values."""
        if isinstance(self.values, list):
            return list(map(_plain, self.values))
        import pyarrow as pa

        values = self.arrow()
        # Python's own times have no nanoseconds.
        if pa.types.is_temporal(self.kind) and not pa.types.is_duration(self.kind):
            return list(values.cast(pa.string()).to_pylist())
        if pa.types.is_float32(self.kind):
            values = values.cast(pa.string()).cast(pa.float64())  # So that 0.1 stays 0.1.
        try:
            return list(map(_plain, values.to_pylist()))
        except (ValueError, OverflowError) as error:
            raise InputError(f"only Parquet holds a kept column of {self.kind}: {error}") from None

    def arrow(self) -> Any:
        import pyarrow as pa

        if not isinstance(self.values, list):
            try:
                return self.values if self.values.type == self.kind else self.values.cast(self.kind)
            except pa.ArrowException as error:
                raise InputError(f"a kept column has no one type in all files: {error}") from None
        if (known := arrow_type(self.kind)) is None:
            return pa.array(self.texts(), pa.string())
        return pa.array(self.values, known)

    def array(self) -> Array | list[str | None]:
        """For NumPy, in which only floats can be missing."""
        if self.kind == "string" or self.kind == MIXED:
            return self.texts()
        import pyarrow as pa

        kind = (values := self.arrow()).type
        is_exact = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        if pa.types.is_floating(kind) or (is_exact and not self.has_nulls):
            return np.asarray(values.to_numpy(zero_copy_only=False))
        return self.texts()

    def texts(self) -> list[str | None]:
        return [
            x if x is None or isinstance(x, str) else json.dumps(x, ensure_ascii=False)
            for x in self.plain()
        ]


def _plain(value: Any) -> Any:
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case list() | tuple():
            return list(map(_plain, value))
        case dict():
            return {key: _plain(each) for key, each in value.items()}
        case bytes():
            return base64.b64encode(value).decode()
    return str(value)

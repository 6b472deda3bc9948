"""DLPack capsules, also of the floats that NumPy does not know and so refuses to export."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.ir import Array

# From `DLDataTypeCode`.
_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
}

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The start of `DLTensor`, with which an unversioned capsule begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


@dataclass
class _Exported:
    """NumPy imports only from an object that makes the capsule."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def array_of(tensor: Any) -> Array:
    """From a tensor or a capsule."""
    source: Any = tensor if hasattr(tensor, "__dlpack__") else _Exported(tensor)
    return np.from_dlpack(source)


def capsule_of(array: Array, **options: Any) -> Any:
    code = _TYPE_CODES.get(array.dtype.name)
    if code is None:
        return array.__dlpack__(**options)
    # A producer may ignore the version that is asked for.
    options.pop("max_version", None)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _TensorHead.from_address(_contents(capsule, b"dltensor")).type_code = code
    return capsule

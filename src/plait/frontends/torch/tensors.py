"""PyTorch's tensors as NumPy's arrays and back, on the same memory."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import torch

from plait.ir import Array, DType
from plait.support.errors import UnsupportedError

_SHARED = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 float32 float64"
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_DTYPES: dict[torch.dtype, DType] = {
    torch.bfloat16: _BFLOAT16,
    **{getattr(torch, name): np.dtype(name) for name in _SHARED.split()},
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _DTYPES.items()}


def has_type(dtype: DType) -> bool:
    return dtype in _TORCH_DTYPES


def torch_dtype(dtype: DType) -> torch.dtype:
    return _TORCH_DTYPES[dtype]


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"Plait has no type for {dtype}")
    return _DTYPES[dtype]


def check_plain(tensor: torch.Tensor) -> None:
    dtype_of(tensor.dtype)
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"a tensor is on the device {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError(f"a tensor is nested or has the layout {tensor.layout}")


def array_of(tensor: torch.Tensor) -> Array:
    """Not through `numpy()`, after which the tensor could never be resized."""
    plain = tensor.detach().resolve_neg()
    is_bfloat = plain.dtype is torch.bfloat16
    array: Array = np.from_dlpack(plain.view(torch.int16) if is_bfloat else plain)
    return array.view(_BFLOAT16) if is_bfloat else array


def tensor_of(array: Array) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    # NumPy has two types that equal uint64, and PyTorch takes only one of them.
    return torch.from_numpy(array.view(np.uint64) if array.dtype.char == "Q" else array)

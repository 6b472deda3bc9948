"""`OrtValue`: a NumPy array, or another result, behind ONNX Runtime's handle."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from plait.ir import Array, DType
from plait.ort import dlpack
from plait.ort.description import element_code, tensor_type_name
from plait.ort.providers import check_device
from plait.support.errors import InputError


class OrtValue:
    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Shares the array's memory."""
        check_device(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """Reads the array's bits as a type that NumPy lacks, such as bfloat16."""
        dtype = _dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            raise InputError(f"cannot read {outline(data)} as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        check_device(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, tensor: Any, /) -> Self:
        """From a tensor, or from the capsule that its `__dlpack__` has given."""
        return cls.ortvalue_from_numpy(dlpack.array_of(tensor))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise InputError(f"expected a tensor, found {type(self._content).__name__}")
        return self._content

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = np.asarray(data), self.numpy()
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise InputError(f"expected {outline(target)}, found {outline(source)}")
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return f"seq({tensor_type_name(self._content[0].dtype if self._content else None)})"
        return tensor_type_name(self.numpy().dtype)

    def element_type(self) -> int:
        is_filled = self.is_tensor_sequence() and self._content
        return element_code((self._content[0] if is_filled else self.numpy()).dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        items = self._content
        return isinstance(items, list) and all(isinstance(item, np.ndarray) for item in items)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        array = self.numpy()
        return np.asarray(array, dtype) if copy is None else np.array(array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.capsule_of(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def _get_c_value(self) -> Self:
        """`torch.onnx` hands this to `torch.from_dlpack`."""
        return self


def content_of(value: Any) -> Any:
    return value._content if isinstance(value, OrtValue) else value


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """A view of memory that the caller owns, and must keep alive."""
    dtype = _dtype(element_type)
    if dtype.kind == "O" or min(shape, default=0) < 0:
        raise InputError(f"cannot bind memory as {dtype}{list(shape)}")
    if not (length := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise InputError(f"expected the address of {dtype}{list(shape)}, found a null pointer")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * length).from_address(address)))


def outline(value: Any) -> str:
    is_array = isinstance(value, np.ndarray)
    return f"{value.dtype}{list(value.shape)}" if is_array else type(value).__name__


def _dtype(element_type: Any) -> DType:
    """From a NumPy type, or from one of ONNX's codes."""
    from plait.frontends.onnx import files

    if isinstance(element_type, int):
        return files.element_type(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype

"""Reads what a file says of the inputs and outputs of its graphs."""

from __future__ import annotations

import onnx

from plait.frontends.onnx import files
from plait.ir import I64, Declared, TensorType
from plait.support.errors import PlaitError, UnsupportedError


def declared_as(info: onnx.ValueInfoProto, role: str, needs_type: bool = False) -> Declared:
    type_, optional = info.type, info.type.HasField("optional_type")
    type_ = type_.optional_type.elem_type if optional else type_
    if type_.HasField("map_type"):
        return Declared("map", optional=optional)
    sequence = type_.HasField("sequence_type")
    tensor = (type_.sequence_type.elem_type if sequence else type_).tensor_type
    try:
        typed = tensor.elem_type or (needs_type and not sequence)
        dtype = files.element_type(tensor.elem_type) if typed else None
    except PlaitError as error:
        raise type(error)(f"{role} {info.name!r}: {error}") from None

    def size(axis: int, declared: onnx.TensorShapeProto.Dimension) -> int | str:
        if declared.HasField("dim_value") and declared.dim_value >= 0:
            return int(declared.dim_value)
        # Names that start with "#" are those of the symbols that Plait makes.
        anonymous = declared.dim_param in ("", "?", "-1", "None") or declared.dim_param[0] == "#"
        return f"{info.name}[{axis}]" if anonymous else str(declared.dim_param)

    sizes = tuple(size(*pair) for pair in enumerate(tensor.shape.dim))
    shape = sizes if tensor.HasField("shape") else None
    fixed = tuple(size if isinstance(size, int) else 1 for size in sizes)
    if TensorType(I64 if dtype is None else dtype, fixed).is_too_large:
        if needs_type:
            raise UnsupportedError(f"{role} {info.name!r}: {list(sizes)} is too large")
        shape = None  # Real files declare stale shapes for all but their inputs.
    return Declared("sequence" if sequence else "tensor", dtype, shape, optional)

"""A model's inputs, outputs and metadata as its file declares them, in ONNX Runtime's terms."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from plait.ir import DType
from plait.runtime.inputs import TensorSpec

if TYPE_CHECKING:
    import onnx

# What ONNX Runtime gives for a file that states no version.
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True, repr=False)
class NodeArg:
    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since callers write their own sizes into it."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        graph_description=model.graph.doc_string,
        domain=model.domain,
        description=model.doc_string,
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )


def node_arg(declared: onnx.TypeProto, inferred: TensorSpec) -> NodeArg:
    """Where the file leaves out a tensor's type or its whole shape, what Plait inferred."""
    untyped = declared.WhichOneof("value") is None
    name = tensor_type_name(inferred.dtype) if untyped else _type_name(declared)
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if declared.tensor_type.HasField("shape"):
        return NodeArg(inferred.name, name, tuple(map(_size, declared.tensor_type.shape.dim)))
    shape = inferred.shape or () if inferred.kind == "tensor" else ()
    return NodeArg(inferred.name, name, tuple(n if isinstance(n, int) else None for n in shape))


def output_arg(
    declared: onnx.TypeProto, inferred: TensorSpec, inputs: Sequence[NodeArg]
) -> NodeArg:
    """A size that proves to be fixed is given, and one without a name may have an input's."""
    arg = node_arg(declared, inferred)
    if inferred.kind != "tensor" or len(inferred.shape or ()) != len(arg.shape):
        return arg
    names = {size for each in inputs for size in each.shape if isinstance(size, str)}
    shape = (
        found if _says_more(found, size, names) else size
        for size, found in zip(arg.shape, inferred.shape or (), strict=True)
    )
    return replace(arg, _shape=tuple(shape))


def element_code(dtype: DType) -> int:
    import onnx

    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def tensor_type_name(dtype: DType | None) -> str:
    return f"tensor({_element_name(0 if dtype is None else element_code(dtype))})"


def _says_more(inferred: int | str, declared: int | str | None, names: Container[str]) -> bool:
    if isinstance(inferred, int):
        return not isinstance(declared, int)
    return declared is None and inferred in names


def _size(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return size.dim_param or None


def _type_name(type_: onnx.TypeProto) -> str:
    match type_.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(type_.optional_type.elem_type)})"
        case "map_type":
            key, value = type_.map_type.key_type, type_.map_type.value_type
            return f"map({_element_name(key)},{_type_name(value)})"
    return f"tensor({_element_name(type_.tensor_type.elem_type)})"


def _element_name(code: int) -> str:
    import onnx

    return str(onnx.TensorProto.DataType.Name(code)).lower()

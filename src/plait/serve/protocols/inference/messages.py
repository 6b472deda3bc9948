"""The protocol's protobuf messages, as far as the server reads or writes them.

They are built here and not generated, so they suit any release of protobuf. They have a pool of
their own, since a client library in the same process defines the same names.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MODEL = "string name, string version"
_TENSOR = "string name, string datatype, int64[] shape"
# A field's number is its place, and `-` skips one. `Entry[]` is a map as the wire has it.
_MESSAGES = {
    "Empty": "",
    "Flag": "bool value",
    "ModelRequest": _MODEL,
    "ServerMetadata": f"{_MODEL}, string[] extensions",
    "TensorMetadata": _TENSOR,
    "ModelMetadata": "string name, string[] versions, string platform, "
    "TensorMetadata[] inputs, TensorMetadata[] outputs",
    "ConfigInput": "string name, int32 data_type, -, int64[] dims",
    "ConfigOutput": "string name, int32 data_type, int64[] dims",
    "Config": "string name, string platform, -, -, ConfigInput[] input, ConfigOutput[] output",
    "ConfigResponse": "Config config",
    "Parameter": "bool flag, int64 integer, string text, double real, uint64 unsigned",
    "Entry": "string key, Parameter value",
    "Contents": "bool[] BOOL, int32[] INT, int64[] INT64, uint32[] UINT, uint64[] UINT64, "
    "float[] FP32, double[] FP64, bytes[] BYTES",
    "Tensor": f"{_TENSOR}, Entry[] parameters, Contents contents",
    "RequestedOutput": "string name, Entry[] parameters",
    "InferRequest": "string model_name, string model_version, string id, Entry[] parameters, "
    "Tensor[] inputs, RequestedOutput[] outputs, bytes[] raw_inputs",
    "InferResponse": "string model_name, string model_version, string id, -, "
    "Tensor[] outputs, bytes[] raw_outputs",
    "StreamResponse": "string error_message, InferResponse infer_response",
}


def _classes() -> dict[str, Any]:
    # In proto2 each field says whether it was set, which is all that a `oneof` is needed for.
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", syntax="proto2")
    for name, listing in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, entry in enumerate(listing.split(", "), 1):
            if entry in ("", "-"):
                continue
            spelt, field_name = entry.split()
            kind, field = (
                spelt.removesuffix("[]"),
                message.field.add(name=field_name, number=number),
            )
            field.label = field.LABEL_OPTIONAL if kind == spelt else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {x: message_factory.GetMessageClass(pool.FindMessageTypeByName(x)) for x in _MESSAGES}


MESSAGES = _classes()

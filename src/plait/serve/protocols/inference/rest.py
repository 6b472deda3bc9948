"""The protocol over HTTP: JSON, with Triton's extension for tensors that follow it as bytes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from plait.ir import Array
from plait.ir.elements import kind
from plait.serve.catalogue import Served
from plait.serve.http.answers import Answer, Buffer, encode, require_finite
from plait.serve.http.body import decode
from plait.serve.http.operations import Exchange, Operation
from plait.serve.protocols.inference import core, tensors
from plait.serve.protocols.status import ERRORS
from plait.support.errors import InputError

_JSON_LENGTH, _BINARY = "inference-header-content-length", "application/octet-stream"
# Decoding or encoding so many bytes takes less time than handing them to a thread.
_SMALL = 32 << 10
# The digits of a float32, over its bytes.
_JSON_EXPANSION, _PIECE = 6, 1 << 16


class InputParameters(Struct, forbid_unknown_fields=True):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None


class OutputParameters(Struct, forbid_unknown_fields=True):
    binary_data: bool | None = None


class RequestInput(Struct, forbid_unknown_fields=True):
    name: str
    shape: list[int]
    datatype: str
    data: list[Any] | None = None
    parameters: InputParameters | None = None


class RequestOutput(Struct, forbid_unknown_fields=True):
    name: str
    parameters: OutputParameters | None = None


class InferenceRequest(Struct, forbid_unknown_fields=True):
    inputs: list[RequestInput]
    outputs: list[RequestOutput] | None = None
    parameters: core.Parameters | None = None
    id: str | None = None
    model_name: str | None = None  # KServe's client repeats it here.


class ResponseOutput(Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: dict[str, int] | None = None


class InferenceResponse(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[ResponseOutput]
    id: str | None = None


class ModelReady(Struct):
    name: str
    ready: bool = True


def _served(exchange: Exchange) -> Served:
    served = exchange.find(exchange.path["model"])
    return core.require_version(served, exchange.path.get("version", ""))


async def infer(exchange: Exchange) -> Answer:
    """Runs a model on tensors."""
    core.admit(served := _served(exchange))
    stated = exchange.headers.get(_JSON_LENGTH, str(len(exchange.body)))
    if not stated.isdecimal() or len(stated) > 20 or int(stated) > len(exchange.body):
        raise InputError("Inference-Header-Content-Length must be a length within the body")
    read = partial(_read, exchange, int(stated))
    # Numbers in binary are not copied, but strings are taken apart one by one.
    has_strings = exchange.body.find(b"BYTES", 0, min(int(stated), _SMALL)) >= 0
    is_quick = (len(exchange.body) if has_strings else int(stated)) < _SMALL
    request, feeds = read() if is_quick else await asyncio.to_thread(read)
    parameters, asked = request.parameters or core.Parameters(), request.outputs or []
    own = {x.name: x.parameters.binary_data for x in asked if x.parameters}

    def is_binary(name: str) -> bool:
        return parameters.binary_data_output if own.get(name) is None else bool(own[name])

    names = [each.name for each in asked]
    expansion = 1 if all(map(is_binary, names or [""])) else _JSON_EXPANSION
    results = await core.infer(served, feeds, names, parameters, exchange.claim, expansion)
    forms = {name: is_binary(name) for name in results}
    write = partial(_answer, InferenceResponse(served.name, core.VERSION, [], request.id), results)
    is_small = (
        sum(x.nbytes for n, x in results.items() if not forms[n] or x.dtype == object) < _SMALL
    )
    return write(forms) if is_small else await asyncio.to_thread(write, forms)


def _read(exchange: Exchange, length: int) -> tuple[InferenceRequest, dict[str, Array]]:
    claim, most = exchange.claim, exchange.catalogue.limits.body_bytes
    request: InferenceRequest = decode(exchange.body[:length], InferenceRequest, claim)
    rest = memoryview(exchange.body)[length:]

    def inputs() -> Iterator[tuple[str, Array]]:
        nonlocal rest
        for each in request.inputs:
            spec = tensors.checked_spec(each.name, each.datatype, each.shape, most)
            size = each.parameters.binary_data_size if each.parameters else None
            if (size is None) == (each.data is None):
                raise InputError(f"input {each.name!r} needs either data or a binary_data_size")
            if size is None:
                yield each.name, tensors.from_elements(spec, each.data or [])
            elif size > len(rest):
                raise InputError(f"the body ends within the bytes of input {each.name!r}")
            else:
                yield each.name, tensors.from_raw(spec, rest[:size], claim)
            each.data, rest = None, rest[size:] if size else rest

    feeds = core.by_name(inputs())
    if len(rest):
        raise InputError(f"the body has {len(rest):,} bytes past its last tensor")
    return request, feeds


def _answer(
    response: InferenceResponse, results: Mapping[str, Array], is_binary: Mapping[str, bool]
) -> Answer:
    appended: list[Buffer] = []
    for name, tensor in results.items():
        output = ResponseOutput(name, tensors.datatype_of(name, tensor.dtype), list(tensor.shape))
        if is_binary[name]:
            appended.append(tensors.to_raw(tensor))
            output.parameters = {"binary_data_size": len(appended[-1])}
        else:
            output.data = _listed(name, tensor.ravel())
        response.outputs.append(output)
    if not appended:
        return Answer.of(response)
    head = encode(response)
    return Answer([head, *appended], _BINARY, {_JSON_LENGTH: str(len(head))})


def _listed(name: str, flat: Array) -> msgspec.Raw:
    """A piece at a time, since Python's numbers take far more memory than their digits."""
    if kind(flat.dtype) == "f":
        flat = flat.astype(np.promote_types(flat.dtype, np.float32), copy=False)
        require_finite([flat], f"output {name!r}", ": ask for it as binary data")
    pieces = (encode(flat[at : at + _PIECE].tolist())[1:-1] for at in range(0, len(flat), _PIECE))
    return msgspec.Raw(b"[%b]" % b",".join(pieces))


async def server_metadata(exchange: Exchange) -> Answer:
    """Describes the server."""
    return Answer.of(core.ServerMetadata())


async def model_metadata(exchange: Exchange) -> Answer:
    """Describes a model's tensors. A size that varies is -1."""
    return Answer.of(core.describe(_served(exchange)))


async def model_config(exchange: Exchange) -> Answer:
    """The same, in the form of Triton's configuration."""
    found = core.describe(_served(exchange))

    def listed(described: list[core.TensorMetadata]) -> list[dict[str, Any]]:
        types = (f"TYPE_{x.datatype.replace('BYTES', 'STRING')}" for x in described)
        pairs = zip(described, types, strict=True)
        return [{"name": x.name, "data_type": name, "dims": x.shape} for x, name in pairs]

    config = {"name": found.name, "platform": found.platform, "max_batch_size": 0}
    return Answer.of(config | {"input": listed(found.inputs), "output": listed(found.outputs)})


async def model_ready(exchange: Exchange) -> Answer:
    """Succeeds once the model is warm."""
    return Answer.of(ModelReady(_served(exchange).name))


def _paths(ending: str) -> list[str]:
    return [f"/v2/models/{{model}}{part}{ending}" for part in ("", "/versions/{version}")]


OPERATIONS = (
    Operation(_paths("/infer"), infer, ERRORS, InferenceResponse, InferenceRequest, [_BINARY]),
    Operation(["/v2"], server_metadata, ERRORS, core.ServerMetadata),
    Operation(_paths(""), model_metadata, ERRORS, core.ModelMetadata),
    Operation(_paths("/config"), model_config, ERRORS, dict[str, Any]),
    Operation(_paths("/ready"), model_ready, ERRORS, ModelReady),
)

"""The protocol over gRPC, on the event loop that serves HTTP."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from http import HTTPStatus
from typing import Any

import grpc
import msgspec
from google.protobuf.message import DecodeError

from plait.ir import Array
from plait.serve.access import Access
from plait.serve.catalogue import Catalogue, Served
from plait.serve.http.operations import CLIENT_LEFT
from plait.serve.protocols.inference import core, tensors
from plait.serve.protocols.inference.messages import MESSAGES
from plait.serve.refusals import Refusal, as_refusal
from plait.serve.scheduling.memory import Claim
from plait.support.errors import InputError

_SERVICE = "inference.GRPCInferenceService"
_CODES = {
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
# Narrow integers share one field.
_FIELDS = {f"{sign}INT{bits}": f"{sign}INT" for sign in ("", "U") for bits in (8, 16, 32)}
_ELEMENT_BYTES = 40  # As Python holds a number.
_SMALL = 1 << 16


class RpcServer:
    """It must be made on the loop that it will run on."""

    def __init__(self, catalogue: Catalogue, access: Access) -> None:
        self._catalogue, self._access, limits = catalogue, access, catalogue.limits
        self._under_way, self._is_stopping = 0, False
        milliseconds = int(1000 * limits.client_seconds)
        settings = {
            "grpc.so_reuseport": 0,  # Or two servers would share the port, and each other's calls.
            "grpc.max_receive_message_length": min(limits.body_bytes, 2**31 - 1),
            "grpc.server_handshake_timeout_ms": milliseconds,
        }
        self._server = grpc.aio.server(options=list(settings.items()))
        flag = MESSAGES["Flag"]
        unary: dict[str, tuple[str, Callable[[Any], Any]]] = {
            "ServerLive": ("Empty", lambda _: flag(value=True)),
            "ServerReady": ("Empty", lambda _: flag(value=catalogue.is_ready)),
            "ModelReady": ("ModelRequest", self._is_ready),
            "ServerMetadata": (
                "Empty",
                lambda _: _message("ServerMetadata", core.ServerMetadata()),
            ),
            "ModelMetadata": ("ModelRequest", self._metadata),
            "ModelConfig": ("ModelRequest", self._config),
        }
        calls = {name: partial(_answered, *entry) for name, entry in unary.items()}
        handlers = {
            name: grpc.unary_unary_rpc_method_handler(self._guarded(name, call))
            for name, call in (calls | {"ModelInfer": self._infer}).items()
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        service = grpc.method_handlers_generic_handler(_SERVICE, handlers)
        self._server.add_generic_rpc_handlers([service])

    async def start(self, address: str) -> int:
        """Gives the port, or raises `RuntimeError`."""
        port: int = self._server.add_insecure_port(address)
        await self._server.start()
        return port

    async def stop(self, is_hurried: Callable[[], bool]) -> None:
        """Finish the requests under way. An open stream is not one, and would never end."""
        self._is_stopping = True
        while self._under_way and not is_hurried():
            await asyncio.sleep(0.05)
        await self._server.stop(0 if is_hurried() else 2)

    def _guarded(
        self, name: str, call: Callable[[bytes], Awaitable[Any]]
    ) -> Callable[[bytes, Any], Awaitable[bytes]]:
        async def handle(request: bytes, context: Any) -> bytes:
            try:
                if name not in ("ServerLive", "ServerReady"):
                    self._check_key(context)
                response: bytes = (await call(request)).SerializeToString()
            except Exception as error:
                await _abort(context, as_refusal(error))
            return response

        return handle

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        """Its requests run in their order. One that fails does not end it."""
        try:
            self._check_key(context)
        except Refusal as refusal:
            await _abort(context, refusal)
        async for request in requests:
            try:
                response = MESSAGES["StreamResponse"](infer_response=await self._infer(request))
            except Exception as error:
                response = MESSAGES["StreamResponse"](error_message=str(as_refusal(error)))
            yield response.SerializeToString()

    def _check_key(self, context: Any) -> None:
        self._access.check_key(dict(context.invocation_metadata()).get("authorization", ""))

    def _served(self, name: str, version: str) -> Served:
        if self._is_stopping:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")
        return core.require_version(self._catalogue.find(name), version)

    def _is_ready(self, request: Any) -> Any:
        try:
            return MESSAGES["Flag"](value=bool(self._served(request.name, request.version)))
        except Refusal:
            return MESSAGES["Flag"](value=False)

    def _metadata(self, request: Any) -> Any:
        return _message("ModelMetadata", core.describe(self._served(request.name, request.version)))

    def _config(self, request: Any) -> Any:
        found = core.describe(self._served(request.name, request.version))
        numbers = {name: number for number, name in enumerate(tensors.DTYPES, 1)}
        sides = {
            key: [{"name": x.name, "data_type": numbers[x.datatype], "dims": x.shape} for x in side]
            for key, side in (("input", found.inputs), ("output", found.outputs))
        }
        config = {"name": found.name, "platform": found.platform, **sides}
        return MESSAGES["ConfigResponse"](config=config)

    async def _infer(self, spelt: bytes) -> Any:
        catalogue, name, status = self._catalogue, "", CLIENT_LEFT
        self._under_way += 1
        try:
            with Claim(catalogue.memory) as claim:
                claim.add(3 * len(spelt))
                request = _parsed("InferRequest", spelt)
                name = (served := self._served(request.model_name, request.model_version)).name
                core.admit(served)
                read = partial(_feeds, request, catalogue.limits.body_bytes, claim)
                has_strings = any(each.datatype == "BYTES" for each in request.inputs)
                is_quick = len(spelt) < _SMALL or (request.raw_inputs and not has_strings)
                feeds = read() if is_quick else await asyncio.to_thread(read)
                names = [each.name for each in request.outputs]
                parameters = core.Parameters.of(_parameters(request.parameters))
                results = await core.infer(served, feeds, names, parameters, claim, expansion=2)
                response, status = _response(served.name, request.id, results), HTTPStatus.OK
                return response
        except Exception as error:
            status = (refusal := as_refusal(error)).status
            raise refusal from None
        finally:
            self._under_way -= 1
            catalogue.metrics.requests.labels(name, "ModelInfer", int(status)).inc()


async def _answered(kind: str, answer: Callable[[Any], Any], spelt: bytes) -> Any:
    return answer(_parsed(kind, spelt))


async def _abort(context: Any, refusal: Refusal) -> None:
    code = _CODES.get(refusal.status, grpc.StatusCode.INVALID_ARGUMENT)
    await context.abort(code, str(refusal)[:600], tuple(refusal.headers.items()))


def _parsed(kind: str, spelt: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(spelt)
    except DecodeError as error:
        raise InputError(f"the request is malformed: {error}") from None


def _message(kind: str, struct: msgspec.Struct) -> Any:
    return MESSAGES[kind](**msgspec.to_builtins(struct))


def _parameters(entries: Iterable[Any]) -> dict[str, Any]:
    return {entry.key: value for entry in entries for _, value in entry.value.ListFields()}


def _feeds(request: Any, most: int, claim: Claim) -> dict[str, Array]:
    if isinstance(request.id, bytes):
        raise InputError("the request's id is not UTF-8")
    raws = list(request.raw_inputs)
    if raws and (
        len(raws) != len(request.inputs) or any(x.contents.ByteSize() for x in request.inputs)
    ):
        raise InputError("raw_input_contents must hold all the inputs, or none")
    for each in (*request.inputs, *request.outputs):
        if unknown := _parameters(each.parameters):
            raise InputError(f"the parameter {min(unknown)!r} of {each.name!r} is not supported")

    def read(number: int, given: Any) -> tuple[str, Array]:
        spec = tensors.checked_spec(given.name, given.datatype, list(given.shape), most)
        if raws:
            return spec.name, tensors.from_raw(spec, raws[number], claim)
        if given.datatype in ("FP16", "BF16"):
            raise InputError(f"input {spec.name!r}: 16-bit floats need raw_input_contents")
        elements = getattr(given.contents, _FIELDS.get(given.datatype, given.datatype))
        claim.add(len(elements) * _ELEMENT_BYTES)
        return spec.name, tensors.from_elements(spec, list(elements))

    return core.by_name(read(*each) for each in enumerate(request.inputs))


def _response(model: str, request_id: str, results: dict[str, Array]) -> Any:
    response = MESSAGES["InferResponse"](
        model_name=model, model_version=core.VERSION, id=request_id
    )
    for name, tensor in results.items():
        datatype = tensors.datatype_of(name, tensor.dtype)
        response.outputs.add(name=name, datatype=datatype, shape=tensor.shape)
        response.raw_outputs.append(bytes(tensors.to_raw(tensor)))
    return response

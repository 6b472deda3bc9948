"""What REST and gRPC share: a model's description, and the meaning of a request."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from plait.ir import Array
from plait.runtime.inputs import TensorSpec
from plait.serve.catalogue import Served
from plait.serve.http.body import malformed
from plait.serve.protocols.inference.tensors import as_tensor, datatype_of
from plait.serve.refusals import Refusal
from plait.serve.scheduling.memory import Claim
from plait.serve.services.generation import GenerationService, gathered
from plait.serve.services.sequences import SequenceControl
from plait.support.errors import InputError

VERSION = "1"  # Of every model.
# A language model's tensors, under the names that Triton's backends give them.
_PROMPTS, _REPLIES = "text_input", "text_output"


class ServerMetadata(Struct):
    name: str = "plait"
    version: str = msgspec.field(default_factory=lambda: version("plait"))
    extensions: tuple[str, ...] = ("binary_tensor_data", "model_configuration", "sequence")


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    versions: tuple[str, ...] = (VERSION,)
    platform: str = "plait"


class Parameters(Struct, forbid_unknown_fields=True):
    binary_data_output: bool = False
    timeout: Annotated[int, Meta(ge=0, le=2**53)] = 0  # In microseconds.
    priority: Literal[0] = 0
    sequence_id: int | Annotated[str, Meta(max_length=128)] = 0
    sequence_start: bool = False
    sequence_end: bool = False
    # For a language model.
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> Parameters:
        with malformed():
            return msgspec.convert(given, Parameters)

    def choices(self) -> dict[str, Any]:
        names = self.__struct_fields__[self.__struct_fields__.index("max_tokens") :]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def sequence(self) -> SequenceControl | None:
        if not self.sequence_id and (self.sequence_start or self.sequence_end):
            raise InputError("sequence_start and sequence_end need a sequence_id")
        control = SequenceControl(self.sequence_id, self.sequence_start, self.sequence_end)
        return control if self.sequence_id else None


def require_version(served: Served, asked: str) -> Served:
    if asked not in ("", VERSION):
        raise Refusal(HTTPStatus.NOT_FOUND, f"model {served.name!r} has only version {VERSION}")
    return served


def admit(served: Served) -> None:
    """Refuse a request before its tensors are decoded, if it would be refused after."""
    if served.tensors:
        served.tensors.queue.scheduler.admit(served.tensors.queue, is_long=False)


def describe(served: Served) -> ModelMetadata:
    if not (service := served.tensors):
        prompts, replies = (TensorMetadata(name, "BYTES", [-1]) for name in (_PROMPTS, _REPLIES))
        return ModelMetadata(served.name, [prompts], [replies])

    def described(spec: TensorSpec, is_output: bool) -> TensorMetadata:
        if spec.kind != "tensor":
            return TensorMetadata(spec.name, "BYTES", [-1])
        # Where the batch is proven, a model takes any size there.
        batch = service.batch_axis(spec.name, is_output)
        sizes = enumerate((-1,) if spec.shape is None else spec.shape)
        shape = [n if isinstance(n, int) and axis != batch else -1 for axis, n in sizes]
        return TensorMetadata(spec.name, datatype_of(spec.name, spec.dtype), shape)

    inputs = [described(spec, False) for spec in service.model.inputs]
    return ModelMetadata(served.name, inputs, [described(x, True) for x in service.model.outputs])


def by_name(inputs: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    for name, tensor in inputs:
        if feeds.setdefault(name, tensor) is not tensor:
            raise InputError(f"input {name!r} is given twice")
    return feeds


async def infer(
    served: Served,
    feeds: dict[str, Array],
    outputs: Sequence[str],
    parameters: Parameters,
    claim: Claim,
    expansion: int = 1,
) -> dict[str, Array]:
    try:
        async with asyncio.timeout(parameters.timeout / 1e6 or None):
            if served.generation:
                return await _generate(served.generation, feeds, outputs, parameters, claim)
            if choices := parameters.choices():
                raise InputError(f"the parameter {min(choices)!r} is for language models")
            assert served.tensors
            sequence = parameters.sequence()
            results = await served.tensors.infer(feeds, outputs, sequence, claim, expansion)
    except TimeoutError:
        message = f"the request did not finish within its timeout of {parameters.timeout:,} µs"
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return {name: as_tensor(result) for name, result in results.items() if result is not None}


async def _generate(
    service: GenerationService,
    feeds: Mapping[str, Array],
    outputs: Sequence[str],
    parameters: Parameters,
    claim: Claim,
) -> dict[str, Array]:
    prompts = feeds.get(_PROMPTS)
    if len(feeds) != 1 or prompts is None or not prompts.dtype.hasobject or {*outputs} - {_REPLIES}:
        raise InputError(f"a language model takes {_PROMPTS!r} as BYTES, and gives {_REPLIES!r}")
    if parameters.sequence():
        raise InputError("a language model takes no sequence_id")
    replies = await service.open(prompts.ravel().tolist(), 1, parameters.choices(), claim)
    texts = [reply.text for reply in await gathered(replies)]
    return {_REPLIES: np.array(texts, object).reshape(prompts.shape)}

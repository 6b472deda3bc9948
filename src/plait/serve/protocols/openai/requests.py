"""Requests for completions, and the arguments of `Generator.stream` that they stand for."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from plait.support.errors import InputError

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
# Each token's text is compared with them all.
Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False
    include_obfuscation: bool | None = False


class JsonSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] = {}
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationRequest(Struct, kw_only=True):
    model: str | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] = []
    # As vLLM and llama.cpp have them.
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False

    def choices(self) -> dict[str, Any]:
        names = GenerationRequest.__struct_fields__
        given = {name: getattr(self, name) for name in names[names.index("max_tokens") :]}
        if self.stream_options and self.stream_options.include_obfuscation:
            raise InputError("include_obfuscation is not supported")
        return given | {"top_k": self.top_k and max(self.top_k, 0), "schema": self._schema()}

    def _schema(self) -> dict[str, Any] | None:
        form = self.response_format or ResponseFormat("text")
        if (form.type == "json_schema") != bool(form.json_schema):
            raise InputError("response_format has a json_schema if, and only if, that is its type")
        if form.json_schema:
            return form.json_schema.schema | {
                "x-guidance": {"lenient": not form.json_schema.strict}
            }
        return {"type": "object"} if form.type == "json_object" else None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = 16
    echo: bool = False

    def prompts(self) -> list[Any]:
        given = self.prompt
        is_one = isinstance(given, str) or (given and all(isinstance(x, int) for x in given))
        prompts = [given] if is_one else list(given)
        if self.echo and not all(isinstance(each, str) for each in prompts):
            raise InputError("echo needs prompts that are texts")
        return prompts


class TextPart(Struct):
    type: Literal["text"]
    text: str


class FunctionCall(Struct):
    name: str
    arguments: str


class MessageToolCall(Struct):
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


class Message(Struct, omit_defaults=True):
    """Clients send replies back with further fields of their own, which are left out."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class Function(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, forbid_unknown_fields=True):
    type: Literal["function"]
    function: Function


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = msgspec.to_builtins(self.messages)
        for message in messages:
            message["role"] = message["role"].replace("developer", "system")
            if message["role"] == "assistant":
                message.setdefault("content", "")
            if isinstance(parts := message.get("content"), list):
                message["content"] = "\n".join(part["text"] for part in parts)
        return messages

    def choices(self) -> dict[str, Any]:
        limits = filter(None, (self.max_tokens, self.max_completion_tokens))
        return super().choices() | {
            "max_tokens": min(limits, default=None),
            "tools": msgspec.to_builtins(self.tools),
            "tool_choice": msgspec.to_builtins(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_arguments": self.chat_template_kwargs,
        }

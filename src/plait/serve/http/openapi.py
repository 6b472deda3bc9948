"""The OpenAPI document, from the table of operations and the types that they decode."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from plait.serve.http.answers import JSON
from plait.serve.http.operations import Operation


def document(
    operations: Sequence[Operation], models: Sequence[str], has_key: bool, root: str
) -> dict[str, Any]:
    kinds = {x for op in operations for x in (op.request, op.response, op.errors.schema) if x}
    ordered = sorted(kinds, key=repr)
    schemas, named = msgspec.json.schema_components(
        ordered, ref_template="#/components/schemas/{name}", schema_hook=lambda _: {}
    )
    content = {x: {JSON: {"schema": schema}} for x, schema in zip(ordered, schemas, strict=True)}
    for schema in named.values():
        if "model" in schema.get("properties", ()):
            schema["properties"]["model"]["examples"] = list(models)

    def described(operation: Operation, path: str) -> dict[str, Any]:
        others: dict[str, Any] = {each: {} for each in operation.other_media}
        media = content.get(operation.response, {}) | others
        refusal = {"description": "Why not.", "content": content[operation.errors.schema]}
        choices = {"model": list(models), "version": ["1"]}
        entry: dict[str, Any] = {
            "summary": inspect.getdoc(operation.handler),
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"enum": choices[name]}}
                for name in re.findall(r"{(\w+)", path)
            ],
            "responses": {"200": {"description": "Done.", "content": media}, "default": refusal},
            "security": [{"key": []}] if has_key and operation.needs_key else [],
        }
        if operation.request:
            entry["requestBody"] = {"required": True, "content": content[operation.request]}
        return {operation.method.lower(): entry}

    paths = {x.replace(":path", ""): described(op, x) for op in operations for x in op.paths}
    key = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Plait", "version": version("plait")},
        "servers": [{"url": root or "/"}],
        "paths": paths,
        "components": {"schemas": named, "securitySchemes": key},
    }

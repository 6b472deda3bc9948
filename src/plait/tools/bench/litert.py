"""LiteRT as a peer and as an oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from plait.ir import Array
from plait.support.real_litert import LITERT

DISTRIBUTION = "ai-edge-litert"


def prepare(
    path: Path, feeds: Mapping[str, Array], threads: int, signature: str | None, is_plain: bool
) -> Callable[[], dict[str, Array]]:
    """A call that sets the inputs, invokes and gets the outputs: with XNNPACK, unless plain."""
    interpreter = _interpreter(path, threads, is_plain)
    if signature is not None and len(interpreter.get_signature_list()) > 1:
        runner = interpreter.get_signature_runner(signature)
        return lambda: dict(runner(**feeds))

    inputs, outputs = _places(interpreter)
    for name, array in feeds.items():
        if tuple(inputs[name]["shape"]) != array.shape:
            interpreter.resize_tensor_input(inputs[name]["index"], array.shape)
    interpreter.allocate_tensors()
    given = [(inputs[name]["index"], array) for name, array in feeds.items()]
    wanted = [(name, details["index"]) for name, details in outputs.items()]

    def call() -> dict[str, Array]:
        for index, array in given:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in wanted}

    return call


def _interpreter(path: Path, threads: int, is_plain: bool) -> Any:
    litert = LITERT.load("interpreter")
    kernels = litert.OpResolverType.BUILTIN_REF if is_plain else litert.OpResolverType.AUTO
    return litert.Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)


def _places(interpreter: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The details of the inputs and of the outputs, by the names that Plait gives them."""
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    if not (signatures := interpreter.get_signature_list()):
        return _named(inputs, {}), _named(outputs, {})
    runner = interpreter.get_signature_runner(*signatures)
    return _named(inputs, runner.get_input_details()), _named(outputs, runner.get_output_details())


def _named(tensors: list[Any], in_signature: dict[str, Any]) -> dict[str, Any]:
    covered = {each["index"] for each in in_signature.values()}
    return in_signature | {each["name"]: each for each in tensors if each["index"] not in covered}

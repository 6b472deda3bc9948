"""`plait.load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from plait.backends.watch import UNWATCHED, Watch
from plait.errors import InputError, PlaitError
from plait.options import Options, allowed_threads
from plait.runtime.inputs import TensorSpec
from plait.runtime.program import Program

if TYPE_CHECKING:
    import onnx


def load(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    backends: Iterable[str] = ("cpu",),
    strict: bool = False,
    threads: int | None = None,
) -> Model:
    """Read and compile a model.

    Args:
        source: A path, a file's content, a `ModelProto`, or `"hf://org/repo[@revision][/file]"`.
        backends: In order of preference. What none of them takes runs on `"reference"`, with a
            warning that lists the nodes.
        strict: Make that warning an `UnsupportedError`.
        threads: CPU threads. By default, what the affinity mask and the cgroup quota allow.
    """
    # Imported here, because they bring in onnx and LLVM, which are slow to load.
    from plait.compiler import compile_module
    from plait.formats import hub
    from plait.formats.onnx import import_model

    threads = allowed_threads() if threads is None else threads
    options = Options(_names(backends, "backends"), strict, threads)
    if isinstance(source, str) and hub.is_address(source):
        source = hub.fetch_model(source)
    return Model(compile_module(import_model(source), options))


class Model:
    """A compiled model, made by `plait.load`. Any number of threads may call it at once."""

    def __init__(self, program: Program) -> None:
        self._program: Program | None = program
        self._inputs = program.inputs
        self._outputs = program.outputs
        self._input_names = [spec.name for spec in program.inputs]
        self._output_names = [spec.name for spec in program.outputs]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    def run(
        self,
        feeds: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run the model, and return all its outputs in its own order, or `outputs` in theirs.

        A call that lasts more than `timeout` seconds is stopped with a `DeadlineError`.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InputError(f"timeout must be a number of seconds, found {timeout!r}")
        watch = UNWATCHED if timeout is None else Watch(timeout)
        wanted = None if outputs is None else _names(outputs, "outputs")
        for name in wanted or ():
            if name not in self._output_names:
                raise InputError(f"there is no output {name!r}; the model has {self._output_names}")
        results = dict(zip(self._output_names, self._run(feeds, watch), strict=True))
        return results if wanted is None else {name: results[name] for name in wanted}

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run on inputs given by position or by name. Gives one array, or a tuple of several."""
        if len(inputs) > len(self._inputs):
            raise InputError(f"found {len(inputs)} inputs; the model takes {self._input_names}")
        feeds = dict(zip(self._input_names, inputs, strict=False))
        if twice := feeds.keys() & named.keys():
            raise InputError(f"input {min(twice)!r} was given both by position and by name")
        results = self._run(feeds | named)
        return results[0] if len(results) == 1 else tuple(results)

    def warmup(self, feeds: Mapping[str, Any]) -> None:
        """Return once the plan for these shapes is ready and its memory has been touched."""
        self._run(feeds)

    def close(self) -> None:
        """Release the code, weights and arenas. Calls already under way still finish."""
        self._program = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, feeds: Mapping[str, Any], watch: Watch = UNWATCHED) -> list[Any]:
        program = self._program
        if program is None:
            raise PlaitError("the model is closed")
        return program.run(feeds, watch)


def _names(given: Iterable[str], option: str) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(given) if several else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} must be a name or a list of names, found {given!r}")
    return tuple(map(str, names))

"""`plait.load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from plait.backends.watch import UNWATCHED, Watch
from plait.errors import InputError, PlaitError
from plait.options import Options, allowed_threads, cache_folder
from plait.origin import Origin
from plait.reports import Explanation, Profile
from plait.runtime.inputs import TensorSpec
from plait.runtime.program import Program

if TYPE_CHECKING:
    import onnx


def load(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    backends: Iterable[str] = ("cpu",),
    strict: bool = False,
    placement: str = "priority",
    pin: Mapping[str, str] | None = None,
    executor: str | None = None,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | bool | None = None,
) -> Model:
    """Read and compile a model.

    Args:
        source: A path, a file's content, a `ModelProto`, or `"hf://org/repo[@revision][/file]"`.
        backends: In order of preference. What none of them takes runs on `"reference"`, with a
            warning that lists the nodes.
        strict: Make that warning an `UnsupportedError`, and a failure to compile an error too.
        placement: `"priority"` follows the order of `backends`. `"measured"` times them, at the
            first call and at each warm-up.
        pin: The backend for a node's name, or for an op type.
        executor: `"linear"`, `"dataflow"` or `"parallel"`. By default Plait chooses.
        threads: CPU threads. By default, what the affinity mask and the cgroup quota allow.
        cache_dir: By default `PLAIT_CACHE_DIR`, or the user's cache folder. `False` keeps nothing.
    """
    options = Options(
        backends=_names(backends, "backends"),
        strict=strict,
        threads=allowed_threads() if threads is None else threads,
        placement=placement,
        pin={} if pin is None else pin,
        executor=executor,
        cache_dir=cache_folder(cache_dir),
    )
    origin = Origin(source, options)
    return Model(origin.compile(), origin)


class Model:
    """A compiled model, made by `plait.load`. Any number of threads may call it at once."""

    def __init__(self, program: Program, origin: Origin | None = None) -> None:
        self._program: Program | None = program
        self._origin = origin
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
        """Return once the fastest plan for these shapes is ready."""
        self._open().warm_up(feeds)

    def explain(self, feeds: Mapping[str, Any]) -> Explanation:
        """What runs where for these inputs, and why. It runs the model."""
        return Explanation(self._open().trace(feeds))

    def profile(
        self,
        feeds: Mapping[str, Any],
        *,
        on_tensor: Callable[[str, Any], object] | None = None,
        tensors: Iterable[str] | None = None,
    ) -> Profile:
        """The times and the memory of one call.

        `on_tensor` receives the name and the value of each of `tensors`: by default, of every
        result of a node in the model's outermost graph. They come from a call of their own, since
        keeping a tensor undoes the fusions around it.
        """
        if tensors is not None and on_tensor is None:
            raise InputError("tensors needs a function to receive them: pass on_tensor too")
        origin, profile = self._origin, Profile(self._open().trace(feeds))
        if on_tensor:
            assert origin
            wanted = None if tensors is None else _names(tensors, "tensors")
            for name, value in origin.tensors(wanted, feeds):
                on_tensor(name, value)
        return profile

    def close(self) -> None:
        """Release the code, weights and arenas. Calls already under way still finish."""
        self._program = self._origin = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, feeds: Mapping[str, Any], watch: Watch = UNWATCHED) -> list[Any]:
        return self._open().run(feeds, watch)

    def _open(self) -> Program:
        program = self._program
        if program is None:
            raise PlaitError("the model is closed")
        return program


def _names(given: Iterable[str], option: str) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(given) if several else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} must be a name or a list of names, found {given!r}")
    return tuple(map(str, names))

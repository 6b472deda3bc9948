"""`InferenceSession`: a compiled program behind ONNX Runtime's calling conventions."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from plait.ort.binding import IOBinding
from plait.ort.description import ModelMetadata, NodeArg, metadata_of, node_arg, output_arg
from plait.ort.optimised_file import write_optimised_file
from plait.ort.options import RunOptions, SessionOptions
from plait.ort.profiling import Profiler
from plait.ort.providers import CPU, ProviderOptions, Providers, check_providers
from plait.ort.values import OrtValue, content_of
from plait.support.call_context import UNLIMITED, CallContext
from plait.support.errors import InputError, PlaitError


class FeedError(InputError, ValueError):
    """ONNX Runtime raises a `ValueError` for some bad feeds, and its own type for the others."""


class InferenceSession:
    """Any number of threads may call one session at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **tuning: Any,
    ) -> None:
        """`tuning`, such as `disabled_optimizers`, only shapes `optimized_model_filepath`."""
        # Imported here, because it brings in onnx, which is slow to load.
        from plait.ort.loading import load

        if not isinstance(sess_options, SessionOptions | None):
            found = f"{type(sess_options).__module__}.{type(sess_options).__name__}"
            raise InputError(f"sess_options must be a plait.ort.SessionOptions, found {found}")
        check_providers(providers, provider_options)
        options = sess_options or SessionOptions()
        model, self.__variants = load(path_or_bytes, options)
        prefix = options.profile_file_prefix
        self.__profiler = Profiler(prefix) if options.enable_profiling else None
        if options.optimized_model_filepath:
            write_optimised_file(path_or_bytes, options, tuning)

        inputs = {info.name: info.type for info in model.graph.input}
        interface = self.__variants.declared.interface
        self.__inputs = [node_arg(inputs[spec.name], spec) for spec in interface.inputs]
        self.__defaults = [node_arg(inputs[spec.name], spec) for spec in interface.defaults]
        specs = {spec.name: spec for spec in interface.outputs}
        # A file may list an output twice, and the program gives it once.
        self.__every = tuple(info.name for info in model.graph.output)
        self.__outputs = [
            output_arg(info.type, specs[info.name], self.__inputs) for info in model.graph.output
        ]
        self.__metadata = metadata_of(model)

        # Libraries read these, private though they are. The others are mangled, so that
        # subclasses, which were written for another base, cannot clash with them.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options, self._model_meta = options, self.__metadata
        self._inputs_meta, self._outputs_meta = list(self.__inputs), list(self.__outputs)
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs that are named, or with `None` or `[]` all of them."""
        context = UNLIMITED if run_options is None else _context(run_options)
        if isinstance(input_feed, Mapping):
            input_feed = {name: content_of(value) for name, value in input_feed.items()}
        wanted = tuple(output_names or self.__every)
        try:
            if profiler := self.__profiler:
                with profiler.watching(context) as watched:
                    return self.__variants.run(input_feed, watched, wanted)
            return self.__variants.run(input_feed, context, wanted)
        except InputError as error:
            raise FeedError(*error.args) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.__run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(results, user_data, error)` on another thread. The error may be ""."""

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                results = self.__run(output_names, feeds, run_options)
            except PlaitError as error:
                callback([], user_data, str(error))
            else:
                callback(results, user_data, "")

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(partial(self.__run, run_options=run_options))

    # A subclass's `run` may take other arguments, or call one of the methods above.
    __run = run

    def get_inputs(self) -> list[NodeArg]:
        return list(self.__inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self.__outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self.__defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self.__metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """With one provider, there is none to fall back to."""

    def disable_fallback(self) -> None:
        """With one provider, there is none to fall back to."""

    def end_profiling(self) -> str:
        """The profile's file, or "" if none is being made. Later calls are not recorded."""
        profiler, self.__profiler = self.__profiler, None
        return profiler.write() if profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        return self.__profiler.start_ns if self.__profiler else 0


def _context(options: RunOptions) -> CallContext:
    context = CallContext(cancelled=lambda: options.terminate)
    context.check()  # A short call might finish without looking.
    return context

"""The settings of sessions and of calls.

Most tune ONNX Runtime's own machinery and cannot change a result, so they are only stored.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from plait.ir import Array
from plait.ort.values import OrtValue
from plait.support.errors import InputError, UnsupportedError


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class MissingEntryError(InputError, RuntimeError):
    """Callers catch a `RuntimeError` to learn that a key has not been set."""


@dataclass
class Edits:
    """What the options change in the model itself, before it is compiled."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    external: set[str] = field(default_factory=set)  # The weights that stand for external data.


# With slots, a misspelt setting is an error, as it is in ONNX Runtime.
@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _edits: Edits = field(default_factory=Edits, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._edits.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._edits.sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._edits.weights[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise InputError(f"found {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._edits.external.update(names)

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        raise UnsupportedError(f"Plait cannot load custom operators, such as {os.fspath(path)!r}")


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    """Setting `terminate`, from any thread, stops the calls that were given these options."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        raise UnsupportedError("Plait cannot apply LoRA adapters: merge them into the weights")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise MissingEntryError(f"there is no configuration entry {key!r}")
    return entries[key]

"""`IOBinding`: inputs and outputs that stay attached to a session between calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from plait.ir import Array
from plait.ort.description import NodeArg
from plait.ort.providers import check_device
from plait.ort.values import OrtValue, array_at, content_of, outline
from plait.support.errors import InputError


class Described(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...


class IOBinding:
    """Inputs are read in place at each call. Results are copied into the memory bound to them."""

    def __init__(self, session: Described) -> None:
        self._names = {
            "input": [each.name for each in session.get_inputs()],
            "output": [each.name for each in session.get_outputs()],
        }
        self._inputs: dict[str, Any] = {}
        # None where each call is to allocate the result.
        self._targets: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[self._known("input", name)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, content_of(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[self._known("output", name)] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        if buffer_ptr is None:
            self._targets[self._known("output", name)] = None
            self._results.pop(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r}: a buffer needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, element_type, shape)))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if pending := [name for name in self._targets if name not in self._results]:
            raise InputError(f"output {pending[0]!r} has no value yet: call run_with_iobinding")
        return [self._results[name] for name in self._targets]

    def copy_outputs_to_cpu(self) -> list[Any]:
        contents = map(content_of, self.get_outputs())
        return [each.copy() if isinstance(each, np.ndarray) else each for each in contents]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Host memory is always up to date."""

    def synchronize_outputs(self) -> None:
        """Host memory is always up to date."""

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._targets:
            raise InputError(f"no output is bound: bind some of {self._names['output']}")
        results = run(list(self._targets), self._inputs)
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if target is None:
                self._results[name] = OrtValue(result)
            elif (bound := outline(target.numpy())) != outline(result):
                raise InputError(f"output {name!r} is {outline(result)}, but is bound to {bound}")
            else:
                target.numpy()[...] = result

    def _known(self, role: str, name: str) -> str:
        if name not in self._names[role]:
            raise InputError(f"there is no {role} {name!r}; the model has {self._names[role]}")
        return name

"""A user's function inside a dataset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

from plait.support.errors import InputError

_OUTLINED = 64


class Function:
    """It pickles even if it is a lambda, or was defined in `__main__`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        if not callable(call):
            raise InputError(f"expected a function, found {type(call).__name__}")
        self.call = named = call
        bound: list[str] = []
        while isinstance(named, partial):
            bound += map(outline, named.args)
            bound += (f"{key}={outline(value)}" for key, value in named.keywords.items())
            named = named.func
        name = getattr(named, "__name__", type(named).__name__)
        self.name = ", ".join([name, *(text[:40] for text in bound)])

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(self.call),)


def outline(value: Any, opened: type = dict) -> str:
    """Only what is the same in every process: other objects' texts hold their addresses.

    Mappings of the type `opened` show their entries.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value).flat[:_OUTLINED].tolist()
    if isinstance(value, Mapping) and isinstance(value, opened):
        value = list(islice(value.items(), _OUTLINED))
    if isinstance(value, list | tuple):
        return f"[{', '.join(outline(item, opened) for item in value[:_OUTLINED])}]"
    is_plain = isinstance(value, str | bytes | int | float | PurePath | None)
    return str(value)[:1000] if is_plain else type(value).__name__


def _unpickled(content: bytes) -> Function:
    import cloudpickle

    return Function(cloudpickle.loads(content))

"""A user's function inside a dataset."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from plait.errors import InputError


class Function:
    """It pickles even if it is a lambda, or was defined in `__main__`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        if not callable(call):
            raise InputError(f"expected a function, found {type(call).__name__}")
        self.call = named = call
        while isinstance(named, partial):
            named = named.func
        self.name: str = getattr(named, "__name__", type(named).__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(self.call),)


def _unpickled(content: bytes) -> Function:
    import cloudpickle

    return Function(cloudpickle.loads(content))

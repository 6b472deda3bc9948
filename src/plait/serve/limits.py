"""How much one request, and all of them together, may ask of a server."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from numbers import Real

from plait.support.errors import InputError
from plait.support.limits import memory_limit


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 64 << 20  # As it is sent, and once it is decompressed.
    texts: int = 65_536  # In one request.
    # No request is taken that would wait longer for its first turn,
    wait_seconds: float = 10
    # and no long list or prompt while its model has this much work ahead.
    backlog_seconds: float = 120
    # Of the bodies and the results of all requests under way.
    memory_bytes: int = field(default_factory=lambda: min(2 << 30, memory_limit() // 4))
    client_seconds: float = 30  # For a client to send its request, or to read more of the answer.
    sequences: int = 1024  # That a stateful model keeps.
    sequence_seconds: float = 300  # After which an idle one is forgotten.

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise InputError(f"the limit {each.name} must be positive, found {value!r}")

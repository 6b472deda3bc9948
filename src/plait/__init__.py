"""Plait: neural-network inference on generated vector code."""

from plait.errors import (
    BackendError,
    DeadlineError,
    InputError,
    ModelError,
    PlaitError,
    UnsupportedError,
)
from plait.model import Model, load
from plait.runtime.inputs import TensorSpec

__all__ = [
    "BackendError",
    "DeadlineError",
    "InputError",
    "Model",
    "ModelError",
    "PlaitError",
    "TensorSpec",
    "UnsupportedError",
    "load",
]

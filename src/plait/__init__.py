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
from plait.reports import Explanation, Profile
from plait.runtime.inputs import TensorSpec

__all__ = [
    "BackendError",
    "DeadlineError",
    "Explanation",
    "InputError",
    "Model",
    "ModelError",
    "PlaitError",
    "Profile",
    "TensorSpec",
    "UnsupportedError",
    "load",
]

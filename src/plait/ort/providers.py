"""Execution providers. Plait's CPU backend answers to the name of ONNX Runtime's."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from plait.support.errors import InputError, UnsupportedError

CPU = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def check_providers(providers: Providers, options: ProviderOptions) -> None:
    """One that is not available only warns, since callers list a GPU first in case there is one."""
    if not providers:
        return
    if options and len(options) != len(providers):
        raise InputError(f"found {len(providers)} providers, but options for {len(options)}")
    for provider in [providers] if isinstance(providers, str) else providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != CPU:
                    message = f"the provider {name!r} is not available in Plait: using {CPU!r}"
                    warnings.warn(message, stacklevel=3)
            case _:
                raise InputError(f"expected a provider's name or (name, dict), found {provider!r}")


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UnsupportedError(f"there is no device {device_type!r}: tensors live on 'cpu'")

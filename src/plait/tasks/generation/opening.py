"""Opens a `Generator` from checked options, as the commands hold them."""

from __future__ import annotations

from plait.support.errors import InputError
from plait.support.options import Options
from plait.tasks.generator import Generator

_PASSED = "backends", "strict", "placement", "pin", "executor", "precision", "threads"
_REFUSED = "signature", "batch_size", "batch_axes", "workers"


def check_options(options: Options) -> None:
    for name in _REFUSED:
        if getattr(options, name) != getattr(Options, name):
            raise InputError(f"`{name}=` does not apply to generating text")


def open_generator(source: str, options: Options) -> Generator:
    check_options(options)
    passed = {name: getattr(options, name) for name in _PASSED}
    return Generator(source, **passed, cache_dir=options.cache_dir or False)

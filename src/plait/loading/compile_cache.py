"""Takes a model's program from the cache, or compiles it and puts it there."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from plait.backends.packed_weights import saved_by
from plait.backends.registry import is_built_in, start
from plait.ir import Module, dims
from plait.ir.printer import dumping
from plait.ir.variant import DECLARED, Variant
from plait.loading import program_file
from plait.loading.serialisation import Supplied, Unstorable
from plait.runtime.program import Program
from plait.support.cache_folder import Folder, key_of
from plait.support.code_digest import code_digest
from plait.support.errors import warn
from plait.support.host_memory import return_freed_memory
from plait.support.interrupts import reraise_interrupt
from plait.support.options import Options

logger = logging.getLogger("plait.cache")


class Obtained(NamedTuple):
    program: Program
    path: Path | None  # In the cache.
    is_new: bool = True
    trouble: str = ""  # Why it is not in the cache.
    size: int = 0  # In the cache, with its weights.


def mapped(obtain_once: Callable[[], Obtained]) -> Program:
    """With its weights mapped from the cache, and so shared with other programs and processes."""
    obtained = obtain_once()
    if obtained.is_new and obtained.path:
        obtained = obtain_once()
    return obtained.program


def obtain(
    digest: str,
    read: Callable[[], Module],
    folder: Path | None,
    options: Options,
    variant: Variant = DECLARED,
) -> Obtained:
    """`read` imports a `variant` of the model of this `digest`. `folder` has its external data."""
    names = sorted({*options.backends, *options.pin.values()})
    others = [name for name in names if not is_built_in(name)]
    trouble = f"the code of the backend {others[0]!r} may change unnoticed" if others else ""
    trouble = trouble if digest else "its content cannot be hashed"
    if options.cache_dir and not code_digest():
        trouble = "Plait's source is not on disk as it was imported"
    root = None if trouble else options.cache_dir
    cache = Folder(root, options.is_model_public) if root else None
    supplied: Supplied = {Options: options, Path: folder}
    if cache:
        versions = [start(name, options).version for name in names]
        key = key_of(digest, variant, options.compiled_in, versions, code_digest())
        if not dumping() and (stored := program_file.fetch(cache, key, supplied)):
            (program, warnings, mark), size = stored
            dims.skip_fresh(mark)
            for warning in warnings:
                warn(warning)
            return Obtained(program, cache.path("programs", key), is_new=False, size=size)

    # Imported here, because a start from the cache does not need it.
    from plait.compiler.pipeline import compile_module

    with saved_by(partial(program_file.store_ahead, cache) if cache else None):
        program, warnings, has_failures = compile_module(read(), options)
    return_freed_memory()
    if has_failures:
        trouble = "a cluster failed to compile, and may not the next time"
    elif cache:
        try:
            size = program_file.store(cache, key, (program, warnings, dims.fresh_mark()), supplied)
            return Obtained(program, cache.path("programs", key), size=size)
        except (OSError, Unstorable, RecursionError) as error:
            reraise_interrupt(error)
            trouble = str(error)
    logger.debug("not cached: %s", trouble or "the cache is off")
    return Obtained(program, None, trouble=trouble)

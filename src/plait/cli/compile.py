"""`plait compile`: fills the cache, so that later loads start at once."""

from __future__ import annotations

import time

from plait.cli import flags
from plait.cli.messages import say
from plait.loading.model_source import ModelSource
from plait.support.errors import BackendError
from plait.support.options import Options
from plait.support.text_tables import size


def compile_model(options: Options, model: flags.Source, shape: flags.Shape = None) -> None:
    """Compile a model into the cache. With --shape, also check that it takes those sizes."""
    started = time.perf_counter()
    origin = ModelSource.of(model, options)
    program, path, is_new, trouble, total = origin.obtain()
    if not path:
        raise BackendError(f"the model compiles, but cannot be cached: {trouble}")
    origin.obtain()  # A start verifies the weights, which other users could not record.
    if shape:
        # Imported here, because it brings in the ops, which are slow to load.
        from plait.tools.sample_inputs import feeds_for, variant_for

        feeds = feeds_for(module := origin.read(), shape, None)
        if (variant := variant_for(module, feeds)).renamed:
            program = origin.varied(variant, program.interface).obtain().program
        if options.placement == "measured":
            program.warm_up(feeds)
        program.check(feeds)
    seconds = time.perf_counter() - started
    outcome = f"Compiled in {seconds:.1f} s" if is_new else "Already compiled"
    say(f"{outcome}: {path} ({size(total)} with its weights).")

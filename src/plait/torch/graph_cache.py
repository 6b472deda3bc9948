"""Keeps spliced graphs by the digest of what Dynamo captured, so that a restart traces nothing.

An entry does not depend on the weights' values. Those are in the keys of its pieces' programs.
"""

from __future__ import annotations

import logging

from plait.backends.registry import is_built_in, start
from plait.ir import dims
from plait.loading import program_file
from plait.loading.serialisation import Unstorable
from plait.support.cache_folder import Folder, key_of
from plait.support.code_digest import code_digest
from plait.support.interrupts import reraise_interrupt
from plait.support.options import Options
from plait.torch.captured import Captured
from plait.torch.guards import AddedGuards
from plait.torch.spec import Unusual
from plait.torch.spliced import Spliced

logger = logging.getLogger("plait.cache")

_MOST_VARIANTS = 8  # As many graphs as Dynamo keeps of one function.


class CacheEntry:
    """Where tracing adds guards, it has a numbered variant for each way in which they went."""

    def __init__(self, captured: Captured, options: Options) -> None:
        self._guards, self._folder = captured.guards, None
        names = sorted({*options.backends, *options.pin.values()})
        if options.cache_dir and code_digest() and all(map(is_built_in, names)):
            self._folder = Folder(options.cache_dir)
            versions = [start(name, options).version for name in names]
            choices = options.compiled_in, options.freezing
            self._stem = key_of(captured.digest, choices, versions, code_digest())

    def fetch(self) -> Spliced | None:
        if not self._folder:
            return None
        for variant in range(_MOST_VARIANTS):
            self._key = key_of(self._stem, variant)
            if not (stored := program_file.fetch(self._folder, self._key, {})):
                break
            content: tuple[Spliced, AddedGuards, int] = stored[0]
            spliced, guards, mark = content
            if self._guards.adopt(guards):
                dims.skip_fresh(mark)
                return spliced
        return None

    def store(self, spliced: Spliced) -> None:
        """As the variant that `fetch` last looked for."""
        if not self._folder:
            return
        try:
            content = spliced, self._guards.added(), dims.fresh_mark()
            program_file.store(self._folder, self._key, content, {})
        except (OSError, Unstorable, Unusual) as error:
            reraise_interrupt(error)
            logger.debug("not cached: %s", error)

"""What every importer does around its lowerings: finding them, and naming the node that fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pkgutil import iter_modules

from plait.ir import Sources, describe
from plait.ops import Builder
from plait.support.errors import PlaitError


def import_families(package: str) -> None:
    """Each of the package's modules enters its lowerings in the table as it is imported."""
    for module in iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


@contextmanager
def lowering_node(b: Builder, sources: Sources) -> Iterator[None]:
    """Inside, operators build with `b`, and ops and errors are attributed to `sources`."""
    b.sources = sources
    try:
        with b.active():
            yield
    except PlaitError as error:
        if str(error).startswith("node "):
            raise
        raise type(error)(f"{describe(sources)}: {error}") from None

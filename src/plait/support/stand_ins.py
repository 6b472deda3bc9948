"""Gives a module of Plait another package's name, in this process and in those that it starts.

Plait may still need the real package, as a delegate or an oracle. Both import their own parts by
that name, so each has a set of entries for `sys.modules`. The real package's are in place only
while it is being imported.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType

# The folder, beside a stand-in's code, whose modules install it when a child process imports them.
_PATH_ENTRY = "path_entry"


class RealPackage:
    def __init__(self, name: str, is_shared: Callable[[str], bool]) -> None:
        """A submodule that `is_shared` is the real one under either package, and is loaded once."""
        self.name, self._is_shared = name, is_shared
        self._lock = threading.RLock()
        self._displaced: dict[str, ModuleType] | None = None  # Its entries, once it has been.

    def load(self, submodule: str = "") -> ModuleType:
        name = f"{self.name}.{submodule}" if submodule else self.name
        if self._displaced is None:
            # In a child process, this very import may put the stand-in in place.
            module = importlib.import_module(name)
            if self._displaced is None:
                return module
        with self._lock:
            if name in self._displaced:
                return self._displaced[name]
            stand_ins = self._swap(self._displaced)
            try:
                if self.name not in sys.modules:
                    self._import()
                module = importlib.import_module(name)
                self._displaced = self._swap({})
                return module
            finally:
                self._swap(stand_ins)

    def is_installed(self) -> bool:
        return self._spec() is not None

    def folders(self) -> list[str]:
        """Its `__path__`, which is found without importing it."""
        spec = self._spec()
        return list(spec.submodule_search_locations or ()) if spec else []

    def displace(self, stand_ins: Mapping[str, ModuleType], home: Path) -> None:
        """From now on, importing it gives these modules. `home` is the folder of their code."""
        with self._lock:
            previous = self._swap(stand_ins)
            if self._displaced is None:
                self._displaced = previous
                sys.meta_path.append(_Metadata(self.name, stand_ins[self.name].__version__, home))
        self._pass_on_to_children(str(home / _PATH_ENTRY))

    def _pass_on_to_children(self, entry: str) -> None:
        """`multiprocessing` and joblib hand on `sys.path`. Any other child has the environment."""
        rivals = [i for i, x in enumerate(sys.path) if os.path.isdir(os.path.join(x, self.name))]
        # No earlier than it must be, since programs take the first entry for their own folder.
        if entry not in sys.path[: (place := min(rivals, default=len(sys.path)))]:
            sys.path.insert(place, entry)
        inherited = os.environ.get("PYTHONPATH")
        entries = inherited.split(os.pathsep) if inherited else []
        if entry not in entries:
            os.environ["PYTHONPATH"] = os.pathsep.join([entry, *entries])

    def _spec(self) -> ModuleSpec | None:
        path = [entry for entry in sys.path if os.path.basename(entry) != _PATH_ENTRY]
        finders = [x for x in sys.meta_path if hasattr(x, "find_spec")]  # Old `six`'s has none.
        specs = (x.find_spec(self.name, path if x is PathFinder else None) for x in finders)
        return next(filter(None, specs), None)

    def _import(self) -> None:
        spec = self._spec()
        if spec is None or spec.loader is None:
            raise ModuleNotFoundError(f"No module named {self.name!r}", name=self.name)
        module = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)

    def _swap(self, entries: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
        previous = {}
        for name in list(sys.modules):
            package, *parts = name.split(".")
            if package == self.name and not any(map(self._is_shared, parts[:1])):
                previous[name] = sys.modules.pop(name)
        sys.modules.update(entries)
        return previous


class _Metadata(DistributionFinder):
    """The last finder. Without the real distribution, libraries would refuse to run, or get it."""

    def __init__(self, name: str, version: str, home: Path) -> None:
        self._name, self._distribution = name, _Distribution(name, version, home)

    def find_spec(self, *_: object) -> None:
        """It has no modules."""

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        if context and re.sub(r"[-_.]+", "_", context.name or "").lower() == self._name:
            yield self._distribution


class _Distribution(Distribution):
    def __init__(self, name: str, version: str, home: Path) -> None:
        self._files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
        self._home = home

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return self._home / _PATH_ENTRY / path

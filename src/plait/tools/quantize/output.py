"""Puts the quantised model and its side files in place, with the model last and whole."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from plait.support.errors import InputError
from plait.support.files import sync, write_failure
from plait.tools.quantize.network import Network

# A protocol buffer holds 2 GB, of which this leaves some for the graph.
EXTERNAL_BYTES = 2**31 - 2**27


class Output:
    """A name that does not end in .onnx is a folder.

    `side_files` has each name that is looked for beside a model, with the original's file if any.
    """

    def __init__(
        self,
        name: Path,
        overwrite: bool,
        inputs: Sequence[Path],
        side_files: Mapping[str, Path | None],
    ) -> None:
        self.path = name if name.suffix.lower() == ".onnx" else name / "model.onnx"
        self._overwrite, self._side_files = overwrite, side_files
        self._inputs = [*inputs, *filter(None, side_files.values())]
        with self._writing():
            self._check()
            # A folder that cannot be written should fail before the work.
            with self._staging():
                pass

    def write(self, network: Network) -> None:
        folder = self.path.parent
        with self._writing(), self._staging() as staging:
            copies = self._check()
            data = None
            if sum(x.nbytes for x in network.constants.values()) > EXTERNAL_BYTES:
                # Named by its content, so that a model which is replaced never has another's data.
                data = Path(staging, f"{self.path.name}.{_digest(network)}.data")
            network.save(model := Path(staging, self.path.name), data)
            moves = {data: folder / data.name} if data else {}
            for number, (target, source) in enumerate(copies.items()):
                moves[Path(shutil.copyfile(source, Path(staging, str(number))))] = target
            for staged, target in (moves | {model: self.path}).items():
                with staged.open("rb+") as file:
                    sync(file)
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.replace(target)

    def _check(self) -> dict[Path, Path]:
        """Gives the source of each side file that is not there yet."""
        copies = {}
        for name, source in self._side_files.items():
            target = self.path.parent / name
            if source and not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
                copies[target] = source
            elif not source and target.exists():
                raise InputError(
                    f"{str(target)!r} is not this model's, and would be read with it: "
                    "write the model to another folder"
                )
        for target in filter(os.path.lexists, (self.path, *copies)):
            if target.exists() and any(map(target.samefile, self._inputs)):
                raise InputError(f"{str(target)!r} is one of the inputs: write elsewhere")
            if target.is_dir():
                raise InputError(f"{str(target)!r} is a folder: write elsewhere")
            if not self._overwrite:
                raise InputError(f"{str(target)!r} exists: pass `overwrite=` to replace it")
        self._check_neighbours(replaces=any(map(os.path.lexists, copies)))
        return copies

    def _check_neighbours(self, replaces: bool) -> None:
        """No other model in the folder may lose its side files, or be hidden by this one."""
        folder = self.path.parent
        for other in sorted([*folder.glob("*.safetensors"), *folder.glob("*.onnx")]):
            if other.suffix != ".onnx" and not self.path.exists():
                harm = f"the folder would then load this model in place of {other.name!r}"
            elif replaces and other != self.path:
                harm = f"{other.name!r} would lose the files beside it"
            else:
                continue
            raise InputError(f"write elsewhere than in {str(folder)!r}, since {harm}")

    def _staging(self) -> TemporaryDirectory[str]:
        """On the same file system, and without making a folder that may stay empty."""
        nearest = next(each for each in self.path.absolute().parents if each.exists())
        return TemporaryDirectory(prefix=".plait-", dir=nearest)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {str(self.path)!r}: {write_failure(error)}") from None


def _digest(network: Network) -> str:
    hasher = xxhash.xxh3_64()
    for array in network.constants.values():
        hasher.update(array.tobytes())
    return hasher.hexdigest()

"""The arguments that several commands share. They mirror those of `plait.load`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX file, or hf://org/repo[@revision][/file].")
]
Backends = Annotated[
    str, Option(metavar="NAMES", help="Backends in order of preference, such as cpu,reference.")
]
Strict = Annotated[
    bool, Option("--strict", help="Fail if a node needs a backend that was not named.")
]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads. By default, all that the process may use.")
]


def split_names(listing: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in listing.split(",") if name.strip()))

"""The arguments that several commands share. Those that set options mirror `plait.load`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from plait.support.errors import InputError
from plait.support.options import EXECUTORS, PLACEMENTS, PRECISIONS, Options

Source = Annotated[
    str,
    Argument(metavar="MODEL", help="A model's file or folder, or hf://org/repo[@revision][/file]."),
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
Placement = Annotated[
    str, Option(metavar="|".join(PLACEMENTS), help="Follow the order of --backends, or time them.")
]
Pin = Annotated[
    list[str] | None,
    Option(metavar="NAME=BACKEND", help="Run a node or an op type on a backend. Repeatable."),
]
Executor = Annotated[
    str | None,
    Option(metavar="|".join(EXECUTORS), help="How clusters are run. By default, Plait chooses."),
]
Precision = Annotated[
    str, Option(metavar="|".join(PRECISIONS), help="Of products. f32 keeps the model's own types.")
]
EntryPoint = Annotated[
    str | None, Option(metavar="NAME", help="The entry point of a model that has several.")
]
CacheDir = Annotated[
    Path | None,
    Option(metavar="DIR", help="The cache. By default, PLAIT_CACHE_DIR or the user's own."),
]
BatchSize = Annotated[
    int | None, Option(metavar="N", help="The rows in each shard. By default, Plait chooses.")
]
BatchAxes = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]AXIS", help="Promise that rows are independent along it. Repeatable."),
]
Workers = Annotated[int, Option(metavar="N", help="Run the model in this many processes.")]
Shape = Annotated[
    list[str] | None,
    Option(metavar="NAME=1,128", help="The shape of an input. Repeat it for several."),
]
Inputs = Annotated[
    Path | None, Option(metavar="FILE", help="Real inputs (.npy, .npz), not generated ones.")
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
System = Annotated[str | None, Option(metavar="TEXT", help="The system message.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="The most tokens of a reply.", min=1)]
Temperature = Annotated[
    float | None, Option(metavar="T", help="0 is greedy. By default, the model's own.", min=0)
]
Seed = Annotated[int | None, Option(metavar="N", help="Makes replies repeatable.", min=0)]


class Command(TyperCommand):
    """Refuses a flag that is given two values, of which Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        collecting = copy(self)
        collecting.params = list(map(copy, self.params))
        options = (each for each in collecting.params if isinstance(each, TyperOption))
        single = [option for option in options if not (option.multiple or option.is_flag)]
        for option in single:
            option.multiple = True
        given = collecting.make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            values = list(dict.fromkeys(given.get(option.name or "", ())))
            if len(values) > 1:
                found = " and ".join(map(repr, values))
                ctx.fail(f"{option.opts[0]} takes one value, but was given {found}.")
        return super().parse_args(ctx, args)


def with_options(
    command: Callable[..., None], without: Collection[str] = ()
) -> Callable[..., None]:
    """The command, with the flags of `_as_options` in place of its `options`."""
    own, shared = (signature(each, eval_str=True).parameters for each in (command, _as_options))
    names = [name for name in shared if name not in without]

    @wraps(command)
    def parsed(**arguments: Any) -> None:
        options = _as_options(**{name: arguments.pop(name) for name in names})
        command(options=options, **arguments)

    parameters = [*(own[name] for name in own if name != "options"), *map(shared.get, names)]
    parsed.__signature__ = Signature(parameters)  # type: ignore[attr-defined, arg-type]
    return parsed


def _as_options(
    backends: Backends = "cpu",
    strict: Strict = False,
    threads: Threads = None,
    placement: Placement = "priority",
    pin: Pin = None,
    executor: Executor = None,
    precision: Precision = "f32",
    signature: EntryPoint = None,
    cache_dir: CacheDir = None,
    batch_size: BatchSize = None,
    batch_axes: BatchAxes = None,
    workers: Workers = 0,
) -> Options:
    return Options.of(
        backends=split_names(backends),
        strict=strict,
        threads=threads,
        placement=placement,
        pin=_parse_pins(pin or ()),
        executor=executor,
        precision=precision,
        signature=signature,
        batch_size=batch_size,
        batch_axes=_parse_axes(batch_axes) if batch_axes else None,
        workers=workers,
        cache_dir=cache_dir,
    )


def split_names(listing: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in listing.split(",") if name.strip()))


def _parse_axes(arguments: Sequence[str]) -> int | dict[str, int | None]:
    try:
        if len(arguments) == 1 and "=" not in arguments[0]:
            return int(arguments[0])
        named = (argument.rsplit("=", 1) for argument in arguments)
        pairs = [(name, None if axis.lower() == "none" else int(axis)) for name, axis in named]
    except ValueError:
        example = "--batch-axes 0, or --batch-axes x=0 --batch-axes rate=none"
        raise InputError(f"expected {example}, found {' '.join(arguments)!r}") from None
    axes = dict(pairs)
    if twice := [name for name, axis in pairs if axes[name] != axis]:
        raise InputError(f"--batch-axes gives {twice[0]!r} two different axes")
    return axes


def _parse_pins(arguments: Sequence[str]) -> dict[str, str]:
    pins: dict[str, str] = {}
    for argument in arguments:
        # A node's name may hold any character, but a backend's has no "=".
        name, _, backend = argument.rpartition("=")
        if not name or not backend:
            raise InputError(f"expected a pin like --pin Softmax=reference, found {argument!r}")
        if pins.setdefault(name, backend) != backend:
            raise InputError(f"--pin gives {name!r} to both {pins[name]!r} and {backend!r}")
    return pins

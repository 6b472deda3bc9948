"""`plait serve`: models behind HTTP and gRPC."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from plait.support.errors import InputError
from plait.support.options import PRECISIONS, Options
from plait.tasks.recipe import Task

_TASKS = [task.value for task in Task if task is not Task.TAG]
Models = Annotated[
    list[str],
    Argument(
        metavar="[NAME=]MODEL...", help="Files, folders or hub addresses, each with its name."
    ),
]
Tasks = Annotated[
    list[str] | None,
    Option(metavar=f"[NAME=]{'|'.join(_TASKS)}", help="By default, what the model's files state."),
]
Precisions = Annotated[
    list[str] | None,
    Option(metavar=f"[NAME=]{'|'.join(PRECISIONS)}", help="Of all models, or of one. Repeatable."),
]
Host = Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a key or --no-auth.")]
Port = Annotated[int, Option(metavar="N", help="For HTTP. 0 takes a free one.", min=0, max=65535)]
GrpcPort = Annotated[
    int | None, Option(metavar="N", help="By default, the one after --port.", min=0, max=65535)
]
NoGrpc = Annotated[bool, Option("--no-grpc", help="Serve only HTTP.")]
KeyFile = Annotated[
    Path | None, Option(metavar="FILE", help="Holds the key. By default, that is PLAIT_API_KEY.")
]
NoAuth = Annotated[bool, Option("--no-auth", help="Let other machines in without a key.")]
Hosts = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Without a key, a host name to answer to. Repeatable."),
]
Origins = Annotated[
    list[str] | None, Option(metavar="URL", help="Web pages that may call it. Repeatable.")
]
MaxWait = Annotated[
    float,
    Option(metavar="SECONDS", help="Past this wait comes a 429. Prompts and long lists get 12×."),
]
MaxBody = Annotated[int, Option(metavar="MIB", help="Of a request, also decompressed.", min=1)]


def serve(
    options: Options,
    models: Models,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    grpc_port: GrpcPort = None,
    no_grpc: NoGrpc = False,
    api_key_file: KeyFile = None,
    no_auth: NoAuth = False,
    allow_host: Hosts = None,
    allow_origin: Origins = None,
    max_wait: MaxWait = 10,
    max_body: MaxBody = 64,
    task: Tasks = None,
    precision: Precisions = None,
) -> None:
    """Serve models to clients of OpenAI, text-embeddings-inference, KServe and Triton."""
    from plait.serve import server
    from plait.serve.access import Access, read_key
    from plait.serve.catalogue import Catalogue
    from plait.serve.limits import Limits
    from plait.serve.sources import Source, parse_source

    named = list(map(parse_source, models))
    names = [name for name, _ in named]
    tasks = _by_model("task", task or (), names, _TASKS)
    precisions = _by_model("precision", precision or (), names, PRECISIONS)
    sources = [
        Source(
            name,
            source,
            replace(options, precision=precisions.get(name, options.precision)),
            Task(tasks[name]) if name in tasks else None,
        )
        for name, source in named
    ]
    limits = Limits(wait_seconds=max_wait, backlog_seconds=12 * max_wait, body_bytes=max_body << 20)
    access = Access(read_key(api_key_file), allow_host or (), allow_origin or ())
    listening = server.Listening(host, port, grpc_port, not no_grpc, no_auth)
    server.serve(Catalogue(sources, limits), access, listening)


def _by_model(
    flag: str, arguments: Sequence[str], names: Sequence[str], choices: Collection[str]
) -> dict[str, str]:
    """A value without a name is for all models that have none of their own."""
    given: dict[str, str] = {}
    for argument in arguments:
        name, _, value = argument.rpartition("=")
        if value not in choices:
            raise InputError(f"--{flag} takes {', '.join(choices)}, found {value!r}")
        if name and name not in names:
            raise InputError(f"--{flag} names {name!r}, but the models are {list(names)}")
        if given.setdefault(name, value) != value:
            raise InputError(f"--{flag} is both {given[name]!r} and {value!r}")
    return {name: value for name in names if (value := given.get(name, given.get("", "")))}

"""The `plait` command."""

from __future__ import annotations

from collections.abc import Sequence

import typer

from plait.cli import cache
from plait.cli.bench import bench
from plait.cli.compile import compile_model
from plait.cli.explain import explain
from plait.cli.flags import Command, with_options
from plait.cli.messages import plain_errors
from plait.cli.profile import profile
from plait.cli.run import RunCommand, run
from plait.cli.verify import verify

app = typer.Typer(
    help="Run trained neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Help and usage errors quote brackets, which are not markup.
    rich_markup_mode=None,
)
app.command(cls=RunCommand)(with_options(run))
app.command(cls=Command)(with_options(bench))
app.command(cls=Command)(with_options(explain))
app.command(cls=Command)(with_options(profile))
app.command(cls=Command)(
    with_options(verify, ("signature", "cache_dir", "batch_size", "batch_axes", "workers"))
)
app.command("compile", cls=Command)(with_options(compile_model, ("batch_size", "workers")))
for command in cache.app.registered_commands:
    command.cls = Command
app.add_typer(cache.app, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        app(arguments, prog_name="plait")

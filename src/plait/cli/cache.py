"""`plait cache info` and `plait cache clear`."""

from __future__ import annotations

import json

import typer

from plait.cli import flags
from plait.cli.messages import say
from plait.support.cache_folder import Folder, limit
from plait.support.errors import InputError
from plait.support.options import cache_folder
from plait.support.text_tables import size
from plait.tasks.reporting import counted

app = typer.Typer(help="Show or empty the cache.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def info(cache_dir: flags.CacheDir = None, as_json: flags.Json = False) -> None:
    """Show where the cache is, and how full."""
    folder = _folder(cache_dir)
    files = list(folder.files())
    count, total = sum(file.kind == "programs" for file in files), sum(file.size for file in files)
    if as_json:
        report = {"folder": str(folder.root), "programs": count, "bytes": total, "limit": limit()}
        print(json.dumps(report, indent=2))
    else:
        print(f"{folder.root}: {counted(count, 'program')}, {size(total)} of {size(limit())}")


@app.command()
def clear(cache_dir: flags.CacheDir = None) -> None:
    """Remove all that Plait has cached. Models that are loaded go on working."""
    folder = _folder(cache_dir)
    total = sum(file.size for file in folder.files())
    try:
        folder.clear()
    except OSError as error:
        raise InputError(f"cannot remove {error.filename!r}: {error.strerror}") from None
    left = sum(file.size for file in folder.files())
    say(f"Removed {size(max(total - left, 0))} from {folder.root}.")
    if left:
        say(f"Running programs still use {size(left)}, which can be removed once they end.")


def _folder(given: object) -> Folder:
    root = cache_folder(given)
    assert root
    return Folder(root)

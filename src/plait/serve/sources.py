"""Names a model, and loads it for the task that its files state."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TypeAlias

from plait.frontends import is_address
from plait.loading.model_files import ModelFiles, locate
from plait.loading.model_source import ModelSource
from plait.model import Model, open_model
from plait.support.errors import InputError
from plait.support.options import Options
from plait.tasks import Generator
from plait.tasks.base import BaseTask
from plait.tasks.generation.opening import open_generator
from plait.tasks.recipe import Recipe, Task, is_language_model, stated_task
from plait.tasks.task_model import TaskModel

Loaded: TypeAlias = Model | TaskModel | Generator
Given: TypeAlias = str | os.PathLike[str] | Model | BaseTask | Generator

TEXT_TASKS = Task.EMBED, Task.RERANK, Task.CLASSIFY
# It must fit into a URL's path as it is.
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    name: str
    given: Given
    options: Options
    task: Task | None = None  # By default, the one that the files state.

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise InputError(f"a model's name takes letters, digits and _ . -, not {self.name!r}")
        if not isinstance(self.given, str | os.PathLike | Model | BaseTask | Generator):
            found = type(self.given).__name__
            raise InputError(f"{self.name!r} must be a source, a Model or a task, found {found}")

    @property
    def is_loaded_here(self) -> bool:
        return isinstance(self.given, str | os.PathLike)

    @property
    def repository(self) -> str | None:
        """As `org/repo`, which is how clients usually name a model of the hub."""
        return _repository(self.given) if isinstance(self.given, str) else None

    def load(self) -> Loaded:
        given, options = self.given, self.options
        if isinstance(given, BaseTask):
            is_served = given._loaded.recipe.task in TEXT_TASKS and given._loaded.reads_text
            return given._loaded if is_served else given.model
        if not isinstance(given, str | os.PathLike):
            return given
        files = locate(given, prefers_weights=True)
        task = self.task or (Task.NONE if options.signature else _stated_task(files))
        if task is Task.GENERATE:
            # Its KV cache lives in the server's own process.
            return open_generator(os.fspath(given), replace(options, workers=0))
        if task in TEXT_TASKS:
            return TaskModel(files, options, Recipe(task=task), is_guess=not self.task)
        return open_model(ModelSource.of(given, options))


def sources_of(
    models: Mapping[str, Given] | Sequence[str | os.PathLike[str]], options: Options
) -> list[Source]:
    if isinstance(models, Mapping):
        return [Source(name, given, options) for name, given in models.items()]
    if not isinstance(models, list | tuple) or not all(
        isinstance(each, str | os.PathLike) for each in models
    ):
        raise InputError("models must be a dict by name, or a list of addresses and paths")
    return [Source(usual_name(os.fspath(each)), each, options) for each in models]


def parse_source(argument: str) -> tuple[str, str]:
    """`[NAME=]MODEL`. A file's own name may have an equals sign too."""
    name, _, rest = argument.partition("=")
    is_named = rest and _NAME.fullmatch(name) and not os.path.exists(argument)
    return (name, rest) if is_named else (usual_name(argument), argument)


def usual_name(source: str) -> str:
    """That of the repository, the folder, or the file without its extension."""
    path = Path(os.path.abspath(source))
    repository = _repository(source)
    name = PurePath(repository).name if repository else path.name if path.is_dir() else path.stem
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-") or "model"


def _repository(source: str) -> str | None:
    found = re.match(r"hf://([^/@]+/[^/@]+)", source) if is_address(source) else None
    return found[1] if found else None


def _stated_task(files: ModelFiles) -> Task:
    return Task.GENERATE if is_language_model(files) else stated_task(files, texts=2)

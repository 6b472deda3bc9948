"""Settles which task a run computes, from its flags or else from the model's files."""

from __future__ import annotations

from dataclasses import replace

from plait.frontends.common.detection import is_gguf
from plait.frontends.weights.safetensors import is_safetensors
from plait.loading.model_files import ModelFiles, locate
from plait.support.errors import InputError
from plait.support.options import Options
from plait.tasks.generation.opening import check_options
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.recipe import Recipe, Task, is_language_model, stated_task
from plait.tasks.reporting import logger
from plait.tasks.task_model import TaskModel

# The tasks that each argument has an effect on. With no task, `top=` ranks the outputs.
_TASKS = {
    "pool": (Task.EMBED, Task.NONE),
    "normalize": (Task.EMBED, Task.NONE),
    "top": (Task.CLASSIFY, Task.NONE),
    "aggregation": (Task.TAG,),
    "scores": (Task.CLASSIFY,),
    "labels": (Task.CLASSIFY, Task.TAG),
}
# A prompt is never cut, and a language model's tokenizer and template go together.
_NOT_FOR_GENERATING = "max_length", "tokenizer", "prompt_name"


def asked_task(recipe: Recipe, options: Options) -> Task | None:
    """The one that the flags name or imply. Flags that contradict it are refused."""
    task = recipe.task
    if not task and (recipe.pool or options.signature or (recipe.top and recipe.normalize)):
        task = Task.NONE
    task = task or (Task.CLASSIFY if recipe.top else Task.TAG if recipe.aggregation else None)
    if task:
        check_choices(recipe, task)
    if task is Task.GENERATE:
        check_options(options)
    return task


def check_choices(recipe: Recipe, task: Task) -> None:
    if task is Task.GENERATE:
        for name in _NOT_FOR_GENERATING:
            if getattr(recipe, name) is not None:
                raise InputError(f"`{name}=` does not apply to generating text")
    elif given := recipe.generation.given():
        raise InputError(f"`{given[0]}=` is for `task=generate`, but this run's task is {task}")
    if recipe.pool is Pool.NONE and task is Task.EMBED:
        raise InputError("`pool=none` keeps a vector for each token, so it needs `task=none`")
    for name, tasks in _TASKS.items():
        if not getattr(recipe, name) or task in tasks:
            continue
        if task is not Task.NONE or Task.CLASSIFY not in tasks:
            raise InputError(f"`{name}=` is for `task={tasks[0]}`, but this run's task is {task}")
        if not recipe.top:
            raise InputError(f"`{name}=` needs `top=`")


def generates(
    files: ModelFiles, recipe: Recipe, asked: Task | None, texts: int, resumes_another: bool
) -> bool:
    """With `resumes_another`, the saved rows are a language model's own outputs, and stay so."""
    if asked:
        chosen = asked is Task.GENERATE
    else:
        is_free = not resumes_another or bool(recipe.generation.given())
        chosen = is_gguf(files.path) or (is_free and is_language_model(files))
    if not chosen and is_gguf(files.path):
        raise InputError("a GGUF file only generates text, so its task is `task=generate`")
    if chosen:
        check_choices(recipe, Task.GENERATE)
        if texts != 1:
            found = "a pair of them" if texts else "images"
            raise InputError(f"a language model takes one text in each row, and not {found}")
    return chosen


def load_for_task(
    source: str, files: ModelFiles, options: Options, recipe: Recipe, asked: Task | None, texts: int
) -> TaskModel:
    """For any task but generating. `files` are those of the `source`."""
    task = asked or stated_task(files, texts)
    if not asked and recipe.normalize and task is not Task.EMBED:
        task = Task.NONE
    if not asked and task is Task.NONE and is_safetensors(files.path):
        files = locate(source)  # A model's own outputs are those of what `plait.load` takes.
    check_choices(recipe, task)
    if task is Task.RERANK and texts == 1:
        raise InputError("a reranker scores pairs: name two columns, each with `column=`")
    loaded = TaskModel(files, options, replace(recipe, task=task), is_guess=not asked)
    if loaded.recipe.task is not task:
        try:
            check_choices(recipe, Task.NONE)
        except InputError:
            loaded.model.close()
            raise
        logger.info(f"The model has no output 'logits' to {task} by: writing its own outputs.")
    return loaded

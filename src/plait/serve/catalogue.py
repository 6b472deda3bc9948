"""The models of one server. A request chooses among them by name, and can load no other."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

from plait.model import Model
from plait.serve.limits import Limits
from plait.serve.metrics import Metrics, ModelMetrics
from plait.serve.refusals import Refusal, later
from plait.serve.scheduling.memory import MemoryBudget
from plait.serve.scheduling.scheduler import Scheduler
from plait.serve.services.generation import GenerationService
from plait.serve.services.tensors import TensorService
from plait.serve.services.texts import TextService
from plait.serve.sources import TEXT_TASKS, Source
from plait.support.errors import InputError
from plait.tasks import Generator
from plait.tasks.recipe import Task
from plait.tasks.task_model import TaskModel


@dataclass(frozen=True)
class Served:
    """A language model has only `generation`. Any other has `tensors`, and perhaps `texts`."""

    name: str
    task: Task
    tensors: TensorService | None = None
    texts: TextService | None = None
    generation: GenerationService | None = None


class Catalogue:
    def __init__(self, sources: Sequence[Source], limits: Limits) -> None:
        if not sources:
            raise InputError("there is no model to serve")
        name, count = Counter(source.name for source in sources).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} models are called {name!r}: give each a name of its own")
        self.limits, self.metrics, self.memory = (
            limits,
            Metrics(),
            MemoryBudget(limits.memory_bytes),
        )
        self.names, self.created = [source.name for source in sources], int(time.time())
        self.models: dict[str, Served] = {}
        self.is_ready = False
        self._sources, self._scheduler = sources, Scheduler(limits)
        self._owned: list[Model | Generator] = []
        repositories = Counter(source.repository for source in sources)
        self._aliases = {x.repository: x.name for x in sources if repositories[x.repository] == 1}

    def load(self) -> None:
        """Load and warm up every model. Until then, requests for them are told to come again."""
        try:
            self.models = {source.name: self._served(source) for source in self._sources}
        except BaseException:
            self.close()
            raise
        self.is_ready = True

    def close(self) -> None:
        """Finish what is queued, and release the models that it has loaded itself."""
        self.is_ready = False
        self._scheduler.close()
        for each in self._owned:
            each.close()

    def require_ready(self) -> None:
        if not self.is_ready:
            raise later(HTTPStatus.SERVICE_UNAVAILABLE, "the server is starting or stopping")

    def find(self, name: str | None, *tasks: Task) -> Served:
        """Without a name, the only model for these tasks. Without tasks, any model will do."""
        if name is not None and (name := self._aliases.get(name, name)) not in self.names:
            message = f"there is no model {name!r:.100}; the server has {self.names}"
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        self.require_ready()
        if name is not None:
            if (found := self.models[name]).task in tasks or not tasks:
                return found
            raise InputError(f"model {name!r} does not {tasks[0]}: {_instead(found, tasks[0])}")
        for wanted in tasks or [None]:
            fitting = [x for x in self.models.values() if wanted in (x.task, None)]
            if len(fitting) > 1:
                raise InputError(f"name the model, which is one of {[x.name for x in fitting]}")
            if fitting:
                return fitting[0]
        raise Refusal(HTTPStatus.NOT_FOUND, f"the server has no model to {tasks[0]} with")

    def _served(self, source: Source) -> Served:
        loaded, name, scheduler = source.load(), source.name, self._scheduler
        model = loaded.model if isinstance(loaded, TaskModel) else loaded
        metrics = ModelMetrics(self.metrics, name, model.threads)
        self._owned += [model] if source.is_loaded_here else []
        if isinstance(model, Generator):
            generation = GenerationService(model, scheduler, metrics)
            served = Served(name, Task.GENERATE, generation=generation)
        elif isinstance(loaded, TaskModel) and loaded.recipe.task in TEXT_TASKS:
            texts = TextService(loaded, scheduler, metrics)
            served = Served(
                name, texts.task, TensorService(model, scheduler, metrics, False), texts
            )
        else:
            served = Served(name, Task.NONE, TensorService(model, scheduler, metrics, True))
        queues = [x.queue for x in (served.tensors, served.texts, served.generation) if x]
        metrics.watch(
            lambda: sum(map(len, queues)), lambda: sum(x.seconds(x.backlog) for x in queues)
        )
        return served


def _instead(served: Served, task: Task) -> str:
    if served.task is not Task.NONE:
        return f"it is served to {served.task}"
    return f"it takes tensors, unless the server starts with --task {served.name}={task}"

"""A model loaded for one task. It makes the jobs that `plait.tasks` and `plait run` both run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from plait.frontends.architectures.config import ENCODER, FIRST_TOKEN, Head, class_name
from plait.frontends.architectures.families import FAMILIES, architecture_of, is_native
from plait.frontends.weights.safetensors import is_safetensors
from plait.loading.model_files import LocalModel, ModelFiles, find_config, origin_of
from plait.model import open_model
from plait.support.errors import InputError, UnsupportedError
from plait.support.options import Options
from plait.tasks.batch_runner import Readout
from plait.tasks.postprocessing.embedding_head import (
    EmbeddingHead,
    load_head,
    transformer_places,
    usual_head,
)
from plait.tasks.postprocessing.entities import Aggregation, Entities
from plait.tasks.postprocessing.head_layers import Dense, Normalize
from plait.tasks.postprocessing.outputs import Postprocessing
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.postprocessing.top_k import Ranking, Scores, load_labels, load_ranking
from plait.tasks.postprocessing.vectors import Embedding, Relevance, load_relevance, vector_output
from plait.tasks.recipe import Recipe, Task
from plait.tasks.rows import Row
from plait.tasks.text.batching import IDS, TYPES, Budget
from plait.tasks.text.config import load_text_config
from plait.tasks.text.text_job import TextJob
from plait.tasks.text.tokenizer import Tokenizer, read_tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

    from plait.tasks.images.image_job import ImageJob

# The heads that each task can read, where a model's configuration names one.
_HEADS = {
    Task.RERANK: (Head.SEQUENCE,),
    Task.CLASSIFY: (Head.SEQUENCE, Head.IMAGE),
    Task.TAG: (Head.TOKEN,),
}


class TaskModel:
    """Any thread may make jobs. `is_guess` lets an export that lacks the task's output go bare."""

    def __init__(
        self, files: ModelFiles, options: Options, recipe: Recipe, is_guess: bool = False
    ) -> None:
        self.files, self.recipe = files, recipe
        self._places = transformer_places(files)
        self._config = find_config(self._places, "config.json")
        self._tokenizers: dict[int, Tokenizer] = {}
        self._reading = threading.Lock()
        has_weights = is_safetensors(files.path)
        self._is_native = has_weights and self._config.get("model_type") in FAMILIES
        if has_weights:
            options = replace(options, signature=options.signature or self._signature())
        self.origin = origin_of(files, options)
        self.model = open_model(self.origin)
        try:
            names = {spec.name for spec in self.model.outputs}
            if is_guess and recipe.task in _HEADS and "logits" not in names:
                self.recipe = replace(recipe, task=Task.NONE, top=None)
            self.finish = self._postprocessing(options.signature == FIRST_TOKEN)
            self.readout = self._readout()
        except BaseException:
            self.model.close()
            raise

    @property
    def reads_text(self) -> bool:
        return any(spec.name == IDS for spec in self.model.inputs)

    def tokenizer(self, texts: int) -> Tokenizer:
        """For rows of so many texts."""
        with self._reading:
            if texts not in self._tokenizers:
                named = self.recipe.tokenizer
                config = load_text_config(self._places, LocalModel(named) if named else None)
                stored = read_tokenizer(self._places, named, config)
                self._tokenizers[texts] = Tokenizer(stored, config, texts)
            return self._tokenizers[texts]

    def text_job(
        self, texts: int, recipe: Recipe, *, strips: bool, is_raw: bool = False
    ) -> TextJob:
        """`recipe` may differ from the model's in what a call chooses.

        `is_raw` leaves out the activation of scores, and the normalisation that ends an embedding.
        """
        self._refuse_state()
        tokenizer, prompt = self.tokenizer(texts), recipe.prompt
        prompt = tokenizer.config.prompt(recipe.prompt_name) if prompt is None else prompt
        readout = self._readout_for(recipe)
        if isinstance(readout, Entities) and (prompt or texts > 1):
            raise InputError("tagging takes one text in each row, and no prompt")
        self._refuse_lost_types(tokenizer)
        # The pipeline of transformers takes an empty second text for none. `CrossEncoder` keeps it.
        drops_empty = texts == 2 and recipe.task is Task.CLASSIFY and not strips
        unpaired = self.tokenizer(1) if drops_empty else None
        budget = Budget.when_packed(self.model.threads) if self._is_native else Budget()
        limit, finish = recipe.max_length, self.finish
        if is_raw:
            finish, readout = _raw(finish, readout)
        return TextJob(
            self.model, tokenizer, limit, prompt or "", finish, readout, budget, strips, unpaired
        )

    def image_job(self, recipe: Recipe, opener: Callable[[Row], Image] | None = None) -> ImageJob:
        # Imported here, because it takes the input pipeline, which texts can do without.
        from plait.tasks.images.image_job import ImageJob, preparation_for

        self._refuse_state()
        named, overrides = recipe.preprocessor, recipe.image_overrides
        preparation = preparation_for(self.model, self.files, named, overrides)
        return ImageJob(self.model, preparation, self.finish, self._readout_for(recipe), opener)

    def _signature(self) -> str | None:
        """The entry point of the weights that computes only what the task reads."""
        task, head = self.recipe.task, self._head()
        # A Dense module can make scores of a bare encoder's vectors.
        scores = task is not Task.TAG and head and any(isinstance(x, Dense) for x in head.layers)
        if task in _HEADS and not scores and Head.of(self._config) not in _HEADS[task]:
            raise InputError(
                f"the model is a {class_name(self._config) or 'bare encoder'}, but to {task} takes "
                f"one whose name ends in {' or '.join(_HEADS[task])}"
            )
        if head or self.recipe.pool not in (None, Pool.NONE):
            reads_first = head and head.modes == (Pool.CLS,) and head.includes_prompt
            return (
                FIRST_TOKEN
                if reads_first and self._is_native and task is not Task.NONE
                else ENCODER
            )
        return None

    def _head(self) -> EmbeddingHead | None:
        pool = self.recipe.pool
        head = load_head(self.files, pool)
        return head or (usual_head(self._config, pool) if self.recipe.task is Task.EMBED else None)

    def _postprocessing(self, is_first_token: bool) -> Postprocessing:
        recipe, head = self.recipe, self._head() if self.reads_text else None
        pool = None if recipe.task is Task.EMBED else recipe.pool
        return Postprocessing(pool, recipe.normalize, head, is_first_token)

    def _readout(self) -> Readout | None:
        recipe, outputs = self.recipe, self.model.outputs
        if recipe.task is Task.EMBED:
            return Embedding(vector_output(outputs, self.finish.head))
        if recipe.task is Task.RERANK:
            return load_relevance(self.files, self._config, outputs, self.finish.head)
        if recipe.task is Task.TAG:
            labels = load_labels(self._config, recipe.labels)
            return Entities(labels, recipe.aggregation or Aggregation.NONE)
        if recipe.task is Task.CLASSIFY or recipe.top:
            ranking = load_ranking(self._config, recipe.top or 1, recipe.labels, recipe.scores)
            if is_safetensors(self.files.path) and not self.finish.head:
                # These are logits for certain, even where a row of them happens to sum to one.
                ranking = replace(ranking, scores=ranking.scores or Scores.SOFTMAX)
            return ranking.for_outputs(outputs, recipe.scores)
        return None

    def _readout_for(self, recipe: Recipe) -> Readout | None:
        if isinstance(self.readout, Ranking) and recipe.top:
            return replace(self.readout, top=recipe.top)
        if isinstance(self.readout, Entities) and recipe.aggregation:
            return replace(self.readout, aggregation=recipe.aggregation)
        return self.readout

    def _refuse_lost_types(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.gives_types or any(spec.name == TYPES for spec in self.model.inputs):
            return
        is_ours = is_safetensors(self.files.path) and is_native(self._config)
        if is_ours and (types := architecture_of(self._config).token_types) > 1:
            raise UnsupportedError(
                f"the model has {types} token types and its tokenizer uses them, but Plait's "
                f"{self._config['model_type']} takes no {TYPES}: export it to ONNX with that "
                "input, and name that file"
            )

    def _refuse_state(self) -> None:
        if self.model.stateful:
            raise UnsupportedError(
                "the model keeps state between calls, so each row would change the results of "
                "the next: give it one .npy or .npz file, or call it from Python"
            )


def _raw(finish: Postprocessing, readout: Readout | None) -> tuple[Postprocessing, Readout | None]:
    if isinstance(readout, Ranking):
        return finish, replace(readout, scores=Scores.RAW)
    if isinstance(readout, Relevance):
        return finish, replace(readout, activation="Identity")
    if (head := finish.head) and head.layers[-1:] == (Normalize(),):
        return replace(finish, head=replace(head, layers=head.layers[:-1])), readout
    return finish, readout

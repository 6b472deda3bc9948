"""Text from a language model in GGUF, safetensors or ONNX."""

from __future__ import annotations

import copyreg
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from plait.frontends.architectures.config import DECODER
from plait.frontends.common.detection import is_gguf
from plait.frontends.weights.gguf import Gguf
from plait.frontends.weights.safetensors import is_safetensors
from plait.ir import Array
from plait.loading.hub import HubModel
from plait.loading.model_files import locate, origin_of
from plait.model import open_model, program_of
from plait.support.errors import InputError, ModelError, UnsupportedError, reporting_memory
from plait.support.host_memory import paused_collection
from plait.support.options import LOAD_OPTIONS, Options, names_in, whole
from plait.tasks.generation.description import describe_checkpoint, describe_export, describe_gguf
from plait.tasks.generation.prompts import Prompts
from plait.tasks.generation.reply import Generation, Guide, Reply, joined
from plait.tasks.generation.reply import ToolCall as ToolCall
from plait.tasks.generation.sampling import Bias
from plait.tasks.generation.scheduler import Scheduler, Stream
from plait.tasks.generation.tools import COMMON_SYNTAX, Offer

# One step's KV cache is updated in place, and is not a batch.
_UNSUITED = ("workers", "batch_size", "batch_axes", "signature")


class Generator:
    """Any number of threads may call it at once, and their requests are batched step by step.

    A prompt is a text, a list of token ids, or a list of messages with a `role` and a `content`.
    """

    def __init__(self, source: str | os.PathLike[str], **options: Any) -> None:
        """`options` are those of `plait.load`. `precision` may also be `"int8"` or `"int4"`."""
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"expected a hub address or a path, found {type(source).__name__}")
        for name in sorted(options):
            if name not in LOAD_OPTIONS or (name in _UNSUITED and options[name]):
                raise InputError(f"a generator has no option {name!r}")
        checked, files = Options.of(**options), locate(source, prefers_weights=True)
        if is_gguf(files.path):
            with paused_collection():
                self._description = describe_gguf(Gguf(files.path))
        elif is_safetensors(files.path):
            self._description = describe_checkpoint(files)
            checked = replace(checked, signature=DECODER)
        elif not files.path.is_file():
            raise ModelError(f"{str(files.path)!r} is not a file")
        elif files.path.suffix.lower() == ".onnx":
            self._description = describe_export(files)
            checked = replace(checked, context=self._description.context)
        else:
            name = files.path.name
            raise UnsupportedError(f"generating needs GGUF, safetensors or ONNX, not {name!r}")
        origin = origin_of(files, checked)
        self._model = open_model(origin)
        # An ONNX decoder may take fewer tokens than were asked for.
        if context := program_of(self._model).interface.context:
            self._description = replace(self._description, context=context)
        self._prompts, self._scheduler = Prompts(self._description), Scheduler(self._model)
        found = files.address if isinstance(files, HubModel) else str(files.path.absolute())
        plain = origin.to_dict()["options"]
        self._arguments = {"source": found} | {key: plain[key] for key in options if key in plain}

    @property
    def context_length(self) -> int:
        """The most tokens of a prompt and its reply."""
        return self._description.context

    @property
    def chat_template(self) -> str | None:
        """Its source. A model without one takes no messages."""
        return self._description.template

    @property
    def threads(self) -> int:
        return self._model.threads

    def conventions(self) -> dict[str, object]:
        """All beside the weights that decides a reply, as plain data under names for a message."""
        own = self._description
        tokens = own.start, sorted(own.ends), sorted(own.named_tokens.items())
        return {
            "the tokenizer": [own.tokenizer.to_str(), *tokens],
            "the chat template": own.template,
            "the model's own sampling": dict(vars(own.sampling)),
        }

    def tokenize(
        self,
        prompt: Any,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        offer = Offer.of(tools, "auto", True)
        return self._prompts.tokens(prompt, offer.shown if offer else (), template_arguments)[0]

    def generate(self, prompt: Any, **choices: Any) -> Generation:
        """The whole reply. It takes the arguments of `stream`."""
        return joined(list(self.stream(prompt, **choices)))

    def stream(
        self,
        prompt: Any,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        schema: Mapping[str, Any] | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> Stream[Generation]:
        """One piece for each token. The request joins the batch at once, and `close` cancels it.

        Args:
            max_tokens: By default, as many as the context has room for.
            temperature: Zero takes the likeliest token. This and the next four come from the
                model's files unless they are given.
            presence_penalty: This, the next two and the three on tools are as OpenAI has them.
            seed: The same seed gives the same reply.
            stop: Texts that end the reply, and are left out of it.
            ignore_eos: Go on past the model's end tokens.
            schema: A JSON schema, which the reply then follows.
            template_arguments: Further variables of the chat template, such as `enable_thinking`.
        """
        offer = Offer.of(tools, tool_choice, parallel_tool_calls)
        shown = offer.shown if offer else ()
        tokens, is_chat = self._prompts.tokens(prompt, shown, template_arguments)
        if not (room := self.context_length - len(tokens)):
            raise InputError(f"the prompt fills the model's context of {len(tokens):,} tokens")
        cuts = {"top_p": top_p, "top_k": top_k, "min_p": min_p}
        given: dict[str, Any] = cuts | {
            "temperature": temperature,
            "repetition_penalty": repetition_penalty,
        }
        given = {name: value for name, value in given.items() if value is not None}
        usual = self._description.sampling
        if given.keys() & cuts.keys() and not usual.temperature:
            usual = replace(usual, temperature=1)  # Or they would have no effect.
        if "" in (stops := names_in(stop, "stop")):
            raise InputError("a stop string cannot be empty")
        if (schema is not None or offer) and ignore_eos:
            raise InputError("ignore_eos does not go with a schema or tools, which end the reply")
        shifts = {} if logit_bias is None else logit_bias
        reply = Reply(
            self._description,
            tokens,
            is_chat,
            replace(usual, **given),
            Bias(self._description.vocabulary, presence_penalty, frequency_penalty, shifts),
            None if seed is None else whole("seed", seed, 0),
            room if max_tokens is None else min(whole("max_tokens", max_tokens), room),
            stops,
            bool(ignore_eos),
            self._guide(schema, offer) if schema is not None or offer else None,
        )
        return self._scheduler.run(tokens, reply)

    def step(self) -> None:
        """Advance all open streams by one pass of the model, for a caller that polls `is_ready`."""
        if not (turn := self._scheduler.turn).take(self._scheduler.step):
            turn.wait(lambda: False)

    def logits(self, tokens: Any) -> Array:
        """float32 [tokens, vocabulary]: for each token of a prompt, the logits of the next."""
        prompt = self.tokenize(tokens)
        with reporting_memory():
            return np.concatenate(
                [*self._scheduler.run(prompt, lambda x: (x, None), wants_all=True)]
            )

    def close(self) -> None:
        """Release the model and its KV cache. Unfinished requests fail."""
        self._scheduler.close()
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self._arguments  # type: ignore[attr-defined]

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        type(self).__init__(self, **arguments)

    def _guide(self, schema: Mapping[str, Any] | None, offer: Offer | None) -> Guide:
        from plait.tasks.generation.call_reader import CallReader
        from plait.tasks.generation.grammar import Grammar, json_rule

        if not offer:
            return Grammar(self._guided_tokenizer, f"start: {json_rule(schema)}")
        added = self._description.tokenizer.get_added_tokens_decoder()
        ids = {token.content: number for number, token in added.items()}
        syntax = self._prompts.own_call_syntax or COMMON_SYNTAX
        return CallReader(self._guided_tokenizer, ids, syntax, offer, schema)

    @cached_property
    def _guided_tokenizer(self) -> Any:
        from plait.tasks.generation.grammar import guided_tokenizer

        return guided_tokenizer(self._description)

"""A model of transformers as a function from named tensors to named tensors."""

from __future__ import annotations

from inspect import signature
from typing import Any

import torch
from torch import Tensor

from plait.frontends.architectures.export.pretrained import Pretrained

_CACHES = ("past_key_values", "cache_params", "mems", "state")


class Forward(torch.nn.Module):
    """`forward` spells its parameters out, since they name the exported program's inputs."""

    def __init__(self, pretrained: Pretrained, encoder_only: bool) -> None:
        super().__init__()
        self.model: Any = pretrained.module
        self.config, self._encoder_only = pretrained.config, encoder_only
        self.takes = signature(self.model.forward).parameters.keys()
        self._left_out = (*_CACHES, *["pooler_output"] * (not pretrained.has_pooler))
        self.classifies = type(self.model).__name__.endswith("ForSequenceClassification")
        self._pad = getattr(self.config, "pad_token_id", None)
        if self.classifies and self._pad is None:
            # Decoders then refuse a batch. With an id that no token has, they read a row's last.
            self.config.pad_token_id = -1

    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_features: Tensor | None = None,
        input_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
    ) -> dict[str, Tensor]:
        named = {
            "input_ids": input_ids,
            "pixel_values": pixel_values,
            "input_features": input_features,
            "input_values": input_values,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "decoder_input_ids": decoder_input_ids,
        }
        inputs = {name: x for name, x in named.items() if x is not None}
        _tie_sizes(inputs)
        if self.classifies and attention_mask is not None and self._pad is not None:
            # Decoders find a text's end by this id, and a tokenizer may pad with another.
            inputs["input_ids"] = inputs["input_ids"].masked_fill(attention_mask == 0, self._pad)
        options = {"use_cache": False} if "use_cache" in self.takes else {}
        if self.classifies and hasattr(self.model, "classification_head"):
            return {"logits": self._classify_at_eos(inputs, options)}
        results = self.model(**inputs, **options)
        if self._encoder_only:
            return {"last_hidden_state": results["last_hidden_state"]}
        kept = (name for name in results if name not in self._left_out)
        return {name: results[name] for name in kept if isinstance(results[name], Tensor)}

    def _classify_at_eos(self, inputs: dict[str, Tensor], options: dict[str, bool]) -> Any:
        """As BART and T5 do, but they select by a mask, whose size only the data can tell."""
        ids, model = inputs["input_ids"], self.model
        if hasattr(model, "_shift_right"):
            inputs = inputs | {"decoder_input_ids": model._shift_right(ids)}
        states = model.base_model(**inputs, **options)[0]
        is_end = ids == self.config.eos_token_id
        last = torch.where(is_end, torch.arange(ids.shape[1]), -1).amax(1)
        torch._assert_async((last >= 0).all(), "each row of input_ids needs an eos token")
        picked = states.gather(1, last.clamp(min=0)[:, None, None].expand(-1, 1, states.shape[2]))
        return model.classification_head(picked[:, 0])


def _tie_sizes(inputs: dict[str, Tensor]) -> None:
    """Each input would otherwise be traced with symbols of its own."""
    first, *others = inputs
    for name in others:
        for axis in range(1 if name == "decoder_input_ids" else 2):
            torch._check(inputs[name].shape[axis] == inputs[first].shape[axis])

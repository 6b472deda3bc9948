"""Which inputs an exported model takes, with an example of each for tracing."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.frontends.architectures.export.forward import Forward
from plait.frontends.architectures.export.pretrained import needs_decoder_input
from plait.support.errors import UnsupportedError

# Tracing takes a size of one for a constant.
_BATCH, _LENGTH, _TARGET_LENGTH, _PADDING = 3, 11, 7, 5
_IMAGE_SIZE, _SAMPLES = 224, 8000
# They use token types, yet their configurations do not count them.
_WITH_TYPES = ("xlnet", "funnel")
# Of the largest result. Rounding stays well below it.
_PADDING_TOLERANCE = 1e-4


class Example(NamedTuple):
    tensor: Tensor
    axes: tuple[str | None, ...]  # The names of those whose sizes may vary.


def examples_for(forward: Forward) -> dict[str, Example]:
    kinds = [name for name in _MAKERS if name in forward.takes]
    if len(kinds) != 1:
        raise UnsupportedError(
            f"{type(forward.model).__name__} takes "
            f"{' and '.join(kinds) or forward.model.main_input_name}, but Plait exports models "
            f"that take just one of {', '.join(_MAKERS)}: export it yourself, and load that"
        )
    examples = {}
    if needs_decoder_input(forward.model) and not _shifts_its_input(forward):
        ids = _ids(getattr(forward.config, "decoder", forward.config), _TARGET_LENGTH)
        examples["decoder_input_ids"] = Example(ids, ("batch", "target_length"))
    examples = _MAKERS[kinds[0]](forward) | examples
    if "attention_mask" in examples and not _hides_padding(forward, examples):
        # The tasks then batch only texts of one length.
        del examples["attention_mask"]
    return examples


def tensors_of(examples: dict[str, Example]) -> dict[str, Tensor]:
    return {name: example.tensor for name, example in examples.items()}


def _shifts_its_input(forward: Forward) -> bool:
    return forward.classifies or type(forward.model).__name__.endswith("ForQuestionAnswering")


def _text(forward: Forward) -> dict[str, Example]:
    config, ids = forward.config, _ids(forward.config, _LENGTH)
    tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if (getattr(config, "type_vocab_size", 0) or 0) > 1 or config.model_type in _WITH_TYPES:
        tensors["token_type_ids"] = torch.zeros_like(ids)
    return {n: Example(x, ("batch", "length")) for n, x in tensors.items() if n in forward.takes}


def _ids(config: Any, length: int) -> Tensor:
    """Ordinary tokens, and then the one that ends a text."""
    size, end = config.vocab_size, getattr(config, "eos_token_id", None)
    special = (getattr(config, "pad_token_id", None), end)
    ordinary = torch.tensor([i for i in range(size // 2, size)[:100] if i not in special])
    ids = ordinary[torch.arange(_BATCH * length).view(_BATCH, length) % len(ordinary)]
    if isinstance(end, int) and end < size and getattr(config, "is_encoder_decoder", False):
        ids[:, -1] = end
    return ids


def _image(forward: Forward) -> dict[str, Example]:
    config = getattr(forward.config, "encoder", forward.config)
    size = getattr(config, "image_size", None) or _IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    pixels = torch.zeros(_BATCH, getattr(config, "num_channels", 3), height, width)
    # Swin and its kin branch on how windows fit each stage, so one trace suits few other sizes.
    sides = () if hasattr(config, "window_size") else ("height", "width")
    return {"pixel_values": Example(pixels, ("batch", None, *sides))}


def _spectrogram(forward: Forward) -> dict[str, Example]:
    config = forward.config
    if config.model_type != "whisper":
        raise UnsupportedError(
            f"Plait does not know the layout of the input_features of {config.model_type!r}: "
            "export the model yourself, and load that"
        )
    features = torch.zeros(_BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": Example(features, ("batch", None, None))}


def _waveform(forward: Forward) -> dict[str, Example]:
    return {"input_values": Example(torch.zeros(_BATCH, _SAMPLES), ("batch", "samples"))}


_MAKERS = {
    "input_ids": _text,
    "pixel_values": _image,
    "input_features": _spectrogram,
    "input_values": _waveform,
}


def _hides_padding(forward: Forward, examples: dict[str, Example]) -> bool:
    """Not every mask does: convolutions and pooling along the text read through it."""
    inputs = tensors_of(examples)
    padded = {
        n: pad(x, (0, _PADDING)) if n != "decoder_input_ids" else x for n, x in inputs.items()
    }
    alone, beside_padding = forward(**inputs), forward(**padded)
    for name, expected in alone.items():
        found = beside_padding[name][tuple(map(slice, expected.shape))]
        if not (found - expected).abs().max() <= _PADDING_TOLERANCE * expected.abs().max():
            return False
    return True

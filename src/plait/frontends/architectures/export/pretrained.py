"""Has transformers build a model from settings and tensors alone, so that it opens no file."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file

from plait.frontends.architectures.config import class_name
from plait.frontends.weights.safetensors import shard_names
from plait.support.errors import ModelError, UnsupportedError

_PRETRAINING = re.compile("For(MaskedLM|PreTraining)$")
_PRETRAINING_HEADS = """cls lm_head lm_predictions predictions sop_classifier mask_predictions
discriminator_predictions generator_predictions generator_lm_head""".split()  # noqa: SIM905
# Only training reads these.
_MASK_TOKENS = ("masked_spec_embed", "mask_token")
# These make their decoder's input from the encoder's, and sentence-transformers runs them whole.
_SELF_DECODING = ("bart", "mbart", "plbart", "mvp", "led", "bigbird_pegasus", "fsmt")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Pretrained(NamedTuple):
    module: Any  # The part that is to run.
    config: Any
    has_pooler: bool  # Otherwise any `pooler_output` comes from random weights.


def load_pretrained(path: Path, settings: Mapping[str, Any], encoder_only: bool) -> Pretrained:
    """The class that saved the tensors reads them, whichever part runs, so all have a place."""
    config = _configuration(settings)
    model, report = _built(_model_class(config, class_name(settings)), config, _tensors(path))
    part = model.base_model if encoder_only or _PRETRAINING.search(type(model).__name__) else model
    is_bare = part is model.base_model
    if encoder_only and needs_decoder_input(part):
        part = part.get_encoder()
    _refuse_misfits(model, part, report)

    own = {id(tensor) for tensor in part.state_dict(keep_vars=True).values()}
    named = model.state_dict(keep_vars=True)
    missing = [name for name in report["missing_keys"] if id(named[name]) in own]
    needed = [x for x in missing if not (x.endswith(_MASK_TOKENS) or (is_bare and _is_pooler(x)))]
    if needed:
        raise ModelError(f"the weights lack {_listed(needed)}, which config.json calls for")
    return Pretrained(part, model.config, has_pooler=not any(map(_is_pooler, missing)))


def _built(kind: Any, config: Any, tensors: dict[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
    """A class may leave missing parameters out of its report, and still initialise them."""
    excusing, absent = kind._adjust_missing_and_unexpected_keys, set()

    def noting(model: Any, info: Any) -> None:
        absent.update(info.missing_keys & dict(model.named_parameters()).keys())
        excusing(model, info)

    with patch.object(kind, excusing.__name__, noting):
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            # The default groups tokens by their expert, which makes sizes depend on data.
            experts_implementation="batched_mm" if _has_experts(kind) else None,
            ignore_mismatched_sizes=True,  # They are then in the report.
            output_loading_info=True,
        )
    # Where a class excuses its positions, they are sinusoids, which it computes.
    absent = {name for name in absent if not name.endswith("embed_positions.weight")}
    report["missing_keys"] = absent.union(report["missing_keys"])
    return model.eval().requires_grad_(False), report


def needs_decoder_input(module: Any) -> bool:
    takes_it = "decoder_input_ids" in signature(module.forward).parameters
    return takes_it and module.config.model_type not in _SELF_DECODING


def _configuration(settings: Mapping[str, Any]) -> Any:
    if (model_type := settings["model_type"]) not in transformers.CONFIG_MAPPING:
        raise _unknown(f"the model_type {model_type!r}")
    kind: Any = transformers.CONFIG_MAPPING[model_type]
    # Its files spell an infinity as an object.
    decoded = getattr(kind, "_decode_special_floats", dict)(settings)
    return kind.from_dict(decoded)


def _model_class(config: Any, name: str | None) -> Any:
    if name is None:
        bare = transformers.MODEL_MAPPING[type(config)]
        return bare[0] if isinstance(bare, tuple) else bare
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise _unknown(f"the class {name!r}")
    return found


def _unknown(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"neither Plait nor transformers {transformers.__version__} has {what} that config.json "
        "names: if it is new, run `pip install --upgrade transformers`"
    )


def _has_experts(kind: Any) -> bool:
    return bool(getattr(kind, "_can_set_experts_implementation", bool)())


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    files = [path.parent / name for name in shard_names(path)] or [path]
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        # Other tensors may be integers, such as positions and counts.
        if tensor.dtype not in _FLOATS and name.endswith("weight"):
            raise UnsupportedError(
                f"the tensor {name!r} is {tensor.dtype}, and Plait reads weights of float32, "
                "float16 and bfloat16: if they are quantised, load the model that they came from"
            )
    return tensors


def _refuse_misfits(model: Any, part: Any, report: Mapping[str, Any]) -> None:
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"the tensor {name!r} has the shape {list(found)}, "
            f"but config.json calls for {list(wanted)}"
        )
    running = {name for each in (part, model.base_model) for name, _ in each.named_children()}
    spare, prefix = {"pooler", *_PRETRAINING_HEADS} - running, f"{model.base_model_prefix}."
    unexpected = [
        name
        for name in report["unexpected_keys"]
        if name.removeprefix(prefix).partition(".")[0] not in spare
        and not name.endswith(_MASK_TOKENS)
    ]
    if unexpected:
        raise UnsupportedError(
            f"the weights hold {_listed(unexpected)}, "
            "for which the architecture in config.json has no place"
        )


def _is_pooler(name: str) -> bool:
    return "pooler" in name.split(".")[:2]


def _listed(names: Collection[str]) -> str:
    return f"the tensor {min(names)!r}" + f" and {len(names) - 1} more" * (len(names) > 1)

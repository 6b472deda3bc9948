"""How images are prepared for a model, as its `preprocessor_config.json` and the flags say.

The meaning of each setting, and its default, is that of the processors in `transformers`.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from plait.loading.model_files import (
    LocalModel,
    ModelFiles,
    check_choices,
    find_config,
    read_config,
)
from plait.support.errors import InputError, ModelError, UnsupportedError

Size = tuple[int, int]  # Height and width.


class Resample(StrEnum):
    """In the order of Pillow's numbers for them."""

    NEAREST = "nearest"
    LANCZOS = "lanczos"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"


@dataclass(frozen=True)
class Preparation:
    """In the order in which they apply. One number to `resize` to is the shortest edge."""

    resize: Size | int | None = None
    resample: Resample = Resample.BILINEAR
    crop: Size | None = None
    rescale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


_COMMON = {
    "do_resize": True,
    "do_center_crop": False,
    "do_rescale": True,
    "do_normalize": True,
    "resample": 2,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
    "size": 224,
    "crop_size": 224,
    "default_to_square": True,
}
_CROPPED = {"default_to_square": False, "do_center_crop": True}
_CLIP = _CROPPED | {
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {},
    "beit": {"resample": 3},
    "deit": {"resample": 3, "size": 256, "do_center_crop": True},
    "convnext": {"resample": 3, "size": 384, "default_to_square": False, "crop_pct": 0.875},
    "mobilenetv1": _CROPPED | {"size": 256},
    "mobilenetv2": _CROPPED | {"size": 256},
    "clip": _CLIP,
    "bit": _CLIP,
}
_BORROWED = {"resnet": "convnext", "regnet": "convnext", "convnextv2": "convnext", "swin": "vit"}
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
# These change nothing in the pixels of an image that has been made RGB.
_IGNORED = {*_TYPE_KEYS, "processor_class", "do_convert_rgb", "do_reduce_labels", "reduce_labels"}
_IGNORED |= {"data_format", "transformers_version"}
# From this size on, ConvNeXt's processor squashes an image instead of cropping it.
_CONVNEXT_WARP = 384


def load_preparation(
    model: ModelFiles,
    named: Path | None,
    overrides: dict[str, Any],
    implied: Preparation | None = None,
    needs_scaling: bool = False,
) -> Preparation:
    """`implied` is what the model's input tells. With `needs_scaling`, no default suits it."""
    preparation, is_scaled = Preparation(), bool(overrides.keys() & {"rescale", "mean", "std"})
    if path := named or model.side_file("preprocessor_config.json"):
        config = {key: value for key, value in read_config(path).items() if value is not None}
        try:
            preparation = _configured(config, _family(config, [model, LocalModel(path)]))
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"{str(path)!r} has a malformed setting: {error}") from None
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{str(path)!r} asks for {error}, which Plait does not implement: "
                "prepare the images yourself, and give them as a .npy file"
            ) from None
    elif implied:
        own_size = None if overrides.keys() & {"resize", "crop"} else implied.resize
        preparation = replace(preparation if is_scaled else implied, resize=own_size)
    elif not overrides or (needs_scaling and not is_scaled):
        raise ModelError(
            "found no preprocessor_config.json with the model: name one with `preprocessor=`, "
            "or give `resize=`, `crop=`, `mean=` and `std=`"
        )
    preparation = replace(preparation, **overrides)
    numbers = (preparation.rescale, *preparation.mean, *preparation.std)
    if not all(map(math.isfinite, numbers)) or 0 in preparation.std:
        raise InputError(
            f"`rescale=`, `mean=` and `std=` must be finite, `std=` not 0: {preparation}"
        )
    return preparation


def _family(config: dict[str, Any], places: list[ModelFiles]) -> str:
    name = next(filter(None, map(config.get, _TYPE_KEYS)), None)
    # The oldest files name no processor, and leave it to the type of the model.
    name = name or find_config(places, "config.json").get("model_type")
    if name is None and config.keys() & {"crop_pct", "crop_size"}:
        raise UnsupportedError("a crop without an image_processor_type")
    family = re.sub("(imageprocessor|featureextractor).*|_", "", str(name or "vit").lower())
    family = _BORROWED.get(family, family)
    if family not in _DEFAULTS:
        raise UnsupportedError(f"the processor of {name!r}")
    return family


def _configured(config: dict[str, Any], family: str) -> Preparation:
    defaults: dict[str, Any] = _COMMON | _DEFAULTS[family]
    for key, value in config.items():
        if value and key not in defaults.keys() | _IGNORED and not key.startswith("_"):
            raise UnsupportedError(f"{key} = {value!r}")
    check_choices(config, [key for key in defaults if key.startswith("do_")], True, False)
    settings = defaults | config
    resize = _size(settings["size"], settings["default_to_square"])
    crop = _square(_size(settings["crop_size"], True)) if settings["do_center_crop"] else None
    if family == "convnext" and settings["do_resize"]:
        if crop or not isinstance(resize, int):
            raise UnsupportedError("crop_pct together with a centre crop or an exact size")
        if resize < _CONVNEXT_WARP:
            resize, crop = int(resize / settings["crop_pct"]), _square(resize)
        else:
            resize = _square(resize)
    if settings["resample"] not in range(len(Resample)):
        raise UnsupportedError(f"resample = {settings['resample']!r}")
    return Preparation(
        resize if settings["do_resize"] else None,
        list(Resample)[settings["resample"]],
        crop,
        float(settings["rescale_factor"]) if settings["do_rescale"] else 1.0,
        _numbers(settings["image_mean"] if settings["do_normalize"] else 0),
        _numbers(settings["image_std"] if settings["do_normalize"] else 1),
    )


def _size(setting: Any, is_square: bool) -> Size | int:
    if isinstance(setting, dict):
        setting = {key: _whole(value) for key, value in setting.items() if value is not None}
    match _whole(setting):
        case int(edge) if edge > 0:
            return _square(edge) if is_square else edge
        case {"shortest_edge": int(edge), **others} if edge > 0 and not others:
            return edge
        case {"height": int(height), "width": int(width), **others} if not others:
            return _size([height, width], is_square)
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise UnsupportedError(f"the size {setting!r}")


def _whole(value: Any) -> Any:
    """Some programs write 224 as 224.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _square(size: Size | int) -> Size:
    return (size, size) if isinstance(size, int) else size


def _numbers(setting: Any) -> tuple[float, ...]:
    return tuple(map(float, setting if isinstance(setting, list) else [setting]))

"""What transformers may see of a `config.json`: nothing that makes it fetch code or a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait.support.errors import UnsupportedError

# They choose kernels, which may be on the hub, or files, or what else a call returns.
_DROPPED = """attn_implementation experts_implementation fusion_config kernel_config use_kernels
transformers_weights output_attentions output_hidden_states output_router_logits return_dict
torchscript chunk_size_feed_forward""".split()  # noqa: SIM905
_OTHERWISE = "export the model to ONNX, and load that"


def checked_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The configurations of a model's parts are nested in its own, and get the same treatment."""
    if config.get("auto_map"):
        # A class of transformers may have the same name, and compute something else.
        raise UnsupportedError(
            "config.json has an auto_map, so the model is defined by code in its repository, "
            f"which Plait never runs: {_OTHERWISE}"
        )
    if config.get("quantization_config") or config.get("quantization"):
        raise UnsupportedError(
            "config.json says that the weights are quantised, and Plait reads only safetensors "
            "of floats: load the model that they were made from, or a quantised ONNX file"
        )
    if str(config.get("model_type")).startswith("timm_") or config.get("use_timm_backbone"):
        raise UnsupportedError(f"timm defines the model or its backbone: {_OTHERWISE}")
    if isinstance(config.get("backbone"), str) and not config.get("backbone_config"):
        raise UnsupportedError(
            f"config.json names the backbone {config['backbone']!r} without describing it, so "
            f"another repository would shape the model: {_OTHERWISE}"
        )
    return {
        key: checked_settings(value) if _is_section(key, value) else value
        for key, value in config.items()
        if key.lstrip("_") not in _DROPPED or _is_eager(key, value)
    }


def _is_section(key: str, value: object) -> bool:
    return isinstance(value, dict) and key not in ("id2label", "label2id")


def _is_eager(key: str, value: object) -> bool:
    """This one choice matters: it is how Gemma 2, for one, gets its cap on attention scores."""
    return (key, value) == ("attn_implementation", "eager")

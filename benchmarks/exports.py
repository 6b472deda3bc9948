"""Makes the ONNX files of the models that need more than one input and one output wired up."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

DETR = "facebook/detr-resnet-50"
WHISPER = "openai/whisper-tiny"
GPT2 = "distilbert/distilgpt2"

# From the names in timm's ResNet to those in transformers' own.
_RESNET_NAMES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^conv1\.", "embedder.embedder.convolution."),
    (r"^bn1\.", "embedder.embedder.normalization."),
    (r"^layer(\d)\.", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
]


def detr(path: Path) -> None:
    """The published weights, on transformers' own ResNet, since timm's needs torchvision."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = DetrForObjectDetection.from_pretrained(DETR, config=config)
    backbone = {}
    for name, weight in load_file(hf_hub_download(DETR, "model.safetensors")).items():
        _, found, name = name.partition("backbone.conv_encoder.model.")
        for pattern, replacement in _RESNET_NAMES:
            name = re.sub(pattern, replacement, name)
        if found:
            backbone[name] = weight
    model.model.backbone.model.load_state_dict(backbone)

    def forward(pixels: Any) -> Any:
        found = model(pixel_values=pixels)
        return found.logits, found.pred_boxes

    inputs = {"pixel_values": (torch.randn(2, 3, 200, 264), {0: "batch", 2: "height", 3: "width"})}
    _export(model, forward, inputs, ["logits", "pred_boxes"], path)


def whisper_encoder(path: Path) -> None:
    import torch
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained(WHISPER).encoder
    inputs = {"input_features": (torch.randn(2, 80, 3000), {0: "batch"})}
    _export(encoder, lambda x: encoder(x).last_hidden_state, inputs, ["last_hidden_state"], path)


def wav2vec2(path: Path) -> None:
    """Long filters over one axis, before a transformer of four layers."""
    import torch
    from transformers import Wav2Vec2Model

    model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=4)
    inputs = {"input_values": (torch.randn(1, 24000), {})}
    _export(model, lambda x: model(x).last_hidden_state, inputs, ["last_hidden_state"], path)


def gpt2_step(path: Path) -> None:
    """Takes new tokens and the keys and values so far, and gives logits and the longer cache."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(GPT2)
    config = model.config
    entries = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]

    def forward(ids: Any, *past: Any) -> Any:
        cache = DynamicCache(config=config)
        for layer in range(config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    inputs = {"input_ids": (torch.ones(2, 3, dtype=torch.int64), {0: "batch", 1: "new"})}
    for entry in entries:
        past = torch.randn(2, config.n_head, 5, config.n_embd // config.n_head)
        inputs[f"past.{entry}"] = (past, {0: "batch", 2: "past"})
    _export(model, forward, inputs, ["logits", *(f"present.{entry}" for entry in entries)], path)


def loop_of_additions(path: Path) -> None:
    """So little work in each trip that only the cost of the loop itself is left to measure."""
    import onnx

    text = """
        <ir_version: 10, opset_import: ["" : 21]>
        additions (int64 trips, float[16] start, float[16] step) => (float[16] total) {
            total = Loop (trips, "", start) <
                body = trip (int64 index, bool going, float[16] sum) => (bool on, float[16] next) {
                    on = Identity (going)
                    next = Add (sum, step)
                }
            >
        }
    """
    onnx.save(onnx.parser.parse_model(text), path)


def _export(
    model: Any,
    function: Callable[..., Any],
    inputs: dict[str, tuple[Any, dict[int, str]]],
    outputs: list[str],
    path: Path,
) -> None:
    """`inputs` holds an example of each, and the names of its axes that vary."""
    import torch

    class Wired(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return function(*tensors)

    examples, axes = zip(*inputs.values(), strict=True)
    torch.onnx.export(
        Wired().eval(),
        examples,
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(axes,),
        verbose=False,
    )

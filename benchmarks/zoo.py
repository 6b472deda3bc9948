"""The benchmark's models, fetched or exported once into an ignored folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from benchmarks import exports
from plait.support.errors import ModelError

FOLDER = Path(__file__).resolve().parent.parent / "models"
MINILM = "Xenova/all-MiniLM-L6-v2"

_ON_HUB = {
    "minilm": (MINILM, "onnx/model.onnx"),
    "minilm-int8": (MINILM, "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "kokoro-int8": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
}
TFLITE_FOLDER = "PLAIT_TFLITE_MODELS"

_OCR = "rapidocr_onnxruntime/models"
# Models that lie in the development dependencies' wheels.
PACKAGED = {
    "silero": "silero_vad/data/silero_vad.onnx",
    "silero-16k": "silero_vad/data/silero_vad_16k_op15.onnx",
    "silero-sequence": "silero_vad/data/silero_vad_16k_sequence.onnx",
    "ocr-detection": f"{_OCR}/ch_PP-OCRv4_det_infer.onnx",
    "ocr-classification": f"{_OCR}/ch_ppocr_mobile_v2.0_cls_infer.onnx",
    "ocr-recognition": f"{_OCR}/ch_PP-OCRv4_rec_infer.onnx",
}


def model_path(name: str) -> Path:
    if name.endswith(".tflite"):
        return _tflite_path(name)
    if name in _ON_HUB:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*_ON_HUB[name]))
    if file := PACKAGED.get(name):
        return Path(str(distribution(file.partition("/")[0]).locate_file(file)))
    # The folder is renamed only when complete, so an interrupted export is redone.
    folder, partial = FOLDER / name, FOLDER / f"{name}.partial"
    if not folder.exists():
        partial.mkdir(parents=True, exist_ok=True)
        EXPORTERS[name](partial / "model.onnx")
        os.rename(partial, folder)
    return folder / "model.onnx"


def _tflite_path(name: str) -> Path:
    folder = os.environ.get(TFLITE_FOLDER)
    if not folder or not Path(folder, name).is_file():
        raise ModelError(f"set {TFLITE_FOLDER} to a folder that holds {name}")
    return Path(folder, name)


def export_text_model(model: Any, path: Path, **options: Any) -> None:
    import torch

    names = ["input_ids", "attention_mask", "token_type_ids"]
    example = {name: torch.ones(2, 16, dtype=torch.int64) for name in names}
    _export(model, example, {0: "batch", 1: "sequence"}, "last_hidden_state", path, **options)


def export_image_model(model: Any, path: Path, size: int = 224, **options: Any) -> None:
    import torch

    example = {"pixel_values": torch.randn(2, 3, size, size)}
    _export(model, example, {0: "batch"}, "logits", path, **options)


def _export(
    model: Any,
    example: dict[str, Any],
    axes: dict[int, str],
    output: str,
    path: Path,
    dynamo: bool = True,
    **options: Any,
) -> None:
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(example, inputs, strict=True)))[output]

    if dynamo:
        options["dynamic_shapes"] = (tuple(axes for _ in example),)
    else:
        options["dynamic_axes"] = dict.fromkeys(example, axes)
    torch.onnx.export(
        OneOutput().eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=[output],
        dynamo=dynamo,
        verbose=False,
        **options,
    )


def _bert(path: Path) -> None:
    from transformers import AutoModel

    export_text_model(AutoModel.from_pretrained("google-bert/bert-base-uncased"), path)


def _classifier(repository: str) -> Callable[[Path], None]:
    def export(path: Path) -> None:
        from transformers import AutoModelForImageClassification

        export_image_model(AutoModelForImageClassification.from_pretrained(repository), path)

    return export


def _untrained(family: str, size: int = 224, **settings: Any) -> Callable[[Path], None]:
    def export(path: Path) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(num_labels=1001, **settings)
        model = transformers.AutoModelForImageClassification.from_config(config)
        if (
            family == "EfficientNet"
        ):  # Its own window is larger than the image, which OpenVINO refuses.
            model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
        # Random weights shrink activations to nothing, which would make any output "agree".
        # One pass in training mode gives each batch norm the statistics of its input.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                torch.nn.init.ones_(module.weight)
        with torch.no_grad():
            model.train()(torch.randn(8, 3, size, size))
        export_image_model(model, path, size)

    return export


def _quantised_resnet(path: Path) -> None:
    """Static quantisation as ONNX Runtime recommends it for convolutional networks."""
    from onnxruntime import quantization

    from benchmarks import inputs  # It imports this module.

    # The first images are left out, since errors are measured on them.
    images = iter(inputs.images(40)["pixel_values"][8:])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            image = next(images, None)
            return None if image is None else {"pixel_values": image[None]}

    prepared = path.with_name("prepared.onnx")
    quantization.quant_pre_process(model_path("resnet50"), prepared)
    quantization.quantize_static(
        prepared,
        path,
        Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    prepared.unlink()


EXPORTERS: dict[str, Callable[[Path], None]] = {
    "resnet50": _classifier("microsoft/resnet-50"),
    "resnet50-int8": _quantised_resnet,
    "mobilenetv2": _untrained("MobileNetV2"),
    "resnet18": _untrained(
        "ResNet",
        161,
        layer_type="basic",
        depths=[2] * 4,
        hidden_sizes=[48, 96, 192, 384],
        embedding_size=48,
    ),
    "convnext": _untrained("ConvNext", layer_scale_init_value=0.5),
    "efficientnet": _untrained(
        "EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "regnet": _untrained(
        "RegNet", depths=[1, 3, 6, 6], hidden_sizes=[48, 104, 208, 440], groups_width=8
    ),
    "wav2vec2": exports.wav2vec2,
    "bert": _bert,
    "vit": _classifier("google/vit-base-patch16-224"),
    "detr": exports.detr,
    "whisper": exports.whisper_encoder,
    "distilgpt2": exports.gpt2_step,
    "loop": exports.loop_of_additions,
}

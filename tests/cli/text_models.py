"""Writes the side files of a text model into the working directory."""

import json
from pathlib import Path

import onnx
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.models import model


def save_tokenizer(words, unknown):
    """A token for each word, between [CLS] and [SEP] if they are among the words."""
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if "[CLS]" in words:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save("tokenizer.json")
    return tokenizer


def save_embedding(table, text="y = Gather(E, input_ids)"):
    inputs = dict.fromkeys(["input_ids", "attention_mask"], "int64[batch, length]")
    onnx.save(model(text, E=table, **inputs), "model.onnx")


def configure(name, **settings):
    path = Path(f"{name}.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(settings))


def save_modules(pooling, *later, transformer=""):
    """Each later module is a type, or a type with its settings and its PyTorch tensors."""
    modules = [
        ("Pooling", pooling, None),
        *((m, None, None) if isinstance(m, str) else m for m in later),
    ]
    entries = [{"path": transformer, "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, weights) in enumerate(modules, 1):
        folder = f"{number}_{kind}"
        full = kind if "." in kind else f"sentence_transformers.models.{kind}"
        entries.append({"path": folder, "type": full})
        if config is not None:
            configure(f"{folder}/config", **config)
        if weights:
            from safetensors.torch import save_file

            save_file(weights, f"{folder}/model.safetensors")
    Path("modules.json").write_text(json.dumps(entries))

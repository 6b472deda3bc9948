"""Writes the side files of a text model into the working directory."""

import json
from pathlib import Path

from safetensors.torch import save_file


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
            save_file(weights, f"{folder}/model.safetensors")
    Path("modules.json").write_text(json.dumps(entries))

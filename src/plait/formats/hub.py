"""Fetches models from the Hugging Face hub, by addresses like `hf://org/repo[@revision][/file]`."""

from __future__ import annotations

from pathlib import Path


def is_address(source: str) -> bool:
    return source.startswith("hf://")


def fetch_model(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(address.removeprefix("hf://"), "onnx/model.onnx"))

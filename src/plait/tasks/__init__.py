"""A text or an image in, and a result out: what a model's own library gives from the same files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.tasks.classifier import Classifier, Label
    from plait.tasks.embedder import Embedder
    from plait.tasks.generation.reply import Generation, ToolCall
    from plait.tasks.generator import Generator
    from plait.tasks.reranker import Hit, Reranker
    from plait.tasks.tagger import Span, Tagger

__all__ = [
    "Classifier",
    "Embedder",
    "Generation",
    "Generator",
    "Hit",
    "Label",
    "Reranker",
    "Span",
    "Tagger",
    "ToolCall",
]

_MODULES = {
    "classifier": ("Classifier", "Label"),
    "embedder": ("Embedder",),
    "generator": ("Generation", "Generator", "ToolCall"),
    "reranker": ("Hit", "Reranker"),
    "tagger": ("Span", "Tagger"),
}


def __getattr__(name: str) -> Any:
    """Each task loads when it is first used, so that none slows another's start."""
    if (home := next((home for home in _MODULES if name in _MODULES[home]), None)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{home}")
    for each in _MODULES[home]:
        globals()[each] = getattr(module, each)
        # Tracebacks and pickles give the public names, which outlast any move of the code.
        globals()[each].__module__ = __name__
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""A text or an image in, and a result out: what a model's own library gives from the same files."""

from plait.tasks.classifier import Classifier, Label
from plait.tasks.embedder import Embedder
from plait.tasks.generation.reply import Generation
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
]

# Tracebacks and pickles give the public names, which outlast any move of the code.
for _name in __all__:
    globals()[_name].__module__ = __name__

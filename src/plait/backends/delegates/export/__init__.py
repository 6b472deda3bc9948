"""The ONNX exporter, through which the delegates are given their clusters.

Each op has a form that gives the IR's meaning, edge cases included, or is refused. What may
differ is the rounding of floats, and the sign of a zero.
"""

from plait.backends.delegates.export import (
    activations,
    arithmetic,
    control,
    indexing,
    layers,
    movement,
    reductions,
    windows,
)
from plait.backends.delegates.export.model import Exported, export, operators, refusal
from plait.backends.delegates.export.writer import OPSET, Guard, Operator

__all__ = ["OPSET", "Exported", "Guard", "Operator", "export", "operators", "refusal"]

# Importing a family registers its forms.
del activations, arithmetic, control, indexing, layers, movement, reductions, windows

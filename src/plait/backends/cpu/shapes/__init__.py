"""The shape fixer: turns a fused graph into kernel steps on strided tensors."""

from plait.backends.cpu.shapes.fixer import fix_shapes
from plait.backends.cpu.shapes.schedule import Routine, Schedule, Step
from plait.backends.cpu.shapes.tensor import Buffer, Tensor

__all__ = ["Buffer", "Routine", "Schedule", "Step", "Tensor", "fix_shapes"]

"""Plait inside PyTorch: `torch.compile(model, backend="plait")`, which needs no import of this."""

from plait.torch.report import Report, explain

__all__ = ["Report", "explain"]

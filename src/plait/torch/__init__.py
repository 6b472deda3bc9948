"""Plait inside PyTorch: `torch.compile(model, backend="plait")`, which needs no import of this."""

from plait.support.errors import BackendError

__all__ = ["Report", "explain"]


class _NoTorchError(BackendError, ModuleNotFoundError):
    """Code that probes for this module expects an `ImportError`."""


try:
    from plait.torch.report import Report, explain
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise _NoTorchError("plait.torch needs PyTorch: run `pip install torch`") from None

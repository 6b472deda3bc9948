"""What runs in the process that exports a model."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Sequence
from typing import Any

from plait.frontends.torch.frozen import FlatPickler
from plait.ir import dims
from plait.support.call_context import CallContext
from plait.support.errors import UnsupportedError

# Some architectures would otherwise fetch kernels from the hub as they are constructed.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
_OLDEST_TRANSFORMERS = 5


class Exporter:
    def __init__(self) -> None:
        os.environ.update(ENVIRONMENT)
        # Both libraries draw progress bars, and print whole graphs where they fail.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
        self._buffers: list[pickle.PickleBuffer] = []

    def export(self, _: Sequence[Any], context: CallContext, *arguments: Any) -> tuple[Any, Any]:
        """The weights stay behind, and cross one at a time, so that no message copies them all."""
        _check_libraries()
        from plait.frontends.architectures.export.tracing import import_checkpoint

        content = io.BytesIO()
        pickler = FlatPickler(content, 5, buffer_callback=self._buffers.append)
        pickler.dump(import_checkpoint(*arguments))
        return (content.getvalue(), len(self._buffers), dims.fresh_mark()), ()

    def buffer(self, _: Sequence[Any], context: CallContext, index: int) -> tuple[bytes, Any]:
        return bytes(self._buffers[index].raw()), ()


def _check_libraries() -> None:
    remedy = "run `pip install --upgrade torch transformers`"
    try:
        import torch  # noqa: F401
        import transformers
    # A broken installation raises errors of many types.
    except Exception as error:
        raise UnsupportedError(
            f"cannot import torch and transformers ({error}): {remedy}"
        ) from None
    if int(transformers.__version__.partition(".")[0]) < _OLDEST_TRANSFORMERS:
        raise UnsupportedError(f"transformers {transformers.__version__} is too old: {remedy}")

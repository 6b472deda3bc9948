"""Any other architecture, through transformers and `torch.export`.

They run in a process of their own. Both change global state as they work, and both read settings
of their host, such as patched classes and the default dtype, that are in no key of the cache.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from plait.frontends.architectures.config import ENCODER, FIRST_TOKEN, class_name
from plait.frontends.architectures.export.settings import checked_settings
from plait.frontends.torch.imported import Imported
from plait.ir import dims
from plait.support.call_context import UNLIMITED
from plait.support.errors import BackendError, InputError, UnsupportedError
from plait.support.processes.process import Lost, Process

_SERVICE = "plait.frontends.architectures.export.service:Exporter"


def import_through_export(
    path: Path, config: Mapping[str, Any], pins: Mapping[str, str], signature: str | None
) -> Imported:
    name = class_name(config) or config["model_type"]
    if signature == FIRST_TOKEN:
        raise InputError(f"signature is {signature!r}; {name} has only {[ENCODER]}")
    settings = checked_settings(config)
    if missing := [each for each in ("torch", "transformers") if find_spec(each) is None]:
        raise UnsupportedError(
            f"{name} is not built into Plait, so its first load needs torch and transformers: "
            f"run `pip install {' '.join(missing)}`"
        )
    return _export_in_child(path.absolute(), settings, dict(pins), signature == ENCODER)


def _export_in_child(*arguments: Any) -> Imported:
    process = Process(_SERVICE, None)
    try:
        process.start()
        content, count, fresh_mark = process.ask(("export", *arguments), (), UNLIMITED).answer
        buffers = [process.ask(("buffer", i), (), UNLIMITED).answer for i in range(count)]
    except Lost as cause:
        raise BackendError(
            f"the process that exports the model was lost ({cause}): it may have run out of memory"
        ) from None
    finally:
        process.kill()
    dims.skip_fresh(fresh_mark)
    imported: Imported = pickle.loads(content, buffers=buffers)
    return imported

"""Reads a .pt2 file. PyTorch's loader gets a copy that holds only what Plait needs.

Copying tests the checksums, which that loader ignores. It leaves out pickles and compiled code, and
puts plain containers in place of classes whose packages this process may not have imported. That
does not make a hostile file safe: the loader also evaluates text in the graph as Python.
"""

from __future__ import annotations

import io
import json
import zipfile
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from plait.frontends.torch.inputs import shape_environments
from plait.frontends.torch.names import child_keys
from plait.support.errors import ModelError, PlaitError, UnsupportedError

_GRAPH = "models/model.json"
_PLAIN_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict")


def read_program(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as file:
            copy = _essentials(file)
        return _mended(load_pt2(copy).exported_programs["model"])
    except PlaitError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None
    # The loader raises whatever the damage leads to, and wraps that in an error that says less.
    except Exception as error:
        reason = str(error.__cause__ or error) or type(error).__name__
        raise ModelError(f"the .pt2 file is damaged, or PyTorch cannot read it: {reason}") from None


def _mended(program: ExportedProgram) -> ExportedProgram:
    """The loader files a derived size's range among the symbols', where decomposing trips on it."""
    for environment in shape_environments(program):
        for formula in [key for key in environment.var_to_range if not key.is_Symbol]:
            del environment.var_to_range[formula]
    return program


def _essentials(file: zipfile.ZipFile) -> io.BytesIO:
    entries = {name.partition("/")[2]: name for name in file.namelist()}
    if _GRAPH not in entries:
        raise ModelError(
            "the archive holds no exported program: write one with torch.export.save, "
            "not with torch.save, torch.jit.save or AOTInductor"
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as copy:
        for entry, name in entries.items():
            if entry == _GRAPH:
                copy.writestr(name, _with_plain_containers(json.loads(file.read(name))))
            elif entry.startswith("data/sample_inputs/"):
                copy.writestr(name, b"")
            elif entry.startswith(("data/weights/", "data/constants/")):
                _refuse_pickles(entry, content := file.read(name))
                copy.writestr(name, content)
            elif not entry.startswith(("data/", "models/", "extra/")):
                copy.writestr(name, file.read(name))
    buffer.seek(0)
    return buffer


def _refuse_pickles(entry: str, content: bytes) -> None:
    payloads = json.loads(content)["config"] if entry.endswith("_config.json") else {}
    # The loader tells a pickled object by the name of its entry, whatever the flag says.
    pickled = [
        name
        for name, payload in payloads.items()
        if payload["use_pickle"] or payload["path_name"].startswith(("custom_obj_", "opaque_obj_"))
    ]
    if pickled or entry.endswith(".pt"):
        raise UnsupportedError(
            f"the .pt2 file holds {(pickled or [entry])[0]!r} as a pickle, and Plait reads only "
            "plain tensors, as PyTorch 2.9 and later write them"
        )


def _with_plain_containers(program: Any) -> str:
    module = program["graph_module"]
    fields = module.get("treespec_namedtuple_fields", {})

    def plain(tree: Any) -> Any:
        children = [plain(child) for child in tree["children_spec"]]
        if tree["type"] in _PLAIN_CONTAINERS:
            return tree | {"children_spec": children}
        context = tree["context"]
        if tree["type"] == "collections.namedtuple":
            context = fields.get(context, {}).get("field_names")
        elif isinstance(context, str) and context.startswith("["):
            context = json.loads(context)
        keys = json.dumps(list(child_keys(context, len(children))))
        return {"type": "builtins.dict", "context": keys, "children_spec": children}

    for entry in module["module_call_graph"]:
        for side in ("in_spec", "out_spec") if entry.get("signature") else ():
            protocol, tree = json.loads(entry["signature"][side])
            entry["signature"][side] = json.dumps([protocol, plain(tree)])
    return json.dumps(program)

"""An iterator's state as JSON, with what it takes to refuse one from elsewhere."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import xxhash

from plait.data.stage import Stage, State
from plait.data.stages.sources import Unreplayable
from plait.support.errors import InputError, UnsupportedError

# It covers the stages' identities, their states, and the order that a shuffle's seed gives.
VERSION = 1


def saved(stage: Stage, seed: int, state: State) -> dict[str, Any]:
    def refuse(unreplayable: Unreplayable) -> None:
        raise unreplayable

    try:
        identities = [each.identity() for each in stage.chain()]
        content = {"pipeline": identities, "seed": seed, "state": state}
        text = json.dumps(content, default=refuse, sort_keys=True)
    except Unreplayable as reason:
        raise UnsupportedError(f"this pipeline can have no checkpoint: {reason}") from None
    return {"version": VERSION, **json.loads(text), "checksum": _checksum(text)}


def restored(stage: Stage, checkpoint: Mapping[str, Any]) -> tuple[int, State]:
    """The seed and the state."""
    if not isinstance(checkpoint, Mapping) or "version" not in checkpoint:
        raise InputError("this is not a checkpoint: expected the result of state_dict()")
    if checkpoint["version"] != VERSION:
        found = checkpoint["version"]
        raise InputError(f"the checkpoint has version {found!r}, and this Plait reads {VERSION}")
    content = {key: checkpoint.get(key) for key in ("pipeline", "seed", "state")}
    text = json.dumps(content, sort_keys=True, default=repr)
    if checkpoint.get("checksum") != _checksum(text):
        raise InputError("the checkpoint is damaged: its checksum does not match")
    here = zip_longest(checkpoint["pipeline"], saved(stage, 0, None)["pipeline"], stage.chain())
    for theirs, ours, each in here:
        if theirs != ours and not (theirs and each and each.accepts(theirs, checkpoint["seed"])):
            raise InputError(
                f"the checkpoint is of another pipeline: it has {theirs or 'nothing'} "
                f"where this has {ours or 'nothing'}"
            )
    return checkpoint["seed"], json.loads(text)["state"]


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())

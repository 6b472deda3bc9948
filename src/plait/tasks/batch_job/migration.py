"""Tells what version 1 of the journal would have recorded for the present command.

A folder of that version must match those settings. Where they differ from the present ones, it is a
correction that has changed the results, and not the user, so the rows are computed again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait.loading.model_files import Place, find_config
from plait.tasks.text.config import TextConfig
from plait.tasks.text.text_job import TextJob

_UNKNOWN_TO_VERSION_1 = (
    *("the tokenizer's configuration", "the side that is padded"),
    *("the prompt", "a step of modules.json"),
)


def version_1_settings(
    settings: Mapping[str, Any], job: object, places: Sequence[Place]
) -> dict[str, Any]:
    earlier = {name: value for name, value in settings.items() if name not in _UNKNOWN_TO_VERSION_1}
    if not isinstance(job, TextJob):
        return earlier
    if isinstance(columns := settings["--column"], tuple) and columns:
        earlier["--column"] = columns[-1]

    def only(file: str, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in find_config(places, file).items() if key in keys}

    config = TextConfig(
        find_config(places, "config.json"),
        only("tokenizer_config.json", "model_max_length", "truncation_side"),
        only("sentence_bert_config.json", "max_seq_length"),
    )
    return earlier | job.lengths_and_padding(config)

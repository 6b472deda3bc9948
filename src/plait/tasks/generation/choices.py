"""What a run over files asks of a language model, beside the prompts themselves."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Choices:
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    schema: Path | None = None
    system: str | None = None
    raw: bool | None = None  # Continue each text, even if the model has a chat template.
    concurrency: int | None = None

    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

"""What a user can choose about the local model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from runtime._settings import Settings

DEMO_WEIGHTS = "HuggingFaceTB/SmolLM2-360M-Instruct"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*((/\w[\w.+-]*)+\.gguf)?", re.ASCII | re.IGNORECASE)


class LocalSettings(Settings):
    """The local model's settings.

    `weights` is a Hugging Face repository of safetensors, a GGUF file in one, or a path to either kind.
    """

    weights: str = DEMO_WEIGHTS
    context_window: int = Field(default=4096, ge=512)
    max_output_tokens: int = Field(default=768, ge=1)
    parallel: int = Field(default=2, ge=1, le=64)
    threads: int | None = Field(default=None, ge=1)
    cache_dir: Path | None = None

    @field_validator("weights", mode="before")
    @classmethod
    def _is_a_name_or_a_path(cls, value: object) -> str:
        weights = str(value.absolute() if isinstance(value, Path) else value).strip()
        if not (weights.startswith(("/", ".", "~")) or _HUB_NAME.fullmatch(weights)) or not weights.isprintable():
            raise ValueError(
                f'{value!r} names no weights; write "owner/repository", "owner/repository/file.gguf", '
                'or a path that starts with "/", "./" or "~"'
            )
        return weights

    @model_validator(mode="after")
    def _leaves_room_for_a_prompt(self) -> Self:
        if self.max_output_tokens >= self.context_window:
            raise ValueError(
                f"max_output_tokens ({self.max_output_tokens}) leaves no room for a prompt; "
                f"lower it, or raise context_window ({self.context_window})"
            )
        return self

    @property
    def weights_path(self) -> Path | None:
        """Where the weights are, if they are on this machine and not on the hub."""
        return Path(self.weights).expanduser().absolute() if self.weights.startswith(("/", ".", "~")) else None

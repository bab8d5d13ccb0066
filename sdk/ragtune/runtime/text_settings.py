"""What a model's manifest says about text."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from ragtune.runtime.manifest import Frozen


class Text(Frozen):
    """How `embed` and `score` turn text into tokens, and which outputs they read."""

    max_length: int = Field(ge=1)
    lower_case: bool = False
    prompt: str = ""
    embedding: str | None = None
    score: str | None = None
    activation: Literal["none", "sigmoid"] = "none"

    @property
    def main_output(self) -> str:
        """The output behind the model's own method for text. A job times it, and judges quality by it."""
        name = self.score or self.embedding
        assert name
        return name

    @property
    def gives_scores(self) -> bool:
        """Whether that output holds scores, and not vectors."""
        return bool(self.score)

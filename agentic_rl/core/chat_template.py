"""A job's choice of chat template."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TemplateChoice:
    text: str | None = None  # None keeps the model folder's own
    kwargs: dict[str, Any] = field(default_factory=dict)

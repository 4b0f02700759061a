"""What a process needs to make a `Policy` of a sampler."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.agents.images import Vision
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.sampling import Sampler
from agentic_rl.weights.architecture import read_tokenizer, read_turn_ends
from agentic_rl.weights.images import ImageProcessor


@dataclass(frozen=True)
class PolicySettings:
    context_tokens: int
    vocabulary_size: int
    template_kwargs: dict[str, Any]
    tool_format: str
    image_options: dict[str, Any] | None = None  # None takes no images
    chat_template: str | None = None  # None keeps the folder's own

    def open(self, folder: Path, sampler: Sampler) -> Policy:
        codec, options = self.codec(folder), self.image_options
        vision = None if options is None else Vision(ImageProcessor(folder), options)
        return Policy(
            sampler, codec, self.context_tokens, self.vocabulary_size, self.tool_format, vision
        )

    def codec(self, folder: Path) -> TextCodec:
        tokenizer = read_tokenizer(folder, self.chat_template)
        ends = read_turn_ends(folder, tokenizer, self.template_kwargs).ids
        return TextCodec(tokenizer, ends, self.template_kwargs)

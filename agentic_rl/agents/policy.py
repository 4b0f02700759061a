"""The model as agents reach it."""

from dataclasses import dataclass

from agentic_rl.agents.text import TextCodec
from agentic_rl.core.sampling import Sampler


@dataclass(frozen=True)
class Policy:
    sampler: Sampler
    codec: TextCodec
    context_tokens: int
    vocabulary_size: int  # of the model, which may exceed its tokenizer's

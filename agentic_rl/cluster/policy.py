"""What a process needs to make a `Policy` of a sampler."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.sampling import Sampler
from agentic_rl.weights.architecture import end_token_ids, read_tokenizer


@dataclass(frozen=True)
class PolicySettings:
    context_tokens: int
    vocabulary_size: int
    template_kwargs: dict[str, Any]
    tool_format: str

    def open(self, folder: Path, sampler: Sampler) -> Policy:
        tokenizer = read_tokenizer(folder)
        ends = end_token_ids(folder, tokenizer.eos_token_id)
        codec = TextCodec(tokenizer, ends, self.template_kwargs)
        return Policy(sampler, codec, self.context_tokens, self.vocabulary_size, self.tool_format)

"""A stand-in for the model, to test an agent with no device, no Ray and no weights."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from agentic_rl.agent_runners import as_agent, make_runner
from agentic_rl.agents.config import AgentConfig
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.chat_template import find_turn_ends
from agentic_rl.core.episode import Episode, Task
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.episodes import with_gateway
from agentic_rl.samplers.config import RolloutConfig

__all__ = ["ScriptedModel"]

_SAMPLING = SamplingSettings(max_new_tokens=4096)
_CONTEXT_TOKENS = 65536
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ScriptedModel:
    """A model that gives `replies` in turn and then again, or what a function makes of each prompt.

    Without a `tokenizer`, prompts are in ChatML, tools are called by tags, and a token is a byte.
    """

    def __init__(
        self, replies: str | Sequence[str] | Callable[[str], str], tokenizer: Any = None
    ) -> None:
        self.prompts: list[str] = []  # as the model saw them
        if isinstance(replies, str):
            replies = [replies]
        if not callable(replies) and not len(replies):
            raise ValueError("a ScriptedModel needs at least one reply")
        script = itertools.cycle(() if callable(replies) else list(replies))
        self._reply = replies if callable(replies) else lambda _: next(script)
        tokenizer = tokenizer or byte_tokenizer()
        self._codec = TextCodec(tokenizer, find_turn_ends(tokenizer).ids)

    async def run(
        self,
        agent: Callable[..., Any],
        task: Task,
        *,
        timeout_s: float = 60.0,
        options: Mapping[str, Any] | None = None,
    ) -> Episode:
        """One episode. It has `reward`, `status`, `messages`, and `failure` if the agent failed."""
        own, options = as_agent(agent), dict(options or {})
        own = own if isinstance(own, type) else partial(own, **options)
        served = with_gateway(own, GatewayConfig(enabled=True))
        keys = AgentConfig.model_construct(path="", timeout_s=timeout_s, options=options)
        rollout = RolloutConfig(group_size=1, max_new_tokens=_SAMPLING.max_new_tokens)
        runner = make_runner(served, self._policy(), keys, rollout)
        [group] = await runner.run([GroupRequest(0, task, 1, _SAMPLING, seed=0)])
        return group.episodes[0]

    async def sample(self, request: SampleRequest) -> Sample:
        """The next scripted reply, cut at a stop string or at the token limit."""
        await asyncio.sleep(0)  # or an endless agent could never be timed out
        self.prompts.append(prompt := self._codec.decode(request.prompt_ids))
        text, settings = self._reply(prompt), request.settings
        stops = [text.index(stop) + len(stop) for stop in settings.stop if stop in text]
        ids = self._codec.encode(text[: min(stops, default=None)], continues=True)
        ids += [] if stops else [self._codec.turn_ends.after_reply]
        kept = ids[: settings.max_new_tokens]
        return Sample(kept, [0.0] * len(kept), "stop" if kept == ids else "length", version=0)

    def _policy(self) -> Policy:
        return Policy(self, self._codec, _CONTEXT_TOKENS, len(self._codec.tokenizer))


def byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=_CHATML
    )

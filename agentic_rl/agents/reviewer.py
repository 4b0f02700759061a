"""The model as the reviewer of its own episodes, for an experience library."""

from dataclasses import dataclass

from agentic_rl.agents.dialogue import ApiDownError, ChatModel, ContextFullError, RefusedCallError
from agentic_rl.core.episode import Message
from agentic_rl.core.library import Opinion
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.errors import UserError


@dataclass(frozen=True)
class ModelReviewer:
    chat_model: ChatModel
    settings: SamplingSettings

    async def __call__(self, messages: list[Message], seed: int) -> Opinion:
        try:
            exchange = await self.chat_model.dialogue(seed, seed).reply(messages, [], self.settings)
        except (ContextFullError, RefusedCallError) as error:
            return Opinion("", 0, str(error), isinstance(error, RefusedCallError))
        except ApiDownError as error:  # skipping would make the library depend on the outage
            raise UserError(f"{error}; the same command resumes") from error
        is_cut = exchange.reply.finish_reason == "length"
        tokens = exchange.prompt_tokens + exchange.sampled_tokens
        flaw = "it was cut off at library.max_new_tokens" if is_cut else None
        return Opinion(exchange.reply.text, tokens, flaw)

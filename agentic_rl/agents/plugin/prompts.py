"""The ids of a plugin's text prompts, each of which repeats most of an earlier one."""

import hashlib
from array import array

from agentic_rl.agents.messages import normalised
from agentic_rl.agents.pictures import has_images
from agentic_rl.agents.piece_cache import PieceCache
from agentic_rl.agents.template import ChatTemplate
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.episode import Message


def chat_prompt(template: ChatTemplate, messages: list[Message]) -> str:
    """The text prompt for a plugin's conversation."""
    plain = normalised(messages)
    if has_images(plain):
        raise ValueError("a plugin's messages can hold no image")
    if plain[-1]["role"] == "assistant":
        raise ValueError("the last message is the assistant's; to prefill, send a text prompt")
    return template.render(plain, [])


class PromptEncoder:
    """Gives the tokenizer's ids, with those that it adds unless the prompt has its start token."""

    def __init__(self, codec: TextCodec) -> None:
        self._tokenizer = tokenizer = codec.tokenizer
        self._pieces = PieceCache(tokenizer, codec.encode)
        bare, whole = codec.encode("a", continues=False), tokenizer.encode("a")
        start = whole.index(bare[0])
        self._before, self._after = whole[:start], whole[start + len(bare) :]
        self._longest = 0

    def encode(self, prompt: str, conversations: int = 1) -> list[int]:
        """`conversations` is how many take turns, and so how many are worth remembering."""
        ids = self._pieces.encode(prompt, continues=False, room=2 * conversations * self._longest)
        self._longest = max(self._longest, len(ids))
        start = self._tokenizer.bos_token
        return ids if start and prompt.startswith(start) else [*self._before, *ids, *self._after]


def ids_digest(ids: "list[int] | memoryview") -> bytes:
    """Stands for a prompt, which is too long to keep for every call."""
    return hashlib.sha256(array("i", ids) if isinstance(ids, list) else ids).digest()

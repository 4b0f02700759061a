"""The ids of a plugin's text prompts, each of which repeats most of an earlier one."""

import hashlib
from array import array
from typing import Any

from agentic_rl.agents.piece_cache import PieceCache


class PromptEncoder:
    """Gives the tokenizer's ids, with those that it adds unless the prompt has its start token."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces = PieceCache(tokenizer, self._bare)
        bare, whole = self._bare("a", continues=False), tokenizer.encode("a")
        start = whole.index(bare[0])
        self._before, self._after = whole[:start], whole[start + len(bare) :]
        self._longest = 0

    def encode(self, prompt: str, conversations: int = 1) -> list[int]:
        """`conversations` is how many take turns, and so how many are worth remembering."""
        ids = self._pieces.encode(prompt, continues=False, room=2 * conversations * self._longest)
        self._longest = max(self._longest, len(ids))
        start = self._tokenizer.bos_token
        return ids if start and prompt.startswith(start) else [*self._before, *ids, *self._after]

    def _bare(self, text: str, *, continues: bool) -> list[int]:
        """A piece that continues another starts with an added token, so it needs no anchor."""
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def ids_digest(ids: "list[int] | memoryview") -> bytes:
    """Stands for a prompt, which is too long to keep for every call."""
    return hashlib.sha256(array("i", ids) if isinstance(ids, list) else ids).digest()

"""Between messages, text and ids, such that no text can pass for a special token."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentic_rl.core.episode import Message

# Two Unicode noncharacters, which no text is meant to hold. They mark where to cut the spelling
# of a special token in two, so that the tokenizer sees plain text on both sides.
_CUT = "\ufdd0\ufdef"


class Escaped(str):
    """Text in which a special token stands only where the model really sampled one."""


class DecodedReply(NamedTuple):
    text: str
    escaped: Escaped
    ending: str  # the token that ended it, if one did


class TextCodec:
    """Rendered text is in escaped form; `encode` takes that form."""

    def __init__(
        self, tokenizer: Any, ends: frozenset[int], template_kwargs: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.ends = ends
        self._template_kwargs = template_kwargs or {}
        self._special = {
            i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special
        }
        spellings = "|".join(map(re.escape, self._special.values()))
        self._special_start = re.compile(f"(?={spellings})(.)", re.DOTALL)
        self._anchor = tokenizer.eos_token

    def render(
        self, escaped_messages: list[Message], tools: Sequence[Any] | None, *, asks: bool = True
    ) -> str:
        """With `asks`, it ends where the assistant's reply begins."""
        return self.tokenizer.apply_chat_template(
            escaped_messages,
            tools=self.escape(list(tools)) if tools else None,
            add_generation_prompt=asks,
            tokenize=False,
            **self._template_kwargs,
        )

    def escape(self, value: Any) -> Any:
        """A copy of a JSON-like value in which no string spells a special token."""
        if isinstance(value, Escaped):
            return value
        if isinstance(value, str):
            return self._special_start.sub(rf"\1{_CUT}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def encode(self, text: str, *, continues: bool) -> list[int]:
        """`continues` says that the text follows earlier tokens."""
        first, *rest = text.split(_CUT)
        ids = self._encode_continuation(first) if continues else self._encode(first)
        return ids + [token for piece in rest for token in self._encode_continuation(piece)]

    def through_first_end(self, ids: list[int]) -> list[int]:
        """A reply as it would be sampled, without what a template adds after it."""
        end = next((at for at, id in enumerate(ids) if id in self.ends), None)
        return [*ids, self.tokenizer.eos_token_id] if end is None else ids[: end + 1]

    def with_start(self, prompt: str) -> str:
        """A raw prompt, after the token that this tokenizer begins every text with, if any."""
        start = self.tokenizer.bos_token
        adds_it = start and self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        return start + prompt.removeprefix(start) if adds_it else prompt

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def decode_reply(self, ids: list[int]) -> DecodedReply:
        end = len(ids) - (ids[-1] in self.ends)
        text = self.decode(ids[:end])
        runs = itertools.groupby(ids[:end], self._special.__contains__)
        pieces = ((special, self.decode(list(run))) for special, run in runs)
        escaped = "".join(piece if special else self.escape(piece) for special, piece in pieces)
        return DecodedReply(text, Escaped(escaped), self.decode(ids[end:]))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_continuation(self, text: str) -> list[int]:
        # SentencePiece tokenizers put a space before the start of a text, but not after a token.
        return self._encode(self._anchor + text)[len(self._encode(self._anchor)) :]

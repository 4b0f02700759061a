"""Between messages, text and ids, such that no text can pass for an added token."""

import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import Environment

from agentic_rl.core.chat_template import TurnEnds, find_turn_ends
from agentic_rl.core.episode import Message
from agentic_rl.core.grammar import Grammars
from agentic_rl.core.markup import is_tag
from agentic_rl.core.sampling import Sample, SamplingSettings

# Two Unicode noncharacters, which no text is meant to hold. They mark where to cut the spelling
# of an added token in two, so that the tokenizer sees plain text on both sides.
_CUT = "\ufdd0\ufdef"
_QUOTED_CUT = ascii(_CUT).strip("'")  # as a template writes it in JSON, or in a printed list


class Escaped(str):
    """Text in which an added token stands only where the model really sampled one."""


NO_TEXT = Escaped(_CUT)  # not empty to a template, yet it has no ids


class DecodedReply(NamedTuple):
    text: str
    escaped: Escaped
    ending: str  # the token that ended it, if one did


class TextCodec:
    """A tokenizer and its chat template. `render` gives escaped text, and `encode` takes it."""

    def __init__(
        self, tokenizer: Any, ends: frozenset[int], template_kwargs: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.ends = ends
        self.template_kwargs = template_kwargs or {}
        added, source = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self.markup = {id: token for id, token in added.items() if _is_markup(token, source)}
        self._escape = escaper(token.content for token in self.markup.values())
        self._anchor = tokenizer.eos_token

    @cached_property
    def turn_ends(self) -> TurnEnds:
        """Which of the `ends` the template writes after a reply, and which after a call."""
        return find_turn_ends(self.tokenizer, self.ends, self.template_kwargs)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(lambda: self.tokenizer)

    def render(
        self, escaped_messages: list[Message], tools: Sequence[Any] | None, *, asks: bool = True
    ) -> str:
        """The template's text. With `asks`, it ends where the assistant's reply begins."""
        text = self.tokenizer.apply_chat_template(
            escaped_messages,
            tools=self.escape(list(tools)) if tools else None,
            add_generation_prompt=asks,
            tokenize=False,
            **self.template_kwargs,
        )
        return text.replace(_QUOTED_CUT, _CUT)

    def client_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Those of a client's arguments for the template that it names, escaped."""
        if not arguments:
            return {}
        ours = {*inspect.signature(self.tokenizer.apply_chat_template).parameters, "messages"}
        if taken := arguments.keys() & {*ours, *self.tokenizer.special_tokens_map}:
            raise ValueError(f"chat_template_kwargs cannot set {min(taken)}")
        return self.escape({k: v for k, v in arguments.items() if k in self._template_words})

    @cached_property
    def _template_words(self) -> frozenset[str]:
        """The names in its code, but not those of attributes, as in `message.thinking`."""
        given = self.tokenizer.chat_template
        sources = given.values() if isinstance(given, dict) else [given or ""]
        pairs = (p for source in sources for p in itertools.pairwise(Environment().lex(source)))
        return frozenset(
            word for before, (_, kind, word) in pairs if kind == "name" and before[2] != "."
        )

    def escape(self, value: Any) -> Any:
        """A copy of a JSON-like value in which no string spells a token of `markup`."""
        if isinstance(value, Escaped):
            return value
        if isinstance(value, str):
            return self._escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def encode(self, text: str, *, continues: bool) -> list[int]:
        """The ids of escaped text. `continues` says that the text follows earlier tokens."""
        first, *rest = text.split(_CUT)
        ids = self._encode_continuation(first) if continues else self._encode(first)
        return ids + [token for piece in rest for token in self._encode_continuation(piece)]

    def through_first_end(self, ids: list[int], *, has_calls: bool) -> list[int]:
        """A reply as it would be sampled, without what a template adds after it."""
        end = next((at for at, id in enumerate(ids) if id in self.ends), None)
        usual = self.turn_ends.after_call if has_calls else self.turn_ends.after_reply
        return [*ids, usual] if end is None else ids[: end + 1]

    def with_start(self, prompt: str) -> str:
        """A raw prompt, after the token that this tokenizer begins every text with, if any."""
        start = self.tokenizer.bos_token
        adds_it = start and self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        return start + prompt.removeprefix(start) if adds_it else prompt

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def spelling(self, id: int) -> bytes:
        """A token's bytes, which may be part of a character. An id that is unused has none."""
        vocabulary = self.grammars.vocabulary
        return vocabulary.decode_bytes([id]) if id < vocabulary.vocab_size else b""

    def decode_reply(self, ids: list[int]) -> DecodedReply:
        end = len(ids) - (ids[-1] in self.ends)
        pieces: list[str] = []
        before: list[int] = []  # SentencePiece drops the space that begins a text
        for is_markup, group in itertools.groupby(ids[:end], self.markup.__contains__):
            run = list(group)
            piece = self.decode(before + run).removeprefix(self.decode(before))
            pieces.append(piece if is_markup else self._escape(piece))
            before = run[-1:] if is_markup else []
        return DecodedReply(
            self.decode(ids[:end]), Escaped("".join(pieces)), self.decode(ids[end:])
        )

    def decode_sample(self, sample: Sample, settings: SamplingSettings) -> DecodedReply:
        """As `decode_reply`, where one of the `stop_ids` is an ending too."""
        whole, (*before, last) = self.decode_reply(sample.ids), sample.ids
        if sample.finish_reason != "stop" or last in self.ends or last not in settings.stop_ids:
            return whole
        text, escaped, _ = self.decode_reply(before) if before else ("", Escaped(), "")
        return DecodedReply(text, escaped, whole.escaped.removeprefix(escaped))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_continuation(self, text: str) -> list[int]:
        # SentencePiece tokenizers put a space before the start of a text, but not after a token.
        return self._encode(self._anchor + text)[len(self._encode(self._anchor)) :]


def escaper(spellings: Iterable[str]) -> Callable[[str], str]:
    """A function that cuts each of these spellings in a text after its first character."""
    rests = defaultdict(list)  # grouped, so that a character which begins none costs one test
    for spelling in (*spellings, _QUOTED_CUT):  # or a text that quotes the cut would become one
        rests[re.escape(spelling[0])].append(re.escape(spelling[1:]))
    starts = (f"{first}(?={'|'.join(rest)})" for first, rest in rests.items())
    pattern = re.compile("|".join(starts))
    return lambda text: pattern.sub(lambda start: start[0] + _CUT, text)


def unescaped(text: str) -> str:
    return text.replace(_CUT, "")


def _is_markup(token: Any, template: str) -> bool:
    """Whether an added token has a meaning beyond its spelling. Many that do are not `special`."""
    spelling = token.content
    is_named = re.match(r"[^\w\s]+\w", spelling) and spelling in template  # as GLM's /nothink
    return bool(token.special or is_tag(spelling) or is_named)

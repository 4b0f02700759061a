"""Which tokens a constraint allows next, by llguidance. Samplers and trainers both ask here."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from agentic_rl.core.markup import is_tag
from agentic_rl.core.sampling import Constraint

# With free blanks, a model could write them for ever.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_GUIDANCE = {"x-guidance": _LAYOUT}
# Forcing the tokenizer's own spelling of fixed text would make a token of a quoted <think>.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LIMITS = LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 64


class Matcher:
    """One reply's place in its grammar. After a `problem`, it allows only the end of the text."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self) -> bytes:
        """A bit for each of the tokenizer's ids, lowest first, which is set if it may come next."""
        return self._matcher.compute_bitmask()

    def advance(self, ids: Sequence[int]) -> None:
        for id in ids:
            self._matcher.consume_token(id)

    @property
    def problem(self) -> str:
        """Why it cannot go on, as after a token that was not allowed. Otherwise it is empty."""
        return self._matcher.get_error().strip().partition("\n")[0]


class Grammars:
    """One tokenizer's grammars. It reads the tokenizer only when a call first has a schema."""

    def __init__(self, read_tokenizer: Callable[[], Any]) -> None:
        self._read_tokenizer = read_tokenizer

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        tokenizer = self._read_tokenizer()
        if not tokenizer.is_fast:
            raise ValueError("a schema needs a model that has a tokenizer.json")
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:  # or a JSON string could hold the token </think>
            token["special"] |= is_tag(token["content"])
        spec |= {"padding": None, "truncation": None}
        return LLTokenizer(json.dumps(spec), eos_token=tokenizer.eos_token_id)

    def matcher(self, constraint: Constraint) -> Matcher:
        """A matcher at the reply's first token. A ValueError says why there can be none."""
        start = _compiled(self.vocabulary, constraint.schema, constraint.frame)
        matcher = Matcher(start.deep_copy())
        matcher.advance(constraint.begun_ids)
        if matcher.problem:
            begun = self.vocabulary.decode_str(list(constraint.begun_ids))
            raise ValueError(
                f"no reply that fits the schema begins with the prefill {begun!r:.200}. The JSON "
                "has the schema's order of keys, one space after each , and : and no other blanks"
            )
        return matcher


@lru_cache(maxsize=_KEPT_GRAMMARS)
def _compiled(vocabulary: LLTokenizer, schema: str, frame: str) -> LLMatcher:
    answer = f"answer: %json {json.dumps(json.loads(schema) | _GUIDANCE)}" if schema else ""
    grammar = LLMatcher.grammar_from_lark(f"{_OPTIONS}\n{answer}\n{frame}")
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    if problem := Matcher(matcher).problem:
        raise ValueError(f"the schema cannot be used: {problem:.400}")
    return matcher

"""An episode as a teacher is shown it: with more in its prompt than the policy had."""

from dataclasses import dataclass, replace
from functools import cached_property

from agentic_rl.agents.text import TextCodec
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.errors import UserError
from agentic_rl.core.splicing import spliced
from agentic_rl.core.templates import filled

_MARK = "question"


@dataclass(frozen=True)
class Hinter:
    """Adds the hint to the end of the episode's first question, in every branch.

    A branch that lacks that question gets it after its own.
    """

    codec: TextCodec
    template: str

    def __call__(self, episode: Episode) -> Episode:
        text = filled(self.template, episode.task, "distillation.hint")
        hint = self.codec.encode(self.codec.escape(f"\n\n{text}"), continues=True)
        first = list(episode.turns[0].context_ids)
        question = first[: self._cut(first)]
        turns = (self._hinted(t, hint, question) if t.parent is None else t for t in episode.turns)
        return replace(episode, turns=spliced(turns))

    def _hinted(self, turn: Turn, hint: list[int], question: list[int]) -> Turn:
        ids = list(turn.context_ids)
        cut = len(question) if ids[: len(question)] == question else self._cut(ids)
        return replace(turn, context_ids=ids[:cut] + hint + ids[cut:])

    def _cut(self, ids: list[int]) -> int:
        """Where the text of a prompt's last message ends."""
        cut = len(ids) - len(self._closing)
        if ids[cut:] != self._closing:
            raise UserError(
                "distillation.hint needs a first prompt that ends with a user's message"
            )
        return cut

    @cached_property
    def _closing(self) -> list[int]:
        """What the chat template puts between a user's text and the reply."""
        text = self.codec.render([{"role": "user", "content": _MARK}], None)
        return self.codec.encode(text.rpartition(_MARK)[2], continues=True)

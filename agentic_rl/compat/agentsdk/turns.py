"""From a trajectory's tokens and mask to turns, with the sampler's log-probs where they apply."""

import itertools
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from jinja2 import TemplateError
from torch import Tensor

from agentic_rl.agents.branches import text_digest
from agentic_rl.agents.messages import THOUGHT_KEYS
from agentic_rl.agents.policy import Policy
from agentic_rl.compat.agentsdk.api import StepTrajectory, Trajectory
from agentic_rl.compat.agentsdk.completions import (
    Call,
    Completions,
    PromptEncoder,
    chat_prompt,
    ids_digest,
    too_long,
)
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.runtime.redaction import NOT_SECRETS, redacted_prompt, secrets_in

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MAX_FILLER_TOKENS = 2  # of whitespace, which a template writes after a turn's end


class TurnBuilder:
    """Finds the call behind each reply of a trajectory, so that the sampled ids are trained.

    Plugins such as rLLM's keep only a reply's text, and encode it again with the template's ending.
    """

    def __init__(self, policy: Policy, batch: Completions, defaults: SamplingSettings) -> None:
        self._policy, self._codec, self._batch = policy, policy.codec, batch
        self._encoder = PromptEncoder(policy.codec)
        self._by_prompt: dict[bytes, list[Call]] = defaultdict(list)
        self._by_reply: dict[bytes, list[Call]] = defaultdict(list)
        for call in batch.calls:
            self._by_prompt[call.prompt_digest].append(call)
            self._by_reply[call.reply_digest].append(call)
        # Tokens that match no call were most likely sampled as the batch's others were.
        usual = Counter(call.settings for call in batch.calls).most_common(1)
        self._usual_settings = usual[0][0] if usual else defaults

    def turns(self, trajectory: Trajectory) -> Iterator[Turn]:
        """A turn for each run of trained tokens. It raises at a prompt that was too long."""
        tokens, mask = self._tokens_and_mask(trajectory)
        packed = memoryview(array("i", tokens))
        parent, read = None, 0  # the last turn that is spelled as in `tokens`, and where it ends
        for index, (start, stop) in enumerate(_runs_of_ones(mask)):
            self._require_room(start)
            ids = self._without_filler(tokens[start:stop])
            calls = self._by_prompt.get(ids_digest(packed[:start]), [])
            turn = self._turn(parent, tokens[read:start], ids, calls)
            if turn.logprobs is None and (own := self._after_respelled(tokens[:start], ids)):
                turn = own
            elif tokens[start : start + len(turn.sampled_ids)] == turn.sampled_ids:
                parent, read = index, start + len(turn.sampled_ids)
            yield turn
        for length, digest in self._batch.overflows:
            if length <= len(tokens) and ids_digest(packed[:length]) == digest:
                raise too_long(length, self._policy)

    def turns_of_steps(self, trajectory: Trajectory) -> Iterator[Turn]:
        """A branch for each step, as each may have been shown a different history."""
        if not isinstance(trajectory, StepTrajectory):
            raise TypeError("with agent.stepwise, a plugin must return StepTrajectory")
        return (self._step_turn(step.chat_completions) for step in trajectory.steps)

    def _require_room(self, prompt_tokens: int) -> None:
        if prompt_tokens >= self._policy.context_tokens:
            raise too_long(prompt_tokens, self._policy)

    def _without_filler(self, ids: list[int]) -> list[int]:
        """The reply up to its end token, if only whitespace follows. No model samples that."""
        for end in range(max(0, len(ids) - 1 - _MAX_FILLER_TOKENS), len(ids) - 1):
            if ids[end] in self._codec.ends and self._codec.decode(ids[end + 1 :]).isspace():
                return ids[: end + 1]
        return ids

    def _after_respelled(self, context: list[int], ids: list[int]) -> Turn | None:
        """The turn of a call whose prompt had the text of `context`, but in other ids."""
        if text_digest(self._codec.decode_reply(ids).text) not in self._by_reply:
            return None
        prompt = self._encoder.encode(self._codec.decode(context))
        turn = self._turn(None, prompt, ids, self._by_prompt.get(ids_digest(prompt), []))
        return None if turn.logprobs is None else turn

    def _step_turn(self, messages: list[dict[str, str]]) -> Turn:
        if len(messages) < 2 or messages[-1].get("role") != "assistant":
            raise ValueError("a Step's chat_completions must end with the assistant's reply")
        reply = messages[-1].get("content") or ""
        prompt = self._step_prompt(messages[:-1], digest := text_digest(reply))
        self._require_room(len(prompt))
        calls = self._by_prompt.get(ids_digest(prompt), [])
        if same_reply := [call for call in calls if call.reply_digest == digest]:
            return self._turn(None, prompt, same_reply[0].sample.ids, same_reply)
        if apart := [key for key in THOUGHT_KEYS if (messages[-1].get(key) or "") not in reply]:
            raise ValueError(
                f"a Step's `{apart[0]}` would not be trained; put it in the reply's content"
            )
        ids = [*self._codec.encode(reply, continues=True), self._codec.turn_ends.after_reply]
        return self._turn(None, prompt, ids, calls)

    def _step_prompt(self, messages: list[Message], reply: bytes) -> list[int]:
        """The ids that the model read, whoever made the messages into a prompt.

        That may be the tokenizer, our server, or the plugin's own code, as in rLLM.
        """
        with suppress(TemplateError, TypeError):  # then it was not the tokenizer
            text = self._codec.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            if ids_digest(ids := self._encoder.encode(redacted_prompt(text))) in self._by_prompt:
                return ids
        prompts = map(self._batch.prompt_of, self._by_reply.get(reply, []))
        if own := min((p for p in prompts if _quotes(p, messages)), key=len, default=None):
            return self._encoder.encode(own)
        return self._encoder.encode(chat_prompt(self._policy.template, messages))

    def _turn(
        self, parent: int | None, context: list[int], ids: list[int], calls: list[Call]
    ) -> Turn:
        """The turn for a reply. `calls` are those that had its whole prompt."""
        text = self._codec.decode_reply(ids).text
        message = {"role": "assistant", "content": text}
        call, count = next(self._sources(ids, text, calls), (None, 0))
        if not call:
            return Turn(parent, context, ids, None, None, self._usual_settings, "stop", message)
        sample = call.sample
        kept = replace(sample, ids=sample.ids[:count], logprobs=sample.logprobs[:count])
        return Turn.of(kept, parent, context, call.settings, message)

    def _sources(self, ids: list[int], text: str, calls: list[Call]) -> Iterator[tuple[Call, int]]:
        """The calls that may have given a reply, best first, and how many of their ids it has."""
        yield from ((call, len(ids)) for call in calls if call.sample.ids[: len(ids)] == ids)
        digest = text_digest(text)
        yield from ((call, len(call.sample.ids)) for call in calls if call.reply_digest == digest)
        if ids[-1] not in self._codec.ends and (start := text.rstrip(_PART_OF_A_CHARACTER)):
            # The plugin has cut the reply short.
            counts = ((call, self._tokens_that_spell(start, call.sample.ids)) for call in calls)
            yield from ((call, count) for call, count in counts if count)

    def _tokens_that_spell(self, start: str, ids: list[int]) -> int:
        """How many of the ids it takes to spell `start`, or 0 if they begin otherwise."""

        def spells(count: int) -> bool:
            return self._codec.decode(ids[:count]).startswith(start)

        return bisect_left(range(len(ids)), True, key=spells) if spells(len(ids)) else 0

    def _tokens_and_mask(self, trajectory: Trajectory) -> tuple[list[int], list[int]]:
        if isinstance(trajectory, StepTrajectory) and not trajectory.response_tokens.numel():
            raise ValueError(
                "the plugin returned steps and no tokens, which needs agent.stepwise "
                "(use_stepwise_advantage)"
            )
        vocabulary = self._policy.vocabulary_size
        prompt = _integers(trajectory.prompt_tokens, "prompt_tokens", vocabulary)
        self._require_room(len(prompt))
        response = _integers(trajectory.response_tokens, "response_tokens", vocabulary)
        mask = _integers(trajectory.response_masks, "response_masks", 2)
        if len(mask) != len(response):
            raise ValueError(
                f"Trajectory has {len(response)} response tokens but {len(mask)} masks"
            )
        if not any(mask):
            raise ValueError("Trajectory.response_masks marks no token to train")
        if names := secrets_in(self._codec.decode(prompt + response)):
            raise ValueError(
                f"the trajectory's tokens spell the secret in {names[0]}; keep it out of what the "
                f"model reads, or set {NOT_SECRETS}={names[0]}"
            )
        return prompt + response, [0] * len(prompt) + mask


def _quotes(prompt: str, messages: list[Message]) -> bool:
    """Whether the prompt holds the text of every message, in order."""
    position = 0
    for message in messages:
        text = redacted_prompt(str(message.get("content") or ""))
        if (position := prompt.find(text, position)) < 0:
            return False
        position += len(text)
    return True


def _integers(tensor: Tensor, name: str, limit: int) -> list[int]:
    values = tensor.flatten()
    if tensor.squeeze().ndim > 1 or not len(values):
        raise ValueError(f"Trajectory.{name} must be one non-empty row, not {list(tensor.shape)}")
    if (values.long() != values).any() or values.min() < 0 or values.max() >= limit:
        raise ValueError(f"Trajectory.{name} must hold whole numbers from 0 to {limit - 1}")
    return values.long().tolist()


def _runs_of_ones(mask: list[int]) -> Iterator[tuple[int, int]]:
    start = 0
    for value, run in itertools.groupby(mask):
        stop = start + len(list(run))
        if value:
            yield start, stop
        start = stop

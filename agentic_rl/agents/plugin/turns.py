"""From a trajectory's tokens and mask to turns, with the sampler's log-probs where they apply."""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from jinja2 import TemplateError
from torch import Tensor

from agentic_rl.agents.messages import THOUGHT_KEYS
from agentic_rl.agents.plugin.api import StepTrajectory, Trajectory
from agentic_rl.agents.plugin.completions import Call
from agentic_rl.agents.plugin.prompts import PromptEncoder, chat_prompt, ids_digest
from agentic_rl.agents.policy import Policy
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.splicing import spliced


class TurnBuilder:
    def __init__(self, policy: Policy, calls: list[Call], defaults: SamplingSettings) -> None:
        self._policy = policy
        self._encoder = PromptEncoder(policy.codec)
        self._calls: dict[bytes, list[Call]] = defaultdict(list)
        for call in calls:
            self._calls[call.prompt_digest].append(call)
        # Tokens that match no call were most likely sampled as the batch's others were.
        usual = Counter(call.settings for call in calls).most_common(1)
        self._usual_settings = usual[0][0] if usual else defaults

    def turns(self, trajectory: Trajectory) -> list[Turn]:
        """A turn for each run of trained tokens."""
        tokens, mask = self._tokens_and_mask(trajectory)
        turns: list[Turn] = []
        packed, read = memoryview(array("i", tokens)), 0
        for start, stop in _runs_of_ones(mask):
            parent = len(turns) - 1 if turns else None
            calls = self._calls.get(ids_digest(packed[:start]), [])
            turns.append(self._turn(parent, tokens[read:start], tokens[start:stop], calls))
            read = stop
        return turns

    def turns_of_steps(self, trajectory: Trajectory) -> list[Turn]:
        """A branch for each step, as each may have been shown a different history."""
        if not isinstance(trajectory, StepTrajectory):
            raise TypeError("with agent.stepwise, a plugin must return StepTrajectory")
        return spliced(self._step_turn(step.chat_completions) for step in trajectory.steps)

    def _step_turn(self, messages: list[dict[str, str]]) -> Turn:
        if len(messages) < 2 or messages[-1].get("role") != "assistant":
            raise ValueError("a Step's chat_completions must end with the assistant's reply")
        codec, reply = self._policy.codec, messages[-1].get("content", "")
        prompt = self._step_prompt(messages[:-1])
        calls = self._calls.get(ids_digest(prompt), [])
        # The ids that were sampled, if they can be found: encoding the text may give others.
        sampled = (call.sample.ids for call in calls)
        ids = next((ids for ids in sampled if codec.decode_reply(ids).text == reply), None)
        apart = [key for key in THOUGHT_KEYS if (messages[-1].get(key) or "") not in reply]
        if apart and not ids:
            raise ValueError(
                f"a Step's `{apart[0]}` would not be trained; put it in the reply's content"
            )
        ids = ids or [*codec.encode(reply, continues=True), codec.turn_ends.after_reply]
        return self._turn(None, prompt, ids, calls)

    def _step_prompt(self, messages: list[Message]) -> list[int]:
        """The ids that the model read, whether the plugin applied the template or our server."""
        with suppress(TemplateError, TypeError):  # then it was not the plugin
            text = self._policy.codec.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            if ids_digest(ids := self._encoder.encode(text)) in self._calls:
                return ids
        return self._encoder.encode(chat_prompt(self._policy.template, messages))

    def _turn(
        self, parent: int | None, context: list[int], ids: list[int], calls: list[Call]
    ) -> Turn:
        """`calls` are those that had this turn's whole prompt."""
        message = {"role": "assistant", "content": self._policy.codec.decode_reply(ids).text}
        for call in calls:
            if call.sample.ids[: len(ids)] == ids:
                kept = replace(call.sample, ids=ids, logprobs=call.sample.logprobs[: len(ids)])
                return Turn.of(kept, parent, context, call.settings, message)
        return Turn(parent, context, ids, None, None, self._usual_settings, "stop", message)

    def _tokens_and_mask(self, trajectory: Trajectory) -> tuple[list[int], list[int]]:
        vocabulary = self._policy.vocabulary_size
        prompt = _integers(trajectory.prompt_tokens, "prompt_tokens", vocabulary)
        response = _integers(trajectory.response_tokens, "response_tokens", vocabulary)
        mask = _integers(trajectory.response_masks, "response_masks", 2)
        if len(mask) != len(response):
            raise ValueError(
                f"Trajectory has {len(response)} response tokens but {len(mask)} masks"
            )
        if not any(mask):
            raise ValueError("Trajectory.response_masks marks no token to train")
        return prompt + response, [0] * len(prompt) + mask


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

"""Running the user's agent against a scripted model, on the rows most likely to break it."""

import asyncio
import heapq
import math
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace

from agentic_rl.app.inputs import open_agent
from agentic_rl.app.model_inputs import ModelInputs
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Episode, Task
from agentic_rl.core.loop import GroupRequest
from agentic_rl.data.sets import TaskSets
from agentic_rl.data.store import place_of
from agentic_rl.errors import UserError
from agentic_rl.methods.registry import METHODS
from agentic_rl.runtime.log import logger
from agentic_rl.testing import ScriptedModel
from agentic_rl.weights.tokenizer import read_tokenizer

REPLY = "The answer is 1."
_MAX_SHAPES = 16
_LONGEST_AT_ONCE, _MAX_LONGEST = 4, 64
_NAMED_ROWS = 10
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Trials:
    def __init__(self, config: Config, model: ModelInputs | None) -> None:
        """Without a model's own tokenizer, a token is a byte, and so no length is judged."""
        config = config.with_reply_limit(model.context_tokens) if model else config
        self._config, self._model = config, model
        if model:
            tokenizer = read_tokenizer(model.folder, model.template.text)
            scripted = ScriptedModel(self._reply, tokenizer)
            policy = model.policy(scripted)
        else:
            policy = replace(ScriptedModel(REPLY)._policy(), context_tokens=sys.maxsize)
        self.policy, self._agent = policy, open_agent(config) if config.agent.path else None
        self._is_plugin = bool(self._agent and self._agent.is_plugin)

    async def run(
        self, train: TaskSets, too_long: Collection[int], held_out: TaskSets
    ) -> list[Episode]:
        """Only the agent's own reward is tried, as a judge or a reward model would need a model."""
        episodes, trying = [], [(held_out, set[int]())]
        if self._config.is_given:
            for spec, tasks in train.sets:
                episodes += await self._demonstrate(spec.source, tasks)
        else:
            trying.insert(0, (train, set(too_long)))
        if not self._agent:
            return episodes
        others = dict.fromkeys(self._config.roles.models, self.policy)
        async with self._agent.running(self.policy, self._config.rollout, others=others) as runner:
            self._runner = runner.episodes
            for sets, left_out in trying:
                for (spec, tasks), start in zip(sets.sets, sets.starts, strict=False):
                    own = {index - start for index in left_out}
                    episodes += await self._try_source(spec.source, tasks, own)
        return episodes

    def _reply(self, prompt: str) -> str:
        """`REPLY` as an answer, and so after the end of a thought that the prompt opens."""
        marks = None if self._is_plugin else self.policy.template.marks
        return marks.closing + REPLY if marks and marks.is_open(prompt) else REPLY

    async def _demonstrate(self, source: str, tasks: Sequence[Task]) -> list[Episode]:
        shapes, longest = _survey(tasks)
        config, settings = self._config, self._config.rollout.sampling
        requests = [GroupRequest(row, tasks[row], 1, settings, 0) for row in {*shapes, *longest}]
        method = METHODS[config.algorithm.name].of(config, self.policy)
        started = method.given_episodes().start(requests)
        episodes = [group.episodes[0] for group in await asyncio.gather(*started)]
        for episode in episodes:
            if episode.failure and episode.failure.cause != "too_long":
                place = place_of(tasks, episode.group, source)
                raise UserError(f"{place}: {episode.failure.detail}")
        if too_long := [episode.group for episode in episodes if episode.failure]:
            problem = f"{place_of(tasks, min(too_long), source)} does not fit in the context"
            if len(too_long) == len(episodes):
                raise UserError(problem)
            logger.warning(f"{problem}; such rows are left out")
        return [episode for episode in episodes if not episode.failure]

    async def _try_source(
        self, source: str, tasks: Sequence[Task], left_out: set[int]
    ) -> list[Episode]:
        shapes, longest = _survey(tasks, left_out)
        if len(shapes) > _MAX_SHAPES:
            logger.warning(
                f"{source} has rows of {len(shapes)} shapes; the first {_MAX_SHAPES} are tried"
            )
        tried = await self._try(tasks, shapes[:_MAX_SHAPES])
        for start in range(0, len(longest), _LONGEST_AT_ONCE):  # down to where prompts fit
            rows = longest[start : start + _LONGEST_AT_ONCE]
            tried |= await self._try(tasks, [row for row in rows if row not in tried])
            if not all(tried[row].failure for row in rows):
                break
        if failed := {row: e.failure for row, e in sorted(tried.items()) if e.failure}:
            places = [place_of(tasks, row, source) for row in failed]
            others = ", ".join(place.rpartition(", ")[2] for place in places[1:_NAMED_ROWS])
            raise UserError(
                f"with a model that always says {REPLY!r}, the agent failed on {len(failed)} of "
                f"the {len(tried)} rows tried{f' (also {others})' if others else ''}.\n"
                f"{places[0]}:\n{next(iter(failed.values())).detail}"
            )
        if cramped := [row for row in sorted(tried) if self._is_cramped(tried[row])]:
            logger.warning(
                f"{len(cramped)} of the {len(tried)} rows tried, first "
                f"{place_of(tasks, cramped[0], source)}, leave a reply less than "
                "rollout.max_new_tokens of the context"
            )
        return list(tried.values())

    def _is_cramped(self, episode: Episode) -> bool:
        if not self._model:
            return False
        room = self._model.context_tokens - len(episode.turns[0].context_ids)
        return episode.ran_out_of_context or room < self._config.rollout.reply_tokens

    async def _try(self, tasks: Sequence[Task], rows: list[int]) -> dict[int, Episode]:
        """A plugin may count on whole groups, and one bad row fails all that it was given."""
        size = self._config.rollout.group_size if self._is_plugin else 1
        episodes = {}
        for row in rows:
            request = GroupRequest(row, tasks[row], size, self._config.rollout.sampling, row)
            [group] = await self._runner.run([request])
            episodes[row] = max(group.episodes, key=lambda episode: bool(episode.failure))
        return episodes


def _survey(tasks: Sequence[Task], left_out: Collection[int] = ()) -> tuple[list[int], list[int]]:
    """The first row of each shape, and the longest rows. A shape is keys and kinds of value."""
    shapes: dict[object, int] = {}
    longest: list[tuple[int, int]] = []
    for row, task in enumerate(tasks):
        if row in left_out:
            continue
        shapes.setdefault(frozenset((k, _kind(v)) for k, v in task.items()), row)
        push = heapq.heappush if len(longest) < _MAX_LONGEST else heapq.heappushpop
        push(
            longest, (sum(len(str(value).encode(errors="replace")) for value in task.values()), row)
        )
    return list(shapes.values()), [row for _, row in sorted(longest, reverse=True)]


def _kind(value: object) -> object:
    if isinstance(value, str):
        return value and ("number" if _NUMBER.fullmatch(value) else "text")
    return "nan" if isinstance(value, float) and math.isnan(value) else type(value)

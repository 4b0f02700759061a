"""The agent's side of TEMPO: a segment of a game, and the model's verdicts on its two ends."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.loops import Game, Move, Snapshot, play, play_on
from agentic_rl.agents.policy import TokenDialogue
from agentic_rl.core.episode import Message, Task

ORDER_KEY = "tempo"  # in a training task, and in an episode's notes
_INSTRUCTIONS = """\
You judge a game that is under way. The user's message is a JSON object with its history, and \
knowledge that the player lacks. Estimate the reward that the player will still earn, from 0 to \
{most:g}. End with that number between <value> and </value>."""
_EXAMPLE = {"history": ["Goal: open the box.", "sing", "Nothing happens."], "knowledge": "open box"}
_VALUE = re.compile(r"<value>\s*(-?\d*\.?\d+)\s*</value>")


@dataclass(frozen=True)
class Order:
    """What the agent is to play. The algorithm puts it in the task."""

    segment_turns: int
    value_samples: int  # for the state where a segment ends
    critic_tokens: int
    max_return: float
    warm_up_answers: int = 0  # for each boundary of a whole game; 0 plays one segment
    state: dict[str, Any] | None = None  # None begins the game


@dataclass(frozen=True)
class Verdict:
    """A reply that the model gave as critic, to be trained."""

    turn: int  # of the episode
    value: float | None  # None if it gave none
    boundary: int = 0  # the moves before the state that it judged
    outcome: float | None = None  # what was earned from there; None leaves it to the group's mean


@dataclass(frozen=True)
class Report:
    """What the agent tells the algorithm, in the episode's notes."""

    verdicts: list[Verdict] = field(default_factory=list)
    end: dict[str, Any] | None = None  # a state from which the game can go on


async def play_segment(
    task: Task,
    chat: Chat,
    game: Game,
    opening: Sequence[Message] = (),
    *,
    knowledge: str = "",
    max_turns: int = 50,
    action: Callable[[str], Any] = str.strip,
) -> float:
    """Plays one segment; in an evaluation, the whole game. Only the critic sees `knowledge`."""
    if ORDER_KEY not in task:
        return await play(chat, game, opening, max_turns=max_turns, action=action)
    dialogue = chat._dialogue
    assert isinstance(dialogue, TokenDialogue)
    segment = _Segment(Order(**task[ORDER_KEY]), chat, dialogue, game, list(opening), knowledge)
    await segment.begin()
    turns_left = max_turns - (len(game.moves) - 1)
    work = segment.warm_up if segment.order.warm_up_answers else segment.run
    reward, report = await work(turns_left, action)
    dialogue.recording.messages = segment.messages
    dialogue.recording.notes[ORDER_KEY] = asdict(report)
    return reward


@dataclass
class _Segment:
    order: Order
    chat: Chat
    dialogue: TokenDialogue
    game: Game
    messages: list[Message]
    knowledge: str

    async def begin(self) -> None:
        if not (state := self.order.state):
            await self.game.reset()
            return
        saved = state["game"]
        moves = tuple(Move(**move) for move in saved["moves"])
        await self.game.restore(Snapshot(saved["seed"], moves, saved["state"]))
        self.messages = state["messages"]
        self.dialogue.take_over(*state["prefix"])

    async def run(self, turns_left: int, action: Callable[[str], Any]) -> tuple[float, Report]:
        game, start, turns = self.game, len(self.game.moves), self.order.segment_turns
        earned = await play_on(self.chat, game, self.messages, min(turns, turns_left), action)
        goes_on = (
            len(game.moves) == start + turns and turns < turns_left and not game.moves[-1].is_over
        )
        end = await self._state() if goes_on else None
        verdicts = await self._verdicts(start, 1)
        return earned + (await self._end_value() if goes_on else 0.0), Report(verdicts, end)

    async def warm_up(self, turns_left: int, action: Callable[[str], Any]) -> tuple[float, Report]:
        earned = await play_on(self.chat, self.game, self.messages, turns_left, action)
        moves, verdicts = self.game.moves, list[Verdict]()
        for seen in range(1, len(moves), self.order.segment_turns):
            outcome = sum(move.reward for move in moves[seen:])
            answers = await self._verdicts(seen, self.order.warm_up_answers)
            verdicts += (replace(answer, boundary=seen, outcome=outcome) for answer in answers)
        return earned, Report(verdicts)

    async def _state(self) -> dict[str, Any]:
        """In JSON's own types, as a checkpoint will hold it."""
        game, prefix = asdict(await self.game.snapshot()), self.dialogue.prefix()
        return json.loads(json.dumps({"game": game, "messages": self.messages, "prefix": prefix}))

    async def _end_value(self) -> float:
        """These replies only inform the reward, and are not trained."""
        verdicts = await self._verdicts(len(self.game.moves), self.order.value_samples)
        self.dialogue.recording.dropped.update(verdict.turn for verdict in verdicts)
        return fmean([v.value for v in verdicts if v.value is not None] or [0.0])

    async def _verdicts(self, moves: int, count: int) -> list[Verdict]:
        """On the state after these many moves, the reset included."""
        most, verdicts = self.order.max_return, list[Verdict]()
        said = (text for m in self.game.moves[:moves] for text in (m.action, m.observation))
        material = {"history": [str(t) for t in said if t is not None], "knowledge": self.knowledge}
        messages = [
            {"role": "system", "content": _INSTRUCTIONS.format(most=most)},
            {"role": "user", "content": json.dumps(_EXAMPLE)},
            {"role": "assistant", "content": f"One move would win. <value>{most / 2:g}</value>"},
            {"role": "user", "content": json.dumps(material, ensure_ascii=False)},
        ]
        settings = replace(self.chat._settings, max_new_tokens=self.order.critic_tokens)
        for _ in range(count):  # in turn, so that their order repeats
            try:
                exchange = await self.dialogue.reply(messages, [], settings)
            except ContextFullError:
                break
            verdicts.append(Verdict(exchange.turn, parse_value(exchange.reply.text, most)))
        return verdicts


def parse_value(text: str, most: float) -> float | None:
    found = _VALUE.findall(text)
    return min(max(float(found[-1]), 0.0), most) if found else None

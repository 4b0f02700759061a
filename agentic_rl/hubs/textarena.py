"""A TextArena game for one player. A task is a seed."""

from dataclasses import dataclass
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.loops import Game, play
from agentic_rl.core.episode import Task
from agentic_rl.hubs.environment import Environment, KeyedTasks
from agentic_rl.hubs.program import Session
from agentic_rl.rewards.answers import after_thought


class TextArena(Environment):
    async def tasks(self) -> KeyedTasks:
        async with self.program.session(self.config.timeout_s) as session:
            tasks = self.seeded_tasks(lambda s: session.ask("key", seed=s), game=self.config.env)
            async for keyed in tasks:
                yield keyed

    async def solve(self, task: Task, chat: Chat) -> float:
        async with self.program.session(self.config.timeout_s) as session:
            game, turns = Game(_RemoteGame(session), task["seed"]), self.config.max_turns
            reward = await play(chat, game, self.opening(), max_turns=turns, action=_move)
            is_over = game.moves[-1].is_over
            chat.log(unfinished=not is_over, invalid_move=game.info.get("invalid_move", False))
            return reward if is_over else await session.ask("forfeit")


def _move(reply: str) -> str:
    return after_thought(reply).strip()


@dataclass(frozen=True)
class _RemoteGame:
    session: Session

    async def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        return await self.session.ask("reset", seed=seed), {}

    async def step(self, action: str) -> Any:
        return await self.session.ask("step", action=action)

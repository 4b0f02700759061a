"""A verifiers environment, which runs its own episodes and calls the model at the gateway."""

from agentic_rl.agents.chat import Chat
from agentic_rl.core.episode import Task
from agentic_rl.hubs.environment import Environment, KeyedTasks


class Verifiers(Environment):
    async def open(self) -> None:
        await super().open()
        self.is_endless = self.program.facts["is_endless"]

    async def tasks(self) -> KeyedTasks:
        async with self.program.session(timeout_s=None) as session:  # it may download a data set
            while found := await session.ask("next_task"):
                yield found["key"], found["task"]

    async def solve(self, task: Task, chat: Chat) -> float:
        async with self.program.session(timeout_s=None) as session:
            outcome = await session.ask("run", task=task, url=chat.base_url, key=chat.api_key)
        chat.log(**outcome["metrics"])
        return outcome["reward"]

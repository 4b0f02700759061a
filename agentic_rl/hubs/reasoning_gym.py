"""A reasoning-gym data set: one question, one answer, and the data set's own grader."""

from itertools import count

from agentic_rl.agents.chat import Chat
from agentic_rl.core.episode import Task
from agentic_rl.hubs.environment import Environment, KeyedTasks
from agentic_rl.rewards.answers import after_thought


class ReasoningGym(Environment):
    async def tasks(self) -> KeyedTasks:
        async with self.program.session(self.config.timeout_s) as session:
            for number in count():
                task = await session.ask("task", index=number)
                yield task["question"], task

    async def solve(self, task: Task, chat: Chat) -> float:
        opening = self.opening(self.program.facts["system_prompt"])
        reply = await chat.complete([*opening, {"role": "user", "content": task["question"]}])
        async with self.program.session(self.config.timeout_s) as session:
            asked = {"index": task["index"], "question": task["question"]}
            return await session.ask("grade", **asked, reply=after_thought(reply.text))

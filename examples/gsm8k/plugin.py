"""The GSM8K agent as an AgentSDK plugin, which builds its own token sequences."""

import asyncio

import torch

from agentic_rl import BaseEngineWrapper, Trajectory
from agentic_rl.rewards import GraderError, grade_math


class MathEngine(BaseEngineWrapper):
    def generate_agent_trajectories_async(self, tasks: list[dict]) -> list[Trajectory]:
        async def solve_all() -> list[Trajectory]:
            return await asyncio.gather(*map(self.solve, tasks))

        return asyncio.run(solve_all())

    async def solve(self, task: dict) -> Trajectory:
        messages = [{"role": "user", "content": task["question"]}]
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        response = await self.completions[0]({"prompt": prompt, **self.sampling_params})
        choice = response["choices"][0]
        # The sampled ids: encoding the text again could give different ones.
        ids = [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]
        # The grader skips a thought, if it is shown where one began.
        opening = "<think>" if prompt.rstrip().endswith("<think>") else ""
        try:
            reward, trained = await grade_math(opening + choice["text"], task["answer"]), 1
        except GraderError as error:
            # Raising would fail the whole batch. With nothing to train, only this episode fails.
            print(f"task {task['id']} was not graded: {error}")
            reward, trained = 0.0, 0
        return Trajectory(
            prompt_tokens=torch.tensor(self.tokenizer.encode(prompt, add_special_tokens=False)),
            response_tokens=torch.tensor(ids),
            response_masks=torch.full([len(ids)], trained),
            idx=task["id"],
            trajectory_reward=reward,
            chat_completions=[*messages, {"role": "assistant", "content": choice["text"]}],
        )

"""The calculator agent as a plugin of AgentSDK's first generation, whose completions block."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from agentic_rl import BaseEngineWrapper, Trajectory

sys.path.append(str(Path(__file__).parents[1]))
from calculator.agent import PROMPT, calculate


class CalculatorEngine(BaseEngineWrapper):
    def generate_agent_trajectories_async(self, tasks: list[dict]) -> list[Trajectory]:
        with ThreadPoolExecutor(len(tasks)) as threads:
            return list(threads.map(self.solve, tasks))

    def solve(self, task: dict) -> Trajectory:
        messages = [*PROMPT, {"role": "user", "content": task["question"]}]
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        response, text, has_ended = self.reply(prompt)
        masks = [1] * len(response)
        if has_ended and (call := re.search(r"<calc>(.*?)</calc>", text)):
            result = f"\n<|im_start|>user\n{calculate(call[1])}<|im_end|>\n<|im_start|>assistant\n"
            answer, text, has_ended = self.reply(prompt + self.tokenizer.decode(response) + result)
            result_ids = self.tokenizer.encode(result)
            response += result_ids + answer
            masks += [0] * len(result_ids) + [1] * len(answer)
        numbers = re.findall(r"-?\d+", text.replace(",", ""))
        return Trajectory(
            *map(torch.tensor, (self.tokenizer.encode(prompt), response, masks)),
            idx=task["id"],
            trajectory_reward=float(has_ended and numbers[-1:] == [task["ground_truth"]]),
        )

    def reply(self, prompt: str) -> tuple[list[int], str, bool]:
        [choice] = self.completions[0]({"prompt": prompt, **self.sampling_params})["choices"]
        ids = [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]
        return ids, choice["text"], choice["finish_reason"] == "stop"

"""The benchmark's GRPO job on TRL. It runs in TRL's own environment, without agentic_rl."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from hash_agent import hash_reward
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepTimer(TrainerCallback):
    """Logs each step's time, generation included, in the form of our `metrics.jsonl`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"time/step": time.perf_counter() - self._started}), file=file)


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [hash_reward(messages[0]["content"]) for messages in completions]


def translate(job: dict[str, Any], run_dir: Path, micro_batch: int) -> GRPOConfig:
    rollout = job["rollout"]
    episodes = rollout["tasks_per_step"] * rollout["group_size"]
    return GRPOConfig(
        output_dir=str(run_dir),
        model_init_kwargs={"dtype": job["model"]["dtype"]},
        max_steps=job["run"]["steps"],
        num_generations=rollout["group_size"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=episodes // micro_batch,
        max_completion_length=rollout["max_new_tokens"],
        generation_kwargs={"min_new_tokens": rollout["min_new_tokens"]},
        temperature=rollout["temperature"],
        learning_rate=job["trainer"]["lr"],
        lr_scheduler_type="constant",
        beta=0.0,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="the agentic_rl config to mirror, as JSON")
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("micro_batch", type=int)
    args = parser.parse_args()
    job = json.loads(args.job.read_text())
    tasks = [json.loads(line) for line in Path(job["data"]["train"]).read_text().splitlines()]
    GRPOTrainer(
        model=job["model"]["path"],
        reward_funcs=reward,
        args=translate(job, args.run_dir, args.micro_batch),
        train_dataset=Dataset.from_list(tasks),
        callbacks=[StepTimer(args.run_dir / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main()

"""The benchmark's workloads, and the time they would take at the processor's full rate."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from benchmarks.hash_agent import LONGEST

from agentic_rl.core.episode import Task
from agentic_rl.devices import cpu_matmul
from agentic_rl.weights.hf_folder import WeightFiles

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENTS = Path(__file__).resolve().with_name("hash_agent.py")
FIRST_TASK = 100


@dataclass(frozen=True)
class Workload:
    name: str
    worked_examples: int
    new_tokens: int
    turns: int = 1
    agent: str = "solve"
    tasks_per_step: int = 4
    group_size: int = 8
    warm_up_steps: int = 1  # not counted; none where the other side's step takes minutes
    trl_micro_batches: tuple[int, ...] = (2, 4, 8)

    def write_job(self, folder: Path, model: Path, rows: Sequence[Task], steps: int) -> Path:
        """The config, as JSON: it is also YAML, and TRL's side needs no parser for it."""
        tasks, steps = folder / "tasks.jsonl", self.warm_up_steps + steps
        with tasks.open("w") as file:
            for index in range(FIRST_TASK, FIRST_TASK + steps * self.tasks_per_step):
                print(
                    json.dumps({"prompt": self._prompt(rows, index), "turns": self.turns}),
                    file=file,
                )
        job = {
            "model": {"path": str(model), "dtype": "float32"},
            "data": {"train": str(tasks), "shuffle": False},
            "agent": {"path": f"{AGENTS}:{self.agent}"},
            "rollout": {
                "tasks_per_step": self.tasks_per_step,
                "group_size": self.group_size,
                "max_new_tokens": self.new_tokens,
                "min_new_tokens": self.new_tokens,
                "temperature": 1.0,
            },
            "trainer": {"lr": 1e-6},
            "cluster": {"device": "cpu"},
            "run": {"steps": steps, "save_every": 0},
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        return folder / "job.yaml"

    def _prompt(self, rows: Sequence[Task], index: int) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": "Solve the problem step by step."}]
        for example in range(self.worked_examples):
            messages.append({"role": "user", "content": rows[example]["question"]})
            messages.append({"role": "assistant", "content": rows[example]["answer"]})
        return [*messages, {"role": "user", "content": rows[index]["question"]}]


WORKLOADS = {
    w.name: w
    for w in (
        Workload("few-shot", 2, 64),
        Workload("zero-shot", 0, 128),
        Workload("multi-turn", 2, LONGEST, turns=6, agent="converse"),
        Workload("long-prompt", 16, 64, tasks_per_step=1, warm_up_steps=0, trl_micro_batches=(1,)),
        Workload(
            "thinking-agent", 0, 20, 20, "think", tasks_per_step=1, group_size=2, warm_up_steps=0
        ),
    )
}


def sgemm_flops(size: int = 2048) -> float:
    """With the library that a job uses here, or the limit would flatter it."""
    multiply = cpu_matmul.product if cpu_matmul.mkl_holds_back() else torch.mm
    matrix = torch.randn(size, size)
    times = []
    for _ in range(15):
        started = time.perf_counter()
        multiply(matrix, matrix)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / statistics.median(times)


def limit_seconds(run_dir: Path, model: Path, flops: float, warm_up_steps: int) -> float:
    """8 FLOPs per parameter per token (2 to sample, 6 to train), for the steps that count."""
    sizes = {name: tensor.numel() for name, tensor in WeightFiles(model).items()}
    layers = sum(size for name, size in sizes.items() if ".layers." in name)
    head = sizes["model.embed_tokens.weight"]
    work = []
    for file in sorted((run_dir / "episodes").iterdir())[warm_up_steps:]:
        turns = [json.loads(line)["turns"][0] for line in file.read_bytes().splitlines()]
        rows = [turn["context_ids"] + turn["sampled_ids"] for turn in turns]
        distinct = len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
        work.append(8 * (layers * distinct + head * sum(len(t["sampled_ids"]) for t in turns)))
    return statistics.median(work) / flops

"""Grows a tiny model's job tenfold in one direction at a time, and compares time and memory."""

import json
import math
import random
import tempfile
from dataclasses import dataclass, fields, replace
from pathlib import Path

from benchmarks.hash_agent import LONGEST
from benchmarks.measuring import Result, train
from benchmarks.workloads import AGENTS, MODEL
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

STEPS = 3


@dataclass(frozen=True)
class Shape:
    tasks: int = 4
    group: int = 4
    turns: int = 2
    context: int = 800  # words in a prompt, each of one token


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny_model(Path(scratch, "model"))
        base = run(Shape(), model, Path(scratch, "base"))
        print(f"{Shape()}: {base.step_s:.1f} s a step, {base.peak_gb:.2f} GB", flush=True)
        for field in fields(Shape):
            shape = replace(Shape(), **{field.name: 10 * getattr(Shape(), field.name)})
            grown = run(shape, model, Path(scratch, field.name))
            print(
                f"10x the {field.name:<8} {work(grown) / work(base):5.1f}x the arithmetic, "
                f"{grown.step_s / base.step_s:4.1f}x the time, "
                f"{grown.peak_gb - base.peak_gb:+.2f} GB",
                flush=True,
            )


def save_tiny_model(folder: Path) -> Path:
    """With a real vocabulary, so that full logits would show."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=16384, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def run(shape: Shape, model: Path, folder: Path) -> Result:
    folder.mkdir()
    rng, words = random.Random(0), ["red", "green", "blue", "cat", "dog", "bird", "sun", "moon"]
    with (folder / "tasks.jsonl").open("w") as file:
        for _ in range(STEPS * shape.tasks):
            prompt = [{"role": "user", "content": " ".join(rng.choices(words, k=shape.context))}]
            print(json.dumps({"prompt": prompt, "turns": shape.turns}), file=file)
    sizes = {"tasks_per_step": shape.tasks, "group_size": shape.group}
    job = {
        "model": {"path": str(model)},
        "data": {"train": "tasks.jsonl"},
        "agent": {"path": f"{AGENTS}:converse"},
        "rollout": {**sizes, "max_new_tokens": LONGEST, "min_new_tokens": LONGEST},
        "cluster": {"device": "cpu"},
        "run": {"steps": STEPS, "save_every": 0},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return train(folder / "job.yaml", folder / "run")


def work(result: Result) -> float:
    """The trainer's FLOPs, attention included."""
    factors = ("speed/mfu", "speed/peak_tflops", "time/trainer_busy")
    return sum(math.prod(step[key] for key in factors) for step in result.steps)


if __name__ == "__main__":
    main()

"""Running the real command on a tiny job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from agentic_rl.config.load import load_job
from agentic_rl.config.schema import Config
from agentic_rl.data.config import DataConfig, SetSpec
from agentic_rl.data.sampler import TaskDraws
from agentic_rl.data.sets import TaskSets

REPOSITORY = Path(__file__).parents[2]
# Two turns, and a reward that a random model can learn: write letters.
AGENT = """
async def solve(task, chat):
    messages = [{"role": "user", "content": task["question"]}]
    first = await chat.complete(messages)
    second = await chat.complete([*messages, first.message, {"role": "user", "content": "more"}])
    text = first.text + second.text
    return sum(char.isascii() and char.isalpha() for char in text) / (len(text) + 1)
"""


def write_job(folder, model, /, agent=AGENT, **sections):
    (folder / "agent.py").write_text(agent)
    rows = [{"question": f"what is {n}?", "answer": str(n)} for n in range(10)]
    for name, part in (("train", rows[:7]), ("test", rows[7:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    config = {
        "model": {"path": str(model)},
        "data": {"train": "train.jsonl", "eval": "test.jsonl"},
        "agent": {"path": "agent.py:solve"},
        "rollout": {"tasks_per_step": 2, "group_size": 4, "max_new_tokens": 6, "temperature": 0.7},
        "trainer": {"lr": 1e-2},
        "cluster": {"device": "cpu"},
        "run": {"dir": "run", "steps": 2},
    }
    for name, keys in sections.items():
        config[name] = config.get(name, {}) | keys
    (folder / "params.yaml").write_text(yaml.safe_dump(config))
    return folder / "params.yaml"


def write_small_job(folder, model, /, agent=AGENT, **sections):
    """One whose steps take a fraction of a second in the test's own process."""
    small = {
        "rollout": {"backend": "embedded", "group_size": 2, "max_new_tokens": 3},
        "cluster": {"peak_tflops": 1},
    }
    merged = {name: small.get(name, {}) | sections.get(name, {}) for name in small | sections}
    return write_job(folder, model, agent, **merged)


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def load_config(file, overrides):
    return load_job(file, overrides).config


def command(config, *overrides):
    return [sys.executable, "-m", "agentic_rl", "--config-path", str(config), *overrides]


def run(config, *overrides, status=0, **environment):
    return run_command("--config-path", config, *overrides, status=status, **environment)


def run_command(*words, status=0, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "agentic_rl", *words],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=540,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def make_config(**sections):
    """Without files, for a part that is tested alone."""
    config = {name: {} for name in Config.model_fields}
    config |= {"model": {"path": "m"}, "data": {"train": "t"}, "agent": {"path": "a"}}
    config["run"] = {"dir": "run"}
    return Config.model_validate({name: config[name] | sections.get(name, {}) for name in config})


def make_method(name, chat_model=None, algorithm=None, **sections):
    config = make_config(algorithm={"name": name, **(algorithm or {})}, **sections)
    return config.method.of(config, chat_model)


def task_draws(tasks, seed=0, **keys):
    config = DataConfig(train="tasks", **{"shuffle": False} | keys)
    return TaskDraws(TaskSets([(SetSpec("tasks"), tasks)]), config, seed)

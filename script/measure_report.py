"""Time the report of a made-up run: how long it takes to write and to open, and its size.

python script/measure_report.py FOLDER [--steps 1000] [--episodes 100] [--words 120]
"""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import time
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import yaml
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer

from agentic_rl.algorithms.advantages import standardised
from agentic_rl.core.advantages import Advantages
from agentic_rl.core.episode import Episode, Failure, Group, Turn
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.loop.metrics import episodes_of, evaluation_metrics, rollout_metrics
from agentic_rl.loop.records import Records
from agentic_rl.report.run_files import TIMELINE_FILE
from agentic_rl.weights.hub import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, HELD_OUT_TASKS, EVALUATIONS = 10, 200, 20
SYSTEM = "Work out the product with the calculator, and then give the answer. " * 12
WORDS = [
    "first",
    "multiply",
    "the",
    "tens",
    "then",
    "add",
    "carry",
    "so",
    "we",
    "check",
    "that",
    "again",
]


class Maker:
    def __init__(self, tokenizer: Tokenizer, seed: int, words: int) -> None:
        self._tokenizer, self._rng = tokenizer, random.Random(seed)
        self._system = self._ids(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n")
        lengths = (self._rng.randint(words // 4, words) for _ in range(max(9, 120_000 // words)))
        texts = (" ".join(self._rng.choices(WORDS, k=length)) for length in lengths)
        self._thoughts = [(text, self._ids(f"<think>\n{text}\n</think>\n")) for text in texts]

    def group(self, number: int, size: int, skill: float) -> Group:
        a, b = 11 + number * 7 % 89, 11 + number * 13 % 83
        task = {"question": f"What is {a} * {b}?", "answer": a * b}
        return Group([self._episode(task, number, skill) for _ in range(size)])

    def _episode(self, task: dict, number: int, skill: float) -> Episode:
        if self._rng.random() < 0.001:
            return Episode(task, number, [], failure=Failure("TimeoutError", "the tool hung"))
        is_right, is_cut = self._rng.random() < skill, self._rng.random() > 0.8 + skill / 5
        call = ToolCall("0", "calculator", {"expression": task["question"][8:-1]})
        asked = self._system + self._ids(self._user(task["question"]))
        first = self._turn(None, asked, f"\n<tool_call>{call.arguments}</tool_call>", "stop")
        first.message["tool_calls"] = [call.as_json()]
        told, answer = self._ids(self._user(task["answer"])), task["answer"] + (not is_right)
        second = self._turn(0, told, f"It is {answer}.", "length" if is_cut else "stop")
        prompt = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": task["question"]},
        ]
        messages = [*prompt, first.message, call.result(str(task["answer"])), second.message]
        parts = {"correct": 0.9 * is_right, "format": 0.1 * (not is_cut)}
        return Episode(
            task,
            number,
            [first, second],
            sum(parts.values()),
            messages=messages,
            reward_parts=parts,
        )

    def _turn(self, parent: int | None, context: list[int], ending: str, finish: str) -> Turn:
        text, ids = self._rng.choice(self._thoughts)
        ids = ids + self._ids(ending)
        logprobs = [-self._rng.random() for _ in ids]
        message = {"role": "assistant", "content": ending.partition("\n")[0]}
        message["reasoning_content"] = text
        return Turn(parent, context, ids, logprobs, None, SamplingSettings(256), finish, message)

    def _user(self, text: object) -> str:
        return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids


def make_run(folder: Path, steps: int, episodes: int, seed: int, words: int) -> None:
    (folder / "traces").mkdir(parents=True)
    shutil.copy(model_folder(MODEL, with_weights=False) / "tokenizer.json", folder)
    config = {"model": {"path": MODEL}, "algorithm": {"name": "grpo"}, "run": {"seed": seed}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    maker = Maker(Tokenizer.from_file(str(folder / "tokenizer.json")), seed, words)
    records, rng, count = Records(folder), random.Random(seed), episodes // GROUP_SIZE
    for step in range(steps + 1):
        skill, metrics = 0.9 - 0.8 * math.exp(-3 * step / steps), {}
        if step:
            groups = [maker.group(step * count + n, GROUP_SIZE, skill) for n in range(count)]
            records.add_episodes(step, episodes_of(groups))
            records.add_advantages(step, advantages(groups))
            metrics = rollout_metrics(groups) | trainer_metrics(rng, skill)
            with (folder / TIMELINE_FILE).open("a") as file:
                print(json.dumps({"step": step, **timeline(rng, metrics, count)}), file=file)
        if step % max(1, steps // EVALUATIONS) == 0:
            groups = [maker.group(n, 1, skill) for n in range(HELD_OUT_TASKS)]
            records.add_episodes(step, episodes_of(groups), evaluation=True)
            metrics |= evaluation_metrics(groups)
        records.add_metrics(step, metrics)


def advantages(groups: list[Group]) -> Advantages:
    turns = []
    for number, group in enumerate(groups):
        values = iter(standardised(group.rewards))
        for line, episode in enumerate(group.episodes, start=number * GROUP_SIZE):
            if not episode.failure and (value := next(values)):
                turns += [(line, n, value, len(t.sampled_ids)) for n, t in enumerate(episode.turns)]
    episode, turn, value, length = np.array(turns).reshape(-1, 4).T
    return Advantages.of_tokens(*(c.repeat(length.astype(int)) for c in (episode, turn, value)))


def trainer_metrics(rng: random.Random, skill: float) -> dict[str, float]:
    times = {"time/rollout": 20, "time/train": 12, "time/sync": 2, "time/record": 0.1}
    policy = {"policy/entropy": 1.2 - skill, "policy/kl": skill / 20, "policy/grad_norm": 0.5}
    usual = times | policy | {"logprob_gap/max": 2e-5, "logprob_gap/mean": 1e-6}
    metrics = {key: value * rng.lognormvariate(0, 0.1) for key, value in usual.items()}
    return metrics | {"time/step": sum(metrics[key] for key in times)}


def timeline(rng: random.Random, metrics: dict[str, float], groups: int) -> dict:
    """A colocated step's."""
    phases = {"sample": "rollout", "learn": "train", "sync": "sync", "record": "record"}
    totals = {name: metrics[f"time/{phase}"] for name, phase in phases.items()}
    edges = [0, *accumulate(totals.values())]
    ends = sorted([edges[1], *(edges[1] * rng.random() ** 3 for _ in range(groups - 1))])
    return {
        "format_version": 1,
        "seconds": edges[-1],
        "spans": {name: [span] for name, span in zip(totals, pairwise(edges), strict=True)},
        "totals": totals,
        "groups": {"count": groups, "finished": [(end, n + 1) for n, end in enumerate(ends)]},
        "later_groups": {"count": 0, "finished": []},
    }


def measure(folder: Path) -> None:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "agentic_rl", "report", folder], check=True)
    megabytes = (file := folder / "report.html").stat().st_size / 1e6
    print(f"Written in {time.perf_counter() - started:.1f} s; {megabytes:.1f} MB")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page()
        started = time.perf_counter()
        page.goto(file.resolve().as_uri())
        page.wait_for_selector(".scatterlayer .trace", state="attached")
        print(f"The first curves are drawn after {time.perf_counter() - started:.1f} s")
        started = time.perf_counter()
        page.click("nav >> text=Episodes")
        page.wait_for_selector(".token")
        print(f"The episodes open in {time.perf_counter() - started:.1f} s")
        print(*page.locator(".notice").all_inner_texts())
        started = time.perf_counter()
        page.fill("[name=text]", "check that again")
        page.wait_for_selector("mark")
        print(f"A search takes {time.perf_counter() - started:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the run is made here, unless it already is")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=100, help="in a step")
    parser.add_argument("--words", type=int, default=120, help="at most, in each of two thoughts")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if not flags.folder.exists():
        make_run(flags.folder, flags.steps, flags.episodes, flags.seed, flags.words)
    measure(flags.folder)


if __name__ == "__main__":
    main()

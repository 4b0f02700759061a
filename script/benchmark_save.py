"""Measures how long saving holds up a step of a real CPU run, beside the time of the write."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from agentic_rl.app.build import build, choose_ray, cluster_plan
from agentic_rl.app.setup import Setup, set_up
from agentic_rl.cluster.launch import launch
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import load_job
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.testing import byte_tokenizer
from agentic_rl.trainers.saving import SavesInPieces, Snapshot

AGENT = """
async def solve(task, chat):
    reply = await chat.complete([{"role": "user", "content": task["question"]}])
    return sum(map(ord, reply.text)) % 97 / 97
"""
Spans = dict[str, list[tuple[float, float]]]  # the start and the length of each call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="of 4.2M parameters each")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--folder", help="on the disk to measure; by default TMPDIR")
    parser.add_argument("overrides", nargs="*", help="key=value, such as trainer.backend=hf")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, reaping():
        # The last step's save is left out, as the run has nothing to do but wait for it.
        run = {"dir": "run", "steps": (args.saves + 1) * args.save_every}
        file = write_job(Path(folder), args.layers, run | {"save_every": args.save_every})
        job = load_job(file, args.overrides)
        ray_cluster = choose_ray(job.config)
        setup = set_up(job, ray_cluster.available())
        with ray_cluster.running(setup.layout) as rendezvous:
            driver, ranks, steps = asyncio.run(train(setup, rendezvous))
        last = max(Path(folder).glob("run/checkpoints/step_*"))
        size = sum(file.stat().st_size for file in last.rglob("*") if file.is_file())
    print(f"A checkpoint of {size / 2**20:,.0f} MiB, from {len(ranks)} rank(s)")
    report(driver, ranks, steps, args.save_every)


def write_job(folder: Path, layers: int, run: dict[str, Any]) -> Path:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    disable_progress_bar()
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=layers, **sizes))
    model.save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "run").mkdir()
    (folder / "agent.py").write_text(AGENT)
    (folder / "tasks.jsonl").write_text("".join(f'{{"question": "{n}?"}}\n' for n in range(8)))
    config = {
        "model": {"path": "model"},
        "data": {"train": "tasks.jsonl"},
        "agent": {"path": "agent.py:solve"},
        "rollout": {"backend": "embedded", "tasks_per_step": 2, "max_new_tokens": 24},
        "cluster": {"device": "cpu", "devices": 2, "peak_tflops": 1},
        "run": run,
    }
    (folder / "params.yaml").write_text(yaml.safe_dump(config))
    return folder / "params.yaml"


async def train(setup: Setup, rendezvous: Rendezvous) -> tuple[Spans, list[Spans], list[float]]:
    restarts, progress, driver = Restarts(0), StepTimes(), defaultdict(list)
    async with (
        launch(cluster_plan(setup), rendezvous, restarts) as cluster,
        build(setup, cluster, progress, restarts, asyncio.Event()) as training,
    ):
        begin_save = training._begin_save

        async def timed() -> None:
            started = time.monotonic()
            await begin_save()
            driver["begin"].append((started, time.monotonic() - started))

        training._begin_save = timed
        ranks = [rank.handle.__ray_call__ for rank in cluster.roles.policy.ranks.actors]
        await asyncio.gather(*(rank.remote(time_saving) for rank in ranks))
        await training.run(setup.config.run.dir / "export")
        spans = await asyncio.gather(*(rank.remote(lambda own: own.spans) for rank in ranks))
    return driver, spans, progress.seconds


class StepTimes:
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def phase(self, name: str) -> None:
        """Nothing is shown."""

    def step_done(self, step: int, metrics: dict[str, float]) -> None:
        self.seconds.append(metrics["time/step"])


def time_saving(actor: Any) -> None:
    """Runs on a rank."""
    actor.spans = defaultdict(list)

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started, result = time.monotonic(), method(*args)
            actor.spans[method.__name__].append((started, time.monotonic() - started))
            return result

        return call

    Snapshot.write = timed(Snapshot.write)
    SavesInPieces._wait_for_copy = timed(SavesInPieces._wait_for_copy)


def report(driver: Spans, ranks: list[Spans], steps: list[float], every: int) -> None:
    """The run is held while it begins a save, and while an update waits for the state's copy."""
    shares = []
    for number, (start, begin) in enumerate(driver["begin"][: len(ranks[0]["write"]) - 1]):
        until = driver["begin"][number + 1][0]
        waits = (
            [s for at, s in own["_wait_for_copy"] if start + begin <= at < until] for own in ranks
        )
        held, write = begin + max(map(sum, waits)), max(own["write"][number][1] for own in ranks)
        shares.append(held / write)
        print(f"  save {number + 1}: held {held:.3f} s, written in {write:.2f} s: {shares[-1]:.1%}")
    print(f"Saving holds up the run for {statistics.median(shares):.1%} of the write (the median)")
    after, before = (statistics.median(steps[first::every]) for first in (every, every - 1))
    print(
        f"The writers share the cores: a step takes {before:.2f} s before a save, {after:.2f} after"
    )


if __name__ == "__main__":
    main()

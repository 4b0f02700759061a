"""`agentic_rl check` for an embodied job: a few decisions and one update, in this process."""

from argparse import Namespace
from contextlib import closing
from typing import Any

from agentic_rl.app.embodied.saved import find_policy
from agentic_rl.app.embodied.train import plan_of
from agentic_rl.app.run_dir import check_writable
from agentic_rl.devices.selection import DEVICES
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.guards import EmbodiedGuards
from agentic_rl.embodied.trainer import TrainerRank
from agentic_rl.embodied.worker import RolloutWorker
from agentic_rl.loop.checkpoints import checkpoints_in
from agentic_rl.report.trackers.tracking import check_trackers

_SMALL: dict[str, dict[str, Any]] = {
    "env": {"workers": 1, "decisions_per_step": 8, "video": False},
    "algorithm": {"warmup_steps": 0, "epochs_per_batch": 1, "updates_per_step": 1, "group_size": 2},
    "demonstrations": {"updates_per_step": 1},
}


def check(config: EmbodiedConfig, flags: Namespace) -> None:
    check_trackers(config.trackers.use, config.trackers.project)
    check_writable(config.run.dir)
    small = {name: getattr(config, name).model_copy(update=own) for name, own in _SMALL.items()}
    small["env"] = small["env"].model_copy(
        update={"count": min(2, config.env.count // config.env.workers)}
    )
    trial, worker, rank = config.model_copy(update=small), RolloutWorker(), TrainerRank()
    spaces = worker.start(trial, 0, DEVICES["cpu"])
    with closing(worker):
        print(f"{config.env.name} has {spaces}")
        rank.start(trial, spaces, DEVICES["cpu"])
        if checkpoints_in(config.run.dir):
            worker.controller.load(find_policy(config.run.dir))
        count = sum(p.numel() for p in rank.controller.parameters() if p.requires_grad)
        print(f"The policy has {count:,} parameters to train")
        if config.env.realtime:
            print("No action was tried, as env.realtime may move a robot")
        else:
            _try_a_step(trial, worker, rank)
    print(f"It would train {plan_of(config)}, in {config.run.dir}")


def _try_a_step(config: EmbodiedConfig, worker: RolloutWorker, rank: TrainerRank) -> None:
    step = config.demonstrations.cloning_steps + 1
    if config.demonstrations.path:
        shown = worker.play(None, 0, [0], "demonstrate")
        print(f"The expert's return in one episode is {shown.episodes[0].reward:.3f}")
        rank.demonstrate([shown.transitions] if shown.transitions else [])
        if step > 1:
            rank.learn(1, [])
    weights = rank.weights(step - 1)
    if config.algorithm.name == "grpo":
        found = worker.play(weights, 0, [0, 0], "train")
    else:
        found = worker.collect(weights, 0, False)
    metrics = rank.learn(step, [found.transitions] if found.transitions else [])
    EmbodiedGuards(config.guards).after_update(metrics, step)
    print("A few decisions and one update went well")

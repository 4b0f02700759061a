"""`agentic_rl eval` for an embodied job: return and success rate, with 95% intervals."""

from argparse import Namespace
from contextlib import closing

from agentic_rl.app.embodied.saved import find_policy
from agentic_rl.devices.selection import local_device
from agentic_rl.embodied.cluster import acting_device
from agentic_rl.embodied.config import EmbodiedConfig, EnvConfig
from agentic_rl.embodied.controller import read_description
from agentic_rl.embodied.feed import held_out_seeds
from agentic_rl.embodied.worker import RolloutWorker
from agentic_rl.errors import UserError
from agentic_rl.loop.scores import mean_with_interval


def evaluate(config: EmbodiedConfig, flags: Namespace) -> None:
    folder = find_policy((flags.checkpoint or config.run.dir).resolve())
    saved, own = read_description(folder), config.policy.path
    if (
        bool(saved.policy.path) != bool(own)
        or saved.is_off_policy != config.algorithm.is_off_policy
    ):
        raise UserError(f"the policy in {folder} was trained with another policy.path or method")
    episodes = config.env.eval_episodes or EnvConfig().eval_episodes
    sections = {
        "policy": saved.policy.model_copy(update={"path": own}),
        "env": config.env.model_copy(update={"video": False, "eval_episodes": episodes}),
    }
    config, worker = config.model_copy(update=sections), RolloutWorker()
    worker.start(config, 0, acting_device(config, local_device(config.cluster.device)))
    with closing(worker):
        worker.controller.load(folder)
        tallies = worker.play(None, 0, held_out_seeds(config), "evaluate").episodes
    print(f"{len(tallies)} episodes of {config.env.name}, by the policy in {folder}")
    figures = {"return": [tally.reward for tally in tallies]}
    if any(tally.success is not None for tally in tallies):
        figures["success"] = [float(bool(tally.success)) for tally in tallies]
    for name, values in figures.items():
        found = mean_with_interval(values)
        print(f"{name} {found['mean']:.3f} (95%: {found['low']:.3f} to {found['high']:.3f})")

"""Whether a job fits into the devices' memory."""

from dataclasses import replace

from agentic_rl.cli.messages import warn
from agentic_rl.cli.plan.estimator import Estimator
from agentic_rl.cli.plan.table import describe_footprint
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Episode
from agentic_rl.core.errors import UserError
from agentic_rl.trainers.dry_run.job import CannotRunDryError


def check_fit(config: Config, layout: Layout, estimator: Estimator, trials: list[Episode]) -> None:
    """For the full context. A CPU is for short jobs, so there the trials' length is enough."""
    try:
        footprint = estimator.footprint(config, layout)
        tried = max((_most_tokens(episode, config) for episode in trials), default=0)
        is_shorter = estimator.hardware.is_one_memory and 0 < tried < estimator.episode_tokens
        if is_shorter and (problem := footprint.problem()):
            footprint = replace(estimator, episode_tokens=tried).footprint(config, layout)
            if not footprint.problem():
                warn(f"episodes like those tried fit, but {problem}")
    except CannotRunDryError as error:
        warn(f"the memory is not estimated, as the model cannot take a dry run: {error}")
        return
    print(describe_footprint(footprint))
    if problem := footprint.problem():
        raise UserError(f"the job does not fit: {problem}. `agentic_rl plan` searches for a layout")


def _most_tokens(episode: Episode, config: Config) -> int:
    """Of its longest branch, if no reply ended early."""
    most = 0 if episode.is_given else config.rollout.reply_tokens
    ends: list[int] = []
    for turn in episode.turns:
        before = 0 if turn.parent is None else ends[turn.parent]
        ends.append(before + len(turn.context_ids) + max(most, len(turn.sampled_ids)))
    return max(ends, default=0)

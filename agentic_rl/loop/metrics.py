"""The figures that describe a set of episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean, pstdev

from agentic_rl.core.episode import Episode, Group, lowest_graded
from agentic_rl.core.gap import pool
from agentic_rl.core.loop import Metrics
from agentic_rl.core.rewards import rewards_differ


def episodes_of(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def step_metrics(groups: list[Group], step: int, trained: Metrics, synced: Metrics) -> Metrics:
    """Returns the figures of a step whose episodes are tokens."""
    return rollout_metrics(groups) | staleness(groups, step) | pool(trained, synced)


def rollout_metrics(groups: list[Group]) -> Metrics:
    """The figures of a rollout. Failed episodes are counted, and left out of every mean."""
    episodes = episodes_of(groups)
    graded = [episode for group in groups for episode in group.graded]
    rewards = [reward for group in groups for reward in group.rewards]
    sampled = [episode for episode in graded if not episode.is_given]
    causes = Counter(episode.failure.cause for episode in episodes if episode.failure)
    return {
        **({"reward/mean": fmean(rewards), "reward/std": pstdev(rewards)} if sampled else {}),
        **reward_parts(graded, "reward/parts/"),
        "episodes/total": len(episodes),
        "episodes/truncated": sum(episode.status == "truncated" for episode in episodes),
        "episodes/overflowed": sum(episode.overflowed for episode in episodes),
        "episodes/failed": causes.total(),
        **{f"episodes/failed/{cause}": count for cause, count in causes.items()},
        "episodes/turns": fmean(len(episode.turns) for episode in graded),
        "episodes/forked": sum(map(_is_forked, graded)),
        "groups/without_signal": sum(not rewards_differ(group.rewards) for group in groups),
        "tokens/total": sum(
            len(turn.context_ids) + len(turn.sampled_ids) for e in episodes for turn in e.turns
        ),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
        "tokens/unchecked": sum(
            len(turn.sampled_ids) for e in sampled for turn in e.turns if turn.logprobs is None
        ),
        **agent_metrics(graded, "agent/"),
    }


def staleness(groups: list[Group], step: int) -> Metrics:
    """How many updates the weights have had since they sampled the step's oldest token."""
    turns = (turn for episode in episodes_of(groups) for turn in episode.turns)
    oldest = min((turn.version for turn in turns if turn.version is not None), default=step - 1)
    return {"episodes/staleness": step - 1 - oldest}


def evaluation_metrics(groups: list[Group], earlier: Iterable[Metrics] = ()) -> Metrics:
    """An evaluation's figures. A failed episode is a miss, no higher than in `earlier` rows."""
    episodes, graded = episodes_of(groups), [r for group in groups for r in group.rewards]
    miss = min([miss_reward(groups), *(row.get("eval/miss_reward", 0.0) for row in earlier)])
    causes = Counter(episode.failure.cause for episode in episodes if episode.failure)
    return {
        "eval/reward": fmean(graded + [miss] * causes.total()),
        **({"eval/graded_reward": fmean(graded)} if graded else {}),
        "eval/miss_reward": miss,
        **held_out_parts(groups, "eval/parts/"),
        "eval/episodes": len(episodes),
        "eval/truncated": sum(episode.status == "truncated" for episode in episodes),
        "eval/failed": causes.total(),
        **{f"eval/failed/{cause}": count for cause, count in causes.items()},
        **agent_metrics([episode for episode in episodes if not episode.failure], "eval/agent/"),
    }


def miss_reward(groups: list[Group]) -> float:
    """What a failed held-out episode counts as: 0, or the lowest reward if that is lower."""
    return min([0.0, *(reward for group in groups for reward in group.rewards)])


def held_out_parts(groups: list[Group], prefix: str = "") -> Metrics:
    """The mean of each reward part, where a failed episode has those of a miss."""
    miss = lowest_graded(groups, below=0.0)
    return reward_parts(
        [e.graded_as(miss) if e.failure else e for e in episodes_of(groups)], prefix
    )


def reward_parts(graded: list[Episode], prefix: str = "") -> Metrics:
    """Each reward part's mean. A missing part is 0, so the means add up to the mean reward."""
    names = dict.fromkeys(name for episode in graded for name in episode.reward_parts)
    return {prefix + name: fmean(e.reward_parts.get(name, 0.0) for e in graded) for name in names}


def _is_forked(episode: Episode) -> bool:
    parents = [turn.parent for turn in episode.turns if turn.sampled_ids]  # an API gives no ids
    return len(set(parents)) < len(parents)


def agent_metrics(episodes: list[Episode], prefix: str = "") -> Metrics:
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            values[prefix + name].append(value)
    return {name: fmean(present) for name, present in values.items()}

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
        "groups/without_signal": sum(not group.has_signal for group in groups),
        "tokens/total": sum(
            len(turn.context_ids) + len(turn.sampled_ids) for e in episodes for turn in e.turns
        ),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
        "tokens/unchecked": sum(
            len(turn.sampled_ids) for e in sampled for turn in e.turns if turn.logprobs is None
        ),
        **agent_metrics(graded, "agent/"),
        **_training_by_role(groups),
    }


def _training_by_role(groups: list[Group]) -> Metrics:
    episodes = episodes_of(groups)
    metrics = _replies_by_role(episodes, "roles/")
    for role, rewards in _rewards_by_role(episodes).items():
        metrics[f"roles/{role}/reward"] = fmean(rewards)
        if any(of_groups := [group.rewards_of(role) for group in groups]):
            idle = sum(not rewards_differ(own) for own in of_groups)
            metrics[f"roles/{role}/groups_without_signal"] = idle
    return metrics


def held_out_by_role(groups: list[Group], miss: float) -> Metrics:
    """Each role's mean reward. A failed episode counts as `miss`, or as the role's lowest."""
    episodes = episodes_of(groups)
    failed = sum(bool(episode.failure) for episode in episodes)
    return {
        role: fmean(rewards + [min(miss, *rewards)] * failed)
        for role, rewards in _rewards_by_role(episodes).items()
    }


def _rewards_by_role(episodes: list[Episode]) -> dict[str, list[float]]:
    rewards = defaultdict(list)
    for episode in episodes if any(episode.has_roles for episode in episodes) else ():
        for role in episode.role_rewards or episode.roles:
            if (reward := episode.reward_of(role)) is not None:
                rewards[role].append(reward)
    return rewards


def _replies_by_role(episodes: list[Episode], prefix: str) -> Metrics:
    """Totals over the episodes, if any of them has roles."""
    totals: Counter[str] = Counter()
    for episode in episodes if any(episode.has_roles for episode in episodes) else ():
        totals.update(f"{prefix}{role}/episodes" for role in episode.roles)
        for turn in episode.turns:
            totals[f"{prefix}{turn.role}/turns"] += 1
            totals[f"{prefix}{turn.role}/sampled_tokens"] += len(turn.sampled_ids)
    return dict(totals)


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
        **{f"eval/roles/{role}/reward": r for role, r in held_out_by_role(groups, miss).items()},
        **_replies_by_role(episodes, "eval/roles/"),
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
    parents = [(t.role, t.parent) for t in episode.turns if t.sampled_ids]  # an API gives no ids
    return len(set(parents)) < len(parents)


def agent_metrics(episodes: list[Episode], prefix: str = "") -> Metrics:
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            values[prefix + name].append(value)
    return {name: fmean(present) for name, present in values.items()}

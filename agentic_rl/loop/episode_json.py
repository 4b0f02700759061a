"""An episode as it is saved."""

from dataclasses import asdict, replace
from typing import Any

from agentic_rl.core.episode import Episode, Failure, Turn
from agentic_rl.core.sampling import SamplingSettings


def as_json(episode: Episode) -> dict[str, Any]:
    return {
        "task": episode.task,
        "group": episode.group,
        "status": episode.status,
        "reward": episode.reward,
        "reward_parts": episode.reward_parts,
        "failure": asdict(episode.failure) if episode.failure else None,
        "messages": episode.messages,
        "metrics": episode.metrics,
        "turns": [vars(turn) | {"settings": vars(turn.settings)} for turn in episode.turns],
    }


def from_json(saved: dict[str, Any]) -> Episode:
    return Episode(
        task=saved["task"],
        group=saved["group"],
        turns=list(map(_turn, saved["turns"])),
        reward=saved["reward"],
        reward_parts=saved.get("reward_parts", {}),
        failure=Failure(**saved["failure"]) if saved.get("failure") else None,
        messages=saved.get("messages", []),
        metrics=saved.get("metrics", {}),
        ran_out_of_context=saved.get("status") == "truncated",
    )


def _turn(saved: dict[str, Any]) -> Turn:
    settings = SamplingSettings(**saved["settings"] | {"stop": tuple(saved["settings"]["stop"])})
    changes = tuple((first, version) for first, version in saved.get("version_changes", ()))
    return replace(Turn(**saved), settings=settings, version_changes=changes)

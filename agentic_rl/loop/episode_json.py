"""An episode as it is saved."""

from base64 import b64decode, b64encode
from dataclasses import asdict, replace
from typing import Any

from pydantic_core import to_json

from agentic_rl.core.episode import Episode, Failure, Turn
from agentic_rl.core.picture import Picture
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.loop.files import json_line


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
        "turns": list(map(_turn_as_json, episode.turns)),
    }


def as_line(episode: Episode) -> str:
    """Numbers are most of it, and pydantic writes them far faster."""
    saved = as_json(episode)
    try:
        return to_json(saved, inf_nan_mode="constants", fallback=str).decode()
    except ValueError:  # it refuses a lone surrogate
        return json_line(saved)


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


def _turn_as_json(turn: Turn) -> dict[str, Any]:
    pictures = [{"png": b64encode(p.png).decode(), "options": p.options} for p in turn.pictures]
    return vars(turn) | {
        "context_ids": list(turn.context_ids),
        "settings": vars(turn.settings),
        "pictures": pictures,
    }


def _turn(saved: dict[str, Any]) -> Turn:
    settings = SamplingSettings(**saved["settings"] | {"stop": tuple(saved["settings"]["stop"])})
    changes = tuple((first, version) for first, version in saved.get("version_changes", ()))
    pictures = tuple(Picture(b64decode(p["png"]), p["options"]) for p in saved.get("pictures", ()))
    return replace(Turn(**saved), settings=settings, version_changes=changes, pictures=pictures)

"""An episode as it is saved. Format 1 spells out each context, and format 2 has spans."""

from base64 import b64decode, b64encode
from dataclasses import asdict, replace
from typing import Any

from pydantic_core import to_json

from agentic_rl.core.episode import Episode, Failure, Turn
from agentic_rl.core.sampling import Image, SamplingSettings
from agentic_rl.core.spans import Part, Sequences, Span, SplicedIds, parts_of
from agentic_rl.core.splicing import self_contained
from agentic_rl.runtime.files import json_line
from agentic_rl.runtime.redaction import redacted

Saved = dict[str, Any]
_NOT_FIELDS = ("images", "has_own_cap", "routes")  # of a saved turn
_LONGEST_SEQUENCE = 2**24  # spans can nest, so a short line could stand for any number of ids


def as_json(episode: Episode) -> Saved:
    """The episode in format 1, which more programs read, unless that more than doubles its ids."""
    turns = self_contained(episode.turns)
    spelled = sum(len(turn.context_ids) + len(turn.sampled_ids) for turn in turns)
    stored = sum(len(ids) for turn in turns for ids in turn.stored_ids)
    return {
        "task": redacted(episode.task),
        "group": episode.group,
        "status": episode.status,
        "reward": episode.reward,
        "reward_parts": episode.reward_parts,
        "failure": asdict(episode.failure) if episode.failure else None,
        "messages": redacted(episode.messages),
        "metrics": episode.metrics,
        **({"overflowed": True} if episode.overflowed else {}),
        **(_in_format_2(turns) if spelled > 2 * stored else _in_format_1(turns)),
    }


def as_line(episode: Episode) -> str:
    """The episode as a line of JSON. It is mostly numbers, which pydantic writes far faster."""
    saved = as_json(episode)
    try:
        return to_json(saved, inf_nan_mode="constants", fallback=str).decode()
    except ValueError:  # it refuses a lone surrogate
        return json_line(saved)


def from_json(saved: Saved) -> Episode:
    if (version := dict(saved).get("format_version", 1)) not in (1, 2):
        raise ValueError(f"it has format {version!r}; upgrade agentic_rl to read it")
    turns = _from_format_1(saved) if version == 1 else _from_format_2(saved)
    if saved.get("status") == "ok":  # so any cut was the agent's own, and that needs no new key
        turns = [replace(t, has_own_cap=True) if t.finish_reason == "length" else t for t in turns]
    return Episode(
        task=saved["task"],
        group=saved["group"],
        turns=turns,
        reward=saved["reward"],
        reward_parts=saved.get("reward_parts", {}),
        failure=Failure(**saved["failure"]) if saved.get("failure") else None,
        messages=saved.get("messages", []),
        metrics=saved.get("metrics", {}),
        ran_out_of_context=saved.get("status") == "truncated",
        overflowed=saved.get("overflowed", False),
    )


def _in_format_1(turns: list[Turn]) -> Saved:
    def saved(turn: Turn) -> Saved:
        images = list(map(_image_as_json, turn.images))
        return _fields(turn) | {"context_ids": list(turn.context_ids), "pictures": images}

    return {"turns": list(map(saved, turns))}


def _in_format_2(turns: list[Turn]) -> Saved:
    """The turns with spans. None has `context_ids`, so a format 1 reader fails, not misreads."""
    distinct = dict.fromkeys(image for turn in turns for image in turn.images)
    numbers = {image: number for number, image in enumerate(distinct)}

    def saved(turn: Turn) -> Saved:
        context = [p._asdict() if isinstance(p, Span) else p for p in parts_of(turn.context_ids)]
        fields = {key: value for key, value in _fields(turn).items() if key != "context_ids"}
        return fields | {"context": context, "pictures": [numbers[p] for p in turn.images]}

    images = list(map(_image_as_json, distinct))
    return {"format_version": 2, "turns": list(map(saved, turns)), "pictures": images}


def _from_format_1(saved: Saved) -> list[Turn]:
    return [_turn(t, tuple(map(_image, t.get("pictures", ())))) for t in map(dict, saved["turns"])]


def _from_format_2(saved: Saved) -> list[Turn]:
    images = dict(enumerate(map(_image, saved["pictures"])))
    sequences, turns = Sequences(), []
    for index, fields in enumerate(map(dict, saved["turns"])):
        parts = [_part(part, sequences) for part in fields.pop("context")]
        if fields["parent"] is not None and fields["parent"] not in range(index):
            raise ValueError("a turn's parent must come before it")
        sequences.add(fields["parent"], parts, fields["sampled_ids"])
        if sequences.whole(index).stop > _LONGEST_SEQUENCE:
            raise ValueError(f"turn {index} has more than {_LONGEST_SEQUENCE} tokens")
        is_plain = len(parts) == 1 and not isinstance(parts[0], Span)
        fields["context_ids"] = parts[0] if is_plain else SplicedIds(parts, sequences)
        turns.append(_turn(fields, tuple(images[number] for number in fields["pictures"])))
    return turns


def _part(saved: Any, earlier: Sequences) -> Part:
    if isinstance(saved, list):
        return saved
    span = Span(**saved)
    is_earlier = all(type(n) is int for n in span) and span.turn in range(len(earlier.parts))
    if not is_earlier or not 0 <= span.start < span.stop <= earlier.whole(span.turn).stop:
        raise ValueError(f"{saved} is not a span of an earlier turn")
    return span


def _fields(turn: Turn) -> Saved:
    """A turn's fields, with `train` only if false, so an older reader refuses just those turns."""
    fields = vars(turn) | {"settings": turn.settings.as_json()}
    return {k: v for k, v in fields.items() if k not in _NOT_FIELDS and (k != "train" or not v)}


def _turn(saved: Saved, images: tuple[Image, ...]) -> Turn:
    settings = SamplingSettings.from_json(saved["settings"])
    changes = tuple((first, version) for first, version in saved.get("version_changes", ()))
    fields = {key: value for key, value in saved.items() if key != "pictures"}
    return replace(Turn(**fields), settings=settings, version_changes=changes, images=images)


def _image_as_json(image: Image) -> Saved:
    return {"png": b64encode(image.png).decode(), "options": image.options}


def _image(saved: Saved) -> Image:
    return Image(b64decode(saved["png"]), saved["options"])

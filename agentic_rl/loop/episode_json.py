"""An episode as it is saved. Format 1 spells out each context, 2 has spans, and 3 roles too."""

import operator
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from pydantic_core import to_json

from agentic_rl.core.episode import POLICY, Episode, Failure, Turn
from agentic_rl.core.packed_list import PackedList
from agentic_rl.core.sampling import Image, SamplingSettings
from agentic_rl.core.spans import Ids, Part, Sequences, Span, SplicedIds, parts_of
from agentic_rl.core.splicing import self_contained
from agentic_rl.runtime.files import json_line
from agentic_rl.runtime.redaction import redacted

Saved = dict[str, Any]
_NOT_FIELDS = ("images", "has_own_cap", "routes")  # of a saved turn
_LEFT_OUT = {"train": True, "role": POLICY, "model": POLICY}  # a turn's fields, at these values
_LONGEST_SEQUENCE = 2**24  # spans can nest, so a short line could stand for any number of ids


class _WrittenTurns(list[Turn]):
    """An episode's turns, with the JSON that their worker wrote for them."""

    json = b""
    written: Sequence[Turn] = ()  # the turns that it is of


def as_json(episode: Episode) -> Saved:
    return _outcome(episode) | _saved_turns(episode.turns)


def as_bytes(episode: Episode) -> bytes:
    """The episode as a line of JSON, in UTF-8."""
    try:
        rest = _written_json(episode.turns) or _to_json(_saved_turns(episode.turns))
        return b",".join([_to_json(_outcome(episode))[:-1], memoryview(rest)[1:]])
    except ValueError:  # JSON allows a lone surrogate and UTF-8 does not, so it gets its escape
        return json_line(as_json(episode)).encode(errors="backslashreplace")


def for_driver(episode: Episode) -> Episode:
    """An equal episode, which the driver can take, batch and save with no work for each token.

    Only its turns are written ahead, as the driver may yet change its reward.
    """
    turns = _WrittenTurns(_packed(self_contained(episode.turns)))
    with suppress(ValueError):  # `as_bytes` has a slower way
        turns.json, turns.written = _to_json(_saved_turns(episode.turns)), tuple(turns)
    return replace(episode, turns=turns)


def _written_json(turns: list[Turn]) -> bytes | None:
    """What their worker wrote, unless the list has been edited since."""
    if not isinstance(turns, _WrittenTurns) or len(turns) != len(turns.written):
        return None
    return turns.json if all(map(operator.is_, turns, turns.written)) else None


def _packed(turns: list[Turn]) -> list[Turn]:
    sequences, packed = Sequences(), []
    for turn in turns:
        parts = [p if isinstance(p, Span) else _ids(p) for p in parts_of(turn.context_ids)]
        sequences.add(turn.parent, parts, sampled := _ids(turn.sampled_ids))
        logprobs = None if turn.logprobs is None else PackedList("d", turn.logprobs)
        context = _context(parts, sequences)
        packed.append(replace(turn, context_ids=context, sampled_ids=sampled, logprobs=logprobs))
    return packed


def _ids(ids: Ids) -> Ids:
    return PackedList("i", ids)


def _context(parts: list[Part], sequences: Sequences) -> Ids | SplicedIds:
    if len(parts) == 1 and not isinstance(parts[0], Span):
        return parts[0]
    return SplicedIds(parts, sequences)


def _to_json(saved: Saved) -> bytes:
    """Encodes with pydantic, which writes numbers far faster, but refuses a lone surrogate."""
    return to_json(saved, inf_nan_mode="constants", fallback=str)


def _outcome(episode: Episode) -> Saved:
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
        **({"role_rewards": episode.role_rewards} if episode.role_rewards else {}),
    }


def _saved_turns(turns: list[Turn]) -> Saved:
    """Returns the turns in format 1, which more programs read, unless that doubles their ids."""
    turns = self_contained(turns)
    if any(turn.role != POLICY for turn in turns):
        return _in_format_2(turns) | {"format_version": 3}
    spelled = sum(len(turn.context_ids) + len(turn.sampled_ids) for turn in turns)
    stored = sum(len(ids) for turn in turns for ids in turn.stored_ids)
    return _in_format_2(turns) if spelled > 2 * stored else _in_format_1(turns)


def from_json(saved: Saved) -> Episode:
    if (version := dict(saved).get("format_version", 1)) not in (1, 2, 3):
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
        role_rewards=dict(saved.get("role_rewards", {})),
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
        parts = parts_of(turn.context_ids)
        context = [part._asdict() if isinstance(part, Span) else list(part) for part in parts]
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
        fields["context_ids"] = _context(parts, sequences)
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
    """A turn's fields, without the usual values of newer ones, which an older reader refuses."""
    fields = vars(turn) | {"settings": turn.settings.as_json()}
    fields |= {key: list(value) for key, value in fields.items() if isinstance(value, PackedList)}
    usual = {key for key, value in _LEFT_OUT.items() if fields[key] == value}
    return {key: value for key, value in fields.items() if key not in (*_NOT_FIELDS, *usual)}


def _turn(saved: Saved, images: tuple[Image, ...]) -> Turn:
    settings = SamplingSettings.from_json(saved["settings"])
    changes = tuple((first, version) for first, version in saved.get("version_changes", ()))
    fields = {key: value for key, value in saved.items() if key != "pictures"}
    return replace(Turn(**fields), settings=settings, version_changes=changes, images=images)


def _image_as_json(image: Image) -> Saved:
    return {"png": b64encode(image.png).decode(), "options": image.options}


def _image(saved: Saved) -> Image:
    return Image(b64decode(saved["png"]), saved["options"])

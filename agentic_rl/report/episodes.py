"""Episodes on the console, token for token."""

import re
from collections.abc import Callable, Mapping

from rich.console import Console
from rich.text import Text

from agentic_rl.core.episode import POLICY, Episode
from agentic_rl.core.spans import Ids, Span, SplicedIds, length_of

_OPEN, _CLOSE = "«", "»"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LONGEST_SPELLED_REPEAT = 256  # tokens
LEGEND = f"Trained tokens are between {_OPEN} and {_CLOSE}."


_Decode = Callable[[list[int]], str]


def show_episode(
    episode: Episode, title: str, decode: _Decode | None, others: Mapping[str, _Decode] = {}
) -> None:
    """Prints the episode's tokens, or without `decode` its messages. `others` are by model."""
    text = Text.assemble((f"=== {title}: {_outcome(episode)}\n", "bold"))
    if decode or episode.has_roles:
        _add_turns(text, episode, {POLICY: decode, **others})
    else:
        for message in episode.messages:
            if thought := message.get("reasoning_content"):
                text.append(_printable(f"[thought] {thought}\n"), "dim")
            said = f"{message.get('content') or ''}{message.get('tool_calls') or ''}"
            text.append(_printable(f"[{message['role']}] {said}\n"))
    if episode.failure:
        text.append(_printable(f"\n{episode.failure.detail}"), "red")
    Console().print(text.append("\n"), soft_wrap=True)


def _outcome(episode: Episode) -> str:
    if episode.failure:
        return f"failed ({episode.failure.cause}), so nothing is trained"
    if episode.overflowed:
        return f"the context filled up, so it has its group's lowest reward, {episode.reward:g}"
    named = episode.role_rewards or episode.reward_parts
    parts = ", ".join(f"{name} {value:g}" for name, value in named.items())
    return f"{episode.status}, reward {episode.reward:g}" + (f" ({parts})" if parts else "")


def _add_turns(text: Text, episode: Episode, decoders: Mapping[str, _Decode | None]) -> None:
    role = None if episode.has_roles else POLICY
    for index, turn in enumerate(episode.turns):
        if begins_role := turn.role != role:
            text.append(f"\n--- the role {(role := turn.role)}, played by {turn.model}\n", "bold")
        if not (decode := decoders.get(turn.model)):  # an API gives no ids
            said = f"{turn.message.get('content') or ''}{turn.message.get('tool_calls') or ''}"
            text.append(_printable(f"[assistant] {said}\n"))
            continue
        if index and turn.parent != index - 1 and not begins_role:
            origin = "the start" if turn.parent is None else f"reply {turn.parent + 1}"
            text.append(f"\n--- a new branch, from {origin}\n", "bold")
        text.append(_printable(_context(turn.context_ids, decode)), "dim")
        reply = _printable(decode(list(turn.sampled_ids)))
        if turn.is_trainable:
            text.append(f"{_OPEN}{reply}{_CLOSE}", "bold green")
        else:
            text.append(reply)


def _context(ids: Ids | SplicedIds, decode: _Decode) -> str:
    """A context's text. A long repeat is only named, or each turn would print its history."""
    if not isinstance(ids, SplicedIds):
        return decode(list(ids))
    said, run = "", list[int]()
    for part in ids.parts:
        if isinstance(part, Span) and length_of(part) > _LONGEST_SPELLED_REPEAT:
            said, run = said + decode(run) + repeat_note(part), []
        else:
            run += ids.sequences.read(part)
    return said + decode(run)


def repeat_note(span: Span) -> str:
    return f"[{length_of(span):,} tokens repeated from reply {span.turn + 1} or its prompt]"


def _printable(text: str) -> str:
    """Escapes control characters, so that a model's or a tool's text cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)

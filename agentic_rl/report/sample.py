"""Choosing whole groups for the page, without reading more of a run than it can show."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from agentic_rl.report.cards import Saved, as_text, card
from agentic_rl.report.run_files import RunFiles
from agentic_rl.report.spelling import Speller
from agentic_rl.runtime.redaction import redacted

_MOST_STEPS = 200
_MOST_EVALUATIONS = 6
_MOST_FAILING_STEPS = 20
_MOST_MEMBERS = 64
_FAILED = re.compile(rb'"status": ?"failed"')

_Members = dict[int, Saved]  # by line


@dataclass(frozen=True)
class Budget:
    episodes: int
    characters: int

    def shared_by(self, runs: int) -> "Budget":
        return Budget(self.episodes // runs, self.characters // runs)


class Sampling:
    """Chooses a run's groups: files take turns to give their next, until the budget is spent."""

    def __init__(self, run: RunFiles, speller: Speller | None) -> None:
        self._run, self._speller = run, speller
        self._advantages = lru_cache(maxsize=1)(run.advantages)

    def training(
        self, budget: Budget, failing_steps: list[int], only_steps: Collection[int]
    ) -> dict[str, Any]:
        """The training groups to show.

        Failures are sought out, as they are rare and matter most.
        """
        every = self._run.steps("episodes")
        files = {step: every[step] for step in every if step in only_steps or not only_steps}
        failing = spread([step for step in failing_steps if step in files], _MOST_FAILING_STEPS)
        steps = spread(list(files), _MOST_STEPS)
        sources = [(step, self._groups(files[step])) for step in steps]
        sources[2:2] = [(step, self._failed_group(files[step])) for step in failing]
        groups, is_all = self._take(sources, budget, is_training=True)
        return {"groups": groups, "isSampled": not is_all or len(every) > len(steps)}

    def held_out(self, budget: Budget, only_steps: Collection[int], since: int) -> dict[str, Any]:
        """The held-out groups to show: the same tasks of each evaluation, as all have one order.

        The first evaluation from step `since` is always shown, as the last is compared with it.
        """
        files = self._run.steps("eval")
        asked = [step for step in files if step in only_steps]
        steps = sorted({min(files), *asked}) if asked else spread(list(files), _MOST_EVALUATIONS)
        steps = list(dict.fromkeys([*islice((step for step in files if step >= since), 1), *steps]))
        sources = [(step, self._groups(files[step])) for step in steps]
        groups, is_all = self._take(sources, budget, is_training=False)
        return {"groups": groups, "isSampled": not is_all or len(files) > len(steps)}

    def _take(
        self, sources: list[tuple[int, Iterator[_Members]]], budget: Budget, *, is_training: bool
    ) -> tuple[list[Saved], bool]:
        """The groups within the budget, and whether that is all.

        The first and the last step always give a group.
        """
        taken: dict[tuple[int, int], Saved] = {}
        episodes = characters = 0
        for step, members in _in_turns(sources):
            if (key := (step, min(members))) in taken:
                continue
            if len(taken) >= 2 and (episodes >= budget.episodes or characters >= budget.characters):
                return [taken[key] for key in sorted(taken)], False
            if (group := self._shown(step, members, is_training))["episodes"]:
                taken[key] = group
                episodes += len(members)
                characters += len(json.dumps(group, separators=(",", ":")))
        return [taken[key] for key in sorted(taken)], True

    def _shown(self, step: int, members: _Members, is_training: bool) -> Saved:
        advantages = self._advantages(step) if is_training else None
        file = self._run.folder / ("episodes" if is_training else "eval") / f"step_{step:06d}.jsonl"
        cards = []
        for line, episode in members.items():
            with self._run.reading(file, line):
                trained = advantages.of_episode(line) if advantages else {}
                cards.append({"line": line + 1, **card(episode, trained, self._speller)})
        first = members[min(members)]
        return {
            "step": step,
            "id": as_text(first["group"]),
            "task": [[key, redacted(as_text(value))] for key, value in first["task"].items()],
            "hasAdvantages": advantages is not None,
            "episodes": cards,
        }

    def _groups(self, file: Path) -> Iterator[_Members]:
        members: _Members = {}
        for line, episode in self._parsed(file, enumerate(self._lines(file))):
            if members and episode["group"] != members[next(reversed(members))]["group"]:
                yield members
                members = {}
            members[line] = episode
        if members:
            yield members

    def _failed_group(self, file: Path) -> Iterator[_Members]:
        lines = enumerate(self._lines(file))
        before: deque[tuple[int, bytes]] = deque(maxlen=_MOST_MEMBERS)
        for line, text in lines:
            before.append((line, text))
            if _FAILED.search(text):
                near = dict(self._parsed(file, [*before, *islice(lines, _MOST_MEMBERS)]))
                if line in near:
                    yield {n: e for n, e in near.items() if e["group"] == near[line]["group"]}
                return

    def _parsed(
        self, file: Path, lines: Iterable[tuple[int, bytes]]
    ) -> Iterator[tuple[int, Saved]]:
        for line, text in lines:
            episode = None
            with self._run.reading(file, line):
                saved = json.loads(text)
                episode = saved | {"group": saved["group"], "task": dict(saved["task"])}
            if episode:
                yield line, episode

    def _lines(self, file: Path) -> Iterator[bytes]:
        """Yields the file's lines without holding it open, as hundreds are read by turns."""
        offset = 0
        with self._run.reading(file):
            while True:
                with file.open("rb") as opened:
                    opened.seek(offset)
                    lines, offset = opened.readlines(2**16), opened.tell()
                if not lines:
                    return
                yield from lines


def _in_turns(sources: list[tuple[int, Iterator[_Members]]]) -> Iterator[tuple[int, _Members]]:
    waiting = deque(sources)
    while waiting:
        step, groups = waiting.popleft()
        if members := next(groups, None):
            yield step, members
            waiting.append((step, groups))


def spread(steps: list[int], most: int) -> list[int]:
    """Up to `most` steps, of which any first few span the run: last, first, then ever finer.

    Places are ranked by their largest power of 2, so a growing run keeps most of its choice.
    """
    inner = sorted(range(1, len(steps) - 1), key=lambda n: (n & -n, n), reverse=True)
    return list(dict.fromkeys([*steps[-1:], *steps[:1], *(steps[n] for n in inner)]))[:most]

"""Rewards for each data set, and for each value of a column such as `data_source`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Metrics
from agentic_rl.runtime.log import logger

MOST_VALUES = 100  # of the column; more would be ids, and swamp every tracker


@dataclass
class Breakdown:
    """`names` has the name of each group's set, where that has one."""

    column: str | None = None
    _values: set[str] = field(default_factory=set, init=False)
    _has_warned: bool = field(default=False, init=False)

    def training(self, groups: list[Group], names: Sequence[str | None]) -> Metrics:
        metrics: Metrics = {}
        for label, own in self._by_label(groups, names).items():
            metrics[f"train/{label}/tasks"] = len(own)
            graded = [episode for group in own for episode in group.graded if not episode.is_given]
            if graded:
                metrics[f"train/{label}/reward"] = fmean(Group(graded).rewards)
        return metrics

    def held_out(self, groups: list[Group], names: Sequence[str | None], miss: float) -> Metrics:
        """A failed episode counts as `miss`, as it does in `eval/reward`."""
        return {
            f"eval/{label}/reward": fmean(
                miss if e.reward is None else e.reward for group in own for e in group.episodes
            )
            for label, own in self._by_label(groups, names).items()
        }

    def _by_label(self, groups: list[Group], names: Sequence[str | None]) -> dict[str, list[Group]]:
        found = defaultdict(list)
        for group, name in zip(groups, names, strict=True):
            for label in filter(None, (name, self._value_of(group))):
                found[label].append(group)
        return found

    def _value_of(self, group: Group) -> str | None:
        if not self.column or (value := group.episodes[0].task.get(self.column)) in (None, ""):
            return None
        if len(self._values) < MOST_VALUES:
            self._values.add(str(value))
        if str(value) in self._values:
            return f"{self.column}/{value}"
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"data.metrics_by: only {MOST_VALUES} values of {self.column} get a curve"
            )
        return None

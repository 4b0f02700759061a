"""Several models that learn from the same episodes, each from the turns that it wrote."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from agentic_rl.core.advantages import Advantages
from agentic_rl.core.episode import POLICY, Group
from agentic_rl.core.loop import Algorithm, Learned, Metrics, of_model
from agentic_rl.core.model import Roles, role_of
from agentic_rl.methods.base import GradientMethod

STATE_KEY = "roles.models"  # in a checkpoint, it has the state of each model's method


@dataclass
class MultiModel(Algorithm[Roles]):
    """Each model has a method of its own, which sees that model as the policy."""

    methods: dict[str, GradientMethod]  # by model, the policy's first
    # For the other models' gaps. The policy is updated by then, so its stop must save nothing.
    check_gap: Callable[[Metrics, int], None]

    def __post_init__(self) -> None:
        def check(model: str, metrics: Metrics, step: int) -> None:
            self.check_gap(of_model(model, metrics), step)

        for model in self.methods.keys() - {POLICY}:
            self.methods[model].check_gap = partial(check, model)

    async def accumulate(self, groups: dict[int, Group], roles: Roles) -> None:
        for model, method in self.methods.items():
            own = {place: _written_by(model, group) for place, group in groups.items()}
            await method.accumulate(own, self._roles_for(model, roles))

    async def learn(self, groups: list[Group], roles: Roles) -> Learned:
        metrics: Metrics = {}
        advantages = []
        for model, method in self.methods.items():
            own = [_written_by(model, group) for group in groups]
            learned = await method.learn(own, self._roles_for(model, roles))
            metrics |= of_model(model, learned.metrics)
            advantages += [learned.advantages] if learned.advantages else []
        with_greedy = self.methods[POLICY].trains_greedy
        ready = (group.for_training(with_greedy=with_greedy) for group in groups)
        untrained = sum(len(g.graded) for g in groups) - sum(len(g.graded) for g in ready)
        return Learned(metrics | {"episodes/untrained": untrained}, Advantages.joined(advantages))

    def state_dict(self) -> dict[str, Any]:
        return {STATE_KEY: {model: method.state_dict() for model, method in self.methods.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for model, method in self.methods.items():
            method.load_state_dict(state[STATE_KEY][model])

    def _roles_for(self, model: str, roles: Roles) -> Roles:
        specs = self.methods[model].config.models
        frozen = [role for role, spec in specs.items() if not spec.trains]
        return Roles({role: roles[role_of(model, role)] for role in specs}, frozen)


def _written_by(model: str, group: Group) -> Group:
    return Group([e.training_only(lambda turn: turn.model == model) for e in group.episodes])

"""The config's `roles` section: which model plays each role of an agent."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from agentic_rl.core.episode import POLICY
from agentic_rl.core.section import Amount, Auto, Label, Names, Resume, Section, Size, VariableName
from agentic_rl.models.config import ToolFormatName

_NAME = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)  # it goes into folders, metrics and API keys
_NAME_RULE = "should be a letter and then up to 63 letters, digits, _ or -"
_OF_AN_API = {"base_url", "api_key_env", "extra_body"}


def _name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(_NAME_RULE)
    return name


_Name = Annotated[str, AfterValidator(_name)]


class RoleModel(Section):
    """A model beside the policy. Its keys mean what they do in `model`, `rollout` and `trainer`."""

    path: Label
    train: bool = False
    lr: Amount | None = None  # None takes the run's
    chat_template: Path | None = None
    chat_template_kwargs: dict[str, Any] = {}
    tool_format: ToolFormatName = "auto"
    max_context_tokens: Size | Auto | None = None  # None takes the run's
    replicas: Size = 1
    tensor_parallel: Size = 1
    expert_parallel: Size = 1
    engine_options: dict[str, Any] = {}
    base_url: Label | None = None  # with it, `path` is an API's name for a model
    api_key_env: VariableName | None = None
    extra_body: dict[str, Any] = {}

    def conflicts(self) -> Iterator[str]:
        given = self.model_dump(exclude_defaults=True).keys() - {"path"}
        if self.base_url and (local := given - _OF_AN_API):
            yield f"{min(local)} cannot go with base_url, as an API only answers"
        elif not self.base_url and (remote := given & _OF_AN_API):
            yield f"{min(remote)} needs a base_url"
        elif self.lr is not None and not self.train:
            yield "lr needs train: true"

    @property
    def devices(self) -> int:
        """The number of devices that its samplers take."""
        size = max(self.tensor_parallel, self.expert_parallel)
        return 0 if self.base_url else self.replicas * size


class RolesConfig(Section):
    marks = (Resume.RESCORES,)

    models: Annotated[dict[_Name, RoleModel], Names.ROLE_MODELS] = {}
    played_by: dict[_Name, _Name] = {}

    def conflicts(self) -> Iterator[str]:
        if POLICY in self.models or self.played_by.get(POLICY, POLICY) != POLICY:
            yield f"roles: {POLICY} always stands for model.path, so choose another name"
        for name, model in self.models.items():
            yield from (f"{key_of(name)}.{problem}" for problem in model.conflicts())
        for role, name in self.played_by.items():
            if name != POLICY and name not in self.models:
                known = ", ".join([POLICY, *self.models])
                yield f"roles.played_by.{role} is {name}, and the models are {known}"
            elif role in self.models and name != role:
                yield f"roles.played_by.{role}: the model of that name plays it already"

    @property
    def listed(self) -> dict[str, str]:
        """The model of each role that the config names. A model plays the role of its own name."""
        return {name: name for name in self.models} | self.played_by

    @property
    def local(self) -> dict[str, RoleModel]:
        return {name: model for name, model in self.models.items() if not model.base_url}

    @property
    def trained(self) -> list[str]:
        return [name for name, model in self.models.items() if model.train]

    def trains(self, model: str) -> bool:
        return model == POLICY or self.models[model].train

    def model_of(self, role: str) -> str:
        """Once any role is listed, all must be, or a mistyped one would go to the policy."""
        if not (isinstance(role, str) and _NAME.fullmatch(role)):
            raise ValueError(f"a role {_NAME_RULE}, not {role!r:.80}")
        if (listed := self.listed) and role != POLICY and role not in listed:
            raise ValueError(
                f"the config has no role {role}, only {', '.join(listed)}; if the policy plays it, "
                f"set roles.played_by.{role} to {POLICY}"
            )
        return listed.get(role, POLICY)


def key_of(model: str) -> str:
    return f"roles.models.{model}"

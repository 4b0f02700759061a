"""The config's `hub` section, and the keys of other sections that it stands for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from agentic_rl.core.section import (
    Auto,
    Count,
    Label,
    Names,
    NotAFlag,
    OneOrSeveral,
    Positive,
    Resume,
    Section,
    Size,
    UnusedIf,
    VariableName,
)
from agentic_rl.runtime.seeds import derive_seed

TRAIN, HELD_OUT = "hub:train", "hub:eval"  # in the place of task files
AGENT, SETUP = "agentic_rl.hubs.agent:solve", "agentic_rl.hubs.agent:open_environments"

_RESCORES = Resume.RESCORES
_IF_NO_HUB = UnusedIf("hub.name", None)


class HubConfig(Section):
    marks = (_IF_NO_HUB,)

    name: Literal["verifiers", "openenv", "reasoning_gym", "textarena"] | None = None
    env: Annotated[Label | None, _RESCORES] = None
    options: Annotated[dict[str, Any], _RESCORES] = {}
    eval_options: Annotated[dict[str, Any], Resume.RESCORES_HELD_OUT] = {}
    train_tasks: Size | Auto = "auto"
    eval_tasks: Count = 100
    seed: Count = 0
    system_prompt: Annotated[str | None, _RESCORES, UnusedIf("hub.name", "verifiers")] = None
    max_turns: Annotated[Size, _RESCORES, UnusedIf("hub.name", "reasoning_gym")] = 50
    invalid_reward: Annotated[
        float, NotAFlag, _RESCORES, UnusedIf("hub.name", "verifiers", "reasoning_gym", "textarena")
    ] = 0.0
    timeout_s: Annotated[Positive, Resume.OPERATIONAL] = 60.0
    python: Annotated[Path | None, Names.PROGRAM, Resume.OPERATIONAL] = None
    folder: Annotated[Path | None, Names.FILE] = None
    pass_env: Annotated[tuple[VariableName, ...], OneOrSeveral, Resume.OPERATIONAL] = ()

    def conflicts(self) -> Iterator[str]:
        if self.name and not self.env:
            yield f"hub.name is {self.name}, so hub.env must name one of its environments"

    def conflicts_with(self, agent: str, setup: str | None, has_gateway: bool) -> Iterator[str]:
        if self.name and (agent != AGENT or setup):
            yield "hub.name brings its own agent, so leave out agent.path and agent.setup"
        if not self.name and agent == AGENT:
            yield "this agent.path needs hub.name"
        if self.name == "verifiers" and not has_gateway:
            yield "verifiers calls the model over HTTP, so it needs gateway.enabled: true"

    def for_held_out(self) -> "HubConfig":
        """Under other options no two tasks look alike, so only another seed keeps them apart."""
        seed = derive_seed(self.seed, "held out") % 2**31 if self.eval_options else self.seed
        options = _merged(self.options, self.eval_options)
        return self.model_copy(update={"options": options, "seed": seed})


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: _merged(under.get(name), value) for name, value in over.items()}


def implied_by(keys: Any) -> dict[str, Any]:
    """Returns the defaults that a `hub` section, as it was written, gives to other keys."""
    if not isinstance(keys, dict) or not keys.get("name"):
        return {}
    return {
        "data.train": TRAIN,
        "data.eval": HELD_OUT if keys.get("eval_tasks") != 0 else None,
        "agent.path": AGENT,
        **({"gateway.enabled": True} if keys["name"] == "verifiers" else {}),
    }

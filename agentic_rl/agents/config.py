"""The config's `agent` section."""

from typing import Annotated, Any

from agentic_rl.core.section import ImportPath, Names, Positive, Resume, Section, Size, UnusedIf

_IF_NO_PLUGIN = UnusedIf("agent_is_plugin", False, because="the agent is not a plugin")


class AgentConfig(Section):
    marks = (Resume.RESCORES,)

    path: Annotated[str, Names.AGENT]
    options: dict[str, Any] = {}
    setup: Annotated[ImportPath | None, Names.CODE] = None
    group_reward: Annotated[ImportPath | None, Names.CODE] = None
    timeout_s: Positive = 600.0
    name: Annotated[str, _IF_NO_PLUGIN] = "agent"
    max_steps: Annotated[Size, _IF_NO_PLUGIN] = 5
    stepwise: Annotated[bool, _IF_NO_PLUGIN] = False

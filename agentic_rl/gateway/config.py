"""The config's `gateway` and `serve` sections."""

from typing import Annotated

from pydantic import Field

from agentic_rl.core.section import (
    IF_PLUGIN,
    Count,
    Label,
    NotAFlag,
    OneOrSeveral,
    Positive,
    Resume,
    Section,
    Size,
    UnusedIf,
    VariableName,
)


class GatewayConfig(Section):
    marks = (Resume.RESCORES, Resume.OPERATIONAL, IF_PLUGIN, UnusedIf("gateway.enabled", False))

    enabled: bool = False
    max_body_mib: Positive = 16.0
    ignore_sampling: bool = False
    ignore_fields: Annotated[tuple[Label, ...], OneOrSeveral] = ()
    empty_reply_when_full: bool = False
    models: Annotated[tuple[Label, ...], OneOrSeveral] = ()
    pass_env: Annotated[tuple[str, ...], OneOrSeveral] = ()
    repairs: Count = 2

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mib * 2**20)


class ServeConfig(Section):
    marks = (Resume.OPERATIONAL, UnusedIf("is_served", False, because="the command is not `serve`"))

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), NotAFlag] = 8000
    api_key_env: VariableName = "AGENTIC_RL_API_KEY"
    records_per_step: Size = 16
    max_waiting: Size = 100_000

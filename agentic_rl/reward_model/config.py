"""The config's `reward_model` section."""

from typing import Annotated

from agentic_rl.core.section import (
    Auto,
    Count,
    Label,
    Names,
    NotAFlag,
    Resume,
    Section,
    Size,
    UnusedIf,
)

_IF_SCORING = UnusedIf("reward_model.rubric", None)


class RewardModelConfig(Section):
    marks = (UnusedIf("reward_model.path", None),)

    path: Annotated[str | None, Names.MODEL, Resume.RESCORES] = None
    weight: Annotated[float, NotAFlag, Resume.RESCORES] = 1.0
    rubric: Annotated[Label | None, Resume.RESCORES] = None
    reference_column: Annotated[Label | None, Resume.RESCORES, _IF_SCORING] = None
    max_new_tokens: Annotated[Size, Resume.RESCORES, _IF_SCORING] = 4096
    replicas: Annotated[Count | Auto, Resume.OPERATIONAL] = "auto"
    tensor_parallel: Annotated[Size, Resume.OPERATIONAL] = 1

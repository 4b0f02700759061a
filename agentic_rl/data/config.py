"""The config's `data` section."""

from typing import Annotated, Literal

from agentic_rl.core.section import IF_NO_EVAL, IF_NO_TASKS, Encoding, Names, Resume, Section, Size
from agentic_rl.runtime.hub import Hub


class DataConfig(Section):
    train: Annotated[str, Names.TASKS, Resume.FIXED]
    eval: Annotated[str | None, Names.TASKS, Resume.RESCORES_HELD_OUT] = None
    hub: Hub = "huggingface"
    encoding: Encoding | None = None
    shuffle: Annotated[bool, Resume.FIXED, IF_NO_TASKS] = True
    max_eval_tasks: Annotated[Size | None, IF_NO_EVAL] = None
    view: Literal["unchanged", "strings", "verl"] = "unchanged"

"""The config's `sft` section."""

from agentic_rl.core.section import FOR_METHOD, Section


class SftConfig(Section):
    marks = (FOR_METHOD,)

    prompt: str = "{prompt}"
    completion: str = "{completion}"

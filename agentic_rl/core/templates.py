"""Text from a config, with a task's columns in it."""

import json
import re

from agentic_rl.core.episode import Task
from agentic_rl.errors import UserError

_FIELD = re.compile(r"\{([^\W\d][\w ]*)\}")


def filled(template: str, task: Task, place: str) -> str:
    """`{name}` stands for a column. Other braces stay, as in \\boxed{}."""

    def column(field: re.Match[str]) -> str:
        if (value := task.get(field[1])) is None:
            raise UserError(f"{place}: the task has no {field[1]}; it has {', '.join(task):.200}")
        return (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )

    return _FIELD.sub(column, template)

"""Qwen-Agent, as its docs use it. The argument is the task."""

import json
import os
import subprocess
import sys

from qwen_agent.agents import Assistant
from qwen_agent.tools.base import BaseTool, register_tool


@register_tool("bash")
class Bash(BaseTool):
    description = "Runs a command."
    parameters = [{"name": "command", "type": "string", "description": "A line.", "required": True}]

    def call(self, params: str, **_: object) -> str:
        return subprocess.check_output(json.loads(params)["command"], shell=True, text=True)


thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
llm = {"model": "policy", "model_server": os.environ["OPENAI_BASE_URL"], "generate_cfg": thinking}
*_, messages = Assistant(llm=llm, function_list=["bash"]).run(
    [{"role": "user", "content": sys.argv[1]}]
)
print(messages[-1]["content"])

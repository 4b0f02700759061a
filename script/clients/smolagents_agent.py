"""smolagents, as its docs use it. The arguments are the class of agent and the task."""

import os
import subprocess
import sys

import smolagents


@smolagents.tool
def bash(command: str) -> str:
    """Runs a command.

    Args:
        command: A line for the shell.
    """
    return subprocess.check_output(command, shell=True, text=True)


model = smolagents.OpenAIServerModel("policy", api_base=os.environ["OPENAI_BASE_URL"])
print(getattr(smolagents, sys.argv[1])(tools=[bash], model=model).run(sys.argv[2]))

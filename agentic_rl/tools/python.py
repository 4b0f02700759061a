"""A tool that runs the model's Python."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from agentic_rl.core.service_calls import noted_outage, waiting
from agentic_rl.tools.sandbox import SandboxError, SandboxLimits, run_python
from agentic_rl.tools.tool import Tool, as_tool

# More at once would each get less of a core, and so run out of time through no fault of their own.
_TURNS = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="sandbox")


def python_tool(
    limits: SandboxLimits | None = None, *, name: str = "python", unsafe_no_sandbox: bool = False
) -> Tool:
    """Each call gets a new process. Without a sandbox, the code has your files and network."""
    chosen, isolated = limits or SandboxLimits(), not unsafe_no_sandbox
    try:
        run_python("", chosen, isolated=isolated)
    except SandboxError as error:
        raise SandboxError(
            f"{error}. It needs bubblewrap 0.7 or newer, and the right to make namespaces. To let "
            "the model's code run with your own rights, pass unsafe_no_sandbox=True"
        ) from None

    async def python(code: str) -> str:
        """Run Python code in a new process, and get what it prints."""
        work = _TURNS.submit(run_python, code, chosen, isolated=isolated)
        try:
            with waiting():  # the run too: slow code is the model's doing, so it is to be graded
                return (await asyncio.wrap_future(work)).strip() or "[it printed nothing]"
        except (SandboxError, OSError) as error:
            noted_outage(error)
            raise

    return replace(as_tool(python), name=name)

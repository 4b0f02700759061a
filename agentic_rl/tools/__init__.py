"""Tools for agents to give to the model."""

from agentic_rl.tools.mcp_servers import mcp_tools
from agentic_rl.tools.python import python_tool
from agentic_rl.tools.sandbox import SandboxError, SandboxLimits
from agentic_rl.tools.search import bm25_search, http_search, jina_reader, serper_search
from agentic_rl.tools.tool import Tool, ToolError
from agentic_rl.tools.workspaces.base import Workspace
from agentic_rl.tools.workspaces.bubblewrap import BubblewrapWorkspace
from agentic_rl.tools.workspaces.container import ContainerWorkspace
from agentic_rl.tools.workspaces.shell import ShellResult

__all__ = [
    "BubblewrapWorkspace",
    "ContainerWorkspace",
    "SandboxError",
    "SandboxLimits",
    "ShellResult",
    "Tool",
    "ToolError",
    "Workspace",
    "bm25_search",
    "http_search",
    "jina_reader",
    "mcp_tools",
    "python_tool",
    "serper_search",
]

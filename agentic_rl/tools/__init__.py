"""Tools for agents to give to the model."""

from agentic_rl.tools.mcp_servers import mcp_tools
from agentic_rl.tools.python import SandboxError, SandboxLimits, python_tool
from agentic_rl.tools.search import bm25_search, http_search, jina_reader, serper_search
from agentic_rl.tools.tool import Tool, ToolError

__all__ = [
    "SandboxError",
    "SandboxLimits",
    "Tool",
    "ToolError",
    "bm25_search",
    "http_search",
    "jina_reader",
    "mcp_tools",
    "python_tool",
    "serper_search",
]

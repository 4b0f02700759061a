"""A workspace's tools, as the model sees them."""

from typing import Protocol

from agentic_rl.tools.sandbox import SandboxLimits
from agentic_rl.tools.tool import Tool, ToolError, as_tool


class _ShellAndFiles(Protocol):
    limits: SandboxLimits

    async def run(self, command: str) -> object: ...

    async def read(self, path: str) -> bytes: ...

    async def write(self, path: str, content: str | bytes) -> None: ...


def workspace_tools(workspace: _ShellAndFiles) -> list[Tool]:
    async def bash(command: str) -> str:
        """Run a shell command. The directory, variables and files stay for the next one."""
        return str(await workspace.run(command))

    async def read_file(path: str, first_line: int = 1) -> str:
        """Read a file. A relative path starts where the shell started."""
        return _page(await workspace.read(path), first_line, workspace.limits.output_chars)

    async def write_file(path: str, content: str) -> str:
        """Write a whole file."""
        await workspace.write(path, content)
        return f"Wrote {path}."

    async def edit_file(path: str, old: str, new: str) -> str:
        """Replace a text that occurs exactly once in a file."""
        before, after = (text.encode(errors="replace") for text in (old, new))
        content = await workspace.read(path)
        if (start := content.find(before)) < 0:
            raise ToolError(f"the old text is not in {path}")
        if content.find(before, start + 1) >= 0:
            raise ToolError(f"the old text is in {path} more than once; give more of it")
        await workspace.write(path, content.replace(before, after, 1))
        return f"Edited {path}."

    return [as_tool(tool) for tool in (bash, read_file, write_file, edit_file)]


def _page(content: bytes, first_line: int, most_chars: int) -> str:
    """As many whole lines as fit, and where the next page starts."""
    lines = content.count(b"\n") + (not content.endswith(b"\n"))
    if not 1 <= first_line <= lines:
        raise ToolError(f"first_line must be from 1 to {lines}")
    text = content.split(b"\n", first_line - 1)[-1].decode(errors="replace")
    if len(text) <= most_chars:
        return text or "[the file is empty]"
    page, is_whole, _ = text[: most_chars + 1].rpartition("\n")
    if not is_whole:
        return f"{text[:most_chars]}\n[line {first_line} of {lines} is cut here]"
    last_line = first_line + page.count("\n")
    return f"{page}\n[that was up to line {last_line} of {lines}]"

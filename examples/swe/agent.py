"""Mending a repository in a workspace. The diff is graded in a second, clean one."""

import json

from agentic_rl import Chat, ToolCall, use_tools
from agentic_rl.tools import BubblewrapWorkspace, ToolError

EXAMPLE = [
    ToolCall("look", "bash", {"command": "cat shop/refund.py"}),
    ToolCall("mend", "bash", {"command": "sed -i 's/+/-/' shop/refund.py"}),
]
PROMPT = [
    {"role": "system", "content": "Mend the repository. `python -m unittest` runs its tests."},
    {"role": "user", "content": "In shop/refund.py, refund(9, 2) gives 11. It should be 9 - 2."},
    {"role": "assistant", "content": "", "tool_calls": [EXAMPLE[0].as_json()]},
    EXAMPLE[0].result("def refund(paid, fee):\n    return paid + fee"),
    {"role": "assistant", "content": "", "tool_calls": [EXAMPLE[1].as_json()]},
    EXAMPLE[1].result("[it printed nothing]"),
    {"role": "assistant", "content": "Done."},
]
SOURCE = "shop"  # the only folder whose changes count
RUN_TESTS = """
import importlib, json, pathlib
module, calls = json.loads(pathlib.Path("calls.json").read_text())
names = vars(importlib.import_module(module))
pathlib.Path("results.json").write_text(json.dumps([repr(eval(call, names)) for call in calls]))
"""

Diff = dict[str, bytes | None]  # each changed file's content, or None if it was deleted


async def solve(task: dict, chat: Chat, max_turns: int = 20) -> float:
    """A row has an `issue`, the repository's `files`, and hidden `tests` of one `module`."""
    async with BubblewrapWorkspace() as workspace:
        await workspace.upload(repository(task))
        before = await workspace.download(SOURCE)
        messages = [*PROMPT, {"role": "user", "content": task["issue"]}]
        await use_tools(chat, messages, workspace.tools, max_turns=max_turns)
        try:
            after = await workspace.download(SOURCE)
        except ToolError:  # the model removed the folder, or filled it up
            return 0.0
    changed = {path for path in before | after if before.get(path) != after.get(path)}
    diff = {f"{SOURCE}/{path}": after.get(path) for path in changed if path.endswith(".py")}
    chat.log(changed_files=len(diff))
    return await grade(task, diff)


def repository(task: dict) -> dict[str, str]:
    return {file["path"]: file["text"] for file in task["files"]}


async def grade(task: dict, diff: Diff) -> float:
    """Whether every test's call gives its expected value, in the repository with the diff applied.

    The model's code runs in the tests' process, where it could exit with status 0 or forge a
    report. So the hidden tests' expected values stay out here, where they are compared.
    """
    calls = [test["call"] for test in task["tests"]]
    mended = {path: text for path, text in (repository(task) | diff).items() if text is not None}
    async with BubblewrapWorkspace() as clean:
        await clean.upload({"run.py": RUN_TESTS, "calls.json": json.dumps([task["module"], calls])})
        try:
            await clean.upload(mended)
            await clean.run("python run.py")
            results = await clean.read("results.json")
        except ToolError:  # its code crashed, exited or ran out of time
            return 0.0
    return float(results == json.dumps([test["gives"] for test in task["tests"]]).encode())

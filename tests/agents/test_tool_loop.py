import asyncio
import threading
from typing import Literal

from pydantic import Field

from agentic_rl import use_tools
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools import ToolError


def divide(a: int, b: int) -> float:
    if b < 0:
        raise ToolError("b is negative")
    return a / b


def run(*arguments, **limits):
    async def agent(task, chat):
        used = await use_tools(chat, [{"role": "user", "content": "hi"}], [divide], **limits)
        return {"answered": used.answer == "Done.", "calls": used.calls, "errors": used.errors}

    model = ScriptedModel([*(f"<divide>{text}</divide>" for text in arguments), "Done."])
    return asyncio.run(model.run(agent, {})), model.prompts[-1]


def test_the_models_mistakes_go_back_to_it():
    episode, prompt = run("oops", '{"a": "x"}', '{"a": 1, "b": -1}', '{"a": 1, "b": 2}')
    for told in ("not valid JSON", "b: Field required", "Error: b is negative", "Result: 0.5"):
        assert told in prompt
    assert episode.reward_parts == {"answered": 1, "calls": 4, "errors": 3}
    assert episode.reward == 8
    assert [turn.parent for turn in episode.turns] == [None, 0, 1, 2, 3]


def test_a_tools_own_failure_is_no_reward():
    assert run('{"a": 1, "b": 0}')[0].failure.cause == "ZeroDivisionError"


def test_the_limits():
    sound = ['{"a": 1, "b": 2}'] * 2
    assert run(*sound, max_turns=2)[0].reward_parts == {"answered": 0, "calls": 1, "errors": 0}
    assert run(*sound, max_calls=1)[1].count("no tool calls are left") == 1
    assert run(*sound, max_calls=0)[1].count("no tool calls are left") == 2


def test_choices_are_shown_defaults_are_filled_in_and_a_tag_in_a_thought_is_no_answer():
    def go(way: Literal["north", "south"]) -> str:
        return way

    def top(count: int = Field(3)) -> int:
        return count

    async def agent(task, chat):
        run = await use_tools(chat, [{"role": "user", "content": "hi"}], [go, top])
        return float(run.answer == "Done.") - chat.malformed_calls / 4

    model = ScriptedModel(["<think>Maybe <go>north</go>", "<top>{}</top>", "Done."])
    assert asyncio.run(model.run(agent, {})).reward == 0.75
    assert all(text in model.prompts[-1] for text in ('["north", "south"]', "Result: 3"))


def test_a_hung_tool_does_not_keep_the_command_alive():
    released = threading.Event()

    async def agent(task, chat):
        await asyncio.to_thread(released.wait)

    episode = asyncio.run(ScriptedModel("a").run(agent, {}, timeout_s=0.05))
    released.set()
    assert episode.failure.cause == "timeout"

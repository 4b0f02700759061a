import asyncio

import pytest

from agentic_rl.agent_runners import load_agent
from agentic_rl.testing import ScriptedModel
from tests.support.jobs import REPOSITORY
from tests.support.templates import needs_trl, real_tokenizer


async def two_turns(task, chat):
    messages = [{"role": "user", "content": task["question"]}]
    first = await chat.complete(messages, stop="</call>")
    second = await chat.complete([*messages, first.message, {"role": "user", "content": "二"}])
    return float([first.text, second.text] == task["expected"])


def test_it_gives_its_replies_in_turn_and_keeps_the_prompts():
    model = ScriptedModel(["<call>1</call> unsaid", "答 4"])
    task = {"question": "Q", "expected": ["<call>1</call>", "答 4"]}
    episode = asyncio.run(model.run(two_turns, task))
    assert (episode.status, episode.reward) == ("ok", 1.0)
    assert model.prompts[0] == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert "二" in model.prompts[1]


def test_a_function_answers_by_the_prompt():
    model = ScriptedModel(lambda prompt: "b" if "二" in prompt else "a")
    assert asyncio.run(model.run(two_turns, {"question": "Q", "expected": ["a", "b"]})).reward == 1


def test_a_failure_comes_back_with_its_traceback():
    episode = asyncio.run(ScriptedModel("a").run(two_turns, {}))
    assert "KeyError: 'question'" in episode.failure.detail


def test_a_plugin():
    plugin = load_agent(str(REPOSITORY / "examples/gsm8k/plugin.py"))
    task = {"question": "2 + 2?", "answer": "#### 4"}
    assert asyncio.run(ScriptedModel("\\boxed{4}").run(plugin, task)).reward == 1


@needs_trl
@pytest.mark.parametrize(
    ("reply", "reward"), [("Maybe \\boxed{4}", 0), ("Hm.</think>\\boxed{4}", 1)]
)
def test_the_example_plugin_grades_no_thought_that_the_prompt_opened(reply, reward):
    plugin = load_agent(str(REPOSITORY / "examples/gsm8k/plugin.py"))
    model = ScriptedModel(reply, real_tokenizer("deepseek_r1_distill"))
    assert asyncio.run(model.run(plugin, {"question": "2 + 2?", "answer": "4"})).reward == reward

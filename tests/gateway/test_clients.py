"""Requests shaped as those of real agents. script/check_clients.py runs the programs themselves."""

import json

import anthropic
import pytest

from tests.gateway.test_episodes import HI, ask, client, episode
from tests.support.sdk_agents import PARAMETERS
from tests.support.templates import needs_trl, real_policy
from tests.support.typist import typing

pytestmark = needs_trl

FUNCTION = {"type": "function", "name": "run", "strict": False, "parameters": PARAMETERS}
CODEX_TOOLS = [
    FUNCTION,
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /.+/'},
    },
    {"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": [FUNCTION]},
    {"type": "tool_search", "execution": "client", "parameters": PARAMETERS},
    {"type": "web_search", "external_web_access": False},
]


def calling(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return f"<think>\nHm.\n</think>\n\nNow.\n<tool_call>\n{call}\n</tool_call><|im_end|>"


DONE = "<think>\nSo.\n</think>\n\nDone.<|im_end|>"


@pytest.mark.parametrize("stream", [False, True])
def test_each_kind_of_codexs_tools_is_called_on_one_branch(stream):
    def agent(task, chat):
        parts = [{"type": "input_text", "text": "Be careful."}]
        items = [{"type": "message", "role": "developer", "content": parts}, *HI]
        asked = {
            "model": "m",
            "instructions": "You are a coding agent.",
            "tools": CODEX_TOOLS,
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "a",
            "extra_body": {"client_metadata": {"turn": "1"}},
        }
        for _ in range(5):
            response = client(chat).responses.create(input=items, stream=stream, **asked)
            done = (e.item for e in response if e.type == "response.output_item.done")
            items += [item.to_dict() for item in (done if stream else response.output)]
            made.append(last := items[-1])
            if last["type"] == "tool_search_call":
                found = [FUNCTION | {"name": "found", "defer_loading": True}]
                items.append(
                    {"type": "tool_search_output", "call_id": last["call_id"], "tools": found}
                )
            elif "call_id" in last:
                items.append(
                    {"type": f"{last['type']}_output", "call_id": last["call_id"], "output": "ok"}
                )
        return 1

    made, texts = [], [calling("run", text="a"), calling("patch", input='BEGIN\n"b"')]
    texts += [calling("mcp__files__run", text="c"), calling("tool_search", text="d")]
    policy = typing(real_policy("qwen3", *texts, calling("found", text="e")))
    # A tool that was found joins the system prompt, and so starts a branch.
    assert [turn.parent for turn in episode(agent, policy).turns] == [None, 0, 1, 2, None]
    keys = ("type", "namespace", "name", "arguments", "input")
    assert [[item[key] for key in keys if key in item] for item in made] == [
        ["function_call", "run", '{"text": "a"}'],
        ["custom_tool_call", "patch", 'BEGIN\n"b"'],
        ["function_call", "mcp__files__", "run", '{"text": "c"}'],
        ["tool_search_call", {"text": "d"}],
        ["function_call", "found", '{"text": "e"}'],
    ]
    prompt = policy.sampler.sampler.prompts[0]
    assert ("BEGIN" in prompt, "Files." in prompt, "web_search" in prompt) == (True, True, False)


def test_codex_sends_its_tools_as_input_for_its_default_model():
    def agent(task, chat):
        tools = [{"type": "namespace", "name": "functions", "tools": CODEX_TOOLS[:2]}]
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "PONDER"}]}
        items = [{"type": "additional_tools", "role": "developer", "tools": tools}, *HI, thought]
        items += [{"role": "assistant", "content": "So."}, *HI]
        for context in ("all_turns", "current_turn"):
            reasoning = {"effort": "low", "context": context}
            response = client(chat).responses.create(model="m", input=items, reasoning=reasoning)
        return (response.output[-1].namespace, response.output[-1].input) == ("functions", "a")

    call = "<function=patch>\n<parameter=input>\na\n</parameter>\n</function>"
    policy = real_policy("qwen3_6", f"</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>")
    assert episode(agent, policy).reward == 1
    assert ["PONDER" in prompt for prompt in policy.sampler.prompts] == [True, False]


def test_a_billing_block_that_changes_leaves_ten_turns_one_branch():
    def agent(task, chat):
        messages, cached = list(HI), {"cache_control": {"type": "ephemeral"}}
        for turn in range(10):
            billing = f"x-anthropic-billing-header: cc_version=1; cch={turn};"
            reply = client(chat, anthropic.Anthropic).beta.messages.create(
                model="m",
                max_tokens=2000,
                system=[{"type": "text", "text": text, **cached} for text in (billing, "Help.")],
                messages=messages,
                tools=[{"name": "run", "input_schema": PARAMETERS}],
                metadata={"user_id": "a"},
                thinking={"type": "adaptive"},
                context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            )
            result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "no"}
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": [result | {"is_error": True} | cached]})
        return 1

    policy = real_policy("qwen3", calling("run", text="a"))
    assert [turn.parent for turn in episode(agent, policy).turns] == [None, *range(9)]
    assert policy.sampler.prompts[1].startswith("<|im_start|>system\nHelp.")
    assert "Error:\n\nno" in policy.sampler.prompts[1]


def test_smolagents_requires_a_call_beside_its_stop_strings():
    def agent(task, chat):
        answer = {"properties": {"answer": {"type": "string", "nullable": True}}, "required": []}
        tools = [{"type": "function", "function": {"name": "final_answer", "parameters": answer}}]
        messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
        asked = {"tools": tools, "tool_choice": "required", "stop": ["Observation:"]}
        return len(ask(chat, messages, **asked).choices[0].message.tool_calls)

    done = episode(agent, real_policy("qwen3", calling("final_answer", answer="Observation: 7")))
    assert (done.reward, done.turns[0].settings.stop) == (1, ())
    assert "final_answer" in done.turns[0].settings.constraint.frame


def test_litellm_sends_its_own_keys_back():
    def agent(task, chat):
        tools = [{"type": "function", "function": {"name": "run", "parameters": PARAMETERS}}]
        reply = ask(chat, tools=tools).choices[0].message.model_dump()
        reply["provider_specific_fields"] = {"refusal": None}
        [call] = reply["tool_calls"]
        call["index"] = 0
        result = {"role": "tool", "tool_call_id": call["id"], "content": "ok"}
        return len(ask(chat, [*HI, reply, result], tools=tools).choices)

    assert episode(agent, real_policy("qwen3", calling("run", text="a"), DONE)).turns[1].parent == 0


def test_qwen_agent_reads_calls_from_the_text_of_a_stream():
    def agent(task, chat):
        extras = {"top_k": 20, "chat_template_kwargs": {"enable_thinking": True}}
        chunks = ask(chat, stream=True, seed=7, extra_body=extras)
        return "".join(c.choices[0].delta.content or "" for c in chunks).endswith("</tool_call>")

    assert episode(agent, typing(real_policy("qwen3", calling("run", text="a")))).reward == 1

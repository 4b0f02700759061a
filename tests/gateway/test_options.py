"""Tool choices, log-probs, token counts and vLLM's fields, through each SDK."""

import json
from dataclasses import replace

import anthropic
import openai
import pytest
import torch

from tests.gateway.test_episodes import CALLS, HI, SHOUT, ask, client, episode
from tests.support import reference, remote
from tests.support.local import make_sampler
from tests.support.scripted import scripted_policy
from tests.support.services import completion, service
from tests.support.templates import needs_trl, real_policy
from tests.support.tiny import HERMES

pytestmark = [needs_trl, pytest.mark.filterwarnings("ignore:deprecated")]

PICK = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
FUNCTIONS = [{"name": name, "parameters": PICK} for name in ("left", "right")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC = [{"name": function["name"], "input_schema": PICK} for function in FUNCTIONS]


def random_policy(tiny):
    policy = scripted_policy(template=HERMES, context_tokens=2048)
    return replace(policy, sampler=make_sampler(tiny()))


def message(chat, **body):
    messages = client(chat, anthropic.Anthropic).messages
    return messages.create(**{"model": "m", "messages": HI, "max_tokens": 99} | body)


@pytest.mark.slow
def test_a_random_model_makes_the_call_that_each_api_forces(tiny):
    def agent(task, chat):
        named = {"type": "function", "function": {"name": "right"}}
        completion = ask(chat, tools=TOOLS, tool_choice=named, max_tokens=99, stop="right")
        [call] = completion.choices[0].message.tool_calls
        choice = {"type": "allowed_tools", "mode": "required"}
        choice["tools"] = [{"type": "function", "name": "left"}]
        asked = {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 99}
        [item] = client(chat).responses.create(model="m", input="hi", tools=FLAT, **asked).output
        one = {"type": "any", "disable_parallel_tool_use": True}
        [use] = message(chat, tools=ANTHROPIC, tool_choice=one).content
        assert (call.function.name, item.name) == ("right", "left")
        found = [json.loads(call.function.arguments), json.loads(item.arguments), use.input]
        return all(arguments in ({"n": 1}, {"n": 2}) for arguments in found)

    assert episode(agent, random_policy(tiny)).reward == 1


@pytest.mark.slow
def test_a_random_model_keeps_to_a_choice_or_a_pattern(tiny):
    def agent(task, chat):
        def text(**body):
            return ask(chat, max_tokens=99, extra_body=body).choices[0].message.content

        assert text(guided_choice=["a/b (c)", "d\n.e"]) in ("a/b (c)", "d\n.e")
        assert text(structured_outputs={"regex": r"[0-9]{3}/\."})[3:] == "/."
        assert text(guided_json=json.dumps({"const": [1]})) == "[1]"
        return 1

    episode(agent, random_policy(tiny))


@pytest.mark.slow
def test_each_api_gives_the_logprobs_of_plain_transformers(tiny):
    def agent(task, chat):
        asked, own = {"model": "m", "top_logprobs": 3}, client(chat)
        [chunk] = (
            c
            for c in ask(chat, logprobs=True, top_logprobs=3, stream=True)
            if c.choices[0].logprobs
        )
        found.append(chunk.choices[0].logprobs.content)
        found.append(ask(chat, logprobs=True, top_logprobs=3).choices[0].logprobs.content)
        found.append(own.responses.create(input="hi", **asked).output[0].content[0].logprobs)
        texts.append(own.completions.create(model="m", prompt="hi", logprobs=0).choices[0].logprobs)
        return 1

    found, texts, model = [], [], reference.load(tiny())
    *turns, last = episode(agent, policy := random_policy(tiny)).turns
    assert texts[0].token_logprobs == list(last.logprobs)
    for entries, turn in zip(found, turns, strict=True):
        context, ids = list(turn.context_ids), list(turn.sampled_ids)
        logits = model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1]
        for entry, id, row in zip(entries, ids, (logits / 0.7).log_softmax(1), strict=True):
            assert entry.logprob == pytest.approx(row[id].item(), abs=1e-4)
            assert entry.token == policy.codec.decode([id])
            best = [other.logprob for other in entry.top_logprobs]
            assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


def test_the_count_of_tokens_is_the_next_calls_and_samples_nothing():
    def agent(task, chat):
        asked = {"model": "m", "messages": HI, "tools": ANTHROPIC, "system": "Be brief."}
        counted = client(chat, anthropic.Anthropic).messages.count_tokens(**asked)
        assert counted.input_tokens == message(chat, **asked).usage.input_tokens
        responses, asked = client(chat).responses, {"model": "m", "input": "hi", "tools": FLAT}
        counted = responses.input_tokens.count(**asked)
        return counted.input_tokens == responses.create(**asked).usage.input_tokens

    done = episode(agent, scripted_policy(template=HERMES, context_tokens=2048))
    assert (done.reward, len(done.turns)) == (1, 2)


def test_each_api_turns_thinking_off_in_its_own_words():
    def agent(task, chat):
        ask(chat, extra_body={"enable_thinking": False})
        ask(chat, extra_body={"thinking": {"type": "disabled"}})
        ask(
            chat,
            reasoning_effort="low",
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        )
        message(chat, thinking={"type": "disabled"})
        message(chat, thinking={"type": "enabled", "budget_tokens": 1024})
        return 1

    episode(agent, policy := real_policy("qwen3", "Hi<|im_end|>"))
    assert [p.endswith("</think>\n\n") for p in policy.sampler.prompts] == [True] * 4 + [False]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill", "mistral_large_4"])
def test_the_effort_that_the_agents_sdk_sends_unasked_changes_nothing(name):
    def agent(task, chat):
        for more in ({}, {"reasoning": {"effort": "none"}}):
            client(chat).responses.create(model="m", input="hi", **more)
        return 1

    episode(agent, policy := real_policy(name, "Hi"))
    assert len(set(policy.sampler.prompts)) == 1


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen3", {"enable_thinking": False}),
        ("gptoss", {"reasoning_effort": "high"}),
        ("mistral_large_4", {}),  # which refuses the effort
    ],
)
def test_an_effort_or_adaptive_thinking_yields_to_the_config_and_the_template(name, config):
    def agent(task, chat):
        ask(chat)
        ask(chat, reasoning_effort="minimal")
        return len(message(chat, thinking={"type": "adaptive"}).content)

    episode(agent, policy := real_policy(name, "Hi", **config))
    assert len(set(policy.sampler.prompts)) == 1


def test_a_remote_model_refuses_what_it_would_not_get():
    def agent(task, chat):
        asked = {"top_k": 5, "min_p": 0.1, "min_tokens": 2, "enable_thinking": True}
        for name, value in asked.items():
            with pytest.raises(openai.BadRequestError, match=f"{name}.* cannot be passed on"):
                ask(chat, extra_body={name: value})
        return len(ask(chat, reasoning_effort="none", extra_body={"min_p": 0, "top_k": -1}).choices)

    with service(lambda _: completion("Hi")) as (url, heard):
        episode(agent, remote.policy(url))
    [(_, body)] = heard
    assert "reasoning_effort" not in body


def test_vllms_sampling_fields_reach_the_sampler():
    body = {"min_p": 0.1, "min_tokens": 2, "repetition_penalty": 1.1, "stop_token_ids": [7]}
    [turn] = episode(
        lambda _, chat: len(ask(chat, extra_body=body).choices), scripted_policy()
    ).turns
    found = turn.settings
    assert (found.min_p, found.min_new_tokens, found.repetition_penalty) == (0.1, 2, 1.1)
    assert found.stop_ids == (7,)


def test_a_call_that_does_not_fit_a_strict_tool_is_repaired():
    def agent(task, chat):
        strict = [{"type": "function", "function": SHOUT[0]["function"] | {"strict": True}}]
        [call] = ask(chat, tools=strict).choices[0].message.tool_calls
        return json.loads(call.function.arguments) == {"text": "é"}

    misfit = CALLS[HERMES].replace('"é"', "7")
    policy = scripted_policy(misfit, CALLS[HERMES], template=HERMES, context_tokens=2048)
    done = episode(agent, policy)
    assert (done.reward, done.metrics["malformed_calls"]) == (1, 1)
    assert "7 is not of type 'string'" in policy.codec.decode(done.turns[1].context_ids)


@pytest.mark.parametrize("count", [1, 2])
def test_a_single_call_is_continued_on_its_branch(count):
    def agent(task, chat):
        reply = ask(chat, tools=SHOUT, parallel_tool_calls=False).choices[0].message
        [call] = reply.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "A"}
        return len(ask(chat, [*HI, reply, result], tools=SHOUT).choices)

    one = '<tool_call>\n{"name": "shout", "arguments": {"text": "a"}}\n</tool_call>'
    policy = real_policy("qwen2_5", "\n".join([one] * count) + "<|im_end|>", "Done.<|im_end|>")
    first, second = episode(agent, policy).turns
    assert (policy.codec.decode(first.sampled_ids), second.parent) == (one, 0)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "up"}}}, "'up'"),
        ({"guided_choice": ["a"], "guided_regex": "b"}, "only one of"),
        ({"guided_choice": ["a"], "min_tokens": 2}, "min_tokens"),
        ({"guided_choice": ["a"], "stop": "b"}, "cannot have stop"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        ({"skip_special_tokens": True}, "skip_special_tokens is not supported"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
)
def test_what_cannot_be_honoured_gets_400(body, words):
    def agent(task, chat):
        with pytest.raises(openai.BadRequestError, match=words):
            ask(chat, extra_body=body)
        return len(ask(chat).choices)

    assert episode(agent, scripted_policy()).metrics == {"refused_calls": 1}
